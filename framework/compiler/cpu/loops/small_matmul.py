"""Batches of products so small that packing their operands would take most of the time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from framework.compiler.cpu.calling_convention import (
    LaunchArguments,
    RecordReader,
    batch_offset,
    format_label,
    locate,
    part_count,
)
from framework.compiler.fusion.views import View
from framework.compiler.llvm.builder import Module
from prim.dtypes import DType

# The most rows, terms and columns.
LARGEST_SIDE = 8
_WORK_PER_PART = 20_000


class SmallMatmulKernel(NamedTuple):
    """Holds the whole of B in registers, a row in each. `has_rows` if those lie contiguous."""

    dtype: DType
    terms: int
    columns: int
    batch_rank: int
    has_rows: bool

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        dtype, terms, columns, batch_rank, has_rows = self
        count, rows = record.integers(2)
        batch = record.integers(batch_rank)
        left, right, out = (record.pointer() for _ in range(3))
        *a_strides, a_row, a_column = record.integers(batch_rank + 2)
        *b_strides, b_row, b_column = record.integers(batch_rank + 2)
        with b.loop(*record.chunk(count)) as matrix:
            left = b.offset(left, batch_offset(matrix.index, batch, a_strides), dtype)
            right = b.offset(right, batch_offset(matrix.index, batch, b_strides), dtype)
            lines = []
            for start in (b.offset(right, b_row * k, dtype) for k in range(terms)):
                if has_rows:
                    lines.append(b.load(start, dtype, columns))
                else:
                    addresses = [b.offset(start, b_column * j, dtype) for j in range(columns)]
                    lines.append(b.pack([b.load(address, dtype) for address in addresses]))
            with b.loop(0, rows) as row:
                total = b.constant(0, dtype, columns)
                for k, line in enumerate(lines):
                    x = b.load(b.offset(left, row.index * a_row + a_column * k, dtype), dtype)
                    total = b.fma(x, line, total)
                b.store(total, b.offset(out, (matrix.index * rows + row.index) * columns, dtype))


@dataclass
class SmallMatmulLaunch:
    """C = A B. The views are those of A, B and C, which have one batch shape."""

    views: list[View]

    @property
    def kernel(self) -> SmallMatmulKernel:
        _, b, _ = self.views
        *batch, terms, columns = b.shape
        return SmallMatmulKernel(b.dtype, int(terms), int(columns), len(batch), b.strides[-1] == 1)

    @property
    def work(self) -> int:
        a, b, _ = self.views
        return 2 * a.size + b.size

    @property
    def label(self) -> str:
        return format_label("matmul {} @ {}", self.views[0].shape, self.views[1].shape[-2:])

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        a, b, out = self.views
        *batch, rows, _ = out.shape
        record = [math.prod(batch), rows, *batch, *locate(a), *locate(b), *locate(out)]
        parts = part_count(threads, self.work // _WORK_PER_PART)
        return LaunchArguments(parts, [*record, *a.strides, *b.strides])
