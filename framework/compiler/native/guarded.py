"""The traversal that the passes of this package share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import prim
from framework.compiler.conditions import Rewritten, Risk, all_hold
from framework.compiler.decisions import Decision
from framework.compiler.effects import is_ordered
from framework.compiler.passes.rewrites import scalar_of
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import type_of
from prim.value import Value


class Guarded(NamedTuple):
    """Results that stand for a node's wherever all the 0-d `conditions` hold."""

    results: Sequence[Value | None]
    conditions: Sequence[Value]
    decision: Decision


# Takes a node and its new operands. Returns None to leave the node as it is.
Replacer: TypeAlias = Callable[[GraphNode, Sequence[Symbol]], Guarded | None]


def replace_guarded(graph: Graph, replace: Replacer, into: Graph) -> Rewritten:
    """Replace the nodes that `replace` accepts, and add one result for all their conditions."""
    conditions: dict[Symbol, None] = {}
    decisions = []
    # What follows an effect cannot be repeated, so it must not depend on a condition.
    late: set[Symbol] = set()

    def visit(node: GraphNode, replay: Replay) -> Sequence[Value | None] | None:
        is_late = not late.isdisjoint(node.inputs)
        guarded = replace(node, list(map(into.own, replay.operands(node))))
        found = [into.own(x) for x in guarded.conditions] if guarded else []
        unsettled = [x for x in found if scalar_of(x) is not True]
        if guarded is None or (is_late and unsettled):
            late.update(node.outputs if is_late or is_ordered(node) else ())
            return None
        late.update(node.outputs if is_late else ())
        conditions.update(dict.fromkeys(unsettled))
        decisions.append(guarded.decision)
        return guarded.results

    def body(*inputs: Value) -> list[Value]:
        results = Replay(graph, inputs).run(visit)
        return [*results, all_hold(list(conditions))] if conditions else results

    replaced = rebuild(body, map(type_of, graph.inputs), into)
    return Rewritten(replaced, decisions, [Risk.KERNEL] if conditions else [])


def everywhere(flags: Value) -> Value:
    """Tell whether all the flags are true."""
    return prim.reduce_min(flags, tuple(range(flags.ndim))) if flags.ndim else flags
