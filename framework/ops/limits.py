"""The ranges of the dtypes."""

from typing import Any

import numpy as np

from prim.dtypes import as_dtype

__all__ = ["finfo", "iinfo"]


class _FloatLimits:
    """NumPy's `finfo` with Python's floats, whose arithmetic is not rounded to the dtype."""

    def __init__(self, dtype: Any) -> None:
        limits = np.finfo(dtype)
        for name in dir(limits):
            if not name.startswith("_"):
                limit = getattr(limits, name)
                setattr(self, name, float(limit) if isinstance(limit, np.floating) else limit)
        self._text = repr(limits)

    def __repr__(self) -> str:
        return self._text


def finfo(dtype: Any) -> Any:
    """Return the limits of a floating dtype: its `eps`, `max`, `min`, `tiny` and `bits`."""
    return _FloatLimits(as_dtype(dtype))


def iinfo(dtype: Any) -> Any:
    """Return the limits of an integer dtype: its `max`, `min` and `bits`."""
    return np.iinfo(as_dtype(dtype))
