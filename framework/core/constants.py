"""Lets graphs share their large constants. Each trace copies the arrays that it captures."""

import weakref
import zlib
from collections.abc import Hashable

import numpy as np

_SHARED_FROM_BYTES = 2**16

_by_checksum: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def interned(array: np.ndarray) -> np.ndarray:
    """Return an array in use that has the same bits, or else this one, which must never change."""
    if array.nbytes < _SHARED_FROM_BYTES or not array.flags.forc:
        return array
    bits = _bits(array)
    key = (array.dtype, array.shape, array.strides, zlib.crc32(bits.data))
    known = _by_checksum.setdefault(key, array)
    return known if known is array or np.array_equal(_bits(known), bits) else array


def _bits(array: np.ndarray) -> np.ndarray:
    return array.ravel("K").view(f"u{array.itemsize}")
