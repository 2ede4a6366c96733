"""The ops that a transform saw applied, restated as the body of one pending node."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import compress
from operator import or_
from typing import Any, NamedTuple

import prim
from framework.calculus.gradient_op import gradient
from framework.calculus.taylor import Application
from framework.core.graph import Graph, trace
from framework.core.levels import innermost
from framework.core.symbol import Symbol
from framework.core.taped import tape_of
from prim.op import Op
from prim.operand import LITERALS, RECORDER
from prim.shapes import type_of
from prim.value import Value


class Restated(NamedTuple):
    """A body and its operands.

    Attributes:
        positions: Which operand each outside value became, by `id`.
        unread: The operands that were cut off from the tape, since no derivative reads them.
    """

    body: Graph
    operands: list[Value]
    positions: dict[int, int]
    unread: tuple[int, ...]


class Excerpt:
    """Some applications, oldest first. `is_tracked` tells the transform's own wrappers.

    A tape takes each result of a node to depend on every operand. So that a parameter gets a
    gradient only where it does in eager code, derivatives that read other parameters go into
    separate nodes. What a derivative *reads* has a bit for each outside value that is on a tape.
    """

    def __init__(
        self, applications: Iterable[Application], is_tracked: Callable[[Any], bool]
    ) -> None:
        self._applications = list(applications)
        self._is_tracked = is_tracked
        self._computed = {id(out) for node in self._applications for out in node.outputs}
        self._bits: dict[int, int] = {}
        self._rule_reads: dict[Application, int] = {}
        value_reads: dict[int, int] = defaultdict(int)
        for node in self._applications:
            for x in node.inputs:
                if id(x) not in self._computed and tape_of(self._primal(x)) is not None:
                    value_reads[id(x)] = self._bits.setdefault(id(x), 1 << len(self._bits))
            of_operands = [value_reads[id(x)] for x in node.inputs]
            # A linear layer's bias, for one, is read only by a nonlinear op after it.
            reads_operands, reads_result = node.op.saves(tuple(map(is_tracked, node.inputs)))
            of_rule = of_operands if reads_result else compress(of_operands, reads_operands)
            self._rule_reads[node] = reduce(or_, of_rule, 0)
            value_reads.update(dict.fromkeys(map(id, node.outputs), reduce(or_, of_operands)))

    @property
    def has_hooks(self) -> bool:
        """Whether a tape below the transform watches the gradient of a result."""
        results = (self._primal(out) for node in self._applications for out in node.outputs)
        return any(taped.source[0].slots for taped in map(tape_of, results) if taped is not None)

    def tangent_reads(self) -> dict[int, int]:
        """Find what the tangent of each value reads, by `id`."""
        reads: dict[int, int] = defaultdict(int)
        for node in self._applications:
            read = reduce(or_, [reads[id(x)] for x in node.inputs], self._rule_reads[node])
            reads.update(dict.fromkeys(map(id, node.outputs), read))
        return reads

    def cotangent_reads(self) -> dict[int, int]:
        """Find what the cotangent of each value reads, by `id`."""
        reads: dict[int, int] = defaultdict(int)
        for node in reversed(self._applications):
            read = reduce(or_, [reads[id(out)] for out in node.outputs], self._rule_reads[node])
            for x in node.inputs:
                reads[id(x)] |= read
        return reads

    def restate(self, results: Sequence[Any], reads: int) -> Restated:
        """Make a body that computes `results`, cut off from the tape wherever it is not read."""
        applications = self._leading_to(results)
        operands = [*(x for node in applications for x in node.inputs), *results]
        outside = {
            id(x): x for x in operands if type(x) not in LITERALS and id(x) not in self._computed
        }
        values = list(map(self._primal, outside.values()))
        unread = tuple(k for k, key in enumerate(outside) if self._bits.get(key, 0) & ~reads)
        for k in unread:
            values[k] = prim.stop_gradient(values[k])
        body = trace(
            lambda *xs: apply_again(applications, results, dict(zip(outside, xs, strict=True))),
            map(type_of, outside.values()),
        )
        return Restated(body, values, {key: k for k, key in enumerate(outside)}, unread)

    def _primal(self, value: Any) -> Any:
        return value.inner if self._is_tracked(value) else value

    def _leading_to(self, results: Sequence[Any]) -> list[Application]:
        needed = set(map(id, results))
        found = []
        for node in reversed(self._applications):
            if not needed.isdisjoint(map(id, node.outputs)):
                needed.update(map(id, node.inputs))
                found.append(node)
        return found[::-1]


def is_repeatable(op: Op) -> bool:
    """Tell whether an op can be applied again, unseen, in another graph."""
    # A gradient is no function of its operands alone.
    return not (op.effectful or op.reentrant or op is gradient)


def apply_again(
    applications: Iterable[Application], results: Sequence[Any], replaced: Mapping[int, Value]
) -> list[Value]:
    """Compute `results` anew, from the values that replace the outside ones, by `id`."""
    values = dict(replaced)
    recorder = RECORDER.get()
    for node in applications:
        if recorder is not None and isinstance(first := innermost(node.outputs[0]), Symbol):
            recorder.line = first.node.line
        result = node.op(*[values.get(id(x), x) for x in node.inputs], **node.attrs)
        outputs = result if node.op.multiple else [result]
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return [values[id(y)] for y in results]
