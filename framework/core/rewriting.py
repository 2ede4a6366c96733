"""Builds one graph from another. Every pass is a visitor of this one traversal."""

from collections.abc import Callable, Iterable, Sequence

from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import Replay, Visitor
from prim.shapes import Type, type_of
from prim.value import Value


def map_nodes(graph: Graph, visit: Visitor, into: Graph | None = None) -> Graph:
    """Copy `graph` node by node into a new graph, or `into`, and remove the dead code.

    `visit(node, replay)` may record other ops in a node's place and return their results, or
    return None to keep the node. `replay.values` maps old symbols to new ones.
    """
    return rebuild(
        lambda *inputs: Replay(graph, inputs).run(visit), map(type_of, graph.inputs), into
    )


def rebuild(
    body: Callable[..., Sequence[Value]], types: Iterable[Type], into: Graph | None = None
) -> Graph:
    """Trace `body` into a new graph, or `into`, and remove the dead code."""
    graph = trace(body, types, into)
    graph.nodes = prune(graph).nodes
    return graph
