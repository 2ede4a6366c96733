"""Sums and extremes over axes."""

import numpy as np

from prim.dtypes import float16, float32
from prim.families import reduction
from prim.families.elementwise import NUMBERS
from prim.operand import Value
from prim.primitives.logic import equal
from prim.primitives.selection import cast

__all__ = ["reduce_max", "reduce_min", "reduce_sum"]


def _sum(x: np.ndarray, *, axis: tuple[int, ...], keepdims: bool) -> np.ndarray:
    if x.dtype == float16:
        # A running float16 total stops growing at 2048.
        return np.add.reduce(x, axis, float32, keepdims=keepdims).astype(float16)
    return np.add.reduce(x, axis, x.dtype, keepdims=keepdims)


reduce_sum = reduction("reduce_sum", doc="Sum over axes.", numpy=_sum, slope=None, accepts=NUMBERS)


def _share_of_extreme(x: Value, out: Value, axis: tuple[int, ...]) -> Value:
    hits = cast(equal(x, out), dtype=x.dtype)
    return hits / reduce_sum(hits, axis, keepdims=True)


reduce_max = reduction(
    "reduce_max",
    doc="Largest element over axes. Ties share the gradient equally.",
    numpy=np.maximum.reduce,
    slope=_share_of_extreme,
    allows_empty=False,
)

reduce_min = reduction(
    "reduce_min",
    doc="Smallest element over axes. Ties share the gradient equally.",
    numpy=np.minimum.reduce,
    slope=_share_of_extreme,
    allows_empty=False,
)
