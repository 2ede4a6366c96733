"""Moves a number that is known only after a total over the rows to the end of the backward pass.

The gradient of an RMSE is that of the sum of squares, times one number. Applied first, the number makes
the backward pass wait for every row, in a second phase. Applied to the finished sums, it does not.

That is the same arithmetic only while the number is of moderate size: zero and infinity would meet
other operands than they do as written. So the graph gains a last result, which says whether it was.
"""

from collections.abc import Collection
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

import prim
from framework.compiler.passes.rewrites import scalar_of
from framework.compiler.passes.simplify import Simplifier
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.layout import broadcast, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value

# A factor may lie this far out, as a power of the largest float. Terms beyond the rest of the range do not matter.
_MODERATE = 0.4
_SELECTIONS = (prim.select, prim.where)


class _Scaled(NamedTuple):
    """Stands for `value` times the 0-d `factor`."""

    value: Value
    factor: Value


def defer_late_factors(graph: Graph, tiled: Collection[GraphNode]) -> Graph | None:
    """The graph with `tiled` nodes scaled as late as they can be, and its extra result. None if none is scaled."""
    into, deferred = Simplifier(rewriting=False), dict[GraphNode, Value]()

    def body(*inputs: Value) -> list[Value]:
        replay, scaled, late = Replay(graph, inputs), dict[Symbol, _Scaled](), set[Symbol]()
        for node in graph.nodes:
            factors = {
                x
                for x in node.inputs
                if x in late and element_count(x.shape) == 1 and x.dtype.kind == "f"
            }
            if node in tiled or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
            # Sums are added up before they are scaled, so that a tile still keeps one total for each weight.
            passes_on = node in tiled or node.op in (prim.add, prim.transpose)
            if passes_on and (result := _through(node, replay, scaled, factors)) is not None:
                # The product is dropped if every user takes the factor over.
                product = replay.values[node.outputs[0]] = result.value * result.factor
                scaled[node.outputs[0]], deferred[product.node] = result, result.factor
            else:
                replay.step(node)
        results = [replay.values[symbol] for symbol in graph.outputs]
        used = dict.fromkeys(
            deferred[node] for node in prune(into, results).nodes if node in deferred
        )
        return [*results, reduce(and_, map(_is_moderate, used))] if used else results

    rewritten = rebuild(body, map(type_of, graph.inputs), into)
    return rewritten if len(rewritten.outputs) > len(graph.outputs) else None


def _through(
    node: GraphNode, replay: Replay, scaled: dict[Symbol, _Scaled], factors: set[Symbol]
) -> _Scaled | None:
    """The node's result with a factor left out, if it is linear in whatever has one."""
    op, inputs = node.op, node.inputs
    assert op is not None
    values = [scaled[x].value if x in scaled else replay.values[x] for x in inputs]
    pending = [scaled[x].factor for x in inputs if x in scaled]
    if op in (prim.multiply, prim.divide) and len(factors) == 1 and inputs[0] is not inputs[1]:
        k = int(inputs[1] in factors)
        if op is prim.multiply or k == 1:
            number = reshaped(replay.values[inputs[k]], ())
            earlier = scaled[inputs[1 - k]].factor if inputs[1 - k] in scaled else 1
            return _Scaled(broadcast(values[1 - k], node.outputs[0].shape), op(earlier, number))
    if not pending:
        return None
    if op in (prim.multiply, prim.matmul) or (op is prim.divide and inputs[1] not in scaled):
        return _Scaled(op(*values), reduce(prim.multiply, pending))
    terms = inputs[1:] if op in _SELECTIONS else inputs
    is_linear = (op.linear and op is not prim.cast) or op in (
        prim.add,
        prim.subtract,
        prim.negative,
    )
    if is_linear and len(set(pending)) == 1 and all(x in scaled or _is_zero(x) for x in terms):
        return _Scaled(op(*values, **node.attrs), pending[0])
    return None


def _is_zero(x: Symbol) -> bool:
    return scalar_of(x.node.inputs[0] if x.node.op is prim.broadcast_to else x) == 0


def _is_moderate(factor: Value) -> Value:
    limit = float(np.finfo(factor.dtype).max) ** _MODERATE
    return (abs(factor) < limit) & (abs(factor) > 1 / limit)
