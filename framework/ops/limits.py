"""The ranges of the dtypes."""

from typing import Any

import numpy as np

from prim.dtypes import as_dtype

__all__ = ["finfo", "iinfo"]


def finfo(dtype: Any) -> Any:
    """`eps`, `max`, `min`, `tiny` and `bits` of a floating dtype."""
    return np.finfo(as_dtype(dtype))


def iinfo(dtype: Any) -> Any:
    """`max`, `min` and `bits` of an integer dtype."""
    return np.iinfo(as_dtype(dtype))
