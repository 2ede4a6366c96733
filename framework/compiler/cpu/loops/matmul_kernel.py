"""The code of a matrix product, C = A B, with the rows of C contiguous.

A task is a block of C. For each slab of the inner dimension it packs its part of B into panels,
which stay in the second-level cache while a few rows of A at a time pass over them, their sums in
registers. It runs on our pool: BLAS threads spin after each call, and would take its cores.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from framework.compiler.cpu.calling_convention import RecordReader, batch_offset
from framework.compiler.cpu.scratch import CACHE_LINE
from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.llvm.builder import Builder, Module, Register
from prim.dtypes import DType

# Rows of a transposed A that are packed at a time: whole vectors, and whole tiles of any height.
PACKED_ROWS = 48


class MatmulKernel(NamedTuple):
    """A tile of C is `rows` by `vectors` registers. `ragged` if the last panel of B is not full."""

    dtype: DType
    lanes: int
    rows: int
    vectors: int
    ragged: bool
    batch_rank: int
    a_transposed: bool
    b_transposed: bool

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def emit(self, module: Module, name: str) -> None:
        def define(body: Callable[[Builder], None], pointers: int, integers: int, *key: int) -> str:
            unique = ".".join(map(str, (body.__name__, *key, self.dtype.name)))
            return subroutine(module, unique, pointers, integers, body)

        tile = define(self._tile, 3, 7, self.rows, self.vectors, self.ragged)
        pack_a = define(self._pack_a, 2, 3) if self.a_transposed else None
        packer = self._pack_transposed_b if self.b_transposed else self._pack_b
        pack_b = define(packer, 2, 4, self.vectors, self.ragged)
        self._blocks(RecordReader(module, name), tile, pack_a, pack_b)

    def _blocks(self, record: RecordReader, tile: str, pack_a: str | None, pack_b: str) -> None:
        b = record.builder
        dtype = self.dtype
        tasks, m, n, k, m_block, n_block, k_block, m_blocks, n_blocks = record.integers(9)
        out_row, last_k, last_batch = record.integers(3)
        a_row, a_column, b_row, b_column, panel_size, a_size, part_size = record.integers(7)
        sizes, a_strides, b_strides = (record.integers(self.batch_rank) for _ in range(3))
        left, right, out = (record.pointer() for _ in range(3))
        packed_a = b.offset(record.pointer(), record.part * part_size, dtype)
        panels = b.offset(packed_a, a_size, dtype)

        with b.loop(*record.chunk(tasks)) as task:
            batch = task.index // n_blocks // m_blocks
            i = task.index // n_blocks % m_blocks * m_block
            j = task.index % n_blocks * n_block
            height = b.minimum(m_block, m - i)
            breadth = b.minimum(n_block, n - j)
            out = b.offset(out, (batch * m + i) * out_row + j, dtype)
            k = b.select(batch < last_batch, k, last_k)
            left = b.offset(left, i * a_row + batch_offset(batch, sizes, a_strides), dtype)
            right = b.offset(right, j * b_column + batch_offset(batch, sizes, b_strides), dtype)
            with b.loop(0, k, k_block) as slab:
                depth = b.minimum(k_block, k - slab.index)
                source = b.offset(right, slab.index * b_row, dtype)
                long_stride = b_column if self.b_transposed else b_row
                b.call(pack_b, panels, source, long_stride, depth, breadth, panel_size)
                with b.loop(0, height, PACKED_ROWS) as band:
                    rows = b.minimum(PACKED_ROWS, height - band.index)
                    a = b.offset(left, band.index * a_row + slab.index * a_column, dtype)
                    strides = (a_row, a_column)
                    if pack_a is not None:
                        b.call(pack_a, packed_a, a, a_column, depth, rows)
                        a = packed_a
                        strides = (b.index(1), b.index(PACKED_ROWS))
                    with (
                        b.loop(0, rows, self.rows) as strip,
                        b.loop(0, breadth, self.width) as column,
                    ):
                        corners = (
                            b.offset(a, strip.index * strides[0], dtype),
                            b.offset(panels, column.index // self.width * panel_size, dtype),
                            b.offset(
                                out, (band.index + strip.index) * out_row + column.index, dtype
                            ),
                        )
                        remaining = (rows - strip.index, breadth - column.index)
                        b.call(tile, *corners, *strides, out_row, depth, *remaining, slab.index)

    def _tile(self, b: Builder) -> None:
        """Multiply some rows of A by one panel, and add that to C unless this is the first slab."""
        a, panel, out, a_row, a_column, out_row, depth, rows, columns, depth_done = b.arguments
        dtype = self.dtype
        lanes = self.lanes
        # Rows past the edge repeat the last one, and store the same values again.
        picked = [b.minimum(row, rows - 1) for row in range(self.rows)]
        a_rows = [b.offset(a, row * a_row, dtype) for row in picked]
        for row in picked:
            for column in range(0, self.width, CACHE_LINE // dtype.itemsize):
                b.prefetch(b.offset(out, row * out_row + column, dtype))
        zeros = [b.constant(0, dtype, lanes)] * (self.rows * self.vectors)
        with b.loop(0, depth, carried=zeros) as step:
            line = b.offset(panel, step.index * self.width, dtype)
            ys = [
                b.load(b.offset(line, v * lanes, dtype), dtype, lanes) for v in range(self.vectors)
            ]
            sums = iter(step.values)
            updated = []
            for a_start in a_rows:
                x = b.load(b.offset(a_start, step.index * a_column, dtype), dtype)
                updated += [b.fma(x, y, next(sums)) for y in ys]
            step.next = updated
        masks = self._masks(b, columns, self.vectors) if self.ragged else [None] * self.vectors
        starts = [b.offset(out, row * out_row, dtype) for row in picked]
        targets = [
            (b.offset(start, v * lanes, dtype), mask)
            for start in starts
            for v, mask in enumerate(masks)
        ]
        totals = list(step.results)
        with b.when(depth_done > 0, totals):
            for k, (address, mask) in enumerate(targets):
                totals[k] += b.load(address, dtype, lanes, mask)
        for total, (address, mask) in zip(totals, targets, strict=True):
            b.store(total, address, mask)

    def _pack_a(self, b: Builder) -> None:
        """Copy a band of a transposed A, whose long strides would share a few cache sets."""
        packed, source, stride, depth, rows = b.arguments
        vectors = PACKED_ROWS // self.lanes
        whole = (rows >= PACKED_ROWS, [None] * vectors)
        partial = (rows < PACKED_ROWS, self._masks(b, rows, vectors))
        for condition, masks in (whole, partial):
            with b.when(condition), b.loop(0, depth) as step:
                line = b.offset(packed, step.index * PACKED_ROWS, self.dtype)
                self._copy(b, b.offset(source, step.index * stride, self.dtype), line, masks)

    def _pack_b(self, b: Builder) -> None:
        """Lay B out as panels of `width` columns, each with its rows adjacent."""
        panels, source, stride, depth, breadth, panel_size = b.arguments
        dtype = self.dtype
        width = self.width
        with b.loop(0, depth) as step, b.loop(0, breadth, width) as column:
            line = b.offset(panels, column.index // width * panel_size + step.index * width, dtype)
            masks: Sequence[Register | None] = [None] * self.vectors
            if self.ragged:
                masks = self._masks(b, breadth - column.index, self.vectors)
            self._copy(b, b.offset(source, step.index * stride + column.index, dtype), line, masks)

    def _pack_transposed_b(self, b: Builder) -> None:
        """Do as `_pack_b` for a B whose columns are contiguous, a square at a time."""
        panels, source, stride, depth, breadth, panel_size = b.arguments
        dtype = self.dtype
        lanes = self.lanes
        width = self.width
        with b.loop(0, (breadth + (width - 1)) // width * width, lanes) as column:
            first = column.index
            panel = b.offset(panels, first // width * panel_size + first % width, dtype)
            starts = [
                b.offset(source, b.minimum(first + k, breadth - 1) * stride, dtype)
                for k in range(lanes)
            ]
            with b.loop(0, depth, lanes) as step:
                (mask,) = self._masks(b, depth - step.index, 1)
                square = [
                    b.load(b.offset(start, step.index, dtype), dtype, lanes, mask)
                    for start in starts
                ]
                lines = b.transposed(square)
                corner = b.offset(panel, step.index * width, dtype)
                for k, line in enumerate(lines):
                    b.store(line, b.offset(corner, k * width, dtype))

    def _masks(self, b: Builder, count: Register, vectors: int) -> list[Register]:
        """Mask all but the first `count` elements of so many vectors."""
        count = b.minimum(count, vectors * self.lanes)
        return [b.first_lanes(count - v * self.lanes, self.lanes) for v in range(vectors)]

    def _copy(
        self, b: Builder, source: Register, out: Register, masks: Sequence[Register | None]
    ) -> None:
        """Copy one vector for each mask. Lanes that are masked off become 0."""
        dtype = self.dtype
        for v, mask in enumerate(masks):
            vector = b.load(b.offset(source, v * self.lanes, dtype), dtype, self.lanes, mask)
            b.store(vector, b.offset(out, v * self.lanes, dtype))
