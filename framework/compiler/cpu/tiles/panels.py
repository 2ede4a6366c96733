"""A weight's gradient on a tile, with the lanes across features instead of rows.

`Contraction` must add up the lanes of every sum, which for a few streams costs as much as the
products. Here a panel of the right operand is transposed first, and then no sum crosses lanes.
"""

import math
from functools import partial

import numpy as np

from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.cpu.tiles.microkernels import (
    VECTORS,
    Contraction,
    Sums,
    TileShape,
    accumulate,
    block_runs,
    each_block,
)
from framework.compiler.llvm.builder import Builder, Index, Module, Register
from prim.dtypes import int64

# A panel stays in the first-level cache while all the left features pass over it.
_PANEL_BYTES = 20 * 1024
_MOST_FEATURES = 8


class PanelContraction:
    """Does what `Contraction` does. The running sums lie panel by panel, and in each by rows."""

    def __init__(self, tile: TileShape, left: int, right: int) -> None:
        self.tile = tile
        self.left = left
        self.right = right
        self._pair_bytes = tile.rows * VECTORS * tile.lanes * tile.dtype.itemsize
        self.pairs_at_once = max(1, _PANEL_BYTES // self._pair_bytes)
        self._panel_runs = block_runs(-(-right // tile.lanes), VECTORS)
        panels = []
        for run in self._panel_runs:
            for vector in range(*run):
                columns = np.arange(vector * tile.lanes, (vector + run.size) * tile.lanes)
                numbers = np.add.outer(np.arange(left) * right, columns)
                panels.append(np.where(columns < right, numbers, -1).ravel())
        self.elements = np.concatenate(panels)

    def function(self, module: Module) -> str:
        """Define `f(workspace, offsets, sums, pairs)`. `offsets` locates each pair's two values."""
        name = f"contract.panels.{self.left}.{self.right}.{self.tile.dtype.name}"
        return subroutine(module, name, 3, 1, self._emit)

    def _emit(self, b: Builder) -> None:
        tile = self.tile
        sums = b.arguments[2]
        panel = b.stack(self.pairs_at_once * self._pair_bytes)
        for run in self._panel_runs:
            tallest = min(_MOST_FEATURES, (tile.registers - run.size - 1) // run.size)
            width = run.size * tile.lanes
            with each_block(b, run) as vector:
                self._pack(b, panel, vector * tile.lanes, width)
                own = b.offset(sums, vector * (tile.lanes * self.left), tile.dtype)
                for rows in block_runs(self.left, tallest):
                    with each_block(b, rows) as top:
                        totals = self._block(b, panel, top, rows.size, run.size)
                        first = b.offset(own, top * width, tile.dtype)
                        for k, total in enumerate(totals):
                            address = b.offset(first, k * tile.lanes, tile.dtype)
                            b.store(b.load(address, tile.dtype, tile.lanes) + total, address)

    def _pack(self, b: Builder, panel: Register, first: Index, width: int) -> None:
        """Lay `width` right features out row by row. Those past the end repeat the last."""
        tile = self.tile
        workspace, offsets, _, pairs = b.arguments
        with b.loop(0, pairs) as pair, b.loop(0, width, tile.lanes) as column:
            value = b.offset(workspace, b.field(b.offset(offsets, pair.index * 2, int64), 1, int64))
            features = [column.index + (first + k) for k in range(tile.lanes)]
            if self.right % tile.lanes:
                features = [b.minimum(feature, self.right - 1) for feature in features]
            with b.loop(0, tile.rows, tile.lanes) as row:
                start = b.offset(value, row.index, tile.dtype)
                lines = b.transposed([tile.load(b, start, feature) for feature in features])
                corner = (pair.index * tile.rows + row.index) * width + column.index
                out = b.offset(panel, corner, tile.dtype)
                for k, line in enumerate(lines):
                    b.store(line, b.offset(out, k * width, tile.dtype))

    def _block(self, b: Builder, panel: Register, top: Index, height: int, vectors: int) -> Sums:
        """Return the sums, over all the pairs, for `height` left features and one panel."""
        tile = self.tile
        dtype = tile.dtype
        workspace, offsets, _, pairs = b.arguments
        width = vectors * tile.lanes
        corner = tile.address(b, workspace, top)

        def add_row(left: Register, lines: Register, sums: Sums, row: Index) -> Sums:
            line = b.offset(lines, row * width, dtype)
            ys = [
                b.load(b.offset(line, v * tile.lanes, dtype), dtype, tile.lanes)
                for v in range(vectors)
            ]
            xs = b.offset(left, row, dtype)
            earlier = iter(sums)
            updated = []
            for k in range(height):
                x = b.splat(b.load(tile.address(b, xs, k), dtype), tile.lanes)
                updated += [b.fma(x, y, next(earlier)) for y in ys]
            return updated

        zeros = [b.constant(0, dtype, tile.lanes)] * (height * vectors)
        with b.loop(0, pairs, carried=zeros) as pair:
            left = b.offset(corner, b.field(b.offset(offsets, pair.index * 2, int64), 0, int64))
            lines = b.offset(panel, pair.index * (tile.rows * width), dtype)
            add_term = partial(add_row, left, lines)
            pair.next = accumulate(b, add_term, pair.values, range(tile.rows), tile.unroll)
        return pair.results


def choose_contraction(
    tile: TileShape, left: int, right: int, pairs: int
) -> Contraction | PanelContraction:
    """Take the form that runs fewer instructions for each multiply-add."""
    across_lanes = 1 + 1 / pairs
    padding = -(-right // tile.lanes) * tile.lanes / right
    by_panels = padding * (1 + (math.log2(tile.lanes) + 2) / left)
    # The plain form is the shorter code, so it takes the close calls.
    is_better = by_panels < 0.95 * across_lanes and right >= 2 * tile.lanes
    return (PanelContraction if is_better else Contraction)(tile, left, right)
