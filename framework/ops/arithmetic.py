"""Arithmetic on two operands, which broadcast and are promoted to one dtype."""

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, binary, promote
from prim.operand import LITERALS

__all__ = [
    "abs",
    "add",
    "divide",
    "floor_divide",
    "maximum",
    "minimum",
    "multiply",
    "neg",
    "pow",
    "remainder",
    "sign",
    "square",
    "subtract",
]


def add(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x + y."""
    return binary(prim.add, x, y)


def subtract(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x - y."""
    return binary(prim.subtract, x, y)


def multiply(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x * y."""
    return binary(prim.multiply, x, y)


def divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x / y. Integers give the default floating dtype."""
    return binary(prim.divide, x, y, floating=True)


def floor_divide(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x // y, rounded down as in Python."""
    return binary(prim.floor_divide, x, y)


def remainder(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x % y, with the sign of `y` as in Python."""
    return binary(prim.remainder, x, y)


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x ** y."""
    base, exponent = promote(x, y)
    return wrap(prim.power(base, exponent=exponent) if type(exponent) in LITERALS else prim.pow(base, exponent))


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
    return wrap(prim.abs(as_value(x)))


def sign(x: TensorLike, name: str | None = None) -> Tensor:
    """-1, 0 or 1, by the sign."""
    return wrap(prim.sign(as_value(x)))


def square(x: TensorLike, name: str | None = None) -> Tensor:
    """x * x."""
    return pow(x, 2)
