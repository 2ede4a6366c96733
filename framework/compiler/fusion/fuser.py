"""Gathers elementwise ops and reductions into loop nests, in one pass.

An op's result stays pending in an open group until something outside the group needs it in memory.
Open groups never depend on one another, so any two may merge. A group visits its elements in
row-major order, whatever shapes its ops have, so a reshape does not end it.

Nothing is computed twice. Two copies of an expression may round differently once products fuse
with sums, and rules such as the derivative of a maximum compare values exactly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import prim
from framework.compiler.fusion.nest import SHORTEST_ROW, Instruction, Lookup, Nest
from framework.compiler.fusion.views import Buffer, Runs, Sizes, View, boundaries_of, strides_along
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.resizing import computed
from framework.core.graph import Graph
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs

# Like no reduction's runs: a scatter divides the work among threads in a way of its own.
_SCATTERED: Runs = ((0, 0),)


class LoopMaker(NamedTuple):
    """How a backend takes loop nests.

    Attributes:
        launches: Lays a nest out as launches of the backend's kernels.
        instructions: Roughly the most that one nest may run for each element.
        streams: The most places in memory that one nest may move through.
    """

    launches: Callable[[Nest], Iterable[Any]]
    instructions: int
    streams: int


class Indexed(NamedTuple):
    """The elements of `view`, each moved on by `stride` times its int64 number among the `rows`."""

    view: View
    rows: View
    stride: int

    @staticmethod
    def of(table: View, rows: View) -> Indexed:
        """Look rows of a table up."""
        shape = (*rows.shape, *table.shape[1:])
        within = table._replace(shape=shape, strides=(0,) * len(rows.shape) + table.strides[1:])
        across = rows._replace(shape=shape, strides=rows.strides + (0,) * len(table.shape[1:]))
        return Indexed(within, across, table.strides[0])

    @property
    def shape(self) -> Sizes:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def broadcast(self, shape: Sizes) -> Indexed:
        return Indexed(self.view.broadcast(shape), self.rows.broadcast(shape), self.stride)

    def reshape(self, shape: Sizes) -> Indexed | None:
        view = self.view.reshape(shape)
        rows = self.rows.reshape(shape)
        return Indexed(view, rows, self.stride) if view and rows else None


class Traversal(NamedTuple):
    """The elements of a buffer that a group visits, in order. `Indexed` explains the last two."""

    buffer: Buffer
    offset: int
    runs: Runs
    rows: Traversal | None = None
    stride: int = 0

    @staticmethod
    def of(view: View | Indexed) -> Traversal:
        if isinstance(view, Indexed):
            return Traversal.of(view.view)._replace(
                rows=Traversal.of(view.rows), stride=view.stride
            )
        return Traversal(view.buffer, view.offset, view.runs())

    @property
    def moves(self) -> bool:
        return any(stride for _, stride in self.runs)

    def view(self, shape: Sizes) -> View:
        return View(self.buffer, self.offset, shape, strides_along(self.runs, shape))


@dataclass(eq=False)
class FusedOp:
    """An op in a group.

    Its result is stored if it has a `target`, or if it still has `uses` when the group closes.
    """

    group: FusionGroup
    op: Op
    operands: list[FusedOp | Traversal]
    attrs: Attrs
    shape: Sizes
    dtype: DType
    target: Traversal | None = None
    is_reduction: bool = False
    uses: int = 0


@dataclass(eq=False)
class FusionGroup:
    """Ops that will run as one loop nest."""

    # The counts of elements at which the nest must have a boundary between two axes.
    boundaries: set[int]
    ops: list[FusedOp] = field(default_factory=list)
    instructions: int = 0
    # The traversals that move through memory.
    streams: set[Traversal] = field(default_factory=set)
    # How all of the group's reductions traverse their results.
    reduction_runs: Runs | None = None
    # How many uses by later nodes its ops still have.
    remaining_uses: int = 0


class Pending(NamedTuple):
    """The result of an op that is not yet in memory, in some shape."""

    producer: FusedOp
    shape: Sizes

    @property
    def dtype(self) -> DType:
        return self.producer.dtype


Located: TypeAlias = View | Indexed | Pending


class Fuser:
    """Takes ops in order, and hands each finished launch to `emit`."""

    def __init__(self, emit: Callable[[Any], None], loops: LoopMaker) -> None:
        self.emit = emit
        self._loops = loops
        self.constants: dict[Buffer, np.ndarray] = {}
        self._scalars: dict[tuple[DType, bytes], Buffer] = {}
        self._gathered: dict[Indexed, View] = {}
        self._open: dict[FusionGroup, None] = {}

    def constant(self, array: np.ndarray) -> View:
        """Add a constant. It is loaded, so that a new value never causes a compilation."""
        buffer = Buffer(array.shape, array.dtype)
        if array.size == 1:
            # Equal numbers share a buffer, and so a register.
            buffer = self._scalars.setdefault((array.dtype, array.tobytes()), buffer)
        self.constants.setdefault(buffer, computed(np.asarray, array, None, "C"))
        return buffer.view(array.shape)

    def apply(
        self, op: Op, operands: Sequence[Located], attrs: Attrs, shape: Sizes, dtype: DType
    ) -> Pending:
        """Add an elementwise op, whose operands broadcast to `shape`."""
        group, sources = self._join(operands, shape)
        return self._add(FusedOp(group, op, sources, attrs, shape, dtype))

    def apply_graph(self, graph: Graph, operands: Sequence[Located], shape: Sizes) -> list[Pending]:
        """Add a graph of elementwise ops, all to one group. Each of its values has `shape`."""
        group, sources = self._join(operands, shape)
        values = dict(zip(graph.inputs, sources, strict=True))
        results = {}
        for node in graph.nodes:
            assert node.op is not None
            (out,) = node.outputs
            inputs = [values[x] for x in node.inputs]
            values[out] = fused = FusedOp(group, node.op, inputs, node.attrs, shape, out.dtype)
            results[out] = self._add(fused)
        return [results[x] for x in graph.outputs]

    def reduce(self, op: Op, x: Located, kept: Sizes) -> Pending:
        """Add a reduction to `kept`, the operand's shape with a 1 for each reduced axis."""
        if kept == x.shape:
            return x if isinstance(x, Pending) else self.copy(x)
        target = Traversal.of(Buffer(kept, x.dtype).view().broadcast(x.shape))
        group, sources = self._join([x], x.shape, target, reduces=True)
        return self._add(FusedOp(group, op, sources, {}, kept, x.dtype, target, is_reduction=True))

    def reduce_axes(self, op: Op, x: Located, axes: Sequence[int]) -> Pending:
        """Add a reduction over these axes, which stay, with size 1."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.reduce(op, x, kept)

    def copy(self, x: Located) -> Pending:
        return self.apply(prim.identity, [x], {}, x.shape, x.dtype)

    def reshape(self, x: Located, shape: Sizes) -> Located:
        """Give `x` another shape, by a copy only if its strides do not allow that."""
        if isinstance(x, Pending):
            return Pending(x.producer, shape)
        return x.reshape(shape) or Pending(self.copy(x).producer, shape)

    def write(self, x: Located, destination: View) -> None:
        """Store `x` in part of a buffer, before anything that is asked for later."""
        target = Traversal.of(destination)
        group, sources = self._join([x], destination.shape, target)
        self._add(FusedOp(group, prim.identity, sources, {}, destination.shape, x.dtype, target))
        self._close(group)

    def stack(self, pieces: Sequence[Located], shape: Sizes) -> View:
        """Join values along their first axis. A pending one is stored there and nowhere else."""
        out = Buffer(shape, pieces[0].dtype).view()
        start = 0
        producers = []
        for x in pieces:
            if (
                not isinstance(x, Pending)
                or x.producer.target
                or x.producer.group not in self._open
            ):
                x = self.copy(x)
            x.producer.target = Traversal.of(out.window(0, start, x.shape[0], 1))
            producers.append(x.producer)
            start += x.shape[0]
        groups = list({x.group: None for x in producers if x.group in self._open})
        if len({max(x.boundaries) for x in groups}) == 1 and _can_merge(groups, self._loops):
            self._merge(groups)
        for producer in producers:
            self._close(producer.group)
        return out

    def take(self, table: Located, rows: Located) -> Located:
        """Look rows of a table up. Each loop that needs long rows reads them from the table."""
        source = self.in_memory(table)
        taken = Indexed.of(source, self.in_memory(rows))
        return taken if math.prod(source.shape[1:]) >= SHORTEST_ROW else self.in_memory(taken)

    def add_at(self, x: Located, rows: Located, table: View) -> None:
        """Add `x` to those rows of a table, before anything that is asked for later."""
        destination = Indexed.of(table, self.in_memory(rows))
        # Short rows are added one at a time, which would slow their producers down too.
        if math.prod(table.shape[1:]) < SHORTEST_ROW:
            x = self.in_memory(x)
        target = Traversal.of(destination)
        group, sources = self._join([x], destination.shape, target, reduces=True)
        self._add(FusedOp(group, prim.identity, sources, {}, destination.shape, x.dtype, target))
        self._close(group)

    def in_memory(self, x: Located) -> View:
        """Return where `x` can be read by whatever is emitted next."""
        if isinstance(x, View):
            return x
        if isinstance(x, Indexed):
            if x not in self._gathered:
                self._gathered[x] = self.in_memory(self.copy(x))
            return self._gathered[x]
        x.producer.uses += 1
        self._close(x.producer.group)
        target = x.producer.target
        assert target is not None
        return target.buffer.view(x.shape)._replace(offset=target.offset)

    def store(self, values: Sequence[Located]) -> None:
        """See that values are put in memory when their groups close, whoever uses them."""
        for x in values:
            if isinstance(x, Pending):
                x.producer.uses += 1

    def contiguous(self, x: Located) -> View:
        """Do as `in_memory`, with the elements adjacent and in row-major order."""
        view = self.in_memory(x)
        return view if view.is_contiguous else self.in_memory(self.copy(view))

    def count_uses(self, x: Pending, uses: int, is_output: bool = False) -> None:
        """Count later nodes' uses of a value, or with a negative number those that are past."""
        x.producer.uses += uses + is_output
        x.producer.group.remaining_uses += uses

    def close_if_finished(self, x: Pending) -> None:
        """Close a value's group if nothing more can join, so that what it reads can be let go."""
        if not x.producer.group.remaining_uses:
            self._close(x.producer.group)

    def close_all(self) -> None:
        for group in list(self._open):
            self._close(group)

    def _add(self, fused: FusedOp) -> Pending:
        fused.group.ops.append(fused)
        fused.group.instructions += 1 if fused.is_reduction else LOWERINGS[fused.op.name].size
        return Pending(fused, fused.shape)

    def _join(
        self,
        operands: Sequence[Located],
        shape: Sizes,
        target: Traversal | None = None,
        reduces: bool = False,
    ) -> tuple[FusionGroup, list[FusedOp | Traversal]]:
        """Find the group for a new op, and where in it each operand comes from.

        The groups of the pending operands merge. While they cannot, the largest is closed.
        """
        count = math.prod(shape)
        for x in operands:
            if isinstance(x, Pending) and (x.producer.is_reduction or math.prod(x.shape) != count):
                self.in_memory(x)
        while True:
            sources = [self._source(x, shape) for x in operands]
            producers = [source for source in sources if isinstance(source, FusedOp)]
            groups = list({producer.group: None for producer in producers})
            traversals = [x for x in (*sources, target) if isinstance(x, Traversal)]
            traversals += [x.rows for x in traversals if x.rows]
            if len(groups) == 1 and not reduces and _extend(groups[0], traversals, self._loops):
                return groups[0], sources
            fresh = _empty_group(count, traversals)
            if target and reduces:
                fresh.reduction_runs = _SCATTERED if target.rows else target.runs
            if _can_merge([*groups, fresh], self._loops):
                return self._merge([*groups, fresh]), sources
            largest = max(groups, key=lambda group: len(group.ops))
            for producer in producers:
                if producer.group is largest:
                    producer.uses += 1
            self._close(largest)

    def _source(self, x: Located, shape: Sizes) -> FusedOp | Traversal:
        if isinstance(x, Pending) and x.producer.group in self._open:
            return x.producer
        return Traversal.of((x if isinstance(x, Indexed) else self.in_memory(x)).broadcast(shape))

    def _merge(self, groups: list[FusionGroup]) -> FusionGroup:
        merged, *others = groups
        self._open[merged] = None
        for other in others:
            self._open.pop(other, None)
            for fused in other.ops:
                fused.group = merged
            merged.ops += other.ops
            merged.instructions += other.instructions
            merged.boundaries |= other.boundaries
            merged.streams |= other.streams
            merged.reduction_runs = merged.reduction_runs or other.reduction_runs
            merged.remaining_uses += other.remaining_uses
        return merged

    def _close(self, group: FusionGroup) -> None:
        if group not in self._open:
            return
        del self._open[group]
        for fused in group.ops:
            if fused.uses and fused.target is None:
                fused.target = Traversal.of(Buffer(fused.shape, fused.dtype).view())
        if any(fused.target for fused in group.ops):
            for launch in self._loops.launches(_as_nest(group)):
                self.emit(launch)


def _empty_group(count: int, traversals: Sequence[Traversal]) -> FusionGroup:
    """Make a group over `count` elements that fits these traversals."""
    boundaries = {1, count}.union(*(boundaries_of(x.runs) for x in traversals))
    streams = {x for x in traversals if x.moves}
    return FusionGroup(boundaries, streams=streams)


def _extend(group: FusionGroup, traversals: Sequence[Traversal], loops: LoopMaker) -> bool:
    """Add traversals to a group in the commonest case: it has room, and needs no new axis."""
    has_room = (
        group.instructions < loops.instructions
        and len(group.streams) + len(traversals) <= loops.streams
    )
    if not has_room or any(len(x.runs) > 1 for x in traversals):
        return False
    group.streams.update(x for x in traversals if x.moves)
    return True


def _can_merge(groups: Sequence[FusionGroup], loops: LoopMaker) -> bool:
    boundaries = sorted(set().union(*(group.boundaries for group in groups)))
    return (
        all(outer % inner == 0 for inner, outer in itertools.pairwise(boundaries))
        and len({group.reduction_runs for group in groups} - {None}) <= 1
        and sum(group.instructions for group in groups) < loops.instructions
        and len(set().union(*(group.streams for group in groups))) <= loops.streams
    )


def _as_nest(group: FusionGroup) -> Nest:
    boundaries = sorted(group.boundaries, reverse=True)
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(boundaries)) or (1,)
    read = [x for fused in group.ops for x in fused.operands if isinstance(x, Traversal)]
    written = [fused.target for fused in group.ops if fused.target and not fused.is_reduction]
    loads = list(dict.fromkeys([*(x.rows for x in (*read, *written) if x.rows), *read]))
    numbers: dict[FusedOp | Traversal, int] = {load: k for k, load in enumerate(loads)}
    instructions = []
    stores = []
    reductions = []
    for fused in group.ops:
        operands = tuple(numbers[x] for x in fused.operands)
        if fused.is_reduction and fused.target:
            reductions.append((fused.op.name, operands[0], fused.target.view(shape)))
            continue
        numbers[fused] = len(numbers)
        instructions.append(Instruction(fused.op, operands, tuple(fused.attrs.items())))
        if fused.target:
            stores.append((numbers[fused], fused.target.view(shape)))
    accesses = enumerate([*loads, *written])
    lookups = {k: Lookup(numbers[x.rows], x.stride) for k, x in accesses if x.rows}
    views = [load.view(shape) for load in loads]
    return Nest(shape, views, instructions, stores, reductions, lookups)
