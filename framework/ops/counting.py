"""Functions that count how often values occur."""

import math
import operator
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_value, resolve_axis, value_like
from framework.ops.checking import checked
from framework.ops.gathering import index_add
from framework.ops.padding import pad
from framework.ops.searching import argsort, nonzero
from prim.composites.lookups import coordinates
from prim.dtypes import float64, int64
from prim.layout import drop_axes, expand_dims, full
from prim.value import Value

__all__ = ["bincount", "histogram", "mode", "unique"]


def _bin_totals(index: Tensor, weights: Value, length: int) -> Tensor:
    return index_add(full((length,), 0, weights.dtype), index, 0, weights)


@checked
def bincount(
    x: TensorLike, weights: TensorLike = None, minlength: int = 0, name: str | None = None
) -> Tensor:
    """Count how often each of 0, 1, 2, ... occurs in a vector of non-negative integers.

    With `weights`, sum the weights of the occurrences instead. The result is long enough for the
    largest element, and at least `minlength`.
    """
    index = wrap(as_value(x))
    if index.ndim != 1 or (index < 0).any():
        raise ValueError("bincount: x must be a vector with no negative element.")
    increments = full((1,), 1, int64) if weights is None else as_value(weights)
    length = int(index.max()) + 1 if len(index) else 0
    return _bin_totals(index, increments, max(length, minlength))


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
    """Count the elements in each of `bins` equal bins from `min` to `max`, both included.

    If the bounds are equal, those of the finite data are used. Elements outside them, and NaN, are
    left out. With `weight`, each element counts by its weight. With `density`, the result is scaled
    so that its integral is 1.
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
        low = finite.where(padded, math.inf).min()
        high = finite.where(padded, -math.inf).max()
    # An empty range is widened by 1 on each side.
    margin = (low == high).astype(float64)
    low = low - margin
    high = high + margin
    inside = (data >= low) & (data <= high)
    position = inside.where((data - low) * bins / (high - low), 0)
    index = position.clip(max=bins - 1).astype(int64)
    increments = 1 if weight is None else wrap(as_value(weight)).expand_as(given).flatten()
    totals = _bin_totals(index, inside.where(increments, 0).value, bins)
    if not density:
        return totals
    scale = bins / (totals.astype(float64).sum() * (high - low))
    return (totals.astype(float64) * scale).astype(as_floating(totals).dtype)


@checked
def mode(
    x: TensorLike, axis: int = -1, keepdim: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the most frequent element along `axis`, and the last position at which it occurs.

    Of equally frequent elements, the smallest is taken.
    """
    value = as_value(x)
    operand, axis = resolve_axis(value, axis)
    order = argsort(operand, axis).value
    ordered = wrap(prim.take_along_axis(prim.stop_gradient(operand), order, axis=axis))
    # Once sorted, equal elements form runs, and the longest run is the mode.
    ranks = wrap(coordinates(operand.shape, axis))
    starts_run = ordered != ordered.roll(1, axis)
    run_starts, _ = starts_run.where(ranks, 0).cummax(axis)
    end_of_longest = (ranks - run_starts).argmax(axis, keepdim=True)
    index = prim.take_along_axis(order, end_of_longest.value, axis=axis)
    element = prim.take_along_axis(operand, index, axis=axis)
    if keepdim and value.ndim:
        return wrap(element), wrap(index)
    return wrap(drop_axes(element, axis)), wrap(drop_axes(index, axis))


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
    """Return the distinct elements of the flattened `x`, in ascending order.

    Each flag adds a result in `dtype`: `return_index` the first position of each distinct element,
    `return_inverse` the place in the result of each element of `x`, and `return_counts` how often
    each distinct element occurs.
    """
    flat = wrap(resolve_axis(as_value(x), None)[0])
    length = flat.value.shape[0]
    order = argsort(flat)
    ordered = flat[order]
    ranks = wrap(prim.iota(size=length, dtype=int64))
    starts_run = (ordered != ordered.roll(1)) | (ranks == 0)
    starts = nonzero(starts_run)[:, 0]
    extras: list[Tensor] = []
    if return_index:
        extras.append(order[starts])
    if return_inverse:
        extras.append((starts_run.cumsum() - 1)[argsort(order)])
    if return_counts:
        end = expand_dims(prim.size_value(size=length, dtype=int64), 0)
        extras.append(starts.diff(append=end))
    distinct = ordered[starts]
    if not extras:
        return distinct
    return distinct, *(extra.astype(dtype) for extra in extras)
