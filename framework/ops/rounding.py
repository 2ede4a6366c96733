"""Rounding. Every slope is 0, and integers stay as they are."""

from collections.abc import Callable

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, derived
from prim.value import Value

__all__ = ["ceil", "floor", "frac", "round", "trunc"]


def _rounded(x: TensorLike, rule: Callable[[Value], Value]) -> Tensor:
    value = as_value(x)
    return derived(rule(value) if value.dtype.kind == "f" else value, value)


def floor(x: TensorLike, name: str | None = None) -> Tensor:
    """The largest whole number not above each element."""
    return _rounded(x, prim.floor)


def ceil(x: TensorLike, name: str | None = None) -> Tensor:
    """The smallest whole number not below each element."""
    return _rounded(x, lambda value: -prim.floor(-value))


def trunc(x: TensorLike, name: str | None = None) -> Tensor:
    """The nearest whole number towards 0."""
    return _rounded(x, lambda value: prim.select(value < 0, -prim.floor(-value), prim.floor(value)))


def round(x: TensorLike, decimals: int = 0, name: str | None = None) -> Tensor:
    """The nearest number with that many decimals, ties to even."""
    if not decimals:
        return _rounded(x, prim.round)
    tensor, factor = wrap(as_value(x)), 10.0 ** abs(decimals)
    wide = tensor.astype("float64")
    return (
        round(wide * factor) / factor if decimals > 0 else round(wide / factor) * factor
    ).astype(tensor.dtype)


def frac(x: TensorLike, name: str | None = None) -> Tensor:
    """x - trunc(x), whose slope is 1."""
    return wrap(as_value(x)) - trunc(x)
