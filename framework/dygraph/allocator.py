"""Keeps the C allocator from handing a tape's memory back to the system after every step.

A step frees its arrays all at once. By default glibc then unmaps them, and the next step takes a
page fault for every 4 KiB that it writes, which costs more than the arithmetic.
"""

import ctypes
import os
from functools import cache

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_BYTES = 1 << 30
_LARGEST_REUSED_ARRAY = 32 << 20  # The most that glibc accepts.


@cache
def keep_freed_memory() -> None:
    """Tune glibc, unless the user has done so through its environment variables."""
    if (
        "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
        or "MALLOC_TRIM_THRESHOLD_" in os.environ
    ):
        return
    if "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ()):
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if mallopt is not None and mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_ARRAY):
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
