"""How often values occur."""

import math
import operator
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, along, as_floating, as_value, value_like
from framework.ops.checking import checked
from framework.ops.gathering import index_add
from framework.ops.padding import pad
from framework.ops.searching import argsort, nonzero
from prim.composites.lookups import coordinates
from prim.dtypes import float64, int64
from prim.layout import drop_axes, expand_dims, full
from prim.value import Value

__all__ = ["bincount", "histogram", "mode", "unique"]


def _totals(index: Tensor, weights: Value, length: int) -> Tensor:
    return index_add(full((length,), 0, weights.dtype), index, 0, weights)


@checked
def bincount(
    x: TensorLike, weights: TensorLike = None, minlength: int = 0, name: str | None = None
) -> Tensor:
    """How often each whole number occurs in a vector, or its total weight. The data decide the length."""
    index = wrap(as_value(x))
    if index.ndim != 1 or (index < 0).any():
        raise ValueError("bincount: x must be a vector with no negative element.")
    each = full((1,), 1, int64) if weights is None else as_value(weights)
    return _totals(index, each, max(int(index.max()) + 1 if len(index) else 0, minlength))


@checked
def histogram(
    input: TensorLike,
    bins: int = 100,
    min: float = 0.0,
    max: float = 0.0,
    weight: TensorLike = None,
    density: bool = False,
    name: str | None = None,
) -> Tensor:
    """The count, total weight or density in each of `bins` equal bins from `min` to `max`, both included.

    Equal bounds stand for those of the finite data. Other elements, and NaN, are left out.
    """
    if operator.index(bins) < 1 or not min <= max:
        raise ValueError(
            f"histogram: needs bins >= 1 and min <= max, but has bins={bins}, min={min}, max={max}."
        )
    given = wrap(as_value(input))
    data = given.detach().flatten().astype(float64)
    low, high = (wrap(value_like(bound, data.value)) for bound in (min, max))
    if min == max:
        # A NaN is added so that empty data have extremes too.
        padded = pad(data, [0, 1], value=math.nan)
        finite = padded.isfinite()
        low, high = finite.where(padded, math.inf).min(), finite.where(padded, -math.inf).max()
    flat = (low == high).astype(float64)
    low, high = low - flat, high + flat
    inside = (data >= low) & (data <= high)
    index = inside.where((data - low) * bins / (high - low), 0).clip(max=bins - 1).astype(int64)
    each = 1 if weight is None else wrap(as_value(weight)).expand_as(given).flatten()
    totals = _totals(index, inside.where(each, 0).value, bins)
    if not density:
        return totals
    scale = bins / (totals.astype(float64).sum() * (high - low))
    return (totals.astype(float64) * scale).astype(as_floating(totals).dtype)


@checked
def mode(
    x: TensorLike, axis: int = -1, keepdim: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The most frequent element along an axis, the smallest of any tie, and its last position."""
    value = as_value(x)
    line, position = along(value, axis)
    order = argsort(line, position).value
    ordered = wrap(prim.take_along_axis(prim.stop_gradient(line), order, axis=position))
    places = wrap(coordinates(line.shape, position))
    run_starts = (ordered != ordered.roll(1, position)).where(places, 0).cummax(position)[0]
    end_of_longest = (places - run_starts).argmax(position, keepdim=True)
    index = prim.take_along_axis(order, end_of_longest.value, axis=position)
    pair = prim.take_along_axis(line, index, axis=position), index
    found, index = (
        wrap(part if keepdim and value.ndim else drop_axes(part, position)) for part in pair
    )
    return found, index


@checked
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    dtype: Any = "int64",
    name: str | None = None,
) -> Any:
    """The distinct elements in order; on request also where each first is, each element's rank, and the counts."""
    flat = wrap(along(as_value(x), None)[0])
    order, length = argsort(flat), flat.value.shape[0]
    ordered, places = flat[order], wrap(prim.iota(size=length, dtype=int64))
    first = (ordered != ordered.roll(1)) | (places == 0)
    starts = nonzero(first)[:, 0]
    extras: list[Value] = []
    if return_index:
        extras.append(order[starts])
    if return_inverse:
        extras.append((first.cumsum() - 1)[argsort(order)])
    if return_counts:
        extras.append(starts.diff(append=expand_dims(prim.size_value(size=length, dtype=int64), 0)))
    return (
        (ordered[starts], *(extra.astype(dtype) for extra in extras)) if extras else ordered[starts]
    )
