"""QR factorisation by Householder reflections, in float64 and with LAPACK's signs.

LAPACK spends most of its time on calls when a matrix is the size of one layer. Here a *panel* of a
few vectors of columns stays in the first-level cache while every reflection passes over it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.fusion.views import SCRATCH_SLOT, View
from framework.compiler.llvm.builder import Builder, Index, Module, Register
from framework.compiler.llvm.lowering import cast
from framework.compiler.llvm.maths import copysign, fabs
from framework.compiler.llvm.target import current_target
from prim.dtypes import DType, float64

# Vectors across a panel.
_VECTORS = 4
_WORK_PER_PART = 20_000


class HouseholderKernel(NamedTuple):
    """Each task is one matrix of the batch."""

    dtype: DType
    lanes: int
    batch_rank: int

    def emit(self, module: Module, name: str) -> None:
        reflect = subroutine(module, "reflect", 3, 2, partial(_reflect, self.lanes))
        _Emitter(self, RecordReader(module, name), reflect).emit()


class _Emitter:
    """Reflection `k` is `I - scales[k] * outer(v, v)`, where `v` is row `k` of `vectors`."""

    def __init__(self, kernel: HouseholderKernel, record: RecordReader, reflect: str) -> None:
        self.kernel = kernel
        self.record = record
        self.b = b = record.builder
        self.reflect = reflect
        self.width = _VECTORS * kernel.lanes
        self.count, self.rows, self.columns, part_bytes = record.integers(4)
        self.panel = b.offset(record.pointer(), record.part * part_bytes)
        self.vectors = b.offset(self.panel, self.rows * self.width, float64)
        self.scales = b.offset(self.vectors, self.rows * self.columns, float64)

    def emit(self) -> None:
        b = self.b
        record = self.record
        dtype, _, batch_rank = self.kernel
        batch = record.integers(batch_rank)
        a, q, r = (record.pointer() for _ in range(3))
        strides = record.integers(batch_rank + 2)
        with b.loop(*record.chunk(self.count)) as matrix:
            a = b.offset(a, batch_offset(matrix.index, batch, strides), dtype)
            q = b.offset(q, matrix.index * self.rows * self.columns, dtype)
            r = b.offset(r, matrix.index * self.columns * self.columns, dtype)
            with b.loop(0, self.columns, self.width) as panel:
                first = panel.index
                stop = b.minimum(first + self.width, self.columns)
                self._load(a, strides[-2:], first, stop)
                self._triangularise(first, stop)
                self._store(r, self.columns, first, stop)
                self._accumulate(first, stop)
                self._store(q, self.rows, first, stop)

    def _load(self, a: Register, strides: Sequence[Register], first: Index, stop: Index) -> None:
        b = self.b
        dtype = self.kernel.dtype
        with b.loop(0, self.rows) as i:
            self._clear(i.index)
            with b.loop(first, stop) as j:
                x = b.load(b.offset(a, i.index * strides[0] + j.index * strides[1], dtype), dtype)
                b.store(cast(x, dtype=float64), self._at(i.index, j.index - first))

    def _triangularise(self, first: Register, stop: Register) -> None:
        """Make the panel those columns of R."""
        b = self.b
        with b.loop(0, first) as k:
            self._apply(k.index)
        with b.loop(first, stop) as k:
            column = k.index - first
            diagonal = self._find_reflection(k.index, column)
            self._apply(k.index)
            b.store(diagonal, self._at(k.index, column))
            with b.loop(k.index + 1, self.rows) as i:
                b.store(b.constant(0, float64), self._at(i.index, column))

    def _find_reflection(self, k: Register, column: Register) -> Register:
        """Store the one that clears a column below row `k`, and return its new element there."""
        b = self.b
        zero = b.constant(0, float64)
        head = b.load(self._at(k, column), float64)
        with b.loop(k + 1, self.rows, carried=[zero]) as i:
            i.next = [b.maximum(fabs(b.load(self._at(i.index, column), float64)), i.values[0])]
        is_needed = i.results[0] > 0
        # In units of the largest element, no square leaves the range.
        unit = b.select(is_needed, b.maximum(fabs(head), i.results[0]), 1)
        with b.loop(k, self.rows, carried=[zero]) as i:
            x = b.load(self._at(i.index, column), float64) / unit
            b.store(x, self._vector(k, i.index))
            i.next = [b.fma(x, x, i.values[0])]
        length = copysign(b.intrinsic("sqrt", i.results[0]), head)
        pivot = head / unit + length
        inverse = b.select(is_needed, 1 / pivot, 0)
        b.store(b.constant(1, float64), self._vector(k, k))
        with b.loop(k + 1, self.rows) as i:
            address = self._vector(k, i.index)
            b.store(b.load(address, float64) * inverse, address)
        b.store(b.select(is_needed, pivot / length, 0), b.offset(self.scales, k, float64))
        return b.select(is_needed, -length * unit, head)

    def _accumulate(self, first: Register, stop: Register) -> None:
        """Make the panel those columns of Q, which no later reflection changes."""
        b = self.b
        with b.loop(0, self.rows) as i:
            self._clear(i.index)
        with b.loop(first, stop) as j:
            b.store(b.constant(1, float64), self._at(j.index, j.index - first))
        with b.loop(0, stop) as k:
            self._apply(stop - 1 - k.index)

    def _store(self, out: Register, rows: Register, first: Register, stop: Register) -> None:
        b = self.b
        dtype = self.kernel.dtype
        with b.loop(0, rows) as i, b.loop(first, stop) as j:
            x = cast(b.load(self._at(i.index, j.index - first), float64), dtype=dtype)
            b.store(x, b.offset(out, i.index * self.columns + j.index, dtype))

    def _apply(self, k: Register) -> None:
        scale = self.b.offset(self.scales, k, float64)
        self.b.call(self.reflect, self.panel, self._vector(k, 0), scale, k, self.rows)

    def _clear(self, row: Register) -> None:
        self.b.store(self.b.constant(0, float64, self.width), self._at(row, 0))

    def _at(self, row: Register, column: Index) -> Register:
        return self.b.offset(self.panel, row * self.width + column, float64)

    def _vector(self, k: Register, row: Index) -> Register:
        return self.b.offset(self.vectors, k * self.rows + row, float64)


def _reflect(lanes: int, b: Builder) -> None:
    """Apply one reflection to the rows of a panel from `start` on."""
    panel, vector, scale, start, stop = b.arguments
    width = _VECTORS * lanes

    def row(i: Register) -> tuple[Register, Register]:
        return b.load(b.offset(vector, i, float64), float64), b.offset(panel, i * width, float64)

    with b.loop(start, stop, carried=[b.constant(0, float64, width)]) as i:
        element, address = row(i.index)
        i.next = [b.fma(element, b.load(address, float64, width), i.values[0])]
    change = i.results[0] * -b.load(scale, float64)
    with b.loop(start, stop) as i:
        element, address = row(i.index)
        b.store(b.fma(element, change, b.load(address, float64, width)), address)


@dataclass
class HouseholderLaunch:
    """The operands and the results are those of a `householder` node."""

    operands: Sequence[View]
    results: Sequence[View]

    @property
    def views(self) -> list[View]:
        return [*self.operands, *self.results]

    @property
    def kernel(self) -> HouseholderKernel:
        a = self.views[0]
        return HouseholderKernel(a.dtype, current_target().lanes(float64), len(a.shape) - 2)

    @property
    def work(self) -> int:
        return self.views[0].size * self.views[0].shape[-1]

    @property
    def label(self) -> str:
        return format_label("qr {}", self.views[0].shape)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        a, q, r = self.views
        *batch, rows, columns = a.shape
        elements = rows * (_VECTORS * self.kernel.lanes + columns) + columns
        part_bytes = whole_lines(elements * float64.itemsize)
        record = [math.prod(batch), rows, columns, part_bytes, SCRATCH_SLOT, workspace, *batch]
        record += [*locate(a), *locate(q), *locate(r), *a.strides]
        parts = part_count(threads, math.prod(batch), self.work // _WORK_PER_PART)
        return LaunchArguments(parts, record, parts * part_bytes)
