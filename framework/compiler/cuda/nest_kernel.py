"""The code of a fused loop nest, with a thread for each element.

In a reduction, several threads of a block take the terms of one result in turn. The first of them
then adds up their totals in order, so the bits never depend on timing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framework.compiler.cuda.launches import THREADS, Array, Divisor, Frame
from framework.compiler.fusion.nest import Instruction
from framework.compiler.llvm.builder import Register
from framework.compiler.llvm.lowering import cast, lower
from framework.compiler.llvm.reductions import combine, first_total
from prim.dtypes import DType

# What each reduction takes of a block's shared memory.
BYTES_PER_REDUCTION = 8 * THREADS


class Access(NamedTuple):
    """`pattern` numbers its strides, and `rows` any earlier load that picks its row of a table."""

    dtype: DType
    pattern: int
    rows: int | None


class Reduction(NamedTuple):
    """An op's name, the number of the value that it reduces, and the dtype that it stores."""

    name: str
    value: int
    dtype: DType


@dataclass(frozen=True)
class NestKernel:
    """A nest whose first axes are `kept`, and whose others are `reduced`.

    Attributes:
        patterns: For each distinct set of strides, the axes along which it moves.
        accesses: The loads, and then one for each of the `stores`.
        along_terms: Whether neighbouring threads take neighbouring terms, and not results.
        shares: Whether several threads of a block work on one result.
    """

    kept: int
    reduced: int
    patterns: tuple[tuple[int, ...], ...]
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    reductions: tuple[Reduction, ...] = ()
    along_terms: bool = False
    shares: bool = False

    def emit(self, frame: Frame) -> None:
        if self.reductions:
            _NestEmitter(self, frame).reduce()
            return
        with frame.item() as element:
            emitter = _NestEmitter(self, frame)
            emitter.body(_coordinates(element, emitter.kept_sizes, self.kept))


class _NestEmitter:
    def __init__(self, kernel: NestKernel, frame: Frame) -> None:
        self.kernel = kernel
        self.frame = frame
        self.b = frame.builder
        self.arrays = [frame.array(access.dtype) for access in kernel.accesses]
        self.results = [frame.array(reduction.dtype) for reduction in kernel.reductions]
        self.kept_sizes = [frame.divisor() for _ in range(kernel.kept - 1)]
        self.reduced_sizes = [frame.divisor() for _ in range(kernel.reduced - 1)]
        self.strides = [{axis: frame.integer() for axis in axes} for axes in kernel.patterns]
        looked_up = [k for k, access in enumerate(kernel.accesses) if access.rows is not None]
        self.row_strides = {k: frame.integer() for k in looked_up}

    def body(self, coordinates: Sequence[Register]) -> list[Register]:
        """Emit the work for one element, and return all its values."""
        kernel = self.kernel
        values: list[Register] = []

        def offset(k: int) -> Register:
            _, pattern, rows = kernel.accesses[k]
            terms = [coordinates[axis] * stride for axis, stride in self.strides[pattern].items()]
            if rows is not None:
                terms.append(values[rows] * self.row_strides[k])
            return sum(terms[1:], terms[0]) if terms else self.b.index(0)

        # All the loads come first, so that they wait for memory together.
        first_store = len(kernel.accesses) - len(kernel.stores)
        for k in range(first_store):
            values.append(self.arrays[k].load(offset(k)))
        stores = {value: k for k, value in enumerate(kernel.stores, first_store)}
        for op, operands, attrs in kernel.instructions:
            values.append(lower(self.b, op, [values[k] for k in operands], dict(attrs)))
            if (store := stores.get(len(values) - 1)) is not None:
                self.arrays[store].store(offset(store), values[-1])
        return values

    def reduce(self) -> None:
        """Emit a reduction. Each row of blocks in the grid stores a result of its own."""
        b = self.b
        kernel = self.kernel
        frame = self.frame
        results, terms, per_block, team, step = (frame.integer() for _ in range(5))
        thread = frame.special("tid.x")
        slow, fast = frame.divisor().divmod(thread)
        within, member = (slow, fast) if kernel.along_terms else (fast, slow)
        result = frame.special("ctaid.x") * per_block + within
        part = frame.special("ctaid.y")
        is_inside = result < results
        kept = _coordinates(result, self.kept_sizes, kernel.kept)

        totals = [first_total(b, name, dtype) for name, _, dtype in kernel.reductions]
        stop = b.select(is_inside, terms, 0)
        with b.loop(part * team + member, stop, step, totals) as loop:
            reduced = _coordinates(loop.index, self.reduced_sizes, kernel.reduced)
            values = self.body([*kept, *reduced])
            loop.next = self.combined(loop.values, [values[x.value] for x in kernel.reductions])
        totals = list(loop.results)
        shared = self.share(totals, thread) if kernel.shares else []
        with b.when(is_inside & b.compare("==", member, 0)):
            if shared:
                gap = 1 if kernel.along_terms else per_block
                with b.loop(1, team, carried=totals) as loop:
                    others = [array.load(thread + loop.index * gap) for array in shared]
                    loop.next = self.combined(loop.values, others)
                totals = list(loop.results)
            for array, total in zip(self.results, totals, strict=True):
                array.store(part * results + result, cast(total, dtype=array.dtype))

    def share(self, totals: Sequence[Register], thread: Register) -> list[Array]:
        """Let each thread of the block read the totals of the others."""
        memory = self.frame.shared_memory(len(totals) * BYTES_PER_REDUCTION)
        arrays = []
        for k, total in enumerate(totals):
            arrays.append(Array(self.b.offset(memory, k * BYTES_PER_REDUCTION), total.dtype))
            arrays[-1].store(thread, total)
        self.frame.barrier()
        return arrays

    def combined(self, totals: Sequence[Register], terms: Sequence[Register]) -> list[Register]:
        rows = zip(self.kernel.reductions, totals, terms, strict=True)
        return [combine(reduction.name, total, term) for reduction, total, term in rows]


def _coordinates(number: Register, inner_sizes: Sequence[Divisor], rank: int) -> list[Register]:
    """Find the position along each axis of the element with this number in row-major order."""
    coordinates = []
    for size in reversed(inner_sizes):
        number, position = size.divmod(number)
        coordinates.append(position)
    return [number, *reversed(coordinates)][:rank]
