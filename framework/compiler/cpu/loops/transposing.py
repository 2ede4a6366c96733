"""A copy that changes which axis is contiguous, by transposing squares in registers.

That is several times faster than gathering an element from each of many cache lines.
"""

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
from framework.compiler.llvm.builder import Module, Register
from framework.compiler.llvm.target import current_target
from prim.dtypes import DType, bool_, uint8

_BLOCK = 64
_SMALLEST_SIDE = 4
_FEWEST_ELEMENTS = 4096
_ELEMENTS_PER_PART = 32768


class TransposeKernel(NamedTuple):
    dtype: DType
    lanes: int
    batch_rank: int

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        dtype, lanes, batch_rank = self
        tasks, rows, columns, source_stride, out_stride = record.integers(5)
        batch, source_strides, out_strides = (record.integers(batch_rank) for _ in range(3))
        source = record.pointer()
        out = record.pointer()
        row_blocks = (rows + (_BLOCK - 1)) // _BLOCK
        column_blocks = (columns + (_BLOCK - 1)) // _BLOCK
        with b.loop(*record.chunk(tasks)) as task:
            left = task.index % column_blocks * _BLOCK
            band = task.index // column_blocks
            top = band % row_blocks * _BLOCK
            matrix = band // row_blocks
            source = b.offset(source, batch_offset(matrix, batch, source_strides), dtype)
            out = b.offset(out, batch_offset(matrix, batch, out_strides), dtype)
            with (
                b.loop(top, b.minimum(top + _BLOCK, rows), lanes) as row,
                b.loop(left, b.minimum(left + _BLOCK, columns), lanes) as column,
            ):
                # A square that would cross the edge moves back, and copies some elements again.
                i = b.minimum(row.index, rows - lanes)
                j = b.minimum(column.index, columns - lanes)
                start = b.offset(source, j * source_stride + i, dtype)
                end = b.offset(out, i * out_stride + j, dtype)
                transpose_square(dtype, lanes, start, end, source_stride, out_stride)


def transpose_square(
    dtype: DType,
    lanes: int,
    source: Register,
    out: Register,
    source_stride: Register,
    out_stride: Register,
) -> None:
    """Emit the copy of a square of as many rows as a vector has lanes."""
    b = source.builder
    rows = [b.load(b.offset(source, source_stride * k, dtype), dtype, lanes) for k in range(lanes)]
    for k, line in enumerate(b.transposed(rows)):
        b.store(line, b.offset(out, out_stride * k, dtype))


@dataclass
class TransposeLaunch:
    """A copy from a view contiguous along its last axis but one, to one along its last."""

    kernel: TransposeKernel
    views: list[View]

    @property
    def work(self) -> int:
        return math.prod(self.views[0].shape)

    @property
    def label(self) -> str:
        return format_label("transpose {}", self.views[0].shape)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        source, out = self.views
        *batch, rows, columns = out.shape
        tasks = math.prod(batch) * -(-rows // _BLOCK) * -(-columns // _BLOCK)
        record = [tasks, rows, columns, source.strides[-1], out.strides[-2]]
        record += [*batch, *source.strides[:-2], *out.strides[:-2]]
        parts = part_count(threads, tasks, self.work // _ELEMENTS_PER_PART)
        return LaunchArguments(parts, [*record, *locate(source), *locate(out)])


def can_transpose(source: View, axis: int) -> bool:
    """Whether `transpose_launch` is a good way to make `axis` the contiguous one."""
    if source.strides[axis] in (0, 1) or 1 not in source.strides:
        return False
    side = min(source.shape[axis], source.shape[source.strides.index(1)])
    return side >= _SMALLEST_SIDE and math.prod(source.without_repeats().shape) >= _FEWEST_ELEMENTS


def transpose_launch(source: View, out: View, axis: int) -> TransposeLaunch:
    """Copy to a view that is contiguous along `axis`."""
    across = source.strides.index(1)
    batch = [k for k, size in enumerate(source.shape) if size > 1 and k not in (across, axis)]
    order = [*batch, across, axis]
    side = min(source.shape[axis], source.shape[across])
    full_vector = current_target().vector_bytes // max(4, source.dtype.itemsize)
    lanes = full_vector if side >= full_vector else 1 << (int(side).bit_length() - 1)
    kernel = TransposeKernel(uint8 if source.dtype == bool_ else source.dtype, lanes, len(batch))
    return TransposeLaunch(kernel, [source.transpose(order), out.transpose(order)])
