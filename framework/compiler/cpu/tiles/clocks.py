"""Times the kinds of task inside tile kernels, while a profiler runs.

Each thread adds the time since its last tick, divided by the number of threads, to a shared total.
Otherwise a tick is one branch that is not taken.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns

import numpy as np

from framework.compiler import timeline
from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.cpu.tiles.ordering import FeatureLoop, TileTask
from framework.compiler.llvm.builder import POINTER, Builder, Register
from framework.compiler.tiles.region import StepKind
from prim.dtypes import int32, int64

_NAMES = ("products", "weight gradients", "loops", "moves")
_PRODUCTS, WEIGHT_GRADIENTS, _LOOPS, _MOVES = range(len(_NAMES))
_KINDS = {StepKind.PRODUCT: _PRODUCTS, StepKind.CONTRACT: WEIGHT_GRADIENTS}
# What a thread keeps: the number of threads, or 0 if nobody is timing, and its last tick.
_THREADS, _LAST = range(2)
_TIME_UTC = 1

# The total nanoseconds for each name, and then whether anybody is timing.
_shared = np.zeros(len(_NAMES) + 1, int64)


@contextmanager
def timing_tasks() -> Iterator[None]:
    """Report the tasks of the tile kernels that run inside the block, as spans within it."""
    before = _shared[:-1].copy()
    _shared[-1] = True
    start = perf_counter_ns()
    try:
        yield
    finally:
        _shared[-1] = False
    end = perf_counter_ns()
    for name, elapsed in zip(_NAMES, (_shared[:-1] - before).tolist(), strict=True):
        if elapsed > 0:
            stop = min(start + elapsed, end)
            timeline.report("kernel", f"row_tiles: {name}", start, stop)
            start = stop


def kind_of(task: TileTask) -> int:
    """Say under which name a task's time is counted."""
    return _LOOPS if isinstance(task, FeatureLoop) else _KINDS.get(task.kind, _MOVES)


def start_clock(clock: Register, threads: Register) -> None:
    """Emit the start of a thread's clock, which is two int64s at that address."""
    b = clock.builder
    is_timed = b.field(b.constant(_shared.ctypes.data, POINTER), len(_NAMES), int64) > 0
    b.store(b.select(is_timed, threads, 0), b.offset(clock, _THREADS, int64))
    with b.when(is_timed, rare=True):
        b.store(_now(b), b.offset(clock, _LAST, int64))


def tick(clock: Register, kind: int) -> None:
    """Emit the end of some tasks of one kind."""
    b = clock.builder
    with b.when(b.field(clock, _THREADS, int64) > 0, rare=True):
        b.call(subroutine(b.module, "tick", 1, 1, _tick), clock, kind)


def _tick(b: Builder) -> None:
    clock, kind = b.arguments
    now = _now(b)
    share = (now - b.field(clock, _LAST, int64)) // b.field(clock, _THREADS, int64)
    b.add_atomically(b.offset(b.constant(_shared.ctypes.data, POINTER), kind, int64), share)
    b.store(now, b.offset(clock, _LAST, int64))


def _now(b: Builder) -> Register:
    time = b.stack(2 * int64.itemsize)
    b.effectful_call("timespec_get", [time, b.constant(_TIME_UTC, int32)], int32)
    nanoseconds = b.convert("sext", b.field(time, 1, int32), int64)
    return b.field(time, 0, int64) * 1_000_000_000 + nanoseconds
