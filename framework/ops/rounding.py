"""Rounding. Its derivative is 0. Integers keep their dtype, and complex parts go one by one."""

from collections.abc import Callable

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, wrap_distinct
from framework.ops.checking import check_name, checked
from prim.dtypes import is_complex
from prim.value import Value

__all__ = ["ceil", "floor", "frac", "round", "trunc"]


def _rounded(x: TensorLike, rule: Callable[[Value], Value]) -> Tensor:
    value = as_value(x)
    if is_complex(value):
        return wrap(prim.as_complex(rule(prim.as_real(value))))
    return wrap_distinct(rule(value) if value.dtype.kind == "f" else value, value)


def floor(x: TensorLike, name: str | None = None) -> Tensor:
    """Round each element down to a whole number."""
    check_name(name)
    return _rounded(x, prim.floor)


def ceil(x: TensorLike, name: str | None = None) -> Tensor:
    """Round each element up to a whole number."""
    check_name(name)
    return _rounded(x, lambda value: -prim.floor(-value))


@checked
def trunc(x: TensorLike, name: str | None = None) -> Tensor:
    """Round each element towards 0, to a whole number."""
    return _rounded(x, lambda value: prim.select(value < 0, -prim.floor(-value), prim.floor(value)))


def round(x: TensorLike, decimals: int = 0, name: str | None = None) -> Tensor:
    """Round each element to `decimals` decimal places, with ties going to the even digit.

    A negative `decimals` rounds to tens, hundreds and so on.
    """
    check_name(name)
    if not decimals:
        return _rounded(x, prim.round)
    tensor = wrap(as_value(x))
    wide = tensor.astype("complex128" if is_complex(tensor) else "float64")
    factor = 10.0 ** abs(decimals)
    rounded = round(wide * factor) / factor if decimals > 0 else round(wide / factor) * factor
    return rounded.astype(tensor.dtype)


def frac(x: TensorLike, name: str | None = None) -> Tensor:
    """Return the fractional part `x - trunc(x)`, whose derivative is 1."""
    check_name(name)
    return wrap(as_value(x)) - trunc(x)
