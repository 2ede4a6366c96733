"""Dead-code removal, and what keeps a node alive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.dims import Dim


def prune(
    graph: Graph,
    outputs: Iterable[Symbol] | None = None,
    inputs: Iterable[Symbol] | None = None,
    *,
    keep_effects: bool = True,
) -> Graph:
    """Remove dead code: the nodes that no output depends on, not even for a size.

    `outputs` and `inputs` replace the graph's own. Pass `keep_effects=False` for a graph that
    recomputes a forward pass, whose effects have already run. The result shares its nodes with
    `graph`, so it is for reading only.
    """
    part = Graph()
    part.notes = dict(graph.notes)
    part.inputs = list(graph.inputs if inputs is None else inputs)
    part.outputs = list(graph.outputs if outputs is None else outputs)
    needed = {symbol.node for symbol in part.outputs}
    for node in reversed(graph.nodes):
        if (
            node in needed
            or (keep_effects and has_effects(node))
            or _decides_a_size_of(node, needed)
        ):
            needed.add(node)
            needed.update(symbol.node for symbol in node.inputs)
    part.nodes = [node for node in graph.nodes if node in needed]
    return part


def _decides_a_size_of(node: GraphNode, others: Iterable[GraphNode]) -> bool:
    """Tell whether the data give `node` a new size, as for `nonzero`, that the others mention."""
    if all(type(size) is int for out in node.outputs for size in out.shape):
        return False
    new = set(size_variables(out.shape for out in node.outputs))
    new.difference_update(size_variables(x.shape for x in node.inputs))
    new.difference_update(size_variables([node]))
    return bool(new) and not new.isdisjoint(size_variables(others))


def size_variables(items: Iterable[Any]) -> Iterator[str]:
    """Yield the variables in sizes, in tuples of them, and in attributes of nodes and graphs."""
    for item in items:
        if isinstance(item, Dim):
            for atom in (atom for monomial in item.terms for atom in monomial):
                yield from size_variables(atom.arguments) if atom.arguments else [atom.name]
        elif isinstance(item, GraphNode):
            yield from size_variables(item.attrs.values())
        elif isinstance(item, Graph | tuple):
            yield from size_variables(item.nodes if isinstance(item, Graph) else item)


def has_effects(node: GraphNode) -> bool:
    """Tell whether the op, or one in a graph that it holds, does more than compute results."""
    if node.op is not None and node.op.effectful:
        return True
    return any(has_effects(inner) for graph in subgraphs(node) for inner in graph.nodes)


def subgraphs(node: GraphNode) -> list[Graph]:
    """List the graphs among a node's attributes."""
    return [value for value in node.attrs.values() if isinstance(value, Graph)]
