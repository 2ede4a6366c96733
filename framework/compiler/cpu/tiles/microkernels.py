"""Register-blocked matrix products on a tile. Lanes run across rows, so any width vectorises."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.llvm.builder import Builder, Index, Module, Register
from framework.compiler.llvm.target import Target
from prim.dtypes import DType, int64

# Vectors across the rows of a tile. Three leave the most registers for sums.
VECTORS = 3
# The pairs of one contraction call must stay in the second-level cache while it passes over them.
# Processors with wider vectors have larger caches, so the limit goes by the bytes in a vector.
_CONTRACTION_BYTES = {16: 256 * 1024, 32: 256 * 1024, 64: 512 * 1024}
# Larger weights come from beyond the first-level cache, which is faster if they are read in order.
_LARGEST_UNPACKED = 32 * 1024

Sums: TypeAlias = Sequence[Register]


class TileShape(NamedTuple):
    """The shape of a tile on a target, and how many vector registers its products may use."""

    dtype: DType
    lanes: int
    registers: int

    @staticmethod
    def on(target: Target, dtype: DType) -> TileShape:
        # Without a fused multiply-add, each product needs a register of its own.
        registers = target.vector_registers - (not target.has_fma)
        return TileShape(dtype, target.lanes(dtype), registers)

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    @property
    def unroll(self) -> int:
        """How many terms a turn of an inner loop adds."""
        # AVX2's blocks are too small to hide the loop's branch. SSE2 and NEON would spill.
        return 4 if self.registers == 16 else 1

    def address(self, b: Builder, value: Register, feature: Index, vector: int = 0) -> Register:
        """Return the address of one vector of a value's feature."""
        start = b.offset(value, feature * self.rows, self.dtype)
        return b.offset(start, vector * self.lanes, self.dtype)

    def load(self, b: Builder, value: Register, feature: Index, vector: int = 0) -> Register:
        return b.load(self.address(b, value, feature, vector), self.dtype, self.lanes)


class _BlockRun(NamedTuple):
    """Blocks of one size, side by side."""

    start: int
    stop: int
    size: int

    @property
    def blocks(self) -> int:
        return (self.stop - self.start) // self.size


def block_runs(length: int, largest: int) -> list[_BlockRun]:
    """Cover `length` with the fewest and most even blocks."""
    count = -(-length // largest)
    size, larger = divmod(length, count)
    middle = larger * (size + 1)
    runs = [_BlockRun(0, middle, size + 1), _BlockRun(middle, length, size)]
    return [run for run in runs if run.start < run.stop]


@contextmanager
def each_block(b: Builder, run: _BlockRun) -> Iterator[Index]:
    if run.blocks == 1:
        yield run.start
    else:
        with b.loop(run.start, run.stop, run.size) as loop:
            yield loop.index


def accumulate(
    b: Builder, add_term: Callable[[Sums, Index], Sums], sums: Sums, terms: range, unroll: int
) -> Sums:
    """Add the terms to the sums in order, `unroll` in each turn of a loop and the rest after it."""
    looped = terms[: len(terms) - len(terms) % unroll]
    if looped:
        with b.loop(looped.start, looped.stop, unroll * terms.step, carried=sums) as turn:
            following = [turn.index + k * terms.step for k in range(1, unroll)]
            turn.next = reduce(add_term, [turn.index, *following], turn.values)
        sums = turn.results
    return reduce(add_term, terms[len(looped) :], sums)


def is_in_panels(elements: int, dtype: DType) -> bool:
    """Tell whether a product reads so many weights by panels, and not in row-major order."""
    return elements * dtype.itemsize > _LARGEST_UNPACKED


def panel_runs(tile: TileShape, outer: int) -> list[_BlockRun]:
    """Cut the columns of a product's weights into the panels whose sums the registers hold."""
    return block_runs(outer, min(8, (tile.registers - VECTORS - 1) // VECTORS))


def product_function(module: Module, tile: TileShape, inner: int, outer: int) -> str:
    """Define `f(x, weights, out)`, which multiplies each row by an `inner` x `outer` matrix."""
    name = f"product.{inner}.{outer}.{tile.dtype.name}"
    return subroutine(module, name, 3, 0, partial(_emit_product, tile, inner, outer))


def _emit_product(tile: TileShape, inner: int, outer: int, b: Builder) -> None:
    x, weights, out = b.arguments
    dtype = tile.dtype
    zero = b.constant(0, dtype, tile.lanes)
    in_panels = is_in_panels(inner * outer, dtype)

    def add_feature(column: Index, sums: Sums, feature: Index) -> Sums:
        vectors = [tile.load(b, x, feature, v) for v in range(VECTORS)]
        columns = len(sums) // VECTORS
        start = b.offset(weights, column * inner if in_panels else column, dtype)
        line = b.offset(start, feature * (columns if in_panels else outer), dtype)
        earlier = iter(sums)
        updated = []
        for j in range(columns):
            weight = b.splat(b.load(b.offset(line, j, dtype), dtype), tile.lanes)
            updated += [b.fma(vector, weight, next(earlier)) for vector in vectors]
        return updated

    for run in panel_runs(tile, outer):
        with each_block(b, run) as column:
            zeros = [zero] * (run.size * VECTORS)
            totals = accumulate(b, partial(add_feature, column), zeros, range(inner), tile.unroll)
            for position, total in enumerate(totals):
                b.store(total, tile.address(b, tile.address(b, out, column), 0, position))


class Contraction:
    """Adds up, over a tile's rows, the outer products of `left` and `right` features, in pairs.

    Each block of the result is summed in vectors and then across lanes, so the running sums are
    stored block by block. `elements` says which element of the matrix each one is, or -1.
    """

    def __init__(self, tile: TileShape, left: int, right: int) -> None:
        self.tile = tile
        self.left = left
        self.right = right
        pair_bytes = (left + right) * tile.rows * tile.dtype.itemsize
        self.pairs_at_once = max(
            1, _CONTRACTION_BYTES[tile.lanes * tile.dtype.itemsize] // pair_bytes
        )
        height, width = _largest_block(tile.registers)
        self._row_runs = block_runs(left, height)
        self._column_runs = block_runs(right, width)
        self.elements = np.concatenate(
            [
                self._block_elements(top, rows.size, first_column, columns.size)
                for rows in self._row_runs
                for top in range(*rows)
                for columns in self._column_runs
                for first_column in range(*columns)
            ]
        )

    def function(self, module: Module) -> str:
        """Define `f(workspace, offsets, sums, pairs)`. `offsets` locates each pair's two values."""
        name = f"contract.{self.left}.{self.right}.{self.tile.dtype.name}"
        return subroutine(module, name, 3, 1, self._emit)

    def _block_elements(self, top: int, height: int, first_column: int, width: int) -> np.ndarray:
        elements = np.full(self._stored(height * width), -1)
        row_starts = np.arange(top, top + height) * self.right
        columns = np.arange(first_column, first_column + width)
        elements[: height * width] = np.add.outer(row_starts, columns).ravel()
        return elements

    def _stored(self, count: int) -> int:
        """Return the room for a block of `count` sums: whole vectors, then a power of two."""
        whole, rest = divmod(count, self.tile.lanes)
        return whole * self.tile.lanes + (1 << (rest - 1).bit_length() if rest else 0)

    def _emit(self, b: Builder) -> None:
        done = 0
        for rows in self._row_runs:
            band_size = sum(
                columns.blocks * self._stored(rows.size * columns.size)
                for columns in self._column_runs
            )
            with b.loop(0, rows.blocks) as band:
                first_sum = band.index * band_size + done
                self._emit_band(b, band.index * rows.size + rows.start, rows.size, first_sum)
            done += rows.blocks * band_size

    def _emit_band(self, b: Builder, top: Register, height: int, first_sum: Register) -> None:
        _, _, sums, _ = b.arguments
        for columns in self._column_runs:
            stored = self._stored(height * columns.size)
            with b.loop(0, columns.blocks) as block:
                first_column = block.index * columns.size + columns.start
                vectors = self._emit_block(b, top, height, first_column, columns.size)
                address = b.offset(sums, block.index * stored + first_sum, self.tile.dtype)
                self._add_across_lanes(b, vectors, address)
            first_sum += columns.blocks * stored

    def _emit_block(
        self, b: Builder, top: Register, height: int, first_column: Register, width: int
    ) -> Sums:
        """Return, for each element of a block, a vector of partial sums over all the pairs."""
        tile = self.tile
        workspace, offsets, _, pairs = b.arguments
        left_corner = tile.address(b, workspace, top)
        right_corner = tile.address(b, workspace, first_column)
        zeros = [b.constant(0, tile.dtype, tile.lanes)] * (height * width)

        def add_rows(left: Register, right: Register, sums: Sums, row: Index) -> Sums:
            xs = b.offset(left, row, tile.dtype)
            ys = b.offset(right, row, tile.dtype)
            columns = [tile.load(b, ys, k) for k in range(width)]
            earlier = iter(sums)
            updated = []
            for k in range(height):
                x = tile.load(b, xs, k)
                updated += [b.fma(x, y, next(earlier)) for y in columns]
            return updated

        with b.loop(0, pairs, carried=zeros) as pair:
            entry = b.offset(offsets, pair.index * 2, int64)
            left = b.offset(left_corner, b.field(entry, 0, int64))
            right = b.offset(right_corner, b.field(entry, 1, int64))
            rows = range(0, tile.rows, tile.lanes)
            add_term = partial(add_rows, left, right)
            pair.next = accumulate(b, add_term, pair.values, rows, tile.unroll)
        return pair.results

    def _add_across_lanes(self, b: Builder, vectors: Sequence[Register], sums: Register) -> None:
        for first in range(0, len(vectors), self.tile.lanes):
            totals = _lane_totals(b, vectors[first : first + self.tile.lanes])
            address = b.offset(sums, first, totals.dtype)
            b.store(b.load(address, totals.dtype, totals.lanes) + totals, address)


def _largest_block(registers: int) -> tuple[int, int]:
    """Return the height and width of the largest block of sums that the registers can hold."""
    if registers > 16:
        return 6, 4
    return (4, 3) if registers == 16 else (3, 3)


def _lane_totals(b: Builder, vectors: Sequence[Register]) -> Register:
    """Put the total of vector k in lane k. Pairs merge, so each step halves the work."""
    lanes = vectors[0].lanes
    level = list(vectors)
    span = 1
    while len(level) > 1:
        # Each vector holds `span` totals, repeated across it. Two make one with twice as many.
        first, second = _merging_shuffles(lanes, span, vectors[0].dtype)
        pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
        level = [b.shuffle(x, y, first) + b.shuffle(x, y, second) for x, y in pairs]
        span *= 2
    (totals,) = level
    while totals.lanes > span:
        totals = b.binary("add", *b.halves(totals))
    return totals


def _merging_shuffles(lanes: int, span: int, dtype: DType) -> tuple[list[int], list[int]]:
    """Return two shuffles of a pair, whose sum has `span` totals of each vector in turn."""
    if span == 1 and dtype.itemsize == 4:
        # Interleaving within 16 bytes is a quick instruction; crossing single lanes is not.
        lower = [k // 4 * 4 + k % 4 // 2 + lanes * (k % 2) for k in range(lanes)]
        return lower, [k + 2 for k in lower]
    kept = [k + lanes * bool(k & span) for k in range(lanes)]
    return kept, [k ^ span for k in kept]
