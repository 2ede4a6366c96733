"""Sums and extremes over axes."""

import math
from typing import Any

import numpy as np

from prim.dtypes import float16, float32
from prim.families import reduction
from prim.families.elementwise import NUMBERS
from prim.operand import Value
from prim.primitives.logic import equal
from prim.primitives.selection import cast

__all__ = ["reduce_max", "reduce_min", "reduce_sum"]


def _sum(x: np.ndarray, *, axis: tuple[int, ...], keepdims: Any) -> np.ndarray:
    if x.dtype == float16:
        # A running float16 total stops growing at 2048.
        return np.add.reduce(x, axis=axis, dtype=float32, keepdims=keepdims).astype(float16)
    if x.size > 2048 and x.dtype.kind == "f" and x.flags.c_contiguous and 0 < len(axis) < x.ndim:
        total = _sum_as_product(x, axis)
        if total is not None:
            return total.reshape([1 if k in axis else n for k, n in enumerate(x.shape) if keepdims or k not in axis])
    return np.add.reduce(x, axis=axis, dtype=x.dtype, keepdims=keepdims)


def _sum_as_product(x: np.ndarray, axis: tuple[int, ...]) -> np.ndarray | None:
    """The sum as a product with ones, where NumPy would run one short loop for each row."""
    count = math.prod(x.shape[k] for k in axis)
    if axis[-1] == len(axis) - 1 and count < x.size:
        return np.ones(count, x.dtype) @ x.reshape(count, -1)
    # Longer rows keep NumPy's pairwise sum, which rounds less.
    if axis[0] == x.ndim - len(axis) and count <= 128:
        return x.reshape(-1, count) @ np.ones(count, x.dtype)
    return None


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
