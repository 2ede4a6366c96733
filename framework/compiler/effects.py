"""Parts a graph into what can be run twice unseen, and the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.core.graph import Graph, trace
from framework.core.pruning import has_effects, prune, size_variables
from framework.core.replay import evaluate
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import is_concrete, type_of


class Split(NamedTuple):
    """A graph as two.

    `head` has no effects. It gives the inputs of `tail`, and then the results that were asked for
    early and do not wait for an effect. `tail` gives all the other results. `is_early` has a flag
    for each result that was asked for early.
    """

    head: Graph
    tail: Graph
    is_early: Sequence[bool]


def is_observable(node: GraphNode) -> bool:
    """Tell whether anybody could see that the node ran twice."""
    return has_effects(node) or (node.op is not None and node.op.reentrant)


def is_ordered(node: GraphNode) -> bool:
    """Tell whether the node must keep its place for a reason that its operands do not show."""
    return is_observable(node) or has_open_size(node)


def after_effects(graph: Graph) -> set[Symbol]:
    """Find the values that cannot be computed without an observable node."""
    return {out for node in _tail_nodes(graph) for out in node.outputs}


def split_at_effects(graph: Graph, early: int) -> Split:
    """Split `graph`, whose last `early` results are wanted before any effect."""
    in_tail = _tail_nodes(graph)
    asked = graph.outputs[-early:]
    is_early = [x.node not in in_tail for x in asked]
    late = [*graph.outputs[:-early], *(x for x in asked if x.node in in_tail)]
    read = dict.fromkeys([*(x for node in in_tail for x in node.inputs), *late])
    # Kernels are simpler where they know a constant, so each part has its own.
    constants = {x.node for x in read if x.node.op is prim.constant}
    passed = [x for x in read if x.node not in in_tail and x.node not in constants]
    head = prune(graph, [*passed, *(x for x in asked if x.node not in in_tail)], keep_effects=False)
    rest = Graph()
    rest.inputs = passed
    rest.nodes = [node for node in graph.nodes if node in in_tail or node in constants]
    rest.outputs = late
    tail = trace(lambda *inputs: evaluate(rest, inputs), map(type_of, passed))
    return Split(head, tail, is_early)


def _tail_nodes(graph: Graph) -> dict[GraphNode, None]:
    found: dict[GraphNode, None] = {}
    for node in graph.nodes:
        follows = any(x.node in found for x in node.inputs)
        if follows or is_ordered(node):
            found[node] = None
    return found


def has_open_size(node: GraphNode) -> bool:
    """Tell whether the node has a size that the data decide, as that of `nonzero` is."""
    return not all(is_concrete(out.shape) for out in node.outputs) or any(size_variables([node]))
