"""Restates each loop whose body is all generated code as a `loop` node.

The body goes through the same passes as any graph. Their conditions are carried from step to step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.conditions import Rewritten, all_hold
from framework.compiler.decisions import Decision
from framework.compiler.native.draws import with_normal_draws_outside
from framework.compiler.native.guarded import Guarded, replace_guarded
from framework.compiler.native.kernels import has_plain_types
from framework.compiler.native.loop_algebra import (
    Loop,
    merge_reruns,
    trimmed,
    with_invariants_outside,
    with_numbers_inside,
)
from framework.compiler.native.ops import loop as native_loop
from framework.compiler.native.reasons import Lowered
from framework.core.bodies import BranchOp, LoopOp
from framework.core.graph import Graph, trace, use_counts
from framework.core.pruning import has_effects
from framework.core.replay import evaluate
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.errors import ShapeError
from prim.layout import zeros_like
from prim.shapes import is_concrete, type_of
from prim.value import Value

_NO_LIMIT = 2**62


class BodyPasses(NamedTuple):
    """The pipeline in two halves: down to simplified primitives, and from there on."""

    expand: Callable[[Graph], Rewritten]
    finish: Callable[[Graph], Rewritten]
    new_graph: Callable[[], Graph]
    backend: HostBackend


def lower_loops(graph: Graph, passes: BodyPasses, with_branches: bool) -> Rewritten:
    """Replace the loops that can run natively, and `with_branches` the branches too."""
    kinds = (LoopOp, BranchOp) if with_branches else (LoopOp,)
    if not any(isinstance(node.op, kinds) for node in graph.nodes):
        return Rewritten(graph)
    graph = merge_reruns(graph, passes.new_graph())
    into = passes.new_graph()
    lowerer = _Lowerer(passes, into, set(use_counts(graph)))

    def replace(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
        if not isinstance(node.op, kinds) or has_effects(node) or not has_plain_types(node):
            return None
        try:
            return (lowerer.loop if isinstance(node.op, LoopOp) else lowerer.branch)(node, operands)
        except ShapeError:
            return None  # It is an error only if that body runs.

    return replace_guarded(graph, replace, into)


class _Steps(NamedTuple):
    """How many steps a loop takes, and in which order."""

    length: int
    reverse: bool = False
    tests_first: bool = False


class _Emitted(NamedTuple):
    """What stands for the original results, the body's conditions, and what was decided for it."""

    results: dict[Symbol | None, Value]
    conditions: list[Value]
    inside: tuple[Decision, ...]


class _Lowerer:
    def __init__(self, passes: BodyPasses, into: Graph, used: set[Symbol]) -> None:
        self._passes = passes
        self._into = into
        self._used = used

    def loop(self, node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
        assert isinstance(node.op, LoopOp)
        attrs = node.attrs
        limit = attrs.get("length", attrs.get("limit"))
        length = _NO_LIMIT if limit is None else limit
        carried = attrs["carried"]
        fixed = carried + attrs.get("stacked", 0)
        stacks = operands[carried:fixed]
        if not is_concrete([length]) or not length or any(x.shape[0] != length for x in stacks):
            return None
        (body,) = node.op.bodies(list(map(type_of, operands)), attrs)
        sized = trace(lambda *xs: evaluate(body.graph, xs), body.types)
        loop = Loop(sized, operands[:carried], stacks, operands[fixed:], node.outputs)
        steps = _Steps(length, attrs.get("reverse", False), node.op.tests_first(attrs))
        if (emitted := self._emit(attrs.get("name", node.type), loop, steps)) is None:
            return None
        decision = Lowered.LOOP.about(node)._replace(op=attrs.get("name", node.type))
        results = list(map(emitted.results.get, node.outputs))
        return Guarded(results, emitted.conditions, decision._replace(inside=emitted.inside))

    def branch(self, node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
        """Make each side a loop of at most one step, which replaces the results so far."""
        assert isinstance(node.op, BranchOp)
        predicate, *others = operands
        outputs = [x for x in node.outputs if x in self._used]
        results: list[Any] = list(map(zeros_like, outputs))
        conditions = []
        inside: tuple[Decision, ...] = ()
        sides = node.op.bodies(list(map(type_of, operands)), node.attrs)
        for side, is_taken in zip(sides, (predicate, ~predicate), strict=True):

            def step(flag: Value, *values: Value, graph: Graph = side.graph) -> list[Value]:
                found = dict(
                    zip(node.outputs, evaluate(graph, values[len(outputs) :]), strict=True)
                )
                return [flag, *map(found.__getitem__, outputs)]

            carry = list(map(self._into.own, [is_taken, *results]))
            body = trace(step, map(type_of, [*carry, *others]))
            loop = Loop(body, carry, [], others, [None, *outputs])
            if (emitted := self._emit(node.type, loop, _Steps(1, tests_first=True))) is None:
                return None
            results = [emitted.results[x] for x in outputs]
            conditions += emitted.conditions
            inside += emitted.inside
        found = dict(zip(outputs, results, strict=True))
        decision = Lowered.BRANCH.about(node)._replace(inside=inside)
        return Guarded(list(map(found.get, node.outputs)), conditions, decision)

    def _emit(self, name: str, loop: Loop, steps: _Steps) -> _Emitted | None:
        """Record a `loop` node, if all of its body can be generated code."""
        loop, expanded = self._reduced(loop, steps)
        finished = self._passes.finish(loop.body)
        body = finished.graph
        if not all(map(self._passes.backend.runs_natively, body.nodes)):
            return None

        checks = len(expanded.risks) + len(finished.risks)
        carry: list[Any] = list(loop.carry)
        if checks:
            body = _carrying_conditions(body, len(carry), checks, steps.tests_first)
            carry.append(np.asarray(True))
        attrs = {"carried": len(carry), "stacked": len(loop.stacks), **steps._asdict()}
        operands = [*carry, *loop.stacks, *loop.constants]
        results = list(native_loop(*operands, body=body, name=name, **attrs))
        conditions = [results.pop(len(loop.carry))] if checks else []
        inside = (*expanded.decisions, *finished.decisions)
        return _Emitted(dict(zip(loop.results, results, strict=False)), conditions, inside)

    def _reduced(self, loop: Loop, steps: _Steps) -> tuple[Loop, Rewritten]:
        """Expand the body, and take out of it what is not needed at every step.

        The conditions of the expansion become the body's last outputs.
        """
        kept = [0] if steps.tests_first else []
        loop = trimmed(with_numbers_inside(loop), self._used, kept)
        expanded = self._passes.expand(loop.body)
        results = [*loop.results, *[None] * len(expanded.risks)]
        kept += range(len(loop.results), len(results))
        loop = trimmed(loop._replace(body=expanded.graph, results=results), self._used, kept)
        if steps.length != 1:
            loop = with_invariants_outside(loop, lambda node: self._can_move(node, steps))
        if not steps.tests_first:
            loop = with_normal_draws_outside(loop, steps.length, steps.reverse)
        return loop, expanded

    def _can_move(self, node: GraphNode, steps: _Steps) -> bool:
        """An op that can fail may move only if the loop is sure to take a step."""
        if node.op is None or node.op.reentrant:
            return False
        never_fails = node.op is prim.iota or self._passes.backend.runs_natively(node)
        return never_fails or not steps.tests_first


def _carrying_conditions(body: Graph, carried: int, count: int, tests_first: bool) -> Graph:
    """Turn the last `count` outputs into one more carried value: whether all have held so far."""

    def step(*values: Value) -> list[Value]:
        outputs = evaluate(body, [*values[:carried], *values[carried + 1 :]])
        holds = all_hold([values[carried], *outputs[-count:]])
        if tests_first:
            # With wrong values the loop might never end.
            outputs[0] = outputs[0] & holds
        return [*outputs[:carried], holds, *outputs[carried:-count]]

    types = list(map(type_of, body.inputs))
    types.insert(carried, type_of(body.outputs[-1]))
    return rebuild(step, types)
