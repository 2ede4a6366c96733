"""Arithmetic on two operands, which broadcast and are promoted to one dtype."""

from collections.abc import Callable, Sequence
from functools import reduce

import prim
from framework.core.shortcut import apply_power
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, binary, promote, value_like, wrap_distinct
from framework.ops.checking import check_name, checked, in_one_place, took_names_place
from framework.ops.floats import signbit
from prim.composites import activations
from prim.dtypes import is_complex
from prim.layout import astype
from prim.op import Op
from prim.operand import LITERALS
from prim.primitives.complex_numbers import modulus
from prim.value import Value

__all__ = [
    "abs",
    "add",
    "add_n",
    "clamp",
    "clip",
    "copysign",
    "div",
    "divide",
    "floor_divide",
    "floor_mod",
    "fmax",
    "fmin",
    "heaviside",
    "increment",
    "maximum",
    "minimum",
    "mod",
    "mul",
    "multiply",
    "neg",
    "negative",
    "positive",
    "pow",
    "remainder",
    "scale",
    "sgn",
    "sign",
    "square",
    "sub",
    "subtract",
    "true_divide",
]


def _refuse_bools(op: Op, operands: list[Value]) -> list[Value]:
    """Return the operands, or raise the op's own dtype error if they are bools.

    A Program refuses bools by type inference, but NumPy's kernel would accept them.
    """
    for x in operands:
        if type(x) not in LITERALS and x.dtype.kind == "b":
            op.result_type(op.typed(operands), {})
    return operands


def _scaled_like(x: TensorLike, y: TensorLike, alpha: float) -> TensorLike:
    """Return `alpha * y`. A number stays a number, and a list takes the precision of `x`."""
    _, term = promote(x, y)
    return term * alpha if type(term) in LITERALS else multiply(term, alpha)


def add(x: TensorLike, y: TensorLike, name: str | None = None, *, alpha: float = 1) -> Tensor:
    """Compute `x + alpha * y` elementwise."""
    if name is not None:
        check_name(name)
    return binary(prim.add, x, y if alpha == 1 else _scaled_like(x, y, alpha))


def subtract(x: TensorLike, y: TensorLike, name: str | None = None, *, alpha: float = 1) -> Tensor:
    """Compute `x - alpha * y` elementwise."""
    if name is not None:
        check_name(name)
    return binary(prim.subtract, x, y if alpha == 1 else _scaled_like(x, y, alpha))


def multiply(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * y` elementwise."""
    if name is not None:
        check_name(name)
    return binary(prim.multiply, x, y)


def divide(
    x: TensorLike, y: TensorLike, name: str | None = None, *, rounding_mode: str | None = None
) -> Tensor:
    """Compute `x / y` elementwise. Integers give the default floating dtype.

    A `rounding_mode` of "floor" or "trunc" rounds down or towards 0, and keeps an integer dtype.
    """
    if name is not None:
        check_name(name)
    if rounding_mode is None:
        return binary(prim.divide, x, y, floating=True)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"divide: rounding_mode is 'floor' or 'trunc', not {rounding_mode!r}.")
    floored = floor_divide(x, y)
    if rounding_mode == "floor":
        return floored
    if floored.dtype.kind == "f":
        return divide(x, y).trunc()
    return floored + ((floored < 0) & (remainder(x, y) != 0)).astype(floored.dtype)


def floor_divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x // y` elementwise, rounding down as Python does."""
    check_name(name)
    return wrap(prim.floor_divide(*_refuse_bools(prim.floor_divide, promote(x, y))))


def remainder(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x % y` elementwise. The result has the sign of `y`, as in Python."""
    check_name(name)
    return wrap(prim.remainder(*_refuse_bools(prim.remainder, promote(x, y))))


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Raise each element of `x` to the power `y`."""
    if name is not None:
        check_name(name)
    base, exponent = operands = promote(x, y)
    if type(exponent) not in LITERALS:
        return wrap(prim.pow(*_refuse_bools(prim.pow, operands)))
    if base.dtype.kind == "b":
        _refuse_bools(prim.pow, operands)
    return wrap(apply_power(base, exponent))


def maximum(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Take the larger of each pair of elements. A tie shares the gradient equally."""
    check_name(name)
    return binary(prim.maximum, x, y)


def minimum(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Take the smaller of each pair of elements. A tie shares the gradient equally."""
    check_name(name)
    return binary(prim.minimum, x, y)


def neg(x: TensorLike, name: str | None = None) -> Tensor:
    """Negate each element."""
    check_name(name)
    return wrap(prim.negative(as_value(x)))


def positive(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `+x`, which is a copy."""
    check_name(name)
    return wrap(prim.identity(as_value(x)))


def abs(x: TensorLike, name: str | None = None) -> Tensor:
    """Take the absolute value of each element. The derivative at 0 is 0."""
    check_name(name)
    (value,) = _refuse_bools(prim.abs, [as_value(x)])
    return wrap(modulus(value) if is_complex(value) else prim.abs(value))


def sign(x: TensorLike, name: str | None = None) -> Tensor:
    """Return -1, 0 or 1 for each element, by its sign. A complex one is scaled to length 1."""
    check_name(name)
    z = as_value(x)
    if not is_complex(z):
        return wrap(prim.sign(z))
    return wrap(prim.where(prim.equal(z, 0), 0, prim.divide(z, astype(modulus(z), z.dtype))))


def square(x: TensorLike, name: str | None = None) -> Tensor:
    """Square each element."""
    check_name(name)
    return pow(x, 2)


@in_one_place
def fmax(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Take the larger of each pair of elements, ignoring a NaN unless both are NaN."""
    check_name(name)
    return wrap(prim.maximum(*_without_nan(x, y)))


@in_one_place
def fmin(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Take the smaller of each pair of elements, ignoring a NaN unless both are NaN."""
    check_name(name)
    return wrap(prim.minimum(*_without_nan(x, y)))


def _without_nan(x: TensorLike, y: TensorLike) -> tuple[Value, Value]:
    """Replace each NaN in either operand with the other operand's element."""
    a, b = prim.maximum.typed(promote(x, y))
    return prim.where(prim.equal(a, a), a, b), prim.where(prim.equal(b, b), b, a)


@checked
def clip(
    x: TensorLike, min: TensorLike = None, max: TensorLike = None, name: str | None = None
) -> Tensor:
    """Limit each element to the range from `min` to `max`.

    A bound is a number, a tensor that broadcasts against `x`, or None for no limit. On a bound
    itself the derivative with respect to `x` is 1.
    """
    value, *bounds = promote(as_value(x), *(bound for bound in (min, max) if bound is not None))
    if len(bounds) == 2:
        if all(type(bound) in LITERALS for bound in bounds) and bounds[0] > bounds[1]:
            raise ValueError(f"clip: min ({min}) is above max ({max}).")
        return wrap(prim.clip(value, *bounds))
    if not bounds:
        return wrap_distinct(value, value)
    (bound,) = bounds
    outside = prim.less_than(value, bound) if max is None else prim.less_than(bound, value)
    return wrap(prim.where(outside, bound, value))


_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": prim.relu,
    "sigmoid": prim.sigmoid,
    "softmax": lambda x: prim.softmax(x, axis=-1),
    "tanh": prim.tanh,
}


@in_one_place
@took_names_place("act", {*_ACTIVATIONS, *activations.__all__})
def scale(
    x: TensorLike,
    scale: TensorLike = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Compute `x * scale + bias`, in the dtype of `x`.

    With `bias_after_scale=False`, compute `(x + bias) * scale`. `act` names an activation to apply
    to the result: "relu", "sigmoid", "softmax" or "tanh".
    """
    check_name(name)
    if act is not None and act not in _ACTIVATIONS:
        raise ValueError(f"scale: act must be one of {', '.join(_ACTIVATIONS)}, not {act!r}.")
    result = add(multiply(x, scale), bias) if bias_after_scale else multiply(add(x, bias), scale)
    value = astype(result.value, as_value(x).dtype)
    return wrap(value if act is None else _ACTIVATIONS[act](value))


def increment(x: Tensor, value: float = 1.0, name: str | None = None) -> Tensor:
    """Add `value` to a counter, in place, and return it."""
    check_name(name)
    return x.add_(wrap(value_like(value, x.value)))


@in_one_place
def add_n(inputs: TensorLike | Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Add a list of tensors elementwise."""
    check_name(name)
    first, *rest = inputs if isinstance(inputs, list | tuple) else [inputs]
    return reduce(add, rest, wrap(prim.identity(as_value(first))))


@in_one_place
def heaviside(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Return 0 where `x` is negative, 1 where it is positive, and `y` where it is 0."""
    check_name(name)
    a, b = prim.maximum.typed(promote(x, y))
    return wrap(prim.select(prim.equal(a, 0), b, prim.maximum(prim.sign(a), 0)))


@in_one_place
def copysign(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Combine the magnitude of `x` with the sign of `y`. The sign of -0.0 is negative."""
    check_name(name)
    a, b = prim.maximum.typed(promote(x, y, floating=True))
    return wrap(prim.select(signbit(b).value, -prim.abs(a), prim.abs(a)))


clamp = clip
mod = floor_mod = remainder
negative = neg
sgn = sign
div = true_divide = divide
mul = multiply
sub = subtract
