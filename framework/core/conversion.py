"""Converts what users pass to the arrays that engines hold."""

from typing import Any

import numpy as np

from framework.core.device_array import DeviceArray, download, upload
from prim.casting import convert
from prim.dtypes import (
    DType,
    as_dtype,
    complex128,
    complex_dtype,
    float32,
    float64,
    int64,
    is_inexact,
)
from prim.errors import DTypeError
from prim.layout import astype
from prim.operand import LITERALS
from prim.shapes import check_rank

_SEQUENCES = (list, tuple)  # Built once: a union would be made anew for each item.
_default_dtype = float32


def get_default_dtype() -> str:
    """Return the name of the dtype that Python floats and factories give."""
    return _default_dtype.name


def set_default_dtype(d: Any) -> None:
    """Choose the dtype that Python floats and factories give, for the whole process."""
    global _default_dtype
    dtype = as_dtype(d)
    if dtype.kind != "f":
        raise DTypeError(f"set_default_dtype: the default must be a floating dtype, not {dtype}.")
    _default_dtype = dtype


def dtype_or_default(dtype: Any = None) -> DType:
    """Resolve a dtype argument, for which None means the default dtype."""
    return _default_dtype if dtype is None else as_dtype(dtype)


def as_unmasked_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Do as `np.asarray`, but refuse a masked array, whose mask that would drop."""
    array = np.asarray(data, dtype)
    if array is not data and type(data) not in LITERALS:
        refuse_masked(data)
    return array


def refuse_masked(data: Any) -> None:
    """Raise if `data` is a masked array, or a nested list that holds one."""
    if isinstance(data, _SEQUENCES):
        if not LITERALS.issuperset(map(type, data)):
            for item in data:
                refuse_masked(item)
    # Only subclasses are asked, because the first use of `np.ma` imports it.
    elif isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.isMA(data):
        raise DTypeError(
            "A tensor has no mask, so it cannot take a masked array. "
            "Pass array.filled(value), or array.compressed() for the unmasked elements."
        )


def to_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Make a row-major copy of `data`. Arrays keep their dtype; Python floats take the default.

    Unsigned integers of more than 8 bits, which tensors lack, become int64.
    """
    array = as_unmasked_array(data)
    if array.dtype.kind not in "biufc":
        raise DTypeError(
            f"A tensor cannot be made from this {type(data).__name__}: "
            f"it holds {array.dtype} items."
        )
    check_rank(array.ndim)
    if dtype is None:
        array, dtype = _with_natural_dtype(data, array)
    dtype = as_dtype(dtype)
    if dtype == array.dtype:
        return np.array(array, dtype, order="C")
    refuse_losing_imaginary(array.dtype, dtype)
    if not is_inexact(dtype) and is_inexact(array.dtype):
        array = convert(array, dtype)
    with np.errstate(over="ignore"):
        return np.array(array, dtype, order="C")


def refuse_losing_imaginary(source: DType, target: DType) -> None:
    """Raise if a conversion that the user did not write as a cast would drop imaginary parts."""
    if source.kind == "c" and target.kind != "c":
        raise DTypeError(f"{target} cannot hold {source} values. Take their real() or abs() first.")


def _with_natural_dtype(data: Any, array: np.ndarray) -> tuple[np.ndarray, DType]:
    """Return NumPy's `array` of `data`, or a more exact one, and the dtype that a tensor takes."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        if array.size and array.max() > np.iinfo(int64).max:
            raise DTypeError(f"{array.max()} is too large for int64, the widest integer dtype.")
        return array, int64
    if type(data) is float:
        return array, _default_dtype
    if array.dtype == complex128 and (type(data) is complex or isinstance(data, _SEQUENCES)):
        return array, complex_dtype(_default_dtype)
    if isinstance(data, _SEQUENCES) and array.dtype == float64:
        # NumPy makes floats of a list that mixes uint64 with signed integers.
        if array.size and _all_integers(data) and abs(array).max() < 2**63:
            return np.array(data, object), int64
        return array, _default_dtype
    return array, array.dtype


def _all_integers(data: Any) -> bool:
    if isinstance(data, _SEQUENCES):
        return all(map(_all_integers, data))
    return isinstance(data, int | np.integer)


def to_declared_array(data: Any, dtype: DType, what: str) -> Any:
    """Convert `data` to the dtype declared for it, without a copy if it has that already.

    Rounding to a floating dtype is allowed, and any other loss is refused. `what` names the data in
    the error. An array on a GPU stays there.
    """
    if type(data) is DeviceArray:
        if data.dtype == dtype or (is_inexact(dtype) and data.dtype.kind != "c"):
            return astype(data, dtype)
        return upload(to_declared_array(download(data), dtype, what), data.place)
    array = as_unmasked_array(data)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf" or array.dtype.kind == dtype.kind:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if is_inexact(dtype) or not array.size:
            return converted
        if array.dtype.kind != "f" and np.array_equal(converted, array):
            return converted
    raise DTypeError(
        f"{what} is declared {dtype} but was given {array.dtype} values, which it cannot hold."
    )


def snapshot(value: Any) -> Any:
    """Copy an array or a list that its owner may refill. Return anything else as it is."""
    if isinstance(value, np.ndarray):
        refuse_masked(value)
        return np.array(value)
    return list(map(snapshot, value)) if type(value) is list else value
