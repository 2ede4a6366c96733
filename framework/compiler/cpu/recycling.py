"""Large result arrays, in memory that earlier results have finished with.

The C allocator gives freed blocks of this size back to the system, and faulting their pages in
again on every step can cost more than the kernel that fills them.
"""

import math
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from framework.compiler.cpu.scratch import CACHE_LINE, size_class
from prim.dtypes import DType, uint8

SMALLEST_BYTES = 32 * 1024
# The most that is held, in use or spare. Beyond it, arrays come from NumPy as usual.
CAPACITY_BYTES = 128 * 1024 * 1024


class _Block(NamedTuple):
    # Not an array: NumPy would make that every view's base, and the lent array could die first.
    memory: bytearray
    start: int


class Recycler:
    """Lends blocks as arrays. A block comes back when its array and all views of it are gone."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], _Block]] = {}
        self._dead: list[weakref.ref[np.ndarray]] = []
        self._spare: defaultdict[int, list[_Block]] = defaultdict(list)
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        """Make an array as `np.empty` does."""
        # After a fork, or in a signal handler, waiting for a held lock would never end.
        if self._lock.locked():
            return np.empty(shape, dtype)
        with self._lock:
            block = self._take(size_class(math.prod(shape) * dtype.itemsize) + CACHE_LINE)
            if block is None:
                return np.empty(shape, dtype)
            array = np.ndarray(shape, dtype, block.memory, block.start)
            # The callback is not Python code, in which a KeyboardInterrupt would be swallowed.
            reference = weakref.ref(array, self._dead.append)
            self._lent[id(reference)] = (reference, block)
            return array

    def _take(self, size: int) -> _Block | None:
        while self._dead:
            _, block = self._lent.pop(id(self._dead.pop()))
            self._spare[len(block.memory)].append(block)
        if spare := self._spare[size]:
            return spare.pop()
        if size > CAPACITY_BYTES:
            return None
        if self.held_bytes + size > CAPACITY_BYTES:
            self.held_bytes -= sum(nbytes * len(blocks) for nbytes, blocks in self._spare.items())
            self._spare.clear()
            if self.held_bytes + size > CAPACITY_BYTES:
                return None
        memory = bytearray(size)
        self.held_bytes += size
        return _Block(memory, -np.frombuffer(memory, uint8).ctypes.data % CACHE_LINE)


RECYCLER = Recycler()
