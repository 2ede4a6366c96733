"""Cumulative sums and products, differences and integrals along one axis."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    TensorLike,
    as_accumulator,
    as_floating,
    as_inexact,
    as_value,
    resolve_axis,
)
from framework.ops.checking import checked
from framework.ops.joining import concat
from prim.dtypes import bool_
from prim.layout import reshaped
from prim.op import Op
from prim.shapes import normalise_axis
from prim.value import Value

__all__ = ["cumprod", "cumsum", "cumulative_trapezoid", "diff", "logcumsumexp", "trapezoid"]


def _accumulate(op: Op, x: Value, axis: int | None) -> Tensor:
    operand, resolved_axis = resolve_axis(x, axis)
    result = op(operand, axis=resolved_axis)
    return wrap(result if axis is None else reshaped(result, x.shape))


@checked
def cumsum(
    x: TensorLike, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Compute the cumulative sum along `axis`, or over the flattened tensor by default.

    `x` is first cast to `dtype`. Without one, integers and bools are summed as int64.
    """
    return _accumulate(prim.cumsum, as_accumulator(x, dtype), axis)


@checked
def cumprod(
    x: TensorLike, dim: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Compute the cumulative product along `dim`, or over the flattened tensor by default.

    `x` is first cast to `dtype`. Without one, integers and bools are multiplied as int64.
    """
    return _accumulate(prim.cumprod, as_accumulator(x, dtype), dim)


@checked
def logcumsumexp(
    x: TensorLike, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Compute `log(cumsum(exp(x), axis))` without overflow."""
    return _accumulate(prim.logcumsumexp, as_accumulator(as_floating(x), dtype), axis)


def _neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return `x` without its last slice along `axis`, and without its first."""
    before = (slice(None),) * normalise_axis(axis, x.ndim)
    return x[*before, :-1], x[*before, 1:]


@checked
def diff(
    x: TensorLike,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike = None,
    append: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """Subtract each element from the next along `axis`, and do so `n` times.

    `prepend` and `append` are joined to `x` first. For bools, the difference is `!=`.
    """
    if n < 0:
        raise ValueError(f"diff: n must be at least 0, not {n}.")
    result = concat([part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(n):
        earlier, later = _neighbours(result, axis)
        result = later != earlier if result.dtype == bool_ else later - earlier
    return result


def _trapezoids(y: TensorLike, x: TensorLike, dx: float | None, axis: int) -> Tensor:
    """Compute the area between each pair of neighbouring samples."""
    if x is not None and dx is not None:
        raise ValueError("Give the sample points x or their spacing dx, not both.")
    heights = wrap(as_inexact(y))
    earlier, later = _neighbours(heights, axis)
    if x is None:
        return (earlier + later) * (0.5 if dx is None else dx / 2)
    if as_value(x).ndim == 1:
        trailing_axes = heights.ndim - 1 - axis % heights.ndim
        return (earlier + later) * diff(x)[:, *[None] * trailing_axes] / 2
    return (earlier + later) * diff(x, axis=axis) / 2


@checked
def trapezoid(
    y: TensorLike,
    x: TensorLike = None,
    dx: float | None = None,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """Integrate the samples `y` along `axis` by the trapezoid rule.

    Give either the sample points `x` or their spacing `dx`, which defaults to 1.
    """
    return _trapezoids(y, x, dx, axis).sum(axis)


@checked
def cumulative_trapezoid(
    y: TensorLike,
    x: TensorLike = None,
    dx: float | None = None,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """Integrate as `trapezoid` does, from the first sample up to each later one."""
    return cumsum(_trapezoids(y, x, dx, axis), axis)
