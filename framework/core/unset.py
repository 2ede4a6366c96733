"""What a parameter holds until its startup Program has run."""

import numpy as np

from prim.dtypes import DType

# All bits set is NaN in every floating dtype, so a use that the Executor misses still shows.
_FILLER = b"\xff" * 8


def unset_array(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Make a placeholder that takes no memory."""
    return np.ndarray(shape, dtype, _FILLER, strides=(0,) * len(shape))


def is_unset(array: object) -> bool:
    """Tell whether `array` came from `unset_array`."""
    return getattr(array, "base", None) is _FILLER
