"""Functions that count how often values occur."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.conversion import dtype_or_default
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    TensorLike,
    as_floating,
    as_real_valued,
    as_value,
    resolve_axis,
    value_like,
)
from framework.ops.checking import checked
from framework.ops.gathering import index_add
from framework.ops.padding import pad
from framework.ops.searching import argsort, nonzero, searchsorted
from framework.ops.shaping import meshgrid
from framework.ops.sizes import is_sequence
from prim.composites.lookups import coordinates
from prim.dtypes import float64, int64
from prim.errors import ShapeError
from prim.layout import drop_axes, expand_dims, full, move_axis
from prim.value import Value

__all__ = [
    "bincount",
    "histogram",
    "histogram_bin_edges",
    "histogramdd",
    "mode",
    "unique",
    "unique_consecutive",
]


def _bin_totals(index: Tensor, weights: Value, length: int) -> Tensor:
    return index_add(full((length,), 0, weights.dtype), index, 0, weights)


def _finite_range(data: Tensor) -> tuple[Tensor, Tensor]:
    # A NaN is added so that empty data have extremes too.
    padded = pad(data, [0, 1], value=math.nan)
    finite = padded.isfinite()
    return finite.where(padded, math.inf).min(), finite.where(padded, -math.inf).max()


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
    given = wrap(as_real_valued(input))
    data = given.detach().flatten().astype(float64)
    low, high = (wrap(value_like(bound, data.value)) for bound in (min, max))
    if min == max:
        low, high = _finite_range(data)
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


def _even_edges(data: Tensor, bins: int, bounds: Sequence[float] | None) -> Tensor:
    """Make the edges of equal bins between two bounds, by default those of a vector of `data`."""
    if operator.index(bins) < 1 or (bounds is not None and not bounds[0] <= bounds[1]):
        raise ValueError(
            f"A histogram needs at least 1 bin and ascending bounds, but has {bins} and {bounds}."
        )
    wide = data.detach().astype(float64)
    if bounds is None:
        low, high = _finite_range(wide)
    else:
        low, high = (wrap(value_like(bound, wide.value)) for bound in bounds)
    margin = (low == high).astype(float64) / 2
    fractions = wrap(as_value(np.linspace(0, 1, bins + 1)))
    # The last edge is set apart so that rounding cannot leave the largest element out.
    return (fractions < 1).where((low - margin).lerp(high + margin, fractions), high + margin)


@checked
def histogram_bin_edges(
    input: TensorLike, bins: int = 100, min: float = 0.0, max: float = 0.0, name: str | None = None
) -> Tensor:
    """Return the `bins + 1` edges of equal bins from `min` to `max`.

    If both are 0, the bounds are those of the finite data. An empty range is widened by 1 in all.
    """
    bounds = None if min == max == 0 else (min, max)
    return _even_edges(wrap(as_real_valued(input)).flatten(), bins, bounds).astype(
        dtype_or_default()
    )


@checked
def histogramdd(
    x: TensorLike,
    bins: Any = 10,
    ranges: Sequence[float] | None = None,
    density: bool = False,
    weights: TensorLike = None,
    name: str | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Count points, whose coordinates lie along the last axis. Return the counts and the edges.

    `bins` is a number of equal bins, or for each coordinate such a number or a vector of edges.
    `ranges` lists the lower and the upper bound of each coordinate in turn, by default those of the
    data. `weights` and `density` act as in `histogram`.
    """
    points = wrap(as_floating(x))
    if points.ndim < 2:
        raise ShapeError("the points must be the rows of a matrix, or of several")
    columns = points.flatten(0, -2).unbind(1)
    bins = list(bins) if is_sequence(bins) else [bins] * len(columns)
    if len(bins) != len(columns) or (ranges is not None and len(ranges) != 2 * len(columns)):
        raise ShapeError("each coordinate needs one entry in bins, and two in ranges")
    increments = wrap(value_like(1 if weights is None else weights, points.value))
    increments = increments.expand(points.shape[:-1]).flatten()
    index: Any = 0
    all_edges = []
    for k, (column, spec) in enumerate(zip(columns, bins, strict=True)):
        if not is_sequence(spec):
            spec = _even_edges(column, spec, None if ranges is None else ranges[2 * k : 2 * k + 2])
        edges = wrap(value_like(spec, points.value))
        count = len(edges) - 1
        increments = ((column >= edges[0]) & (column <= edges[-1])).where(increments, 0)
        index = index * count + (searchsorted(edges, column, right=True) - 1).clip(0, count - 1)
        all_edges.append(edges)
    shape = [len(edges) - 1 for edges in all_edges]
    # In float64, because a narrower count stops growing.
    totals = _bin_totals(index, increments.astype(float64).value, math.prod(shape)).reshape(shape)
    if density:
        volumes = math.prod(meshgrid([edges.diff() for edges in all_edges]))
        totals = totals / totals.sum() / volumes
    return totals.astype(points.dtype), all_edges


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


def _as_items(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` with the elements or slices that are compared along axis 0, and their own axis."""
    value, axis = resolve_axis(as_value(x), axis)
    return wrap(move_axis(value, axis, 0)), axis


def _runs(items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the runs of equal neighbours. Return their starts, each item's run and their sizes."""
    length = items.value.shape[0]
    differs = items != items.roll(1, 0)
    if items.ndim > 1:
        differs = differs.any(list(range(1, items.ndim)))
    starts_run = differs | (wrap(prim.iota(size=length, dtype=int64)) == 0)
    starts = nonzero(starts_run)[:, 0]
    end = expand_dims(prim.size_value(size=length, dtype=int64), 0)
    return starts, starts_run.cumsum() - 1, starts.diff(append=end)


def _lexicographic_order(items: Tensor) -> Tensor:
    if items.ndim == 1:
        return argsort(items)
    order = wrap(prim.iota(size=items.value.shape[0], dtype=int64))
    # Each sort is stable, so the first column decides last.
    for column in reversed(items.flatten(1).unbind(1)):
        order = order[argsort(column[order])]
    return order


def _with_extras(distinct: Tensor, axis: int, extras: list[Tensor], dtype: Any) -> Any:
    distinct = wrap(move_axis(distinct.value, 0, axis))
    return (distinct, *(extra.astype(dtype) for extra in extras)) if extras else distinct


@checked
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: Any = "int64",
    sorted: bool = True,
    name: str | None = None,
) -> Any:
    """Return the distinct slices along `axis`, by default the distinct elements.

    They are in ascending order, whatever `sorted` is. Each flag adds a result in `dtype`:
    `return_index` the first position of each, `return_inverse` the place in the result of each one
    of `x`, and `return_counts` how often each occurs.
    """
    items, axis = _as_items(x, axis)
    order = _lexicographic_order(items)
    starts, runs, counts = _runs(items[order])
    firsts = order[starts]
    extras = [firsts] if return_index else []
    if return_inverse:
        extras.append(runs[argsort(order)])
    if return_counts:
        extras.append(counts)
    return _with_extras(items[firsts], axis, extras, dtype)


@checked
def unique_consecutive(
    x: TensorLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: Any = "int64",
    name: str | None = None,
) -> Any:
    """Keep the first of each run of equal elements, or of equal slices along `axis`.

    The flags add results as those of `unique` do.
    """
    items, axis = _as_items(x, axis)
    starts, runs, counts = _runs(items)
    extras = list(itertools.compress([runs, counts], [return_inverse, return_counts]))
    return _with_extras(items[starts], axis, extras, dtype)
