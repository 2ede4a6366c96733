"""Lays a group of fused ops out as a loop nest: which axis fills the vectors, and how work is cut up."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framework.compiler.cpu.llvm.lowering import LOWERINGS
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.loops.kernels import Arguments, Launch, locate
from framework.compiler.cpu.loops.nest_kernel import Access, Instruction, NestKernel, Stride, Tail
from framework.compiler.cpu.loops.transposing import can_transpose, transpose
from framework.compiler.cpu.loops.views import Buffer, Sizes, View, dense_strides
from prim.dtypes import float64

# Elements in a block: enough to hide its set-up.
_BLOCK = 8192
# Additions to one lane of a float64 sum. Rounding grows with them, and there is no wider type to add in.
_LONGEST_RUN = 1024
# The extent of a block along the vector axis when the loops inside or around it cross rows.
_STRIP, _GATHERED_STRIP = 256, 64
# Vector instructions that make a second thread worth waking.
_WORK_PER_PART = 12_000
_ACCESS_COST, _TRANSPOSE_COST, _GATHER_COST = 2, 12, 40


class Nest(NamedTuple):
    """Fused work. Every view has the shape `shape`; a reduction's has stride 0 along the reduced axes."""

    shape: Sizes
    loads: Sequence[View]
    instructions: Sequence[Instruction] = ()
    stores: Sequence[tuple[int, View]] = ()
    reductions: Sequence[tuple[str, int, View]] = ()

    @property
    def views(self) -> list[View]:
        return [
            *self.loads,
            *(view for _, view in self.stores),
            *(view for *_, view in self.reductions),
        ]

    @property
    def is_copy(self) -> bool:
        return (
            len(self.stores) == 1
            and not self.reductions
            and [x.op.name for x in self.instructions] == ["identity"]
        )


@dataclass
class NestLaunch:
    kernel: NestKernel
    views: list[View]
    shape: Sizes
    order: list[int]
    blocks: Sizes
    partial_strides: Sizes
    work: int

    @property
    def label(self) -> str:
        names = Counter(instruction.op.name for instruction in self.kernel.instructions)
        names.update(name for name, _ in self.kernel.reductions)
        ops = " ".join(name if count == 1 else f"{name}*{count}" for name, count in names.items())
        return f"loop {list(self.shape)}: {'copy' if ops == 'identity' else ops}"

    def arguments(self, threads: int, workspace: int) -> Arguments:
        counts = _block_counts(self.shape, self.blocks)
        periods, record = dense_strides(counts), [math.prod(counts)]
        for axis in self.order:
            record += [
                self.shape[axis],
                self.blocks[axis],
                counts[axis],
                periods[axis],
                self.partial_strides[axis],
            ]
        for view, access in zip(self.views, self.kernel.accesses, strict=True):
            record += locate(view)
            record += [
                view.strides[k]
                for k, kind in zip(self.order, access.strides, strict=True)
                if kind is Stride.GIVEN
            ]
        return Arguments(max(1, min(threads, record[0], self.work // _WORK_PER_PART)), record)


def launches(nest: Nest) -> Iterator[Launch]:
    """The launch for a nest, after any that transpose its operands and before any that fold its partial results."""
    shape, loads = nest.shape, list(nest.loads)
    lanes = (
        1
        if shape == (1,)
        else current_target().vector_bytes // max(4, *(x.dtype.itemsize for x in nest.views))
    )
    vector = min(reversed(range(len(shape))), key=lambda axis: _cost(nest, axis, lanes))
    for k, source in enumerate(loads):
        if can_transpose(source, vector):
            if nest.is_copy and (out := nest.stores[0][1]).strides[vector] == 1:
                yield transpose(source, out, vector)
                return
            distinct = source.without_repeats()
            copy = _contiguous_along(vector, distinct)
            loads[k] = copy.broadcast(shape)
            yield transpose(distinct, copy, vector)
    yield from _loops(nest._replace(loads=loads), vector, lanes)


def _contiguous_along(axis: int, like: View) -> View:
    order = sorted(range(len(like.shape)), key=lambda k: k == axis)
    return (
        Buffer(like.transpose(order).shape, like.dtype)
        .view()
        .transpose([order.index(k) for k in sorted(order)])
    )


def _loops(nest: Nest, vector: int, lanes: int) -> Iterator[Launch]:
    shape, views = nest.shape, nest.views
    reduced = [
        axis for axis in range(len(shape)) if nest.reductions and views[-1].strides[axis] == 0
    ]
    order = sorted(range(len(shape)), key=lambda axis: (axis in reduced, axis == vector))
    gathers = any(view.strides[vector] not in (0, 1) for view in views)
    rounds = any(
        name == "reduce_sum" and result.dtype == float64 for name, _, result in nest.reductions
    )
    room = min(_BLOCK, _LONGEST_RUN * lanes) if rounds else _BLOCK
    strip = _GATHERED_STRIP if gathers else room if order[-1] == vector else _STRIP
    blocks = _blocks(shape, order, vector, strip, room)

    counts = [
        count if axis in reduced else 1 for axis, count in enumerate(_block_counts(shape, blocks))
    ]
    partials, results = (
        math.prod(counts),
        math.prod(shape) // math.prod(shape[axis] for axis in reduced),
    )
    folds = []
    if partials > 1:
        for k, (name, _, result) in enumerate(nest.reductions, len(views) - len(nest.reductions)):
            partial = Buffer((partials, results), result.dtype)
            views[k] = result._replace(buffer=partial)
            folds.append(_fold(name, partial, result.buffer))
    periods = dense_strides(tuple(counts))
    partial_strides = tuple(
        period * results * (axis in reduced) for axis, period in enumerate(periods)
    )

    kernel = NestKernel(
        rank=len(shape),
        kept=len(shape) - len(reduced),
        vector_axis=order.index(vector),
        lanes=lanes,
        tail=_tail(shape[vector], lanes),
        accesses=tuple(
            Access(view.dtype, tuple(_kind(view.strides[axis]) for axis in order)) for view in views
        ),
        instructions=tuple(nest.instructions),
        stores=tuple(value for value, _ in nest.stores),
        reductions=tuple((name, value) for name, value, _ in nest.reductions),
    )
    yield NestLaunch(
        kernel, views, shape, order, blocks, partial_strides, _cost(nest, vector, lanes)
    )
    for fold in folds:
        yield from launches(fold)


def _fold(name: str, partial: Buffer, result: Buffer) -> Nest:
    shape = partial.shape if partial.shape[1] > 1 else partial.shape[:1]
    return Nest(
        shape,
        [partial.view(shape)],
        reductions=[(name, 0, result.view(shape[1:]).broadcast(shape))],
    )


def _cost(nest: Nest, vector: int, lanes: int) -> int:
    """Roughly how many instructions the nest runs with vectors along this axis."""
    each = sum(max(LOWERINGS[x.op.name].cost, 1) for x in nest.instructions)
    for k, view in enumerate(nest.views):
        if view.strides[vector] not in (0, 1):
            each += (
                _TRANSPOSE_COST
                if k < len(nest.loads) and can_transpose(view, vector)
                else _GATHER_COST
            )
        elif any(view.strides):
            each += _ACCESS_COST
    return (
        math.prod(nest.shape) // nest.shape[vector] * -(-nest.shape[vector] // lanes) * (each + 1)
    )


def _blocks(shape: Sizes, order: Sequence[int], vector: int, strip: int, room: int) -> Sizes:
    blocks = list(shape)
    for axis in (vector, *(axis for axis in reversed(order) if axis != vector)):
        pieces = -(-shape[axis] // (strip if axis == vector else max(room, 1)))
        blocks[axis] = -(-shape[axis] // pieces)
        if axis == vector:
            # Whole vectors, so that only the last block has a tail.
            blocks[axis] += -blocks[axis] % 16
        room //= blocks[axis]
    return tuple(blocks)


def _block_counts(shape: Sizes, blocks: Sizes) -> Sizes:
    return tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True))


def _tail(size: int, lanes: int) -> Tail:
    if lanes > 1 and (size < lanes or current_target().vector_bytes == 64):
        return Tail.MASK_ALL  # AVX-512 masks at no cost, and one body then serves every size.
    return Tail.MASK_LAST if size % lanes else Tail.NONE


def _kind(stride: int) -> Stride:
    return Stride.ZERO if stride == 0 else Stride.UNIT if stride == 1 else Stride.GIVEN
