"""Sums and extremes over axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from prim.dtypes import float16, float32, float64, is_inexact
from prim.families import reduction
from prim.families.elementwise import FLOATS, NUMBERS
from prim.primitives.logic import equal
from prim.primitives.selection import cast
from prim.shapes import Axes, is_concrete, normalise_axes
from prim.value import Value

__all__ = ["reduce_max", "reduce_min", "reduce_sum", "supremum"]

# The most terms that one float32 total takes in turn. Its rounding error grows with their number.
_LONGEST_RUN = 2048


def _sum(x: np.ndarray, *, axis: tuple[int, ...], keepdims: Any) -> np.ndarray:
    if x.dtype == float16:
        # A running float16 total stops growing at 2048.
        return _sum(x.astype(float32), axis=axis, keepdims=keepdims).astype(float16)
    if x.size > _LONGEST_RUN and is_inexact(x.dtype):
        may_be_product = x.flags.c_contiguous and 0 < len(axis) < x.ndim
        total = _sum_as_product(x, axis) if may_be_product else None
        if total is not None:
            kept = [k for k in range(x.ndim) if keepdims or k not in axis]
            return total.reshape([1 if k in axis else x.shape[k] for k in kept])
        if _terms_in_turn(x, axis) > _LONGEST_RUN:
            wide = np.promote_types(x.dtype, float64)
            wide_total = np.add.reduce(x, axis=axis, dtype=wide, keepdims=keepdims)
            return wide_total.astype(x.dtype, copy=False)
    return np.add.reduce(x, axis=axis, dtype=x.dtype, keepdims=keepdims)


def _terms_in_turn(x: np.ndarray, axis: tuple[int, ...]) -> int:
    """Count the terms that NumPy adds in turn. Only the last, contiguous axes go pairwise."""
    end = x.ndim
    while x.flags.c_contiguous and end - 1 in axis:
        end -= 1
    return math.prod(x.shape[k] for k in axis if k < end)


def _sum_of_rows(rows: np.ndarray) -> np.ndarray:
    count, width = rows.shape
    if count <= _LONGEST_RUN:
        return np.ones(count, rows.dtype) @ rows
    whole = count - count % _LONGEST_RUN
    runs = np.ones(_LONGEST_RUN, rows.dtype) @ rows[:whole].reshape(-1, _LONGEST_RUN, width)
    return _sum_of_rows(runs) + _sum_of_rows(rows[whole:])


def _sum_as_product(x: np.ndarray, axis: tuple[int, ...]) -> np.ndarray | None:
    """Sum by a product with ones, if NumPy would run one short loop for each row."""
    count = math.prod(x.shape[k] for k in axis)
    if axis[-1] == len(axis) - 1 and count < x.size:
        return _sum_of_rows(x.reshape(count, -1))
    # Longer rows keep NumPy's pairwise sum, which rounds less.
    if axis[0] == x.ndim - len(axis) and count <= 128:
        return x.reshape(-1, count) @ np.ones(count, x.dtype)
    return None


reduce_sum = reduction(
    "reduce_sum", doc="Sum over axes.", numpy=_sum, partial=None, accepts=NUMBERS
)


def _extreme_partial(x: Value, out: Value, axis: tuple[int, ...]) -> Value:
    hits = cast(equal(x, out), dtype=x.dtype)
    return hits / reduce_sum(hits, axis, keepdims=True)


reduce_max = reduction(
    "reduce_max",
    doc="Take the largest element over axes. Ties share the gradient equally.",
    numpy=np.maximum.reduce,
    partial=_extreme_partial,
    allows_empty=False,
)

reduce_min = reduction(
    "reduce_min",
    doc="Take the smallest element over axes. Ties share the gradient equally.",
    numpy=np.minimum.reduce,
    partial=_extreme_partial,
    allows_empty=False,
)

supremum = reduction(
    "supremum",
    doc="Take the largest element over axes, or -inf where there are no elements.",
    numpy=partial(np.maximum.reduce, initial=-np.inf),
    partial=_extreme_partial,
    accepts=FLOATS,
)


def largest(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    """Take the largest element over axes that may be empty, now or in a later feed."""
    return (supremum if _may_be_empty(x, axis) else reduce_max)(x, axis, keepdims)


def smallest(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    """Take the smallest element over axes that may be empty, which gives inf."""
    if _may_be_empty(x, axis):
        return -supremum(-x, axis, keepdims)
    return reduce_min(x, axis, keepdims)


def _may_be_empty(x: Value, axis: Axes) -> bool:
    sizes = [x.shape[k] for k in normalise_axes(axis, x.ndim)]
    return not is_concrete(sizes) or 0 in sizes
