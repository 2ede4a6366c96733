"""The native function with which a thread takes chunks of the rows through a region.

The row count is an argument and every constant an operand, so the code serves any batch size.
"""

import functools
from dataclasses import dataclass

from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.llvm.builder import Builder, Module, Register
from framework.compiler.cpu.llvm.lowering import cast, lower
from framework.compiler.cpu.llvm.subroutines import subroutine
from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.cpu.tiles.microkernels import TileShape
from framework.compiler.cpu.tiles.ordering import FeatureLoop
from framework.compiler.cpu.tiles.step_emitter import StepEmitter, fill_with_zeros
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.tiles.region import Region, StepKind
from prim.dtypes import float64, int64

# Sums move into float64 after this many tiles, so that their error does not grow with the batch.
_TILES_PER_FLUSH = 64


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
        self.arrays = {step: record.pointer() for step in layout.arrays}
        self.chunk_bounds = record.rest()
        self.running_sums = self.b.offset(self.workspace, layout.value_bytes)

    def emit(self) -> None:
        b = self.b
        fill_with_zeros(b, self.running_sums, self.layout.workspace_bytes - self.layout.value_bytes)
        with b.loop(0, self.chunks, carried=[self.record.part]) as turn:
            (chunk,) = turn.values
            following = [chunk]
            with b.when(chunk < self.chunks, following):
                self._chunk(chunk)
                following[0] = b.take_number(self.counter) + self.record.parts
            turn.next = following

    def _chunk(self, chunk: Register) -> None:
        b = self.b
        bounds = b.offset(self.chunk_bounds, chunk, int64)
        first = b.field(bounds, 0, int64)
        stop = b.field(bounds, 1, int64)
        totals = b.offset(self.totals, chunk * self.layout.sum_count, float64)
        fill_with_zeros(b, totals, self.layout.sum_count * float64.itemsize)
        with b.loop(first, stop, _TILES_PER_FLUSH) as run:
            with b.loop(run.index, b.minimum(run.index + _TILES_PER_FLUSH, stop)) as tile:
                self._tile(tile.index * self.layout.tile.rows)
            self._flush(totals)

    def _tile(self, first_row: Register) -> None:
        b = self.b
        valid_rows = b.minimum(self.rows - first_row, self.layout.tile.rows)
        steps = StepEmitter(b, self.layout, self.workspace, self.uniforms, valid_rows)
        for task in self.layout.tasks:
            if isinstance(task, FeatureLoop):
                function = _loop_function(b.module, self.layout, task)
                b.call(function, self.workspace, self.uniforms, valid_rows)
            elif task in self.arrays:
                rows = b.offset(self.arrays[task], first_row * task.width, task.dtype)
                steps.transfer(task, rows)
            else:
                steps.emit(task)

    def _flush(self, totals: Register) -> None:
        """Add the running sums to a chunk's totals, and clear them."""
        b = self.b
        dtype, lanes, _ = self.layout.tile
        with b.loop(0, self.layout.sum_count, lanes) as loop:
            running = b.offset(self.running_sums, loop.index, dtype)
            total = b.offset(totals, loop.index, float64)
            term = cast(b.load(running, dtype, lanes), dtype=float64)
            b.store(b.load(total, float64, lanes) + term, total)
            b.store(b.constant(0, dtype, lanes), running)


def _loop_function(module: Module, layout: TileLayout, loop: FeatureLoop) -> str:
    """Define `f(workspace, uniforms, valid_rows)`, which runs one loop over a tile."""

    def body(b: Builder) -> None:
        tile = layout.tile
        with b.loop(0, loop.width) as feature, b.loop(0, tile.rows, tile.lanes) as row:
            _emit_loop_body(b, layout, loop, feature.index, row.index)

    return subroutine(module, f"loop.{len(module.functions)}", 2, 1, body)


def _emit_loop_body(
    b: Builder, layout: TileLayout, loop: FeatureLoop, feature: Register, row: Register
) -> None:
    workspace, uniforms, valid_rows = b.arguments
    lanes = layout.tile.lanes
    element = feature * layout.tile.rows + row

    def address(step: LinkedStep) -> Register:
        # The part that varies first, so that every value of a dtype shares one address register.
        base = b.offset(workspace, element if step.width == loop.width else row, step.dtype)
        return b.offset(base, layout.offsets[step])

    values: dict[LinkedStep, Register] = {}
    for step in loop.body:
        if step.kind is StepKind.UNIFORM:
            base = b.offset(uniforms, feature if step.width > 1 else 0, step.dtype)
            values[step] = b.splat(b.load(b.offset(base, layout.uniforms[step]), step.dtype), lanes)
        elif step in loop.reads:
            values[step] = b.load(address(step), step.dtype, lanes)
        elif step.kind is StepKind.TOTAL:
            first, *rest = (values[x] for x in step.operands)
            term = b.select(b.first_lanes(valid_rows - row, lanes), sum(rest, first), 0)
            sums = b.offset(b.offset(workspace, layout.offsets[step]), feature * lanes, step.dtype)
            b.store(b.load(sums, step.dtype, lanes) + term, sums)
        else:
            assert step.op is not None
            values[step] = lower(b, step.op, [values[x] for x in step.operands], step.attrs)
            if step in loop.stored:
                b.store(values[step], address(step))
