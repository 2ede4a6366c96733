"""Converts what users pass to the arrays that engines hold."""

from typing import Any

import numpy as np

from prim.casting import convert
from prim.dtypes import DType, as_dtype, float32
from prim.errors import DTypeError
from prim.shapes import check_rank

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


def to_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Make a row-major copy of `data`. Arrays keep their dtype; Python floats take the default."""
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        found = f"it holds {array.dtype} items"
        if array.dtype.kind == "c":
            found = "complex numbers are not supported"
        raise DTypeError(f"A tensor cannot be made from this {type(data).__name__}: {found}.")
    check_rank(array.ndim)
    if dtype is None:
        untyped = isinstance(data, list | tuple) or type(data) is float
        dtype = _default_dtype if untyped and array.dtype == np.float64 else array.dtype
    dtype = as_dtype(dtype)
    if dtype.kind != "f" and array.dtype.kind == "f":
        array = convert(array, dtype)
    with np.errstate(over="ignore"):
        return np.array(array, dtype, order="C")


def to_declared_array(data: Any, dtype: DType, what: str) -> np.ndarray:
    """Convert `data` to the dtype declared for it, without a copy if it has that already.

    Rounding to a floating dtype is allowed, and any other loss is refused. `what` names the data in
    the error.
    """
    array = np.asarray(data)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind == "f" or not array.size:
            return converted
        if array.dtype.kind != "f" and np.array_equal(converted, array):
            return converted
    raise DTypeError(
        f"{what} is declared {dtype} but was given {array.dtype} values, which it cannot hold."
    )
