"""Lays fused ops out as a loop nest: which axis fills the vectors, and how work is cut up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from framework.compiler.cpu.calling_convention import (
    Launch,
    LaunchArguments,
    format_label,
    locate,
    part_count,
)
from framework.compiler.cpu.interleaving import gains_from_interleaving
from framework.compiler.cpu.loops.nest_kernel import (
    MemoryAccess,
    NestKernel,
    Stride,
    Tail,
)
from framework.compiler.cpu.loops.transposing import can_transpose, transpose_launch
from framework.compiler.fusion.fuser import LoopMaker
from framework.compiler.fusion.nest import SHORTEST_ROW, Lookup, Nest, describe_ops
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.llvm.target import current_target
from framework.core.strides import row_major
from prim.dtypes import float64

# Elements in a block: enough to hide its set-up.
_BLOCK = 8192
# Additions to one lane of a float64 sum. Rounding grows with them, and no type is wider.
_LONGEST_SUM = 1024
# The extent of a block along the vector axis when the loops inside or around it cross rows.
_STRIP = 256
_GATHERED_STRIP = 64
# Along a shorter axis, interleaved vectors would waste lanes or not repay their longer code.
_SHORTEST_INTERLEAVED = 4096
# The registers that each of the interleaved vectors may take.
_REGISTERS_PER_CHAIN = 8
# Vector instructions that make a second thread worth waking.
_WORK_PER_PART = 12_000
# What reaching memory costs for one vector, in instructions.
_ACCESS_COST = 2
_TRANSPOSE_COST = 12
_GATHER_COST = 40


@dataclass
class NestLaunch:
    """`order` lists the axes from the outermost loop in, and `blocks` has a block's sizes.

    `partial_strides` say how far a reduction's partial result moves with each block of each axis.
    """

    kernel: NestKernel
    views: list[View]
    shape: Sizes
    order: list[int]
    blocks: Sizes
    partial_strides: Sizes
    work: int
    lookups: Mapping[int, Lookup]

    @property
    def label(self) -> str:
        names = [instruction.op.name for instruction in self.kernel.instructions]
        names += [name for name, _ in self.kernel.reductions]
        first_store = len(self.views) - len(self.kernel.stores) - len(self.kernel.reductions)
        names += ["gather" if k < first_store else "scatter_add" for k in self.lookups]
        return format_label("loop {}: {}", self.shape, describe_ops(names))

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        counts = _block_counts(self.shape, self.blocks)
        tasks = math.prod(counts)
        by_axis = (self.shape, self.blocks, counts, row_major(counts), self.partial_strides)
        if self.kernel.scatters:
            # Each task owns some rows of the table, so that no sum depends on the threads.
            worth = (
                self.work // _WORK_PER_PART
                if self.shape[-1] >= SHORTEST_ROW and self.kernel.lanes > 1
                else 1
            )
            tasks = part_count(threads, worth)
        record = [tasks]
        for axis in self.order:
            record += [sizes[axis] for sizes in by_axis]
        for k, (view, access) in enumerate(zip(self.views, self.kernel.accesses, strict=True)):
            kinds = zip(self.order, access.strides, strict=True)
            record += locate(view)
            record += [view.strides[axis] for axis, kind in kinds if kind is Stride.GIVEN]
            if k in self.lookups:
                record.append(self.lookups[k].stride)
        if self.kernel.scatters:
            record.append(self.views[-1].buffer.shape[0])
        parts = part_count(threads, tasks, self.work // _WORK_PER_PART)
        return LaunchArguments(parts, record)


def nest_launches(nest: Nest) -> Iterator[Launch]:
    """Yield any launches that transpose operands, the nest's own, and any that finish its sums."""
    lanes = _lanes(nest)
    vector_axis = min(reversed(range(len(nest.shape))), key=lambda axis: _cost(nest, axis, lanes))
    if nest.scatter or (nest.lookups and nest.is_copy):
        # A row at a time. Two lanes of a scatter must never add to one element.
        vector_axis = len(nest.shape) - 1
        table = nest.views[max(nest.lookups)]
        row = nest.shape[-1] if table.strides[-1] == 1 else 1
        lanes = lanes if row >= SHORTEST_ROW else int(row)
    loads = list(nest.loads)
    for k, source in enumerate(loads):
        if k in nest.lookups or not can_transpose(source, vector_axis):
            continue
        if (
            nest.is_copy
            and not nest.lookups
            and (out := nest.stores[0][1]).strides[vector_axis] == 1
        ):
            yield transpose_launch(source, out, vector_axis)
            return
        distinct = source.without_repeats()
        copy = _contiguous_along(vector_axis, distinct)
        loads[k] = copy.broadcast(nest.shape)
        yield transpose_launch(distinct, copy, vector_axis)
    yield from _blocked_loops(nest._replace(loads=loads), vector_axis, lanes)


# Larger nests spill registers, overrun the prefetcher and are slow to compile.
CPU_LOOPS = LoopMaker(nest_launches, instructions=320, streams=24)


def _lanes(nest: Nest) -> int:
    if nest.shape == (1,):
        return 1
    # Row numbers, and the sums of a scatter, may be wider than what is computed.
    wider = {x.rows for x in nest.lookups.values()} | {
        k for k in nest.lookups if k >= len(nest.loads)
    }
    sizes = [view.dtype.itemsize for k, view in enumerate(nest.views) if k not in wider]
    return current_target().vector_bytes // max(4, *sizes)


def _vectors_at_once(nest: Nest, vector_axis: int) -> int:
    is_long = nest.shape[vector_axis] >= _SHORTEST_INTERLEAVED
    is_adjacent = all(view.strides[vector_axis] in (0, 1) for view in nest.views)
    if nest.reductions or nest.lookups or not (is_long and is_adjacent):
        return 1
    gains = gains_from_interleaving(x.op for x in nest.instructions)
    return current_target().vector_registers // _REGISTERS_PER_CHAIN if gains else 1


def _contiguous_along(axis: int, like: View) -> View:
    """Make a buffer for the elements of `like`, adjacent along `axis`."""
    order = sorted(range(len(like.shape)), key=lambda k: k == axis)
    inverse = [order.index(k) for k in range(len(order))]
    return Buffer(like.transpose(order).shape, like.dtype).view().transpose(inverse)


def _blocked_loops(nest: Nest, vector_axis: int, lanes: int) -> Iterator[Launch]:
    shape = nest.shape
    views = nest.views
    axes = range(len(shape))
    reduced = [axis for axis in axes if nest.reductions and views[-1].strides[axis] == 0]
    order = sorted(axes, key=lambda axis: (axis in reduced, axis == vector_axis))
    step = lanes * _vectors_at_once(nest, vector_axis)
    blocks = shape if nest.scatter else _block_sizes(nest, order, vector_axis, step)

    # Each block along the reduced axes leaves a partial result, and a second nest reduces those.
    counts = _block_counts(shape, blocks)
    partial_counts = tuple(counts[axis] if axis in reduced else 1 for axis in axes)
    partials = math.prod(partial_counts)
    results = math.prod(shape[axis] for axis in axes if axis not in reduced)
    final_reductions = []
    if partials > 1:
        for k, (name, _, result) in enumerate(nest.reductions, len(views) - len(nest.reductions)):
            partial = Buffer((partials, results), result.dtype)
            views[k] = result._replace(buffer=partial)
            final_reductions.append(_reduce_partials(name, partial, result.buffer))
    periods = row_major(partial_counts)
    partial_strides = tuple(periods[axis] * results if axis in reduced else 0 for axis in axes)

    kernel = NestKernel(
        rank=len(shape),
        kept=len(shape) - len(reduced),
        vector_axis=order.index(vector_axis),
        lanes=step,
        tail=_tail(shape[vector_axis], step),
        accesses=tuple(_access(x, order, nest.lookups.get(k)) for k, x in enumerate(views)),
        instructions=tuple(nest.instructions),
        stores=tuple(value for value, _ in nest.stores),
        reductions=tuple((name, value) for name, value, _ in nest.reductions),
    )
    work = _cost(nest, vector_axis, lanes)
    yield NestLaunch(kernel, views, shape, order, blocks, partial_strides, work, nest.lookups)
    for final in final_reductions:
        yield from nest_launches(final)


def _reduce_partials(name: str, partial: Buffer, result: Buffer) -> Nest:
    shape = partial.shape if partial.shape[1] > 1 else partial.shape[:1]
    target = result.view(shape[1:]).broadcast(shape)
    return Nest(shape, [partial.view(shape)], reductions=[(name, 0, target)])


def _cost(nest: Nest, vector_axis: int, lanes: int) -> int:
    """Estimate how many instructions the nest runs with vectors along this axis."""
    per_vector = 1 + sum(max(LOWERINGS[x.op.name].cost, 1) for x in nest.instructions)
    for k, view in enumerate(nest.views):
        if k in nest.lookups and nest.loads[nest.lookups[k].rows].strides[vector_axis]:
            per_vector += _GATHER_COST
        elif view.strides[vector_axis] in (0, 1):
            per_vector += _ACCESS_COST if any(view.strides) else 0
        elif k < len(nest.loads) and can_transpose(view, vector_axis):
            per_vector += _TRANSPOSE_COST
        else:
            per_vector += _GATHER_COST
    length = nest.shape[vector_axis]
    vectors = math.prod(nest.shape) // length * -(-length // lanes)
    return vectors * per_vector


def _block_sizes(nest: Nest, order: Sequence[int], vector_axis: int, lanes: int) -> Sizes:
    """Choose a block's size along each axis: the vector axis first, then from the inside out."""
    room = _BLOCK
    if any(name == "reduce_sum" and x.dtype == float64 for name, _, x in nest.reductions):
        room = min(room, _LONGEST_SUM * lanes)
    if any(view.strides[vector_axis] not in (0, 1) for view in nest.views):
        strip = _GATHERED_STRIP
    else:
        strip = room if order[-1] == vector_axis else _STRIP
    blocks = list(nest.shape)
    blocks[vector_axis] = _even_block(nest.shape[vector_axis], strip)
    # Whole vectors, so that only the last block has a tail.
    if blocks[vector_axis] != lanes:
        blocks[vector_axis] += -blocks[vector_axis] % max(16, lanes)
    room //= blocks[vector_axis]
    for axis in reversed(order):
        if axis != vector_axis:
            blocks[axis] = _even_block(nest.shape[axis], max(room, 1))
            room //= blocks[axis]
    return tuple(blocks)


def _even_block(size: int, limit: int) -> int:
    """Return the size of the most even blocks that cover `size`, each at most `limit`."""
    pieces = -(-size // limit)
    return -(-size // pieces)


def _block_counts(shape: Sizes, blocks: Sizes) -> Sizes:
    return tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True))


def _tail(size: int, lanes: int) -> Tail:
    if lanes < SHORTEST_ROW and size == lanes:
        return Tail.NONE
    if lanes > 1 and (size < lanes or current_target().vector_bytes == 64):
        return Tail.MASK_ALL  # AVX-512 masks at no cost, and one body then serves every size.
    return Tail.MASK_LAST if size % lanes else Tail.NONE


def _access(view: View, order: Sequence[int], lookup: Lookup | None) -> MemoryAccess:
    kinds = {0: Stride.ZERO, 1: Stride.UNIT}
    strides = tuple(kinds.get(view.strides[axis], Stride.GIVEN) for axis in order)
    return MemoryAccess(view.dtype, strides, None if lookup is None else lookup.rows)
