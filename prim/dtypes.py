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

SUPPORTED = (bool_, uint8, int8, int16, int32, int64, float16, float32, float64)
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}

# Hot paths test `dtype.kind in INEXACT_KINDS`, which is `is_inexact` without the call.
INEXACT_KINDS = frozenset("f")


def is_inexact(dtype: DType) -> bool:
    """Tell whether values of this dtype can carry a gradient."""
    return dtype.kind in INEXACT_KINDS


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
        if dtype.kind == "c":
            raise DTypeError(
                f"{dtype} is not supported: keep real and imaginary parts in two tensors."
            )
    raise DTypeError(
        f"{spec!r} is not a supported dtype; choose from {', '.join(map(str, SUPPORTED))}."
    )
