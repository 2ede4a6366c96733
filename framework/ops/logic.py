"""Comparisons, logic and choice."""

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, binary, promote
from prim.dtypes import bool_
from prim.layout import astype
from prim.operand import Value

__all__ = [
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "equal",
    "greater_equal",
    "greater_than",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "where",
]


def equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x == y."""
    return binary(prim.equal, x, y)


def not_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x != y."""
    return binary(prim.not_equal, x, y)


def less_than(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x < y."""
    return binary(prim.less_than, x, y)


def less_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x <= y."""
    return binary(prim.less_equal, x, y)


def greater_than(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x > y."""
    return binary(prim.less_than, y, x)


def greater_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x >= y."""
    return binary(prim.less_equal, y, x)


def bitwise_and(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x & y."""
    return binary(prim.bitwise_and, x, y)


def bitwise_or(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x | y."""
    return binary(prim.bitwise_or, x, y)


def bitwise_xor(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """x ^ y."""
    return binary(prim.bitwise_xor, x, y)


def logical_and(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Whether both are non-zero."""
    return wrap(prim.bitwise_and(_truth(x), _truth(y)))


def logical_or(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Whether either is non-zero."""
    return wrap(prim.bitwise_or(_truth(x), _truth(y)))


def logical_xor(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Whether exactly one is non-zero."""
    return wrap(prim.bitwise_xor(_truth(x), _truth(y)))


def bitwise_not(x: TensorLike, name: str | None = None) -> Tensor:
    """~x."""
    return wrap(prim.bitwise_not(as_value(x)))


def logical_not(x: TensorLike, name: str | None = None) -> Tensor:
    """Whether each element is zero."""
    return wrap(prim.bitwise_not(_truth(x)))


def where(condition: TensorLike, x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x` where the condition holds, else `y`. The branch not taken adds exactly zero to every derivative."""
    return wrap(prim.where(_truth(condition), *promote(x, y)))


def _truth(x: TensorLike) -> Value:
    return astype(as_value(x), bool_)
