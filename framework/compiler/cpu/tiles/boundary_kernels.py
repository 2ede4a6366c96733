"""The small kernels that run before and after a tile kernel. Each serves every region."""

from dataclasses import dataclass

from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.llvm.builder import Module
from framework.compiler.llvm.lowering import cast
from prim.dtypes import DType, float64, int64


@dataclass(frozen=True)
class PackKernel:
    """Copies operands into one block, which a single register can then address.

    Contiguous ones of any dtype come first, and then strided stacks of matrices of `dtype`.
    Threads share the matrices of each stack.
    """

    dtype: DType

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        block = record.pointer()
        with record.items():
            source = record.pointer()
            start, nbytes = record.integers(2)
            with b.when(record.part < 1):
                b.copy(source, b.offset(block, start), nbytes)
        with record.items():
            source = record.pointer()
            packed = b.offset(block, record.integer())
            count, rows, columns, matrix_stride, row_stride, column_stride = record.integers(6)
            with b.loop(*record.chunk(count)) as matrix, b.loop(0, rows) as row:
                skipped = matrix.index * matrix_stride + row.index * row_stride
                line = b.offset(source, skipped, self.dtype)
                out = b.offset(packed, (matrix.index * rows + row.index) * columns, self.dtype)
                with b.loop(0, columns) as column:
                    address = b.offset(line, column.index * column_stride, self.dtype)
                    b.store(b.load(address, self.dtype), b.offset(out, column.index, self.dtype))


@dataclass(frozen=True)
class FinishKernel:
    """Adds up the chunks' totals in a fixed order, and writes the results that are sums."""

    dtype: DType

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        lanes = b.target.lanes(float64)
        chunks, sum_count = record.integers(2)
        totals = record.pointer()
        with b.loop(0, sum_count, lanes) as loop:
            total = b.offset(totals, loop.index, float64)
            with b.loop(1, chunks, carried=[b.load(total, float64, lanes)]) as chunk:
                term = b.offset(total, chunk.index * sum_count, float64)
                chunk.next = [chunk.values[0] + b.load(term, float64, lanes)]
            b.store(chunk.results[0], total)
        with record.items():
            width, term_count = record.integers(2)
            starts = record.pointer()
            result = record.pointer()
            with b.loop(0, width) as element:
                start = b.load(b.offset(starts, element.index, int64), int64)
                with b.loop(start, start + term_count, carried=[b.constant(0, float64)]) as loop:
                    term = b.load(b.offset(totals, loop.index, float64), float64)
                    loop.next = [loop.values[0] + term]
                total = cast(loop.results[0], dtype=self.dtype)
                b.store(total, b.offset(result, element.index, self.dtype))
