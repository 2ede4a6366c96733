"""Converts an array to another dtype, with one result on every processor.

C does not define the cast of a float that an integer cannot hold. On AArch64, NumPy's result even
depends on the position in the array. So x86's results are the rule, here and in generated code.
"""

import platform

import numpy as np

from prim.dtypes import DType, int32, int64

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def convert(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Return `x` in `dtype`, without a copy if it has that already."""
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if _IS_X86 or x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype, copy=False)
    return truncate(x, dtype)


def truncate(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Round floats toward zero, to an integer dtype.

    They go to int64 if that is asked for, and otherwise to int32, whose low bits a narrower dtype
    keeps. NaN, and whatever is out of range at the first step, becomes its lowest integer.
    """
    wide = int64 if dtype == int64 else int32
    # A float32, since float16 cannot hold it.
    lowest = np.float32(np.iinfo(wide).min)
    return np.where(np.abs(x) < -lowest, x, lowest).astype(wide).astype(dtype, copy=False)
