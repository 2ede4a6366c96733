"""Gathers elementwise ops and reductions into loop nests, in one pass.

An op's result stays pending in an open group until something outside the group needs it in memory.
Open groups never depend on one another, so any two may merge. A group walks its elements in
row-major order, whatever shapes its ops have, so a reshape does not end it.

Nothing is computed twice. Two copies of an expression may round differently once products fuse
with sums, and rules such as the slope of a maximum compare values exactly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

import prim
from framework.compiler.cpu.loops.kernels import Launch
from framework.compiler.cpu.loops.nest_kernel import Instruction
from framework.compiler.cpu.loops.nests import Nest, launches
from framework.compiler.cpu.loops.views import Buffer, Runs, Sizes, View, cuts_of, strides_along
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs

# Larger groups spill registers, overrun the prefetcher and are slow to compile.
MAX_OPS, MAX_STREAMS = 256, 24


class Walk(NamedTuple):
    """The elements of a buffer that a group visits, in order."""

    buffer: Buffer
    offset: int
    runs: Runs

    @staticmethod
    def over(view: View) -> Walk:
        return Walk(view.buffer, view.offset, view.runs())

    def view(self, shape: Sizes) -> View:
        return View(self.buffer, self.offset, shape, strides_along(self.runs, shape))


@dataclass(eq=False)
class Term:
    """An op in a group. It is written to `target` if it has one, or is still `wanted` when the group closes."""

    group: Group
    op: Op
    operands: list[Term | Walk]
    attrs: Attrs
    shape: Sizes
    dtype: DType
    target: Walk | None = None
    is_reduction: bool = False
    wanted: int = 0


@dataclass(eq=False)
class Group:
    cuts: set[int]
    terms: list[Term] = field(default_factory=list)
    streams: set[Walk] = field(default_factory=set)
    # The walk over the results that all of the group's reductions share.
    folding: Runs | None = None
    # How many uses by later nodes its terms still have.
    awaited: int = 0


class Pending(NamedTuple):
    """A term's elements, in some shape."""

    term: Term
    shape: Sizes

    @property
    def dtype(self) -> DType:
        return self.term.dtype


Located: TypeAlias = View | Pending


class Fuser:
    """Takes ops in order, and hands each finished launch to `emit`."""

    def __init__(self, emit: Callable[[Launch], None]) -> None:
        self.emit = emit
        self.constants: dict[Buffer, np.ndarray] = {}
        self._scalars: dict[tuple[DType, bytes], Buffer] = {}
        self._open: dict[Group, None] = {}

    def constant(self, array: np.ndarray) -> View:
        """Constants are loaded, not written into the code, so that their values never cause a compilation."""
        buffer = Buffer(array.shape, array.dtype)
        if array.size == 1:
            # Equal numbers share a buffer, and so a register.
            buffer = self._scalars.setdefault((array.dtype, array.tobytes()), buffer)
        self.constants.setdefault(buffer, np.asarray(array, order="C"))
        return buffer.view(array.shape)

    def apply(
        self, op: Op, operands: Sequence[Located], attrs: Attrs, shape: Sizes, dtype: DType
    ) -> Pending:
        """An elementwise op, whose operands broadcast to `shape`."""
        group, sources = self._join(operands, shape)
        return self._add(Term(group, op, sources, attrs, shape, dtype))

    def reduce(self, op: Op, x: Located, kept: Sizes) -> Pending:
        """A reduction to `kept`, the operand's shape with a 1 for each reduced axis."""
        if kept == x.shape:
            return x if isinstance(x, Pending) else self.copy(x)
        target = Walk.over(Buffer(kept, x.dtype).view().broadcast(x.shape))
        group, sources = self._join([x], x.shape, target, folds=True)
        return self._add(Term(group, op, sources, {}, kept, x.dtype, target, is_reduction=True))

    def copy(self, x: Located) -> Pending:
        return self.apply(prim.identity, [x], {}, x.shape, x.dtype)

    def write(self, x: Located, destination: View) -> None:
        """Store `x` in part of a buffer, before anything that is asked for later."""
        target = Walk.over(destination)
        group, sources = self._join([x], destination.shape, target)
        self._add(Term(group, prim.identity, sources, {}, destination.shape, x.dtype, target))
        self._close(group)

    def in_memory(self, x: Located) -> View:
        """Where `x` can be read by whatever is emitted next."""
        if isinstance(x, View):
            return x
        x.term.wanted += 1
        self._close(x.term.group)
        assert x.term.target is not None
        return x.term.target.buffer.view(x.shape)

    def expect(self, x: Located, uses: int, is_output: bool = False) -> None:
        """Count later nodes' uses of a value, or with a negative number those that have happened."""
        if isinstance(x, Pending):
            x.term.wanted += uses + is_output
            x.term.group.awaited += uses

    def settle(self, x: Located) -> None:
        """Close a group that nothing more can join, so that what it reads can be let go."""
        if isinstance(x, Pending) and not x.term.group.awaited:
            self._close(x.term.group)

    def close_all(self) -> None:
        for group in list(self._open):
            self._close(group)

    def _add(self, term: Term) -> Pending:
        term.group.terms.append(term)
        return Pending(term, term.shape)

    def _join(
        self,
        operands: Sequence[Located],
        shape: Sizes,
        target: Walk | None = None,
        folds: bool = False,
    ) -> tuple[Group, list[Term | Walk]]:
        """The group for a new op: its pending operands' groups as one, or failing that a new one."""
        count = math.prod(shape)
        for x in operands:
            if isinstance(x, Pending) and (x.term.is_reduction or math.prod(x.shape) != count):
                self.in_memory(x)
        while True:
            sources = [self._source(x, shape) for x in operands]
            walks = [source for source in (*sources, target) if isinstance(source, Walk)]
            fresh = Group({1, count}.union(*(cuts_of(walk.runs) for walk in walks)))
            fresh.streams = {walk for walk in walks if any(stride for _, stride in walk.runs)}
            fresh.folding = target.runs if target and folds else None
            groups = list(
                dict.fromkeys(source.group for source in sources if isinstance(source, Term))
            )
            if _can_merge([*groups, fresh]):
                return self._merge([*groups, fresh]), sources
            largest = max(groups, key=lambda group: len(group.terms))
            for source in sources:
                if isinstance(source, Term) and source.group is largest:
                    source.wanted += 1
            self._close(largest)

    def _source(self, x: Located, shape: Sizes) -> Term | Walk:
        if isinstance(x, Pending) and x.term.group in self._open:
            return x.term
        return Walk.over(self.in_memory(x).broadcast(shape))

    def _merge(self, groups: list[Group]) -> Group:
        merged, *others = groups
        self._open[merged] = None
        for other in others:
            self._open.pop(other, None)
            for term in other.terms:
                term.group = merged
            merged.terms += other.terms
            merged.cuts |= other.cuts
            merged.streams |= other.streams
            merged.folding = merged.folding or other.folding
            merged.awaited += other.awaited
        return merged

    def _close(self, group: Group) -> None:
        if group not in self._open:
            return
        del self._open[group]
        for term in group.terms:
            if term.wanted and term.target is None:
                term.target = Walk.over(Buffer(term.shape, term.dtype).view())
        if any(term.target for term in group.terms):
            for launch in launches(_nest(group)):
                self.emit(launch)


def _can_merge(groups: Sequence[Group]) -> bool:
    cuts = sorted(set().union(*(group.cuts for group in groups)))
    return (
        all(outer % inner == 0 for inner, outer in itertools.pairwise(cuts))
        and len({group.folding for group in groups} - {None}) <= 1
        and sum(len(group.terms) for group in groups) < MAX_OPS
        and len(set().union(*(group.streams for group in groups))) <= MAX_STREAMS
    )


def _nest(group: Group) -> Nest:
    shape = tuple(
        outer // inner for outer, inner in itertools.pairwise(sorted(group.cuts, reverse=True))
    ) or (1,)
    loads = list(
        dict.fromkeys(x for term in group.terms for x in term.operands if isinstance(x, Walk))
    )
    numbers: dict[Term | Walk, int] = {walk: k for k, walk in enumerate(loads)}
    instructions, stores, reductions = [], [], []
    for term in group.terms:
        operands = tuple(numbers[x] for x in term.operands)
        if term.is_reduction and term.target:
            reductions.append((term.op.name, operands[0], term.target.view(shape)))
            continue
        numbers[term] = len(numbers)
        instructions.append(Instruction(term.op, operands, tuple(term.attrs.items())))
        if term.target:
            stores.append((numbers[term], term.target.view(shape)))
    return Nest(shape, [walk.view(shape) for walk in loads], instructions, stores, reductions)
