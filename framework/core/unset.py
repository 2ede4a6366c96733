"""What a parameter holds until its startup Program has run."""

import numpy as np

from prim.dtypes import DType

# All bits set is NaN in every floating dtype, so a use that slips past the Executor's check still shows.
_FILLER = b"\xff" * 8


def unset_array(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """A placeholder that takes no memory."""
    return np.ndarray(shape, dtype, _FILLER, strides=(0,) * len(shape))


def is_unset(array: object) -> bool:
    """Whether this is such a placeholder."""
    return getattr(array, "base", None) is _FILLER
