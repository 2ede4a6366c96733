"""Memory for intermediate values: planned by liveness when compiling, and reused between calls."""

import weakref
from collections.abc import Sequence

import numpy as np

from framework.compiler.cpu.calling_convention import Launch
from framework.compiler.fusion.liveness import Footprint, plan_scratch
from framework.compiler.fusion.views import SCRATCH_SLOT
from framework.compiler.resizing import computed
from prim.dtypes import uint8

CACHE_LINE = 64
_ALWAYS_KEPT_BYTES = 32 * 1024 * 1024

_spare_scratch: list[np.ndarray] = []


def place_buffers(launches: Sequence[Launch]) -> int:
    """Give a start to each of the launches' buffers that is in scratch. Returns the bytes used."""
    uses = [
        [view.buffer for view in launch.views if view.buffer.slot == SCRATCH_SLOT]
        for launch in launches
    ]
    starts, size = plan_scratch(uses, lambda buffer: Footprint(computed(size_class, buffer.nbytes)))
    for buffer, start in starts.items():
        buffer.start = start
    return size


def size_class(nbytes: int) -> int:
    """Round up to one of four sizes in each doubling, so that similar buffers can share room."""
    unit = max(CACHE_LINE, 1 << max(nbytes.bit_length() - 3, 0))
    # Streams a multiple of 4 KiB apart would compete for the same cache sets.
    stagger = 5 * CACHE_LINE if nbytes >= 4096 else 0
    return -(-nbytes // unit) * unit + stagger


def whole_lines(nbytes: int) -> int:
    """Round up to whole cache lines."""
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


def borrow_scratch(nbytes: int) -> np.ndarray:
    """Take a block for one call.

    All executables share the spare blocks, so there are only as many as calls have overlapped.
    """
    try:
        block = _spare_scratch.pop()
    except IndexError:
        return _aligned_block(nbytes)
    return block if block.size >= nbytes else _aligned_block(nbytes)


def return_scratch(block: np.ndarray) -> None:
    _spare_scratch.append(block)


def release_scratch_with(owner: object, nbytes: int) -> None:
    """See that a large block does not outlive the executable that made it grow."""
    if nbytes > _ALWAYS_KEPT_BYTES:
        weakref.finalize(owner, _spare_scratch.clear)


def _aligned_block(nbytes: int) -> np.ndarray:
    block = np.empty(nbytes + CACHE_LINE, uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + nbytes]
