"""The element types. They are NumPy's own dtype objects."""

from typing import Any, TypeAlias

import numpy as np

from prim.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

REAL = (bool_, uint8, int8, int16, int32, int64, float16, float32, float64)
SUPPORTED = (*REAL, complex64, complex128)
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}

# Hot paths test `dtype.kind in INEXACT_KINDS`, which is `is_inexact` without the call.
INEXACT_KINDS = frozenset("fc")


def is_inexact(dtype: DType) -> bool:
    """Tell whether values of this dtype can carry a gradient."""
    return dtype.kind in INEXACT_KINDS


def is_complex(x: Any) -> bool:
    """Tell whether a value, or a `Type`, has a complex dtype. A Python number has no dtype."""
    return getattr(x, "dtype", bool_).kind == "c"


def real_dtype(dtype: DType) -> DType:
    """Return the dtype of each part of a complex dtype, and any other as it is."""
    if dtype.kind != "c":
        return dtype
    return float32 if dtype == complex64 else float64


def complex_dtype(dtype: DType) -> DType:
    """Return the narrowest complex dtype that holds a floating or complex one."""
    return complex128 if dtype in (float64, complex128) else complex64


def in_every_part(number: float, dtype: DType) -> np.ndarray:
    """Make a 0-d array of `number`. If it is complex, that is its imaginary part too."""
    return np.asarray(complex(number, number) if dtype.kind == "c" else number, dtype)


def as_dtype(spec: Any) -> DType:
    """Return the supported dtype for a name, a NumPy type or a dtype, in native byte order."""
    try:
        dtype = np.dtype(spec)
    except TypeError:
        dtype = None
    if dtype is not None and spec is not None:
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        if (canonical := _CANONICAL.get(native)) is not None:
            return canonical
    raise DTypeError(
        f"{spec!r} is not a supported dtype; choose from {', '.join(map(str, SUPPORTED))}."
    )
