"""The code of a fused loop nest: loads, elementwise ops, stores and reductions.

The index space is cut into blocks, which are split among threads. A reduction over several blocks
leaves a partial result for each, so no result depends on which thread ran what.
"""

import enum
from typing import NamedTuple

from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.fusion.nest import Instruction
from framework.compiler.llvm.builder import Module, Register
from framework.compiler.llvm.lowering import cast, lower
from framework.compiler.llvm.reductions import combine, first_total
from prim.dtypes import DType, int64


class Stride(enum.IntEnum):
    """What the code knows of a stride. A `GIVEN` one comes in the record."""

    ZERO = 0
    UNIT = 1
    GIVEN = 2


class Tail(enum.Enum):
    """How the elements after the last whole vector are handled."""

    NONE = 0
    MASK_ALL = 1
    MASK_LAST = 2


class MemoryAccess(NamedTuple):
    """`rows` numbers an earlier load, which says in which row of a table each element lies."""

    dtype: DType
    strides: tuple[Stride, ...]
    rows: int | None = None


class NestKernel(NamedTuple):
    """A loop nest, with its axes in loop order: `kept` of them, then the reduced ones.

    `accesses` are the loads, then one for each of `stores`, then one for each of `reductions`.
    """

    rank: int
    kept: int
    vector_axis: int
    lanes: int
    tail: Tail
    accesses: tuple[MemoryAccess, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    reductions: tuple[tuple[str, int], ...]

    @property
    def scatters(self) -> bool:
        """Whether the last store adds to the rows of a table. There is then no reduction."""
        return bool(self.stores) and self.accesses[-1].rows is not None

    def emit(self, module: Module, name: str) -> None:
        _NestEmitter(self, RecordReader(module, name)).emit()


class _LoopState(NamedTuple):
    """What the enclosing loops have fixed: each access's address, the loads made, and the mask."""

    pointers: list[Register]
    loaded: dict[int, Register]
    mask: Register | None = None


class _NestEmitter:
    def __init__(self, kernel: NestKernel, record: RecordReader) -> None:
        self.kernel = kernel
        self.record = record
        self.b = record.builder
        self.first_reduction = len(kernel.accesses) - len(kernel.reductions)
        self.first_store = self.first_reduction - len(kernel.stores)
        self.load_depths: list[int] = []
        for access in kernel.accesses[: self.first_store]:
            after = 0 if access.rows is None else self.load_depths[access.rows]
            self.load_depths.append(max(_depth(access), after))
        self.row_strides: dict[int, Register] = {}
        self.given_strides: list[dict[int, Register]] = []
        self.ranges: list[tuple[Register, Register]] = []

    def emit(self) -> None:
        b = self.b
        record = self.record
        accesses = self.kernel.accesses
        tasks = record.integer()
        axes = [record.integers(5) for _ in range(self.kernel.rank)]
        pointers = []
        for k, access in enumerate(accesses):
            pointers.append(record.pointer())
            given = [axis for axis, kind in enumerate(access.strides) if kind is Stride.GIVEN]
            self.given_strides.append({axis: record.integer() for axis in given})
            if access.rows is not None:
                self.row_strides[k] = record.integer()
        height = record.integer() if self.kernel.scatters else b.index(0)
        with b.loop(*record.chunk(tasks)) as task:
            self.own_rows = [height * (task.index + k) // tasks for k in range(2)]
            partial = b.index(0)
            for size, block, blocks, period, partial_stride in axes:
                which = task.index // period % blocks
                start = which * block
                self.ranges.append((start, b.minimum(start + block, size)))
                partial += which * partial_stride
            for k in range(self.first_reduction, len(pointers)):
                pointers[k] = b.offset(pointers[k], partial, accesses[k].dtype)
            self.descend(0, _LoopState(pointers, {}), [])

    def descend(self, axis: int, state: _LoopState, totals: list[Register]) -> list[Register]:
        """Emit all that is inside the loops before `axis`. Returns the running totals."""
        due = [k for k, depth in enumerate(self.load_depths) if depth == axis]
        state = state._replace(loaded=dict(state.loaded))
        for k in due:
            state.loaded[k] = self.load(k, state)
        if self.kernel.scatters and (rows := self.kernel.accesses[-1].rows) in due:
            row = self.b.load(state.pointers[rows], int64)
            with self.b.when((row >= self.own_rows[0]) & (row < self.own_rows[1])):
                return self.inside(axis, state, totals)
        return self.inside(axis, state, totals)

    def inside(self, axis: int, state: _LoopState, totals: list[Register]) -> list[Register]:
        """Go on from `descend`, once the loads that are due have been made."""
        if axis == self.kernel.rank:
            return self.body(state, totals)
        if axis != self.kernel.kept:
            return self.loop_over(axis, state, totals)
        self.reduce(state)
        return []

    def reduce(self, state: _LoopState) -> None:
        """Emit the loops over the reduced axes, and store their totals."""
        kernel = self.kernel
        names = {k: name for k, (name, _) in enumerate(kernel.reductions, self.first_reduction)}
        initial = [
            first_total(self.b, name, kernel.accesses[k].dtype, kernel.lanes)
            for k, name in names.items()
        ]
        totals = self.loop_over(kernel.kept, state, initial)
        for (k, name), total in zip(names.items(), totals, strict=True):
            while kernel.vector_axis >= kernel.kept and total.lanes > 1:
                total = combine(name, *self.b.halves(total))
            self.store(k, cast(total, dtype=kernel.accesses[k].dtype), state)

    def loop_over(self, axis: int, state: _LoopState, totals: list[Register]) -> list[Register]:
        b = self.b
        start, stop = self.ranges[axis]
        is_vector = axis == self.kernel.vector_axis
        step = self.kernel.lanes if is_vector else 1
        tail = self.kernel.tail if is_vector else Tail.NONE
        end = stop & -step if tail is Tail.MASK_LAST else stop
        with b.loop(start, end, step, totals) as loop:
            mask = b.first_lanes(stop - loop.index, step) if tail is Tail.MASK_ALL else state.mask
            inner = self.advance(state, axis, loop.index, mask)
            loop.next = self.descend(axis + 1, inner, loop.values)
        totals = list(loop.results)
        if tail is Tail.MASK_LAST:
            with b.when(end < stop, totals):
                inner = self.advance(state, axis, end, b.first_lanes(stop - end, step))
                totals[:] = self.descend(axis + 1, inner, totals)
        return totals

    def advance(
        self, state: _LoopState, axis: int, index: Register, mask: Register | None
    ) -> _LoopState:
        pointers = list(state.pointers)
        for k, (dtype, strides, _) in enumerate(self.kernel.accesses):
            if strides[axis] is Stride.UNIT:
                pointers[k] = self.b.offset(pointers[k], index, dtype)
            elif strides[axis] is Stride.GIVEN:
                pointers[k] = self.b.offset(pointers[k], index * self.given_strides[k][axis], dtype)
        return _LoopState(pointers, state.loaded, mask)

    def body(self, state: _LoopState, totals: list[Register]) -> list[Register]:
        b = self.b
        values = [state.loaded[k] for k in range(self.first_store)]
        stores = {value: k for k, value in enumerate(self.kernel.stores, self.first_store)}
        for op, operands, attrs in self.kernel.instructions:
            values.append(lower(b, op, [values[k] for k in operands], dict(attrs)))
            # Storing at once frees the register.
            if (access := stores.get(len(values) - 1)) is not None:
                self.store(access, values[-1], state)
        updated = []
        for (name, value), total in zip(self.kernel.reductions, totals, strict=True):
            new = combine(name, total, values[value])
            updated.append(new if state.mask is None else b.select(state.mask, new, total))
        return updated

    def addresses(self, k: int, state: _LoopState) -> Register:
        """Return the first lane's address, or each lane's if they are not adjacent."""
        b = self.b
        dtype, _, rows = self.kernel.accesses[k]
        pointer = state.pointers[k]
        if rows is not None:
            row = state.loaded[rows] if self.varies(rows) else b.load(state.pointers[rows], int64)
            pointer = b.offset(pointer, row * self.row_strides[k], dtype)
        stride = self.given_strides[k].get(self.kernel.vector_axis)
        if stride is None:
            return pointer
        return b.offset(pointer, b.vector(range(self.kernel.lanes), int64) * stride, dtype)

    def varies(self, k: int) -> bool:
        """Tell whether the lanes of an access lie at different addresses."""
        _, strides, rows = self.kernel.accesses[k]
        moves = strides[self.kernel.vector_axis] is not Stride.ZERO
        return moves or (rows is not None and self.varies(rows))

    def load(self, k: int, state: _LoopState) -> Register:
        dtype = self.kernel.accesses[k].dtype
        if not self.varies(k):
            return self.b.splat(self.b.load(self.addresses(k, state), dtype), self.kernel.lanes)
        return self.b.load(self.addresses(k, state), dtype, self.kernel.lanes, state.mask)

    def store(self, k: int, value: Register, state: _LoopState) -> None:
        dtype, _, rows = self.kernel.accesses[k]
        if rows is not None:
            value = self.load(k, state) + cast(value, dtype=dtype)
        self.b.store(value, self.addresses(k, state), state.mask)


def _depth(load: MemoryAccess) -> int:
    """Count the loops around a load, which is made just inside the last one that moves it."""
    moving = [axis for axis, stride in enumerate(load.strides) if stride is not Stride.ZERO]
    return moving[-1] + 1 if moving else 0
