"""Memory for intermediate values: placed by liveness when a plan is made, and reused between calls."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from framework.compiler.cpu.loops.views import Buffer
from prim.dtypes import uint8

CACHE_LINE = 64
_ALWAYS_KEPT_BYTES = 32 * 1024 * 1024

_spare_scratch: list[np.ndarray] = []


def place(uses: Sequence[Sequence[Buffer]]) -> int:
    """Give a start in scratch to the buffers that each step uses, and return the bytes needed."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    free: defaultdict[int, list[int]] = defaultdict(list)
    placed, end = set(), 0
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in placed:
                placed.add(buffer)
                size = size_class(buffer.nbytes)
                # The room freed last is the likeliest to be in cache.
                buffer.start, end = (free[size].pop(), end) if free[size] else (end, end + size)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == step:
                free[size_class(buffer.nbytes)].append(buffer.start)
    return end


def size_class(nbytes: int) -> int:
    """One of four sizes in each doubling, so that similar buffers can take one another's room."""
    unit = max(CACHE_LINE, 1 << max(nbytes.bit_length() - 3, 0))
    # Streams a multiple of 4 KiB apart would compete for the same cache sets.
    return -(-nbytes // unit) * unit + (5 * CACHE_LINE if nbytes >= 4096 else 0)


def aligned_bytes(nbytes: int) -> np.ndarray:
    block = np.empty(nbytes + CACHE_LINE, uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + nbytes]


def borrow_scratch(nbytes: int) -> np.ndarray:
    """A block for one call. All plans share the spare ones, so there are as many as calls have overlapped."""
    try:
        block = _spare_scratch.pop()
    except IndexError:
        return aligned_bytes(nbytes)
    return block if block.size >= nbytes else aligned_bytes(nbytes)


def return_scratch(block: np.ndarray) -> None:
    _spare_scratch.append(block)


def release_scratch_with(owner: object, nbytes: int) -> None:
    """See that a large block does not outlive the plan that made it grow."""
    if nbytes > _ALWAYS_KEPT_BYTES:
        weakref.finalize(owner, _spare_scratch.clear)
