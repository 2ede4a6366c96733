"""The code of a matrix product, C = A B, with C in row-major order.

A task is a block of C. For each slab of the inner dimension it packs its part of B into panels,
which stay in the second-level cache while a few rows of A at a time sweep over them, their sums in
registers. It runs on our pool: BLAS threads spin after each call, and would take its cores.
"""

from typing import NamedTuple

from framework.compiler.cpu.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.cpu.loops.kernels import RecordReader
from prim.dtypes import DType, int64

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
        tile, pack_a, pack_b = self._tile(module), self._pack_a(module), self._pack_b(module)
        record = RecordReader(module, name)
        b, dtype = record.builder, self.dtype
        tasks, m, n, k, m_block, n_block, k_block, m_blocks, n_blocks = record.integers(9)
        a_row, a_column, b_row, b_column, panel_size, a_size, part_size = record.integers(7)
        batch_axes = [record.integers(3) for _ in range(self.batch_rank)]
        left, right, out = record.pointer(), record.pointer(), record.pointer()
        packed_a = b.offset(record.pointer(), record.part * part_size, dtype)
        panels = b.offset(packed_a, a_size, dtype)

        with b.loop(*record.share(tasks)) as task:
            batch, i = (
                task.index // n_blocks // m_blocks,
                task.index // n_blocks % m_blocks * m_block,
            )
            j = task.index % n_blocks * n_block
            height, breadth = b.minimum(m_block, m - i), b.minimum(n_block, n - j)
            out = b.offset(out, (batch * m + i) * n + j, dtype)
            left, right = b.offset(left, i * a_row, dtype), b.offset(right, j * b_column, dtype)
            for size, a_stride, b_stride in batch_axes:
                left = b.offset(left, batch % size * a_stride, dtype)
                right = b.offset(right, batch % size * b_stride, dtype)
                batch //= size
            with b.loop(0, k, k_block) as slab:
                depth, source = (
                    b.minimum(k_block, k - slab.index),
                    b.offset(right, slab.index * b_row, dtype),
                )
                b.call(
                    pack_b,
                    panels,
                    source,
                    b_column if self.b_transposed else b_row,
                    depth,
                    breadth,
                    panel_size,
                )
                with b.loop(0, height, PACKED_ROWS) as band:
                    rows = b.minimum(PACKED_ROWS, height - band.index)
                    a, strides = (
                        b.offset(left, band.index * a_row + slab.index * a_column, dtype),
                        (a_row, a_column),
                    )
                    if self.a_transposed:
                        b.call(pack_a, packed_a, a, a_column, depth, rows)
                        a, strides = packed_a, (b.index(1), b.index(PACKED_ROWS))
                    with (
                        b.loop(0, rows, self.rows) as strip,
                        b.loop(0, breadth, self.width) as column,
                    ):
                        b.call(
                            tile,
                            b.offset(a, strip.index * strides[0], dtype),
                            b.offset(panels, column.index // self.width * panel_size, dtype),
                            b.offset(out, (band.index + strip.index) * n + column.index, dtype),
                            *(
                                *strides,
                                n,
                                depth,
                                rows - strip.index,
                                breadth - column.index,
                                slab.index,
                            ),
                        )

    def _helper(
        self, module: Module, pointers: int, integers: int, *key: object
    ) -> tuple[str, Builder | None]:
        """A function's name, and its builder unless another kernel of the module has written it."""
        name = ".".join(map(str, (*key, self.dtype.name)))
        if name in module.functions:
            return name, None
        return name, module.function(name, [*[POINTER] * pointers, *[int64] * integers], "noinline")

    def _masks(self, b: Builder, count: Register, vectors: int) -> list[Register]:
        count = b.minimum(count, vectors * self.lanes)
        return [b.first_lanes(count - v * self.lanes, self.lanes) for v in range(vectors)]

    def _tile(self, module: Module) -> str:
        name, b = self._helper(module, 3, 7, "tile", self.rows, self.vectors, self.ragged)
        if b is None:
            return name
        a, panel, out, a_row, a_column, out_row, depth, rows, columns, done = b.arguments
        dtype, lanes = self.dtype, self.lanes
        # Rows past the edge repeat the last one, and store the same values again.
        picked = [b.minimum(row, rows - 1) for row in range(self.rows)]
        a_rows = [b.offset(a, row * a_row, dtype) for row in picked]
        for row in picked:
            for v in range(0, self.width, 64 // dtype.itemsize):
                b.prefetch(b.offset(out, row * out_row + v, dtype))
        with b.loop(
            0, depth, carried=[b.constant(0, dtype, lanes)] * (self.rows * self.vectors)
        ) as step:
            line = b.offset(panel, step.index * self.width, dtype)
            ys = [
                b.load(b.offset(line, v * lanes, dtype), dtype, lanes) for v in range(self.vectors)
            ]
            sums, step.next = iter(step.values), []
            for a_start in a_rows:
                x = b.load(b.offset(a_start, step.index * a_column, dtype), dtype)
                step.next = [*step.next, *(b.fma(x, y, next(sums)) for y in ys)]
        masks = self._masks(b, columns, self.vectors) if self.ragged else [None] * self.vectors
        starts = [b.offset(out, row * out_row, dtype) for row in picked]
        places = [
            (b.offset(start, v * lanes, dtype), mask)
            for start in starts
            for v, mask in enumerate(masks)
        ]
        totals = list(step.results)
        with b.when(done > 0, totals):
            totals[:] = [
                x + b.load(at, dtype, lanes, mask)
                for x, (at, mask) in zip(totals, places, strict=True)
            ]
        for total, (at, mask) in zip(totals, places, strict=True):
            b.store(total, at, mask)
        return name

    def _pack_a(self, module: Module) -> str:
        """Copy a band of a transposed A, whose long strides would otherwise share a few cache sets."""
        if not self.a_transposed:
            return ""
        name, b = self._helper(module, 2, 3, "pack_a")
        if b is None:
            return name
        packed, source, stride, depth, rows = b.arguments
        vectors = PACKED_ROWS // self.lanes
        for condition, masks in (
            (rows >= PACKED_ROWS, None),
            (rows < PACKED_ROWS, self._masks(b, rows, vectors)),
        ):
            with b.when(condition), b.loop(0, depth) as step:
                line = b.offset(packed, step.index * PACKED_ROWS, self.dtype)
                self._copy(
                    b, line, b.offset(source, step.index * stride, self.dtype), vectors, masks
                )
        return name

    def _pack_b(self, module: Module) -> str:
        """Lay B out as panels of `width` columns, each with its rows adjacent."""
        name, b = self._helper(module, 2, 4, "pack_b", self.vectors, self.ragged, self.b_transposed)
        if b is None:
            return name
        panels, source, stride, depth, breadth, panel_size = b.arguments
        dtype, lanes, width = self.dtype, self.lanes, self.width
        if not self.b_transposed:
            with b.loop(0, depth) as step, b.loop(0, breadth, width) as column:
                line = b.offset(
                    panels, column.index // width * panel_size + step.index * width, dtype
                )
                masks = (
                    self._masks(b, breadth - column.index, self.vectors) if self.ragged else None
                )
                self._copy(
                    b,
                    line,
                    b.offset(source, step.index * stride + column.index, dtype),
                    self.vectors,
                    masks,
                )
            return name
        with b.loop(0, (breadth + (width - 1)) // width * width, lanes) as column:
            panel = b.offset(
                panels, column.index // width * panel_size + column.index % width, dtype
            )
            starts = [
                b.offset(source, b.minimum(column.index + k, breadth - 1) * stride, dtype)
                for k in range(lanes)
            ]
            with b.loop(0, depth, lanes) as step:
                (mask,) = self._masks(b, depth - step.index, 1)
                square = [
                    b.load(b.offset(start, step.index, dtype), dtype, lanes, mask)
                    for start in starts
                ]
                for k, row in enumerate(b.transposed(square)):
                    b.store(
                        row, b.offset(b.offset(panel, step.index * width, dtype), k * width, dtype)
                    )
        return name

    def _copy(
        self,
        b: Builder,
        out: Register,
        source: Register,
        vectors: int,
        masks: list[Register] | None,
    ) -> None:
        for v in range(vectors):
            value = b.load(
                b.offset(source, v * self.lanes, self.dtype),
                self.dtype,
                self.lanes,
                masks[v] if masks else None,
            )
            b.store(value, b.offset(out, v * self.lanes, self.dtype))
