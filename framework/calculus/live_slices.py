"""Carries a mask from an op's results to its operands, along the axes that its axis map follows."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import prim
from prim.axis_maps import AxisMap, Followed
from prim.dtypes import bool_, float32, int64
from prim.layout import astype, broadcast, reshaped
from prim.op import Flags
from prim.shapes import Shape
from prim.value import Value


class LiveSlices:
    """Which slices of one application of an op feed a live element of a result.

    `live` has the rank of one of the results, and `axes` says what each of its axes follows. An
    axis counts only if the mask varies along it and all the results have it. The others are None.
    """

    def __init__(self, axis_maps: Sequence[AxisMap], masks: Sequence[Value | None]) -> None:
        """Take an axis map for each result, and a mask of its rank, or None if it is unused."""
        self.axis_maps = axis_maps
        pairs = zip(axis_maps, masks, strict=True)
        used = [(axis_map, mask) for axis_map, mask in pairs if mask is not None]

        def counts(followed: Followed) -> bool:
            return (
                bool(_operands_of(followed))
                and all(followed in axis_map for axis_map in axis_maps)
                and any(mask.shape[axis_map.index(followed)] != 1 for axis_map, mask in used)
            )

        # The highest rank is the likeliest to be the operands' too, which saves reshaping.
        widest = max((axis_map for axis_map, _ in used), key=len)
        self.axes = [followed if counts(followed) else None for followed in widest]
        self.live: Value = reduce(operator.or_, [self._on_axes(*pair) for pair in used])

    def _on_axes(self, axis_map: AxisMap, mask: Value) -> Value:
        places = [self.axes.index(entry) if entry in self.axes else None for entry in axis_map]
        return _rearranged(mask, places, len(self.axes))

    def is_shared(self, k: int) -> bool:
        """Tell whether slices that the mask tells apart use the same elements of operand `k`."""
        return any(followed and followed[k] is None for followed in self.axes)

    def of_operand(self, k: int, shape: Shape) -> Value:
        """Return the mask of operand `k`, which has that shape."""
        return _laid_over(self.live, self._places_in_operand(k), shape)

    def of_result(self, index: int) -> Value:
        """Return the mask of one result's slices."""
        return _rearranged(self.live, self._places_in_result(index), len(self.axis_maps[index]))

    def _places_in_operand(self, k: int) -> list[int | None]:
        return [followed[k] if followed else None for followed in self.axes]

    def _places_in_result(self, index: int) -> list[int | None]:
        axis_map = self.axis_maps[index]
        return [axis_map.index(followed) if followed else None for followed in self.axes]

    def replace_dead(
        self, operands: Sequence[Value], results: Sequence[Value], wanted: Flags
    ) -> tuple[list[Value], list[Value]]:
        """Put a copy of a live slice in place of each dead one, in the operands and the results.

        A rule sums over the slices for the gradient of an operand that they share, so no mask
        could remove a NaN afterwards. A copy is a point at which the op holds and is finite, and
        its cotangent is zero. Along an axis that every wanted operand follows, nothing is done.
        """
        values = [*operands, *results]
        places = [self._places_in_operand(k) for k in range(len(operands))]
        places += [self._places_in_result(index) for index in range(len(results))]
        followers = {a: _operands_of(followed) for a, followed in enumerate(self.axes) if followed}
        wanted_operands = {k for k, is_wanted in enumerate(wanted) if is_wanted}
        live = self.live
        # Inner axes first: those that the fewest operands follow.
        for axis in sorted(followers, key=lambda axis: len(followers[axis])):
            if wanted_operands <= followers[axis]:
                continue
            # An operand can differ along another axis only if it follows that one too.
            coarse = [a for a, others in followers.items() if not followers[axis] <= others]
            kept, first = _kept_and_first(any_along(live, coarse), axis)
            for k, value in enumerate(values):
                place = places[k][axis]
                if place is not None:
                    values[k] = _with_copies(
                        value,
                        _laid_over(kept, places[k], value.shape),
                        _laid_over(first, places[k], value.shape),
                        place,
                    )
            live = any_along(live, [axis])
        return values[: len(operands)], values[len(operands) :]


def any_along(mask: Value, axes: Iterable[int]) -> Value:
    """Tell whether any element along `axes` is true. The axes stay, with size 1."""
    axes = [axis for axis in axes if mask.shape[axis] != 1]
    if not axes:
        return mask
    return prim.reduce_sum(astype(mask, float32), axes, keepdims=True) > 0


def _operands_of(followed: Followed) -> set[int]:
    return {k for k, axis in enumerate(followed) if axis is not None}


def _kept_and_first(live: Value, axis: int) -> tuple[Value, Value]:
    """Mark the slices to keep, which are all of them if none is live, and the first of those."""
    kept = live | ~any_along(live, [axis])
    return kept, kept & prim.equal(prim.cumsum(astype(kept, int64), axis=axis), 1)


def _with_copies(value: Value, kept: Value, first: Value, axis: int) -> Value:
    # A copy's cotangent is zero at every order, so it needs no gradient.
    number = astype(value, int64) if value.dtype == bool_ else prim.stop_gradient(value)
    # A sum and not a look-up, which would fail on an axis that is fed empty.
    copy = prim.reduce_sum(prim.select(first, number, 0), axis, keepdims=True)
    return prim.where(kept, value, astype(copy, value.dtype))


def _laid_over(mask: Value, places: Sequence[int | None], shape: Shape) -> Value:
    """Rearrange a mask to broadcast against `shape`, whose symbolic sizes may be other symbols."""
    mask = _rearranged(mask, places, len(shape))
    sizes = [1 if own == 1 else size for own, size in zip(mask.shape, shape, strict=True)]
    return broadcast(mask, sizes)


def _rearranged(mask: Value, places: Sequence[int | None], ndim: int) -> Value:
    """Move each axis of a mask to its place among `ndim` axes, or reduce it if it has none."""
    mask = any_along(mask, [axis for axis, place in enumerate(places) if place is None])
    sources = {place: axis for axis, place in enumerate(places) if place is not None}
    shape = [mask.shape[sources[place]] if place in sources else 1 for place in range(ndim)]
    order = [sources[place] for place in sorted(sources)]
    if order != sorted(order):
        reduced = [axis for axis, place in enumerate(places) if place is None]
        mask = prim.transpose(mask, perm=(*order, *reduced))
    return reshaped(mask, shape)
