"""Making complex tensors, and taking them apart. A real tensor has an imaginary part of 0."""

import math

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    TensorLike,
    as_floating,
    as_inexact,
    as_value,
    promote,
    wrap_distinct,
)
from framework.ops.checking import checked
from prim import dtypes
from prim.layout import full, zeros_like
from prim.primitives.complex_numbers import conjugate, from_parts, part, real_part
from prim.value import Value

__all__ = [
    "angle",
    "as_complex",
    "as_real",
    "complex",
    "conj",
    "imag",
    "is_complex",
    "isreal",
    "polar",
    "real",
    "view_as_complex",
    "view_as_real",
]


def _real_pair(x: TensorLike, y: TensorLike) -> list[Value]:
    operands = prim.add.typed(promote(x, y, floating=True))
    return [as_floating(operand) for operand in operands]


@checked
def complex(real: TensorLike, imag: TensorLike, name: str | None = None) -> Tensor:
    """Make complex numbers of real and imaginary parts, which broadcast together."""
    return wrap(from_parts(*_real_pair(real, imag)))


@checked
def polar(abs: TensorLike, angle: TensorLike, name: str | None = None) -> Tensor:
    """Make complex numbers of their absolute values and their angles."""
    radius, phase = _real_pair(abs, angle)
    return wrap(from_parts(*(prim.multiply(radius, f(phase)) for f in (prim.cos, prim.sin))))


@checked
def as_complex(x: TensorLike, name: str | None = None) -> Tensor:
    """Read each pair along the last axis as a real and an imaginary part."""
    return wrap(prim.as_complex(as_value(x)))


@checked
def as_real(x: TensorLike, name: str | None = None) -> Tensor:
    """Lay the real and imaginary parts along a new last axis."""
    return wrap(prim.as_real(as_value(x)))


@checked
def real(x: TensorLike, name: str | None = None) -> Tensor:
    """Take the real part of each element."""
    value = as_value(x)
    return wrap_distinct(real_part(value), value)


@checked
def imag(x: TensorLike, name: str | None = None) -> Tensor:
    """Take the imaginary part of each element."""
    value = as_value(x)
    return wrap(part(value, 1) if dtypes.is_complex(value) else zeros_like(value))


@checked
def conj(x: TensorLike, name: str | None = None) -> Tensor:
    """Negate the imaginary part of each element."""
    value = as_value(x)
    return wrap_distinct(conjugate(value), value)


@checked
def angle(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the angle of each element, from -pi to pi. The derivative at 0 is 0."""
    z = as_inexact(x)
    if not dtypes.is_complex(z):
        return wrap(prim.multiply(prim.maximum(-prim.sign(z), 0), math.pi))
    z = prim.where(prim.equal(z, 0), prim.stop_gradient(z), z)
    return wrap(prim.atan2(part(z, 1), part(z, 0)))


def is_complex(x: TensorLike) -> bool:
    """Tell whether the dtype is a complex one."""
    return dtypes.is_complex(as_value(x))


@checked
def isreal(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether the imaginary part of each element is 0."""
    z = as_value(x)
    return wrap(
        prim.equal(part(z, 1), 0) if dtypes.is_complex(z) else full(z.shape, 1, dtypes.bool_)
    )


view_as_complex = as_complex
view_as_real = as_real
