"""Between complex numbers and pairs of reals.

A cotangent `g` acts on a tangent `t` as `real(g * t)`. So the rule of a holomorphic op is the same
plain transpose as for reals, and only the ops here, which are linear over the reals alone,
conjugate. A user's gradient is the conjugate of a cotangent.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from prim.axis_maps import leading_axes
from prim.dims import may_equal
from prim.dtypes import complex_dtype, is_complex, real_dtype
from prim.errors import ShapeError
from prim.families import LinearOp, linear
from prim.families.elementwise import COMPLEX, FLOATS, common_dtype
from prim.layout import astype, broadcast, drop_axes, expand_dims, matrix_transpose
from prim.op import Rule
from prim.primitives.movement import concat, slice_axis
from prim.primitives.norms import hypot
from prim.samples import ComplexDraw, Sample
from prim.shapes import Type, broadcast_shapes, type_of
from prim.value import Value

__all__ = ["as_complex", "as_real", "conj"]

conj: LinearOp = linear(
    "conj",
    doc="Negate the imaginary part.",
    numpy=np.conjugate,
    infer=lambda x: Type(x.shape, common_dtype([x], COMPLEX)),
    axis_map=lambda x: leading_axes(x.ndim, x.ndim),
    transpose=lambda g, _x: conj(g),
    batch=lambda _, x: conj(x),
    samples=[Sample(ComplexDraw((2, 3)))],
)


def _infer_as_real(x: Type) -> Type:
    return Type((*x.shape, 2), real_dtype(common_dtype([x], COMPLEX)))


def _as_real(x: np.ndarray) -> np.ndarray:
    return np.asarray(x)[..., None].view(_infer_as_real(type_of(x)).dtype)


as_real: LinearOp = linear(
    "as_real",
    doc="Lay the real and imaginary parts along a new last axis.",
    numpy=_as_real,
    infer=_infer_as_real,
    axis_map=lambda x: leading_axes(x.ndim, x.ndim + 1),
    transpose=lambda g, _x: conj(as_complex(g)),
    batch=lambda _, x: as_real(x),
    samples=[Sample(ComplexDraw((2, 3))), Sample(ComplexDraw(()))],
)


def _infer_as_complex(x: Type) -> Type:
    if not x.ndim or not may_equal(x.shape[-1], 2):
        raise ShapeError("the last axis must have size 2, for the real and imaginary parts")
    return Type(x.shape[:-1], complex_dtype(common_dtype([x], FLOATS)))


def _as_complex(x: np.ndarray) -> np.ndarray:
    dtype = _infer_as_complex(type_of(x)).dtype
    parts = real_dtype(dtype)
    is_packed = x.dtype == parts and x.strides[-1] == x.itemsize
    return (x if is_packed else np.ascontiguousarray(x, parts)).view(dtype)[..., 0]


as_complex: LinearOp = linear(
    "as_complex",
    doc="Read each pair along the last axis as a real and an imaginary part.",
    numpy=_as_complex,
    infer=_infer_as_complex,
    axis_map=lambda x: leading_axes(x.ndim - 1, x.ndim - 1),
    transpose=lambda g, x: astype(as_real(conj(g)), x.dtype),
    batch=lambda _, x: as_complex(x),
    samples=[Sample((3, 4, 2)), Sample((2,))],
)


def part(z: Value, which: int) -> Value:
    """Take the real part of a complex value, which is number 0, or the imaginary one."""
    return drop_axes(slice_axis(as_real(z), axis=z.ndim, start=which, size=1, step=1), -1)


def from_parts(real: Value, imaginary: Value) -> Value:
    """Make complex numbers of two values of one dtype, which broadcast together."""
    shape = broadcast_shapes(real.shape, imaginary.shape)
    columns = [expand_dims(broadcast(x, shape), -1) for x in (real, imaginary)]
    return as_complex(concat(*columns, axis=len(shape)))


# These serve rules that hold for real and complex values alike. On reals they add no op.


def conjugate(x: Value) -> Value:
    return conj(x) if is_complex(x) else x


def conjugates(values: Iterable[Value | None]) -> list[Any]:
    """Turn cotangents into gradients, or those back. None stays None."""
    return [x if x is None else conjugate(x) for x in values]


def adjoint(x: Value) -> Value:
    """Take the conjugate transpose of each matrix."""
    return conjugate(matrix_transpose(x))


def real_part(x: Value) -> Value:
    return part(x, 0) if is_complex(x) else x


def in_reals(x: Value) -> Value:
    """View complex numbers as pairs of reals."""
    return as_real(x) if is_complex(x) else x


def modulus(x: Value) -> Value:
    """Take the absolute value, which is real."""
    return hypot(part(x, 0), part(x, 1)) if is_complex(x) else abs(x)


def from_gradient_rule(rule: Rule) -> Rule:
    """Make a `vjp` of a rule that takes and gives gradients, as those in the literature do."""

    def vjp(cotangent: Any, *values: Any, **attrs: Any) -> Value:
        is_multiple = isinstance(cotangent, list | tuple)
        gradient = conjugates(cotangent) if is_multiple else conjugate(cotangent)
        return conjugate(rule(gradient, *values, **attrs))

    return vjp
