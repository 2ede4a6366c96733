"""Compiles a region, and calls it on arrays."""

from typing import Any

import numpy as np

from framework.compiler.cpu.llvm.engine import compile_module
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.threads import get_num_threads, run_parallel
from framework.compiler.cpu.tiles import emit
from framework.compiler.cpu.tiles.instructions import link
from framework.compiler.cpu.tiles.memory import CACHE_LINE, aligned
from framework.compiler.cpu.tiles.products import Tile
from framework.compiler.cpu.tiles.schedule import Loop, schedule
from framework.compiler.tiles.region import Region, StepKind
from prim.dtypes import float64
from prim.shapes import Type

# Multiply-adds below which handing work to another thread costs more than it saves.
_WORK_PER_THREAD = 400_000
# The shares into which an even part of the tiles is cut. Small ones come last, so that threads finish together.
_TAPER = (0.6, 0.25, 0.1, 0.05)


class TileKernel:
    """Calls may overlap: each borrows its own memory, which later calls use again."""

    def __init__(self, region: Region, rows: int, types: tuple[Type, ...]) -> None:
        self.rows = rows
        self.types = types
        steps = link(region)
        self.layout = emit.Emitter(steps, schedule(steps), Tile.on(current_target(), region.dtype))
        self._code = compile_module(self.layout.text())
        self._address = self._code.address(emit.ENTRY)
        self.tiles = -(-self.rows // self.layout.tile.rows)
        self._idle: list[_Memory] = []
        self.multiply_adds = region.multiply_adds

        # The results that are sums share one flat array. Its last element collects the unused lanes.
        starts = np.cumsum([0, *(step.width for step in self.layout.sums)]).tolist()
        self._spans = {
            step: slice(start, start + step.width)
            for step, start in zip(self.layout.sums, starts, strict=False)
        }
        self._destinations = np.full(self.layout.sum_count, starts[-1])
        for step, positions in self.layout.positions.items():
            first = self.layout.sums[step]
            placed = np.where(positions < 0, starts[-1], positions + self._spans[step].start)
            self._destinations[first : first + len(positions)] = placed

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        types = self.types
        layout = self.layout
        parts = max(
            1,
            min(get_num_threads(), self.tiles, self.rows * self.multiply_adds // _WORK_PER_THREAD),
        )
        memory = self._borrow(parts)
        for slot, view in memory.uniforms:
            view[...] = arrays[slot]
        results: list[Any] = [None] * len(types)
        with_rows = []
        for step in layout.arrays:
            if step.kind is StepKind.LOAD:
                with_rows.append(np.ascontiguousarray(arrays[step.slot], step.dtype))
                assert with_rows[-1].size == self.rows * step.width
            else:
                results[step.slot] = np.empty(*types[step.slot])
                with_rows.append(results[step.slot])
        memory.record[emit.ARRAYS :] = [array.ctypes.data for array in with_rows]
        memory.record[emit.NEXT_SHARE] = parts
        run_parallel(self._address, memory.record_address, parts)
        if self._spans:
            totals = memory.totals[0] if parts == 1 else memory.totals.sum(axis=0)
            flat = np.bincount(self._destinations, totals).astype(layout.tile.dtype, copy=False)
            for step, span in self._spans.items():
                results[step.slot] = flat[span].reshape(types[step.slot].shape)
        self._idle.append(memory)
        return tuple(results)

    def describe(self) -> str:
        tasks = self.layout.tasks
        loops = [task for task in tasks if isinstance(task, Loop)]
        fused = sum(len(loop.steps) for loop in loops)
        return (
            f"tiles of {self.layout.tile.rows} rows; {fused} elementwise "
            f"ops fused into {len(loops)} loops; {self.layout.workspace_bytes} bytes of scratch a thread"
        )

    def _borrow(self, parts: int) -> "_Memory":
        try:
            memory = self._idle.pop()
        except IndexError:
            return _Memory(self, parts)
        return memory if memory.parts == parts else _Memory(self, parts)


def _share_bounds(tiles: int, threads: int) -> np.ndarray:
    """The tile at which each share starts, and then the end. Thread `k` starts on share `k`."""
    # The caller adds up the totals of all shares, which pays only if each holds several tiles.
    tapered = threads > 1 and tiles // threads >= 2 * len(_TAPER) * threads
    fractions = np.repeat(_TAPER if tapered else [1], threads)
    return np.rint(np.cumsum([0, *fractions]) * tiles / threads).astype(np.int64)


class _Memory:
    """The uniform inputs, a workspace for each thread, totals for each share, and the record that points to them."""

    def __init__(self, kernel: TileKernel, parts: int) -> None:
        layout = kernel.layout
        self.parts, self.bounds = parts, _share_bounds(kernel.tiles, parts)
        shares = len(self.bounds) - 1
        # A page apart, so that one core's prefetcher does not pull in another's lines.
        stride = aligned(layout.workspace_bytes) + 4096
        first_totals = layout.uniform_bytes + parts * stride
        block = np.empty(
            first_totals + shares * layout.sum_count * float64.itemsize + CACHE_LINE, np.uint8
        )
        block = block[-block.ctypes.data % CACHE_LINE :]
        self.uniforms = [
            (
                step.slot,
                np.ndarray(step.attrs["shape"], step.dtype, block, offset),
            )
            for step, offset in layout.uniforms.items()
        ]
        self.totals = np.ndarray((shares, layout.sum_count), float64, block, first_totals)
        self.record = np.zeros(emit.ARRAYS + len(layout.arrays), np.uint64)
        start = block.ctypes.data
        self.record[: emit.TOTALS] = kernel.rows, start + layout.uniform_bytes, stride, start
        self.record[emit.TOTALS : emit.NEXT_SHARE] = (
            start + first_totals,
            shares,
            self.bounds.ctypes.data,
        )
        self.record_address = self.record.ctypes.data
