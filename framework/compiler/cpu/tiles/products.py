"""Register-blocked matrix products on a tile. Vector lanes run across rows, so any width vectorises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from framework.compiler.cpu.llvm.builder import POINTER, Builder, Index, Module, Register
from framework.compiler.cpu.llvm.target import Target
from prim.dtypes import DType, int64

# Vectors across the rows of a tile. Three leave the most registers for sums.
VECTORS = 3


class Tile(NamedTuple):
    """The shape of a tile on a target."""

    dtype: DType
    lanes: int
    registers: int

    @staticmethod
    def on(target: Target, dtype: DType) -> "Tile":
        # Without a fused multiply-add, each product needs a register of its own.
        return Tile(dtype, target.lanes(dtype), target.vector_registers - (not target.has_fma))

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    def at(self, b: Builder, base: Register, feature: Index, vector: int = 0) -> Register:
        """The address of one vector of a feature."""
        return b.offset(
            b.offset(base, feature * self.rows, self.dtype), vector * self.lanes, self.dtype
        )


def _blocks(length: int, most: int) -> list[tuple[int, int, int]]:
    """Runs of (start, stop, block size) that cover `length` in the fewest and most even blocks."""
    count = -(-length // most)
    size, larger = divmod(length, count)
    runs = [(0, larger * (size + 1), size + 1), (larger * (size + 1), length, size)]
    return [run for run in runs if run[0] < run[1]]


@contextmanager
def _each(b: Builder, start: int, stop: int, step: int) -> Iterator[Index]:
    if stop - start == step:
        yield start
    else:
        with b.loop(start, stop, step) as loop:
            yield loop.index


def product(module: Module, tile: Tile, inner: int, outer: int) -> str:
    """The function `(x, weights, out)` that multiplies each row by an `inner` x `outer` matrix."""
    name = f"product_{inner}_{outer}"
    if name in module.functions:
        return name
    b = module.function(name, [POINTER] * 3, "noinline")
    x, weights, out = b.arguments
    zero = b.constant(0, tile.dtype, tile.lanes)
    for start, stop, size in _blocks(outer, min(8, (tile.registers - VECTORS - 1) // VECTORS)):
        with _each(b, start, stop, size) as column:
            with b.loop(0, inner, carried=[zero] * (size * VECTORS)) as k:
                rows = [
                    b.load(tile.at(b, x, k.index, v), tile.dtype, tile.lanes)
                    for v in range(VECTORS)
                ]
                line = b.offset(b.offset(weights, column, tile.dtype), k.index * outer, tile.dtype)
                sums = []
                for j in range(size):
                    weight = b.splat(b.load(b.offset(line, j, tile.dtype), tile.dtype), tile.lanes)
                    sums += [
                        b.fma(row, weight, k.values[j * VECTORS + v]) for v, row in enumerate(rows)
                    ]
                k.next = sums
            for position, total in enumerate(k.results):
                b.store(total, tile.at(b, tile.at(b, out, column), 0, position))
    return name


class Contraction:
    """Adds up, over a tile's rows, the outer products of `left` and `right` features, for several pairs.

    Each block of the result is summed in vectors and then across lanes, so the sums are stored
    block by block. `positions` says which element of the matrix each one is, or -1.
    """

    def __init__(self, tile: Tile, left: int, right: int) -> None:
        self.tile, self.left, self.right = tile, left, right
        tall, wide = (6, 4) if tile.registers > 16 else (4, 3) if tile.registers == 16 else (3, 3)
        self.row_runs, self.column_runs = _blocks(left, tall), _blocks(right, wide)
        blocks = [
            np.add.outer(np.arange(i, i + height) * right, np.arange(j, j + width)).ravel()
            for i_start, i_stop, height in self.row_runs
            for i in range(i_start, i_stop, height)
            for j_start, j_stop, width in self.column_runs
            for j in range(j_start, j_stop, width)
        ]
        self.positions = np.concatenate(
            [np.append(x, np.full(self._stored(len(x)) - len(x), -1)) for x in blocks]
        )

    def _stored(self, count: int) -> int:
        """The sums that a block of `count` takes up: whole vectors, and a power of two for the rest."""
        whole, rest = divmod(count, self.tile.lanes)
        return whole * self.tile.lanes + (rest and 1 << (rest - 1).bit_length())

    def function(self, module: Module) -> str:
        """The function `(scratch, offsets, pairs, sums)`. `offsets` holds each pair's two places in scratch."""
        name = f"contract_{self.left}_{self.right}"
        if name in module.functions:
            return name
        b = module.function(name, [POINTER, POINTER, int64, POINTER], "noinline")
        row_size = {
            height: sum(
                (stop - start) // width * self._stored(height * width)
                for start, stop, width in self.column_runs
            )
            for _, _, height in self.row_runs
        }
        done = 0
        for i_start, i_stop, height in self.row_runs:
            with b.loop(0, (i_stop - i_start) // height) as i:
                before: Index = i.index * row_size[height] + done
                for j_start, j_stop, width in self.column_runs:
                    count, stored = (j_stop - j_start) // width, self._stored(height * width)
                    with b.loop(0, count) as j:
                        sums = self._block(
                            b, i.index * height + i_start, height, j.index * width + j_start, width
                        )
                        self._add_lanes(
                            b,
                            sums,
                            b.offset(b.arguments[3], j.index * stored + before, self.tile.dtype),
                        )
                    before = before + count * stored
            done += (i_stop - i_start) // height * row_size[height]
        return name

    def _block(
        self, b: Builder, i: Register, height: int, j: Register, width: int
    ) -> Sequence[Register]:
        tile, (scratch, offsets, pairs, _) = self.tile, b.arguments
        corners = tile.at(b, scratch, i), tile.at(b, scratch, j)
        with b.loop(
            0, pairs, carried=[b.constant(0, tile.dtype, tile.lanes)] * (height * width)
        ) as pair:
            entry = b.offset(offsets, pair.index * 2, int64)
            left, right = (
                b.offset(corner, b.field(entry, k, int64)) for k, corner in enumerate(corners)
            )
            with b.loop(0, tile.rows, tile.lanes, carried=pair.values) as row:
                xs, ys = (
                    b.offset(left, row.index, tile.dtype),
                    b.offset(right, row.index, tile.dtype),
                )
                columns = [b.load(tile.at(b, ys, k), tile.dtype, tile.lanes) for k in range(width)]
                sums = []
                for k in range(height):
                    x = b.load(tile.at(b, xs, k), tile.dtype, tile.lanes)
                    sums += [b.fma(x, y, row.values[k * width + n]) for n, y in enumerate(columns)]
                row.next = sums
            pair.next = row.results
        return pair.results

    def _add_lanes(self, b: Builder, sums: Sequence[Register], at: Register) -> None:
        for first in range(0, len(sums), self.tile.lanes):
            totals = _lane_totals(b, sums[first : first + self.tile.lanes])
            place = b.offset(at, first, totals.dtype)
            b.store(b.load(place, totals.dtype, totals.lanes) + totals, place)


def _lane_totals(b: Builder, vectors: Sequence[Register]) -> Register:
    """Lane k of the result is the total of vector k. Pairs merge, so each step halves the work."""
    lanes, level, span = vectors[0].lanes, list(vectors), 1
    while len(level) > 1:
        # Each vector holds `span` running totals, repeated across it. Two of them make one with twice as many.
        kept = [k + lanes * bool(k & span) for k in range(lanes)]
        crossed = [(k ^ span) + lanes * bool(k & span) for k in range(lanes)]
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        level, span = [b.shuffle(x, y, kept) + b.shuffle(x, y, crossed) for x, y in pairs], 2 * span
    (totals,) = level
    while totals.lanes > span:
        totals = b.binary("add", *b.halves(totals))
    return totals
