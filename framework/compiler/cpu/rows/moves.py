"""Copies rows out of a table and into it.

Rows picked at random miss the cache, so the loop asks for a row some turns before it needs it.
"""

import math
from dataclasses import dataclass

import numpy as np

import prim
from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.rows.row_loops import (
    BYTES_PER_THREAD,
    copy_row,
    load_index,
    prepare_over_items,
    row_bytes,
    run_call,
)
from framework.compiler.cpu.scratch import CACHE_LINE
from framework.compiler.llvm.builder import Builder, Module, Register
from framework.core.atomic import NativeCall
from prim.dtypes import int32, int64, uint8
from prim.value import HasType

_ROWS_AHEAD = 16
_LINES_PREFETCHED = 16


def is_worth_taking_natively(table: HasType, indices: HasType) -> bool:
    """Whether `table[indices]` has rows so long and so many that the kernel beats NumPy."""
    size: int = math.prod(table.shape[1:]) * table.dtype.itemsize
    return size >= CACHE_LINE and math.prod(indices.shape) * size >= 2 * BYTES_PER_THREAD


def take_rows(table: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """Run `prim.gather`, natively where many rows are taken from a row-major table."""
    is_plain = len(indices) == 1 and table.flags.c_contiguous
    if not is_plain or not is_worth_taking_natively(table, indices[0]):
        return prim.gather.run([table, *indices], {})
    (numbers,) = indices
    height = len(table)
    least = int(numbers.min())
    if least < -height or int(numbers.max()) >= height:
        return prim.gather.run([table, numbers], {})  # Raises the op's own error.
    numbers = np.ascontiguousarray(numbers, int64)
    if least < 0:
        numbers = numbers % height
    rows = np.empty((*indices[0].shape, *table.shape[1:]), table.dtype)
    kernel = _MoveKernel(row_bytes(table), into_table=False)
    run_call(prepare_over_items(kernel, numbers.size, rows.nbytes, table, numbers, rows))
    return rows


def prepare_row_write(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> NativeCall:
    """Prepare `table[indices] = rows`. See `Backend.prepare_row_write`."""
    kernel = _MoveKernel(row_bytes(table), into_table=True)
    return prepare_over_items(kernel, len(indices), rows.nbytes, table, indices, rows)


@dataclass(frozen=True)
class _MoveKernel:
    row_bytes: int
    into_table: bool

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        begin, end = record.chunk(record.integer())
        table, indices, rows = (record.pointer() for _ in range(3))

        def table_row(position: Register) -> Register:
            return b.offset(table, load_index(b, indices, position) * self.row_bytes)

        with b.loop(begin, end) as loop:
            self._prefetch(b, table_row(b.minimum(loop.index + _ROWS_AHEAD, end - 1)))
            inside = table_row(loop.index)
            outside = b.offset(rows, loop.index * self.row_bytes)
            if self.into_table:
                copy_row(b, outside, inside, self.row_bytes, uint8)
            else:
                copy_row(b, inside, outside, self.row_bytes, uint8)

    def _prefetch(self, b: Builder, row: Register) -> None:
        # For writing or for reading, into every level of the data cache.
        hints = [b.constant(hint, int32) for hint in (self.into_table, 3, 1)]
        span = min(self.row_bytes + CACHE_LINE - 1, _LINES_PREFETCHED * CACHE_LINE)
        for byte in range(0, span, CACHE_LINE):
            b.call("llvm.prefetch.p0", b.offset(row, byte), *hints)
