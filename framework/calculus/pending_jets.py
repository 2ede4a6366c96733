"""Runs a function along curves while it is recorded, and leaves its derivatives pending."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import compress
from operator import or_
from typing import Any

import prim
from framework.calculus.derivative_op import derivative
from framework.calculus.gradient_op import gradient
from framework.calculus.jets import Jet, Seed
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.operators import Operator
from framework.calculus.taylor import Application
from framework.core.graph import Graph, trace
from framework.core.levels import innermost
from framework.core.symbol import Symbol
from framework.core.taped import PAUSED_UP_TO, tape_of
from prim.families import Composite
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.shapes import type_of
from prim.value import Value


class PendingJet(Jet):
    """A jet that only notes the ops applied, and in the end leaves `derivative` nodes.

    Their bodies apply those ops again. From the first that cannot be repeated there, the
    derivatives are taken at once instead.
    """

    def __init__(self, level: int, operators: Sequence[Operator], transform: str) -> None:
        super().__init__(level, operators)
        self._transform = transform
        self._paused_up_to = PAUSED_UP_TO.get()
        self._is_pending = True

    def start(self, primals: Sequence[Value], seeds: Mapping[Seed, Value]) -> list[Value]:
        self._seeds = seeds
        self._arguments = super().start(primals, seeds)
        return self._arguments

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if self._is_pending and (op is derivative or not isinstance(op, Composite)):
            if PAUSED_UP_TO.get() != self._paused_up_to:
                self._catch_up(Cause.TAPE)
            elif _is_repeatable(op, attrs):
                return self.record(op, operands, attrs)
            else:
                self._catch_up(Cause.OPAQUE_OP, op.name)
        return super().apply(op, operands, attrs)

    def finish(self, results: Sequence[Value]) -> list[list[Value]]:
        if self._is_pending and any(_has_hooks(series.inner) for series in self.producers):
            self._catch_up(Cause.TAPE)
        # The tape takes each result of a node to depend on every operand. So that a parameter gets
        # a gradient only where it does in eager code, results that read other ones go apart.
        bits, reads = self._reads_from_tape()
        groups = defaultdict(list)
        for y in dict.fromkeys(filter(self._is_computed, results)):
            groups[reads[id(y)]].append(y)
        columns = {}
        for read, group in groups.items():
            found = self._record_node(group, {key for key, bit in bits.items() if not bit & read})
            columns.update({id(y): found[k :: len(group)] for k, y in enumerate(group)})
        self.forget()
        for y in results:
            if id(y) not in columns:
                columns[id(y)] = [row[0] for row in super().finish([y])]
        return [[columns[id(y)][k] for y in results] for k in range(len(self.operators))]

    def _is_computed(self, value: Any) -> bool:
        return self.owns(value) and value in self.producers

    def _catch_up(self, cause: Cause, op: str | None = None) -> None:
        """Take the derivatives of the ops so far, in the tape mode that they were applied in."""
        note_expansion(self._transform, cause, op)
        self._is_pending = False
        token = PAUSED_UP_TO.set(self._paused_up_to)
        try:
            self.settle(list(self.producers))
        finally:
            PAUSED_UP_TO.reset(token)

    def _reads_from_tape(self) -> tuple[dict[int, int], dict[int, int]]:
        """Give a bit to each outside value that is on a tape, and find those that derivatives read.

        Both are by `id`. A linear layer's bias, for one, is read only by a nonlinear op after it.
        """
        bits: dict[int, int] = {}
        value_reads: dict[int, int] = defaultdict(int)
        derivative_reads: dict[int, int] = defaultdict(int)
        for node in dict.fromkeys(self.producers.values()):
            for x in node.inputs:
                if not self._is_computed(x) and tape_of(self.primal(x)) is not None:
                    value_reads[id(x)] = bits.setdefault(id(x), 1 << len(bits))
            of_values = [value_reads[id(x)] for x in node.inputs]
            reads_operands, reads_result = node.op.saves(tuple(map(self.owns, node.inputs)))
            of_rule = of_values if reads_result else compress(of_values, reads_operands)
            read = reduce(or_, [*of_rule, *(derivative_reads[id(x)] for x in node.inputs)])
            for out in node.outputs:
                value_reads[id(out)] = reduce(or_, of_values)
                derivative_reads[id(out)] = read
        return bits, derivative_reads

    def _record_node(self, results: Sequence[Any], unread: set[int]) -> Sequence[Value]:
        """Record the derivatives of `results`, cutting off the outside values with `unread` ids."""
        applications = _leading_to(results, self.producers)
        outside = {
            id(x): x
            for node in applications
            for x in node.inputs
            if type(x) not in LITERALS and not self._is_computed(x)
        }
        positions = {key: k for k, key in enumerate(outside)}
        seeds = {
            seed._replace(argument=positions[key]): value
            for seed, value in self._seeds.items()
            if (key := id(self._arguments[seed.argument])) in positions
        }
        operands = [
            prim.stop_gradient(self.primal(x)) if key in unread else self.primal(x)
            for key, x in outside.items()
        ]
        return derivative(
            *operands,
            *seeds.values(),
            body=_as_graph(applications, list(outside.values()), results),
            seeds=tuple(seeds),
            operators=tuple(self.operators),
            transform=self._transform,
        )


def _leading_to(results: Sequence[Any], producers: Mapping[Any, Application]) -> list[Application]:
    """List the applications that the results depend on, oldest first."""
    needed = set(map(id, results))
    found = []
    for node in reversed(dict.fromkeys(producers.values())):
        if not needed.isdisjoint(map(id, node.outputs)):
            needed.update(map(id, node.inputs))
            found.append(node)
    return found[::-1]


def _as_graph(
    applications: Sequence[Application], inputs: Sequence[Value], results: Sequence[Value]
) -> Graph:
    graph = Graph()

    def apply_again(*symbols: Value) -> list[Value]:
        values = dict(zip(map(id, inputs), symbols, strict=True))
        for node in applications:
            if isinstance(first := innermost(node.outputs[0]), Symbol):
                graph.line = first.node.line
            result = node.op(*[values.get(id(x), x) for x in node.inputs], **node.attrs)
            outputs = result if node.op.multiple else [result]
            values.update(zip(map(id, node.outputs), outputs, strict=True))
        return [values[id(y)] for y in results]

    return trace(apply_again, map(type_of, inputs), graph)


def _is_repeatable(op: Op, attrs: Attrs) -> bool:
    # A gradient is no function of its operands alone, so it cannot move to another graph.
    return not (op.effectful or op.reentrant or op is gradient) and op.has_jvp(attrs)


def _has_hooks(value: Value) -> bool:
    taped = tape_of(value)
    return taped is not None and bool(taped.source[0].slots)
