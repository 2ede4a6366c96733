"""Groups the positions that hold the same index into runs, which kernels take one by one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.driver import prepare_call
from framework.compiler.cpu.rows.row_loops import copy_row, load_index, run_call
from framework.compiler.llvm.builder import Builder, Module, Register
from prim.dtypes import DType, int64

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS


def find_runs(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions, stably sorted by index, and the bounds of the runs among them.

    The indices are int64, and none is negative.
    """
    # A radix sort, since NumPy's stable sort of 64-bit keys would cost as much as an update.
    count = len(indices)
    order = np.arange(count, dtype=int64)
    spare = np.empty(count, int64)
    for shift in range(0, int(indices.max(initial=0)).bit_length(), _DIGIT_BITS):
        arrays = [indices, order, spare, np.zeros(_DIGITS, int64)]
        run_call(prepare_call(_SORT_BY_DIGIT, 1, [count, shift], arrays))
        order, spare = spare, order
    ordered = indices[order]
    is_bound = np.ones(count + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_bound[1:count])
    return order, np.flatnonzero(is_bound)


@dataclass(frozen=True)
class _SortKernel:
    """A stable counting sort by one digit, for one thread."""

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        count, shift = record.integers(2)
        indices, order, result, counters = (record.pointer() for _ in range(4))

        def count_digit(position: Register) -> Register:
            digit = (load_index(b, indices, position) >> shift) & (_DIGITS - 1)
            counter = b.offset(counters, digit, int64)
            before = b.load(counter, int64)
            b.store(before + 1, counter)
            return before

        with b.loop(0, count) as loop:
            count_digit(loop.index)
        # Each counter becomes the place in the result at which its digit starts.
        with b.loop(0, _DIGITS, carried=[b.index(0)]) as loop:
            (start,) = loop.values
            loop.next = [start + load_index(b, counters, loop.index)]
            b.store(start, b.offset(counters, loop.index, int64))
        with b.loop(0, count) as loop:
            position = load_index(b, order, loop.index)
            b.store(position, b.offset(result, count_digit(position), int64))


_SORT_BY_DIGIT = _SortKernel()


class IndexRun:
    """In generated code, the positions that share one index."""

    def __init__(self, b: Builder, order: Register, begin: Register, end: Register) -> None:
        self._b = b
        self._order = order
        self._begin = begin
        self._end = end
        self.first = load_index(b, order, begin)

    @contextmanager
    def positions(self, skip: int = 0) -> Iterator[Register]:
        """Loop over the positions, but for the first `skip`."""
        with self._b.loop(self._begin + skip, self._end) as loop:
            yield load_index(self._b, self._order, loop.index)

    def copy_first_row(self, rows: Register, width: int, dtype: DType) -> None:
        """Copy the row at the first position to the others."""
        b = self._b
        with self.positions(skip=1) as position:
            source = b.offset(rows, self.first * width, dtype)
            copy_row(b, source, b.offset(rows, position * width, dtype), width, dtype)


class RunReader:
    """Reads the start of a record: the number of runs, the sorted positions, begins and ends."""

    def __init__(self, record: RecordReader) -> None:
        self._b = record.builder
        self._chunk = record.chunk(record.integer())
        self._order = record.pointer()
        self._begins = record.pointer()
        self._ends = record.pointer()

    @contextmanager
    def each(self) -> Iterator[IndexRun]:
        """Loop over this thread's runs."""
        b = self._b
        with b.loop(*self._chunk) as loop:
            begin = load_index(b, self._begins, loop.index)
            end = load_index(b, self._ends, loop.index)
            yield IndexRun(b, self._order, begin, end)
