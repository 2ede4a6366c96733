"""The native function with which a thread takes chunks of the rows through a region.

The row count is an argument and every constant an operand, so the code serves any batch size.
"""

import functools
import itertools
from dataclasses import dataclass

from framework.compiler.cpu.calling_convention import RecordReader, pointer_at
from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.cpu.tiles.addressing import ConstantOffsets
from framework.compiler.cpu.tiles.clocks import WEIGHT_GRADIENTS, kind_of, start_clock, tick
from framework.compiler.cpu.tiles.microkernels import TileShape
from framework.compiler.cpu.tiles.ordering import FeatureLoop, code_size
from framework.compiler.cpu.tiles.step_emitter import StepEmitter, fill_with_zeros
from framework.compiler.cpu.tiles.task_table import emit_task_table
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.llvm.builder import Builder, Module, Register
from framework.compiler.llvm.lowering import cast
from framework.compiler.tiles.region import Region
from prim.dtypes import float64, int64

# Sums move into float64 after this many tiles, so that their error does not grow with the batch.
_TILES_PER_FLUSH = 64
# In instructions. Up to here each task has code of its own, with constant addresses.
_LONGEST_UNROLLED = 2400


@dataclass(frozen=True)
class TileKernel:
    """Thread `k` starts on chunk `k`, and then takes the others as it comes free.

    Each chunk has its own float64 totals, so that the bits do not depend on which thread ran it.
    """

    region: Region
    tile: TileShape

    def emit(self, module: Module, name: str) -> None:
        _TileEmitter(layout_of(self), RecordReader(module, name)).emit()


@functools.lru_cache(maxsize=8)
def layout_of(kernel: TileKernel) -> TileLayout:
    """Lay a kernel out. It does not hold its layout, which would then fill the code cache."""
    return TileLayout(kernel.region, kernel.tile)


class _TileEmitter:
    def __init__(self, layout: TileLayout, record: RecordReader) -> None:
        self.layout = layout
        self.record = record
        self.b = record.builder
        self.rows, self.chunks, workspace_stride = record.integers(3)
        self.uniforms = record.pointer()
        self.counter = record.pointer()
        self.workspace = self.b.offset(record.pointer(), record.part * workspace_stride)
        self.totals = record.pointer()
        self.arrays = {step: record.skip(2) for step in layout.arrays}
        self.chunk_bounds = record.rest()
        self.running_sums = self.b.offset(self.workspace, layout.value_bytes)
        self.clock = self.b.offset(self.workspace, layout.clock)

    def emit(self) -> None:
        b = self.b
        fill_with_zeros(b, self.running_sums, self.layout.workspace_bytes - self.layout.value_bytes)
        start_clock(self.clock, self.record.parts)
        with b.loop(0, self.chunks, carried=[self.record.part]) as turn:
            (chunk,) = turn.values
            following = [chunk]
            with b.when(chunk < self.chunks, following):
                self._chunk(chunk)
                following[0] = b.add_atomically(self.counter, 1) + self.record.parts
            turn.next = following

    def _chunk(self, chunk: Register) -> None:
        b = self.b
        bounds = b.offset(self.chunk_bounds, chunk, int64)
        first = b.field(bounds, 0, int64)
        stop = b.field(bounds, 1, int64)
        totals = b.offset(self.totals, chunk * self.layout.sum_count, float64)
        # The first flush sets the totals, and an empty chunk has none.
        with b.when(first >= stop, rare=True):
            fill_with_zeros(b, totals, self.layout.sum_count * float64.itemsize)
        with b.loop(first, stop, _TILES_PER_FLUSH) as run:
            with b.loop(run.index, b.minimum(run.index + _TILES_PER_FLUSH, stop)) as tile:
                self._tile(tile.index * self.layout.tile.rows)
            self._flush(totals, has_totals=run.index > first)
            tick(self.clock, WEIGHT_GRADIENTS)

    def _tile(self, first_row: Register) -> None:
        b = self.b
        layout = self.layout
        frame = self.record.frame
        valid_rows = b.minimum(self.rows - first_row, layout.tile.rows)
        if sum(map(code_size, layout.tasks)) > _LONGEST_UNROLLED:
            context = (frame, self.workspace, self.uniforms, first_row, valid_rows)
            emit_task_table(b, layout, self.arrays, *context)
            return
        offsets = ConstantOffsets(b, layout)
        steps = StepEmitter(layout, offsets, self.workspace, self.uniforms, valid_rows)
        for kind, tasks in itertools.groupby(layout.tasks, kind_of):
            for task in tasks:
                if isinstance(task, FeatureLoop):
                    function = _loop_function(b.module, layout, task)
                    b.call(function, self.workspace, self.uniforms, valid_rows)
                elif task in self.arrays:
                    steps.transfer(task, pointer_at(frame, self.arrays[task]), first_row)
                else:
                    steps.emit(task)
            tick(self.clock, kind)

    def _flush(self, totals: Register, has_totals: Register) -> None:
        """Add the running sums to a chunk's totals, if it has any yet, and clear them."""
        b = self.b
        dtype, lanes, _ = self.layout.tile
        with b.loop(0, self.layout.sum_count, lanes) as loop:
            running = b.offset(self.running_sums, loop.index, dtype)
            total = b.offset(totals, loop.index, float64)
            sums = [cast(b.load(running, dtype, lanes), dtype=float64)]
            with b.when(has_totals, sums):
                sums[0] += b.load(total, float64, lanes)
            b.store(sums[0], total)
            b.store(b.constant(0, dtype, lanes), running)


def _loop_function(module: Module, layout: TileLayout, loop: FeatureLoop) -> str:
    """Define `f(workspace, uniforms, valid_rows)`, which runs one loop over a tile."""

    def body(b: Builder) -> None:
        StepEmitter(layout, ConstantOffsets(b, layout), *b.arguments).loop(loop)

    return subroutine(module, f"loop.{len(module.functions)}", 2, 1, body)
