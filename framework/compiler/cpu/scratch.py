"""Memory for intermediate values: planned by liveness when compiling, and reused between calls."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from framework.compiler.cpu.calling_convention import Launch
from framework.compiler.cpu.views import SCRATCH_SLOT
from framework.compiler.resizing import computed
from prim.dtypes import uint8

Item = TypeVar("Item", bound=Hashable)

CACHE_LINE = 64
_ALWAYS_KEPT_BYTES = 32 * 1024 * 1024

_spare_scratch: list[np.ndarray] = []


class Footprint(NamedTuple):
    """The room that a value takes. It can take over only from a value with an equal footprint."""

    nbytes: int
    layout: Hashable = None


def plan_scratch(
    uses: Sequence[Sequence[Item]], footprint: Callable[[Item], Footprint]
) -> tuple[dict[Item, int], int]:
    """Lay values out in one block, each in room that is its own from its first use to its last.

    `uses` lists the values that each step reads or writes. Returns the byte at which each value
    starts, and the size of the block.
    """
    last_use = {item: step for step, items in enumerate(uses) for item in items}
    footprints = {item: footprint(item) for item in last_use}
    free: defaultdict[Footprint, list[int]] = defaultdict(list)
    starts: dict[Item, int] = {}
    end = 0
    for step, items in enumerate(uses):
        for item in items:
            if item in starts:
                continue
            if vacant := free[footprints[item]]:
                # The room freed last is the likeliest to be in cache.
                starts[item] = vacant.pop()
            else:
                starts[item] = end
                end += footprints[item].nbytes
        for item in dict.fromkeys(items):
            if last_use[item] == step:
                free[footprints[item]].append(starts[item])
    return starts, end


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
