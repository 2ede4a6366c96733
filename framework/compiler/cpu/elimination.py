"""Gaussian elimination with partial pivoting, on as many small matrices at once as fill a vector.

Each lane holds one matrix, so rows are swapped by selection and no lane branches.
"""

import math
from collections.abc import Sequence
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
from framework.compiler.cpu.scratch import whole_lines
from framework.compiler.fusion.views import SCRATCH_SLOT, View
from framework.compiler.llvm.builder import Index, Module, Register
from framework.compiler.llvm.lowering import cast
from framework.compiler.llvm.target import current_target
from prim.dtypes import DType, float64

_WORK_PER_PART = 12_000


class EliminationKernel(NamedTuple):
    """`dtypes` are those of the matrices and, if there are any, of the right-hand sides."""

    dtypes: tuple[DType, ...]
    lanes: int
    batch_rank: int

    def emit(self, module: Module, name: str) -> None:
        _Emitter(self, RecordReader(module, name)).emit()


class _Emitter:
    """Works on each matrix with its right-hand sides beside it: `size` rows of `width` vectors."""

    def __init__(self, kernel: EliminationKernel, record: RecordReader) -> None:
        self.kernel = kernel
        self.record = record
        self.b = record.builder
        self.count, self.size, self.width, part_bytes = record.integers(4)
        self.rows = self.b.offset(record.pointer(), record.part * part_bytes)

    def emit(self) -> None:
        b = self.b
        record = self.record
        dtypes, lanes, batch_rank = self.kernel
        batch = record.integers(batch_rank)
        operands = [(record.pointer(), record.integers(batch_rank + 2)) for _ in dtypes]
        pivots, *solutions = [record.pointer() for _ in dtypes]
        columns = self.width - self.size
        with b.loop(*record.chunk((self.count + (lanes - 1)) // lanes)) as group:
            first = group.index * lanes
            with b.loop(0, lanes) as lane:
                # Lanes past the end repeat the last matrix.
                which = b.minimum(first + lane.index, self.count - 1)
                for k, (start, strides) in enumerate(operands):
                    self._load(
                        k, batch_offset(which, batch, strides), start, strides[-2:], lane.index
                    )
            self._eliminate()
            self._substitute()
            with b.loop(0, b.minimum(self.count - first, lanes)) as lane, b.loop(0, self.size) as i:
                row = (first + lane.index) * self.size + i.index
                pivot = b.load(self._at(i.index, i.index, lane.index), float64)
                b.store(pivot, b.offset(pivots, row, float64))
                for out in solutions:
                    with b.loop(0, columns) as j:
                        x = b.load(self._at(i.index, self.size + j.index, lane.index), float64)
                        address = b.offset(out, row * columns + j.index, dtypes[1])
                        b.store(cast(x, dtype=dtypes[1]), address)

    def _load(
        self, k: int, entry: Index, start: Register, strides: Sequence[Register], lane: Register
    ) -> None:
        b = self.b
        dtype = self.kernel.dtypes[k]
        left = self.size if k else b.index(0)
        breadth = self.width - self.size if k else self.size
        with b.loop(0, self.size) as i, b.loop(0, breadth) as j:
            address = b.offset(start, i.index * strides[0] + j.index * strides[1] + entry, dtype)
            x = cast(b.load(address, dtype), dtype=float64)
            b.store(x, self._at(i.index, left + j.index, lane))

    def _eliminate(self) -> None:
        b = self.b
        with b.loop(0, self.size) as step:
            k = step.index
            with b.loop(k + 1, self.size) as i:
                sizes = [b.intrinsic("fabs", self._read(row, k)) for row in (i.index, k)]
                swaps = sizes[0] > sizes[1]
                with b.loop(k, self.width) as j:
                    upper = self._read(k, j.index)
                    lower = self._read(i.index, j.index)
                    b.store(b.select(swaps, lower, upper), self._at(k, j.index))
                    # Negating one of the two keeps the determinant.
                    b.store(b.select(swaps, -upper, lower), self._at(i.index, j.index))
            with b.loop(k + 1, self.size) as i:
                factor = self._read(i.index, k) / self._read(k, k)
                self._subtract(i.index, k, factor, k + 1)

    def _substitute(self) -> None:
        b = self.b
        with b.loop(0, self.size) as step:
            k = self.size - 1 - step.index
            with b.loop(self.size, self.width) as j:
                b.store(self._read(k, j.index) / self._read(k, k), self._at(k, j.index))
            with b.loop(0, k) as i:
                self._subtract(i.index, k, self._read(i.index, k), self.size)

    def _subtract(self, i: Register, k: Register, factor: Register, start: Register) -> None:
        """Take `factor` times row `k` from row `i`, from column `start` on."""
        with self.b.loop(start, self.width) as j:
            difference = self.b.fma(-factor, self._read(k, j.index), self._read(i, j.index))
            self.b.store(difference, self._at(i, j.index))

    def _read(self, i: Register, j: Register) -> Register:
        return self.b.load(self._at(i, j), float64, self.kernel.lanes)

    def _at(self, i: Register, j: Register, lane: Index = 0) -> Register:
        return self.b.offset(self.rows, (i * self.width + j) * self.kernel.lanes + lane, float64)


@dataclass
class EliminationLaunch:
    """The operands and the results are those of an `eliminate` node."""

    operands: Sequence[View]
    results: Sequence[View]

    @property
    def kernel(self) -> EliminationKernel:
        dtypes = tuple(x.dtype for x in self.operands)
        lanes = current_target().lanes(float64)
        return EliminationKernel(dtypes, lanes, len(self.operands[0].shape) - 2)

    @property
    def views(self) -> list[View]:
        return [*self.operands, *self.results]

    @property
    def work(self) -> int:
        return self.operands[0].shape[-1] * sum(x.size for x in self.operands)

    @property
    def label(self) -> str:
        return format_label("eliminate {}", self.operands[0].shape)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        *batch, size, _ = self.operands[0].shape
        width = sum(x.shape[-1] for x in self.operands)
        part_bytes = whole_lines(size * width * self.kernel.lanes * float64.itemsize)
        record = [math.prod(batch), size, width, part_bytes, SCRATCH_SLOT, workspace, *batch]
        for x in self.operands:
            record += [*locate(x), *x.strides]
        for x in self.results:
            record += locate(x)
        parts = part_count(threads, self.work // _WORK_PER_PART)
        return LaunchArguments(parts, record, parts * part_bytes)
