"""A copy that changes which axis is contiguous, by turning squares over in registers.

That is several times faster than gathering an element from each of many cache lines.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from framework.compiler.cpu.llvm.builder import Module
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.loops.kernels import Arguments, RecordReader, locate
from framework.compiler.cpu.loops.views import View
from prim.dtypes import DType, bool_, uint8

_BLOCK = 64
_SMALLEST_SIDE, _FEWEST_ELEMENTS, _ELEMENTS_PER_PART = 4, 4096, 32768


class TransposeKernel(NamedTuple):
    dtype: DType
    lanes: int
    batch_rank: int

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b, dtype, lanes = record.builder, self.dtype, self.lanes
        tasks, rows, columns, source_stride, out_stride = record.integers(5)
        batch_axes = [record.integers(3) for _ in range(self.batch_rank)]
        source, out = record.pointer(), record.pointer()
        row_blocks, column_blocks = (
            (rows + (_BLOCK - 1)) // _BLOCK,
            (columns + (_BLOCK - 1)) // _BLOCK,
        )
        with b.loop(*record.share(tasks)) as task:
            left, rest = task.index % column_blocks * _BLOCK, task.index // column_blocks
            top, batch = rest % row_blocks * _BLOCK, rest // row_blocks
            for size, source_step, out_step in batch_axes:
                source = b.offset(source, batch % size * source_step, dtype)
                out = b.offset(out, batch % size * out_step, dtype)
                batch //= size
            with (
                b.loop(top, b.minimum(top + _BLOCK, rows), lanes) as row,
                b.loop(left, b.minimum(left + _BLOCK, columns), lanes) as column,
            ):
                # A square that would cross the edge moves back, and copies some elements again.
                i, j = b.minimum(row.index, rows - lanes), b.minimum(column.index, columns - lanes)
                corner = b.offset(source, j * source_stride + i, dtype)
                square = [
                    b.load(b.offset(corner, k * source_stride, dtype), dtype, lanes)
                    for k in range(lanes)
                ]
                corner = b.offset(out, i * out_stride + j, dtype)
                for k, line in enumerate(b.transposed(square)):
                    b.store(line, b.offset(corner, k * out_stride, dtype))


@dataclass
class TransposeLaunch:
    """The source is contiguous along its last axis but one, and the destination along its last."""

    kernel: TransposeKernel
    views: list[View]

    @property
    def work(self) -> int:
        return math.prod(self.views[0].shape)

    @property
    def label(self) -> str:
        return f"transpose {list(self.views[0].shape)}"

    def arguments(self, threads: int, workspace: int) -> Arguments:
        source, out = self.views
        *batch, rows, columns = out.shape
        tasks = math.prod(batch) * -(-rows // _BLOCK) * -(-columns // _BLOCK)
        record = [tasks, rows, columns, source.strides[-1], out.strides[-2]]
        for axis in reversed(range(len(batch))):
            record += [batch[axis], source.strides[axis], out.strides[axis]]
        parts = max(1, min(threads, tasks, self.work // _ELEMENTS_PER_PART))
        return Arguments(parts, [*record, *locate(source), *locate(out)])


def can_transpose(source: View, axis: int) -> bool:
    """Whether `transpose` is a good way to make `axis` the contiguous one."""
    if source.strides[axis] in (0, 1) or 1 not in source.strides:
        return False
    side = min(source.shape[axis], source.shape[source.strides.index(1)])
    return side >= _SMALLEST_SIDE and math.prod(source.without_repeats().shape) >= _FEWEST_ELEMENTS


def transpose(source: View, out: View, axis: int) -> TransposeLaunch:
    """Copy to a view that is contiguous along `axis`."""
    across = source.strides.index(1)
    order = [
        *(k for k, size in enumerate(source.shape) if size > 1 and k not in (across, axis)),
        across,
        axis,
    ]
    side = min(source.shape[axis], source.shape[across])
    lanes = min(
        current_target().vector_bytes // max(4, source.dtype.itemsize), 1 << side.bit_length() - 1
    )
    kernel = TransposeKernel(
        uint8 if source.dtype == bool_ else source.dtype, lanes, len(order) - 2
    )
    return TransposeLaunch(kernel, [source.transpose(order), out.transpose(order)])
