"""Arithmetic on two operands, which broadcast and are promoted to one dtype."""

from collections.abc import Sequence
from functools import reduce

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, binary, derived, promote
from framework.ops.checking import checked
from prim.layout import astype
from prim.op import Op
from prim.operand import LITERALS
from prim.value import Value

__all__ = [
    "abs",
    "add",
    "add_n",
    "clamp",
    "clip",
    "copysign",
    "divide",
    "floor_divide",
    "floor_mod",
    "fmax",
    "fmin",
    "heaviside",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "neg",
    "negative",
    "pow",
    "remainder",
    "scale",
    "sign",
    "square",
    "subtract",
]


def _numeric(op: Op, operands: list[Value]) -> list[Value]:
    """The operands, unless they are bools. A Program refuses those, but NumPy's kernel would not."""
    if any(type(x) not in LITERALS and x.dtype.kind == "b" for x in operands):
        op.result_type(op.typed(operands), {})
    return operands


def _scaled_like(x: TensorLike, y: TensorLike, alpha: float) -> Value:
    """alpha * y. A number stays one, and a list takes the precision of `x`."""
    _, term = promote(x, y)
    return term * alpha if type(term) in LITERALS else multiply(term, alpha)


def add(x: TensorLike, y: TensorLike, name: str | None = None, *, alpha: float = 1) -> Tensor:
    """x + alpha * y."""
    return binary(prim.add, x, y if alpha == 1 else _scaled_like(x, y, alpha))


def subtract(x: TensorLike, y: TensorLike, name: str | None = None, *, alpha: float = 1) -> Tensor:
    """x - alpha * y."""
    return binary(prim.subtract, x, y if alpha == 1 else _scaled_like(x, y, alpha))


def multiply(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x * y."""
    return binary(prim.multiply, x, y)


def divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x / y. Integers give the default floating dtype."""
    return binary(prim.divide, x, y, floating=True)


def floor_divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x // y, rounded down as in Python."""
    return wrap(prim.floor_divide(*_numeric(prim.floor_divide, promote(x, y))))


def remainder(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x % y, with the sign of `y` as in Python."""
    return wrap(prim.remainder(*_numeric(prim.remainder, promote(x, y))))


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x ** y."""
    base, exponent = _numeric(prim.pow, promote(x, y))
    return wrap(
        prim.power(base, exponent=exponent)
        if type(exponent) in LITERALS
        else prim.pow(base, exponent)
    )


def maximum(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The larger of each pair. A tie shares the gradient equally."""
    return binary(prim.maximum, x, y)


def minimum(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The smaller of each pair. A tie shares the gradient equally."""
    return binary(prim.minimum, x, y)


def neg(x: TensorLike, name: str | None = None) -> Tensor:
    """-x."""
    return wrap(prim.negative(as_value(x)))


def abs(x: TensorLike, name: str | None = None) -> Tensor:
    """Absolute value, with slope 0 at 0."""
    return wrap(prim.abs(*_numeric(prim.abs, [as_value(x)])))


def sign(x: TensorLike, name: str | None = None) -> Tensor:
    """-1, 0 or 1, by the sign."""
    return wrap(prim.sign(as_value(x)))


def square(x: TensorLike, name: str | None = None) -> Tensor:
    """x * x."""
    return pow(x, 2)


def fmax(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`maximum`, but a NaN gives way to the other operand."""
    return wrap(prim.maximum(*_without_nan(x, y)))


def fmin(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`minimum`, but a NaN gives way to the other operand."""
    return wrap(prim.minimum(*_without_nan(x, y)))


def _without_nan(x: TensorLike, y: TensorLike) -> tuple[Value, Value]:
    a, b = prim.maximum.typed(promote(x, y))
    return prim.where(prim.equal(a, a), a, b), prim.where(prim.equal(b, b), b, a)


@checked
def clip(
    x: TensorLike, min: TensorLike = None, max: TensorLike = None, name: str | None = None
) -> Tensor:
    """`x` held between the bounds, with slope 1 on the bounds themselves."""
    value, *bounds = promote(as_value(x), *(bound for bound in (min, max) if bound is not None))
    if len(bounds) == 2:
        if all(type(bound) in LITERALS for bound in bounds) and bounds[0] > bounds[1]:
            raise ValueError(f"clip: min ({min}) is above max ({max}).")
        return wrap(prim.clip(value, *bounds))
    if not bounds:
        return derived(value, value)
    return wrap(
        prim.where(value < bounds[0] if max is None else value > bounds[0], bounds[0], value)
    )


def scale(
    x: TensorLike,
    scale: TensorLike = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    name: str | None = None,
) -> Tensor:
    """x * scale + bias, or (x + bias) * scale, in the dtype of `x`."""
    result = add(multiply(x, scale), bias) if bias_after_scale else multiply(add(x, bias), scale)
    return wrap(astype(result.value, as_value(x).dtype))


def add_n(inputs: TensorLike | Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The sum of a list of tensors."""
    first, *rest = inputs if isinstance(inputs, list | tuple) else [inputs]
    return reduce(add, rest, wrap(prim.identity(as_value(first))))


def heaviside(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """0 where `x` is negative, 1 where it is positive, and `y` where it is 0."""
    a, b = prim.maximum.typed(promote(x, y))
    return wrap(prim.select(prim.equal(a, 0), b, prim.maximum(prim.sign(a), 0)))


def copysign(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The magnitude of `x` with the sign of `y`."""
    a, b = prim.maximum.typed(promote(x, y, floating=True))
    # The reciprocal tells -0.0 from 0.0.
    negative_sign = (b < 0) | (prim.divide(1, prim.stop_gradient(b)) < 0)
    return wrap(prim.select(negative_sign, -prim.abs(a), prim.abs(a)))


clamp = clip
mod = floor_mod = remainder
negative = neg
