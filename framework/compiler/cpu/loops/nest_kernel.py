"""The code of a fused loop nest: loads, elementwise ops, stores and reductions.

The index space is cut into blocks, which threads share out. A reduction over several blocks leaves
a partial result for each, so no result depends on which thread ran what.
"""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from framework.compiler.cpu.llvm.builder import Module, Register
from framework.compiler.cpu.llvm.lowering import LOWERINGS, cast, lower
from framework.compiler.cpu.loops.kernels import RecordReader
from prim.dtypes import DType, bool_, float32, float64, int64
from prim.op import Op

# The elementwise rule that each reduction folds with.
FOLDS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}


class Stride(enum.Enum):
    ZERO = 0
    UNIT = 1
    GIVEN = 2


class Tail(enum.Enum):
    """How the elements after the last whole vector are handled."""

    NONE = 0
    MASK_ALL = 1
    MASK_LAST = 2


class Access(NamedTuple):
    dtype: DType
    strides: tuple[Stride, ...]


class Instruction(NamedTuple):
    """Values are numbered: the loads first, then the instructions' results."""

    op: Op
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]


class NestKernel(NamedTuple):
    """Axes are in loop order: `kept` of them, then the reduced ones.

    `accesses` are the loads, then one for each of `stores`, then one for each of `reductions`.
    """

    rank: int
    kept: int
    vector_axis: int
    lanes: int
    tail: Tail
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    reductions: tuple[tuple[str, int], ...]

    def emit(self, module: Module, name: str) -> None:
        _Emitter(self, RecordReader(module, name)).emit()


class _Position(NamedTuple):
    """What the enclosing loops have settled."""

    pointers: list[Register]
    loaded: dict[int, Register]
    mask: Register | None = None


class _Emitter:
    def __init__(self, kernel: NestKernel, record: RecordReader) -> None:
        self.kernel, self.record, self.b = kernel, record, record.builder
        self.first_reduction = len(kernel.accesses) - len(kernel.reductions)
        self.first_store = self.first_reduction - len(kernel.stores)
        # Each load is made just inside the last loop that moves it.
        self.depths = [
            max(
                (
                    axis + 1
                    for axis, stride in enumerate(access.strides)
                    if stride is not Stride.ZERO
                ),
                default=0,
            )
            for access in kernel.accesses[: self.first_store]
        ]
        self.strides: list[dict[int, Register]] = []
        self.ranges: list[tuple[Register, Register]] = []

    def emit(self) -> None:
        b, kernel, record = self.b, self.kernel, self.record
        tasks, axes, pointers = (
            record.integer(),
            [record.integers(5) for _ in range(kernel.rank)],
            [],
        )
        for access in kernel.accesses:
            pointers.append(record.pointer())
            self.strides.append(
                {
                    k: record.integer()
                    for k, kind in enumerate(access.strides)
                    if kind is Stride.GIVEN
                }
            )
        with b.loop(*record.share(tasks)) as task:
            partial = b.index(0)
            for size, block, blocks, period, partial_stride in axes:
                which = task.index // period % blocks
                self.ranges.append((which * block, b.minimum(which * block + block, size)))
                partial += which * partial_stride
            for k in range(self.first_reduction, len(pointers)):
                pointers[k] = b.offset(pointers[k], partial, kernel.accesses[k].dtype)
            self.descend(0, _Position(pointers, {}), [])

    def descend(self, axis: int, at: _Position, totals: list[Register]) -> list[Register]:
        """Everything inside the loops before `axis`. Returns the reductions' running totals."""
        loads = {k: self.load(k, at) for k, depth in enumerate(self.depths) if depth == axis}
        at = at._replace(loaded=at.loaded | loads)
        if axis == self.kernel.rank:
            return self.body(at, totals)
        if axis != self.kernel.kept:
            return self.sweep(axis, at, totals)
        reductions = list(enumerate(self.kernel.reductions, self.first_reduction))
        totals = self.sweep(
            axis,
            at,
            [self.neutral(name, self.kernel.accesses[k].dtype) for k, (name, _) in reductions],
        )
        for (k, (name, _)), total in zip(reductions, totals, strict=True):
            while self.kernel.vector_axis >= axis and total.lanes > 1:
                total = LOWERINGS[FOLDS[name]].emit(*self.b.halves(total))
            self.store(k, cast(total, dtype=self.kernel.accesses[k].dtype), at)
        return []

    def sweep(self, axis: int, at: _Position, totals: list[Register]) -> list[Register]:
        b, kernel, (start, stop) = self.b, self.kernel, self.ranges[axis]
        is_vector = axis == kernel.vector_axis
        step, tail = (kernel.lanes, kernel.tail) if is_vector else (1, Tail.NONE)
        end = stop & -step if tail is Tail.MASK_LAST else stop
        with b.loop(start, end, step, totals) as loop:
            mask = b.first_lanes(stop - loop.index, step) if tail is Tail.MASK_ALL else at.mask
            loop.next = self.descend(
                axis + 1, self.advance(at, axis, loop.index, mask), loop.values
            )
        totals = list(loop.results)
        if tail is Tail.MASK_LAST:
            with b.when(end < stop, totals):
                totals[:] = self.descend(
                    axis + 1, self.advance(at, axis, end, b.first_lanes(stop - end, step)), totals
                )
        return totals

    def advance(
        self, at: _Position, axis: int, index: Register, mask: Register | None
    ) -> _Position:
        pointers = list(at.pointers)
        for k, (dtype, strides) in enumerate(self.kernel.accesses):
            if strides[axis] is not Stride.ZERO:
                distance = index if strides[axis] is Stride.UNIT else index * self.strides[k][axis]
                pointers[k] = self.b.offset(pointers[k], distance, dtype)
        return _Position(pointers, at.loaded, mask)

    def body(self, at: _Position, totals: list[Register]) -> list[Register]:
        b, kernel = self.b, self.kernel
        values = [at.loaded[k] for k in range(self.first_store)]
        stores = {value: k for k, value in enumerate(kernel.stores, self.first_store)}
        for op, operands, attrs in kernel.instructions:
            values.append(lower(b, op, [values[k] for k in operands], dict(attrs)))
            # Storing at once frees the register.
            if (access := stores.get(len(values) - 1)) is not None:
                self.store(access, values[-1], at)
        updated = []
        for (name, value), total in zip(kernel.reductions, totals, strict=True):
            folded = LOWERINGS[FOLDS[name]].emit(total, cast(values[value], dtype=total.dtype))
            updated.append(folded if at.mask is None else b.select(at.mask, folded, total))
        return updated

    def neutral(self, name: str, dtype: DType) -> Register:
        if name == "reduce_sum":
            # Summing float32 in float64 costs little, and then the order hardly matters.
            return self.b.constant(0, float64 if dtype == float32 else dtype, self.kernel.lanes)
        ends: tuple[float, float] = (False, True) if dtype == bool_ else (-math.inf, math.inf)
        if dtype.kind in "iu":
            ends = np.iinfo(dtype).min, np.iinfo(dtype).max
        return self.b.constant(ends[name == "reduce_min"], dtype, self.kernel.lanes)

    def addresses(self, k: int, at: _Position) -> Register:
        """The first lane's address, or each lane's if they are not adjacent."""
        stride = self.strides[k].get(self.kernel.vector_axis)
        if stride is None:
            return at.pointers[k]
        lanes = self.b.vector(range(self.kernel.lanes), int64)
        return self.b.offset(at.pointers[k], lanes * stride, self.kernel.accesses[k].dtype)

    def load(self, k: int, at: _Position) -> Register:
        dtype, strides = self.kernel.accesses[k]
        if strides[self.kernel.vector_axis] is Stride.ZERO:
            return self.b.splat(self.b.load(at.pointers[k], dtype), self.kernel.lanes)
        return self.b.load(self.addresses(k, at), dtype, self.kernel.lanes, at.mask)

    def store(self, k: int, value: Register, at: _Position) -> None:
        self.b.store(value, self.addresses(k, at), at.mask)
