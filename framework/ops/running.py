"""Running totals and differences along one axis. `axis=None` runs over the flattened tensor."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, accumulator, along, as_floating, as_value
from framework.ops.checking import checked
from framework.ops.joining import concat
from prim.dtypes import bool_
from prim.layout import reshaped
from prim.op import Op
from prim.shapes import normalise_axis
from prim.value import Value

__all__ = ["cumprod", "cumsum", "cumulative_trapezoid", "diff", "logcumsumexp", "trapezoid"]


def _run(op: Op, x: Value, axis: int | None) -> Tensor:
    line, position = along(x, axis)
    result = op(line, axis=position)
    return wrap(result if axis is None else reshaped(result, x.shape))


@checked
def cumsum(
    x: TensorLike, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Running sum. Integers and bools sum as int64."""
    return _run(prim.cumsum, accumulator(x, dtype), axis)


@checked
def cumprod(
    x: TensorLike, dim: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Running product. Integers and bools multiply as int64."""
    return _run(prim.cumprod, accumulator(x, dtype), dim)


@checked
def logcumsumexp(
    x: TensorLike, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """log(cumsum(exp(x))), without overflow."""
    return _run(prim.logcumsumexp, accumulator(as_floating(x), dtype), axis)


def _neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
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
    """Differences between neighbours, taken `n` times."""
    if n < 0:
        raise ValueError(f"diff: n must be at least 0, not {n}.")
    result = concat([part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(n):
        earlier, later = _neighbours(result, axis)
        result = later != earlier if result.dtype == bool_ else later - earlier
    return result


def _trapezoids(y: TensorLike, x: TensorLike, dx: float | None, axis: int) -> Tensor:
    if x is not None and dx is not None:
        raise ValueError("Give the sample points x or their spacing dx, not both.")
    heights = wrap(as_floating(y))
    earlier, later = _neighbours(heights, axis)
    if x is None:
        return (earlier + later) * (0.5 if dx is None else dx / 2)
    if as_value(x).ndim == 1:
        return (
            (earlier + later) * diff(x)[:, *[None] * (heights.ndim - 1 - axis % heights.ndim)] / 2
        )
    return (earlier + later) * diff(x, axis=axis) / 2


@checked
def trapezoid(
    y: TensorLike,
    x: TensorLike = None,
    dx: float | None = None,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """The integral of samples `y`, at points `x` or `dx` apart, by the trapezoid rule."""
    return _trapezoids(y, x, dx, axis).sum(axis)


@checked
def cumulative_trapezoid(
    y: TensorLike,
    x: TensorLike = None,
    dx: float | None = None,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """`trapezoid` up to each sample after the first."""
    return cumsum(_trapezoids(y, x, dx, axis), axis)
