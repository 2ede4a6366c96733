"""The ranges of the dtypes."""

from typing import Any

import numpy as np

from prim.dtypes import as_dtype

__all__ = ["finfo", "iinfo"]


def finfo(dtype: Any) -> Any:
    """Return the limits of a floating dtype: its `eps`, `max`, `min`, `tiny` and `bits`."""
    return np.finfo(as_dtype(dtype))


def iinfo(dtype: Any) -> Any:
    """Return the limits of an integer dtype: its `max`, `min` and `bits`."""
    return np.iinfo(as_dtype(dtype))
