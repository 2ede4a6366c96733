"""Expands `pending` derivatives into Taylor streams."""

import math
from typing import Any

from framework.calculus.operators import Operator, single
from framework.compiler.decisions import Decision
from framework.compiler.passes.collapse import Summand, Sums
from framework.compiler.passes.graph_taylor import GraphTaylor
from framework.compiler.passes.markers import pending
from framework.compiler.passes.reasons import StreamReason
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode
from prim.layout import add_up, broadcast, reshaped
from prim.op import Op
from prim.shapes import Shape, element_count
from prim.value import Value


def expand_pending(graph: Graph, sums: Sums, marker: Op, into: Graph) -> Graph:
    """Replace each `pending` node by its stream, and each of the `sums` by its summands."""
    taylor = GraphTaylor(into, marker)

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        # What a collapsed sum no longer uses is still expanded here, and dropped as dead code.
        if node.op is pending:
            operator = single(node.attrs["directions"])
            return [taylor.dense_derivative(replay.values[node.inputs[0]], operator)]
        if len(node.outputs) == 1 and (out := node.outputs[0]) in sums:
            terms = [_summand(summand, out.shape, replay, taylor) for summand in sums[out]]
            return [broadcast(add_up(terms), out.shape)]
        return None

    return map_nodes(graph, visit, into)


def describe_streams(carried: set[Operator]) -> list[Decision]:
    """Say how many streams are carried, and how many derivatives collapsed into some of them."""
    decisions = [StreamReason.CARRIED.about(streams=len(carried))] if carried else []
    if sizes := [len(operator) for operator in carried if len(operator) > 1]:
        decisions.append(StreamReason.COLLAPSED.about(derivatives=sum(sizes), streams=len(sizes)))
    return decisions


def _summand(summand: Summand, shape: Shape, replay: Replay, taylor: GraphTaylor) -> Value:
    def factors(symbols: tuple[Any, ...], shape: Shape) -> tuple[Value, ...]:
        return tuple(_laid_out(replay.values[x], shape) for x in symbols)

    value = replay.values[summand.value]
    if summand.operator:
        rows = value.shape[:1]
        operator = tuple(t._replace(factors=factors(t.factors, rows)) for t in summand.operator)
        value = taylor.dense_derivative(value, operator)
    coefficient = math.prod(factors(summand.factors, shape), start=summand.weight)
    return _laid_out(value, shape) * coefficient


def _laid_out(value: Value, shape: Shape) -> Value:
    return reshaped(value, () if element_count(value.shape) == 1 else shape)
