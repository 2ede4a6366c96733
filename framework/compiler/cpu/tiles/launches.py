"""Runs a `row_tiles` node as three launches: pack its uniform operands, run the tiles, finish sums.

They follow one another, so they can hand data on in the workspace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.compiler.cpu.calling_convention import (
    LaunchArguments,
    format_label,
    locate,
    part_count,
)
from framework.compiler.cpu.code_cache import WORTH_OPTIMISING
from framework.compiler.cpu.reasons import Native
from framework.compiler.cpu.scratch import CACHE_LINE, whole_lines
from framework.compiler.cpu.tiles.boundary_kernels import FinishKernel, PackKernel
from framework.compiler.cpu.tiles.microkernels import TileShape, panel_runs
from framework.compiler.cpu.tiles.ordering import FeatureLoop
from framework.compiler.cpu.tiles.tile_kernel import TileKernel, layout_of
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.decisions import Decision
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import SCRATCH_SLOT, View
from framework.compiler.llvm.target import current_target
from framework.compiler.resizing import computed_items
from framework.compiler.tiles.region import Region, StepKind
from framework.core.symbol import GraphNode
from prim.dtypes import float64, int64

# Multiply-adds below which handing work to another thread costs more than it saves.
_WORK_PER_THREAD = 400_000
# The chunks of an even part of the tiles. Small ones come last, so that threads finish together.
_TAPER = (0.6, 0.28, 0.09, 0.03)
# Workspaces lie a page apart, so that one core's prefetcher does not pull in another's lines.
_WORKSPACE_GAP = 4096
# Instructions for each element.
_STRIDED_COPY_COST = 4


def lower_row_tiles(
    fuser: Fuser, node: GraphNode, operands: Sequence[Located], results: Sequence[View]
) -> Decision:
    """Emit the launches that fill a node's `results`, and return the kernel's figures."""
    region: Region = node.attrs["region"]
    tile = TileShape.on(current_target(), region.dtype)
    kernel = TileKernel(region, tile)
    layout = layout_of(kernel)
    # Any copies are made first, since no other launch may come between the three.
    arrays = [
        fuser.contiguous(operands[step.slot]) if step.kind is StepKind.LOAD else results[step.slot]
        for step in layout.arrays
    ]
    pack = _PackLaunch(PackKernel(region.dtype))
    for step, start in layout.uniforms.items():
        if shape := step.attrs.get("panels_of"):
            pack.add_panels(fuser.in_memory(fuser.reshape(operands[step.slot], shape)), tile, start)
        else:
            pack.add(fuser, operands[step.slot], start)
    # The counter by which threads take chunks follows, on a line of its own.
    pack.add(fuser, fuser.constant(np.zeros((), int64)), layout.uniform_bytes)
    fuser.emit(pack)

    tiles = _TileLaunch(kernel, arrays, node.attrs["rows"], layout)
    fuser.emit(tiles)

    sums = []
    for step in layout.sums:
        starts, term_count = layout.running_sums(step)
        sums.append(_RowSum(results[step.slot], fuser.constant(starts), term_count))
    if sums:
        fuser.emit(_FinishLaunch(FinishKernel(region.dtype), tiles, sums))

    loops = [task for task in layout.tasks if isinstance(task, FeatureLoop)]
    return Native.TILE_KERNEL.about(
        node,
        rows=tiles.rows,
        tile_rows=tile.rows,
        fused_ops=sum(len(loop.steps) for loop in loops),
        loops=len(loops),
        scratch_bytes=layout.workspace_bytes,
    )


class _PackLaunch:
    """Copies operands to the start of the workspace."""

    label = "row_tiles: pack operands"

    def __init__(self, kernel: PackKernel) -> None:
        self.kernel = kernel
        self._contiguous: list[tuple[View, int]] = []
        self._strided: list[tuple[View, int]] = []

    def add(self, fuser: Fuser, operand: Located, start: int) -> None:
        """Have an operand copied to the byte `start`, in row-major order."""
        view = fuser.in_memory(operand)
        # A loop could copy these too, but compiling it would cost more than it saves.
        if not view.is_contiguous and view.dtype == self.kernel.dtype and len(view.runs()) <= 2:
            columns, rows, *_ = [*view.runs(), (1, 0)]
            sizes, strides = zip((1, 0), rows, columns, strict=True)
            self._strided.append((view._replace(shape=sizes, strides=strides), start))
        else:
            self._contiguous.append((fuser.contiguous(view), start))

    def add_panels(self, matrix: View, tile: TileShape, start: int) -> None:
        """Have a product's weights copied to the byte `start`, one panel after another."""
        rows, columns = matrix.shape
        row_stride, column_stride = matrix.strides
        for run in panel_runs(tile, int(columns)):
            panels = matrix.window(1, run.start, run.size, 1)._replace(
                shape=(run.blocks, rows, run.size),
                strides=(run.size * column_stride, row_stride, column_stride),
            )
            self._strided.append((panels, start + run.start * rows * matrix.dtype.itemsize))

    @property
    def views(self) -> list[View]:
        return [source for source, _ in (*self._contiguous, *self._strided)]

    @property
    def work(self) -> int:
        # The C library copies the contiguous ones.
        return _STRIDED_COPY_COST * sum(source.size for source, _ in self._strided)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        record = [SCRATCH_SLOT, workspace, len(self._contiguous)]
        for source, start in self._contiguous:
            record += [*locate(source), start, source.size * source.dtype.itemsize]
        record.append(len(self._strided))
        for source, start in self._strided:
            record += [*locate(source), start, *source.shape, *source.strides]
        return LaunchArguments(part_count(threads, self.work // _WORK_PER_THREAD), record)


class _Partition(NamedTuple):
    """How tiles are split among threads, and at which bytes of the workspace they keep what."""

    parts: int
    chunk_bounds: list[int]
    first_workspace: int
    workspace_stride: int
    totals: int

    @property
    def chunks(self) -> int:
        return len(self.chunk_bounds) - 1


class _TileLaunch:
    """The views are the arrays with rows, in the order of `TileLayout.arrays`."""

    # Always optimised, so that a new batch size never needs other code.
    work = WORTH_OPTIMISING

    def __init__(
        self, kernel: TileKernel, views: list[View], rows: int, layout: TileLayout
    ) -> None:
        self.kernel = kernel
        self.views = views
        self.rows = rows
        self.label = format_label("row_tiles: {} rows", rows)
        self.sum_count = layout.sum_count
        self._uniform_bytes = layout.uniform_bytes
        self._workspace_stride = whole_lines(layout.workspace_bytes) + _WORKSPACE_GAP
        self._multiply_adds = rows * kernel.region.multiply_adds

    def partition(self, threads: int) -> _Partition:
        tiles = -(-self.rows // self.kernel.tile.rows)
        parts = part_count(threads, tiles, self._multiply_adds // _WORK_PER_THREAD)
        first = self._uniform_bytes + CACHE_LINE
        totals = first + parts * self._workspace_stride
        bounds = computed_items(_chunk_bounds, tiles, parts)
        return _Partition(parts, bounds, first, self._workspace_stride, totals)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        partition = self.partition(threads)
        record = [self.rows, partition.chunks, partition.workspace_stride]
        for start in (0, self._uniform_bytes, partition.first_workspace, partition.totals):
            record += [SCRATCH_SLOT, workspace + start]
        for view in self.views:
            record += locate(view)
        record += partition.chunk_bounds
        end = partition.totals + partition.chunks * self.sum_count * float64.itemsize
        return LaunchArguments(partition.parts, record, end)


def _chunk_bounds(tiles: int, threads: int) -> list[int]:
    """Return the tile at which each chunk starts, and then the end."""
    # The totals of all chunks must be added up, which pays only if each holds several tiles.
    is_tapered = threads > 1 and tiles // threads >= 2 * len(_TAPER) * threads
    fractions = np.repeat(_TAPER if is_tapered else [1], threads)
    return [round(bound) for bound in np.cumsum([0, *fractions]) * tiles / threads]


class _RowSum(NamedTuple):
    """A result that is a sum over rows. See `TileLayout.running_sums`."""

    result: View
    starts: View
    term_count: int


@dataclass
class _FinishLaunch:
    kernel: FinishKernel
    tiles: _TileLaunch
    sums: list[_RowSum]
    label = "row_tiles: finish sums"
    work = WORTH_OPTIMISING

    @property
    def views(self) -> list[View]:
        return [view for result, starts, _ in self.sums for view in (result, starts)]

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        partition = self.tiles.partition(threads)
        record = [partition.chunks, self.tiles.sum_count]
        record += [SCRATCH_SLOT, workspace + partition.totals, len(self.sums)]
        for result, starts, term_count in self.sums:
            record += [result.size, term_count, *locate(starts), *locate(result)]
        return LaunchArguments(1, record)
