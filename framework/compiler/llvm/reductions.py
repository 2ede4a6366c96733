"""The running totals of sums, maxima and minima."""

import math

import numpy as np

from framework.compiler.fusion.nest import COMBINERS
from framework.compiler.llvm.builder import Builder, Register
from framework.compiler.llvm.lowering import LOWERINGS, cast
from prim.dtypes import DType, bool_, float16, float32, float64


def total_dtype(reduction: str, dtype: DType) -> DType:
    """Return the dtype in which a reduction keeps its total."""
    # Summing in float64 costs little, and then the order hardly matters.
    if reduction == "reduce_sum" and dtype.kind == "f":
        return float64
    return float32 if dtype == float16 else dtype


def first_total(b: Builder, reduction: str, dtype: DType, lanes: int = 1) -> Register:
    """Return the value from which a reduction starts."""
    lowest, highest = _value_range(dtype)
    start = {"reduce_sum": 0, "reduce_min": highest, "reduce_max": lowest}[reduction]
    return b.constant(start, total_dtype(reduction, dtype), lanes)


def combine(reduction: str, total: Register, x: Register) -> Register:
    """Take one more term into a total."""
    return LOWERINGS[COMBINERS[reduction]].emit(total, cast(x, dtype=total.dtype))


def _value_range(dtype: DType) -> tuple[float, float]:
    if dtype == bool_:
        return False, True
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -math.inf, math.inf
