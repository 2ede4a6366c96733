"""The part of a graph that leads from some of its values to others."""

from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any

from framework.calculus.gradient_op import expand_gradients, gradient
from framework.calculus.graph_rules import types_of
from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from prim.value import Value


def cut_graph(
    graph: Graph, leaves: Sequence[Symbol], cuts: Sequence[Symbol], outputs: Sequence[Symbol]
) -> Graph:
    """Make the graph from `leaves` and `cuts` to `outputs`, with no other effect.

    `leaves` begin with the inputs of `graph`. A cut would break the path of a `gradient` node, so
    those work on a copy that is not cut.
    """
    nodes = ancestors(graph, outputs, {*leaves, *cuts})
    gradient_operands = [x for node in nodes if node.op is gradient for x in node.inputs]
    uncut = set(ancestors(graph, gradient_operands, set(leaves)))
    part = prune(graph, [], keep_effects=False)
    part.nodes = list(filter(uncut.union(nodes).__contains__, graph.nodes))

    def body(*values: Value) -> list[Value]:
        inputs = values[: len(graph.inputs)]
        leaf_values = dict(zip(leaves, values, strict=False))
        after_cuts = dict(zip(cuts, values[len(leaves) :], strict=True))
        fixed = leaf_values | after_cuts
        whole = Replay(part, inputs)
        whole.values.update(leaf_values)
        cut = Replay(part, inputs)
        cut.values = ChainMap(after_cuts, whole.values)  # type: ignore[assignment]
        cut.sizes = whole.sizes

        def visit(node: GraphNode, _: Replay) -> list[Any]:
            follows_a_cut = node.op is not gradient and any(x in after_cuts for x in node.inputs)
            results: Sequence[Value | None] = [None] * len(node.outputs)
            if node in uncut or not follows_a_cut:
                results = whole.apply(node)
            if follows_a_cut:
                cut.step(node)
                after_cuts.update({x: fixed[x] for x in node.outputs if x in fixed})
            return [leaf_values.get(x, y) for x, y in zip(node.outputs, results, strict=True)]

        whole.run(visit)
        return [cut.values[symbol] for symbol in outputs]

    return prune(trace(body, types_of([*leaves, *cuts])), keep_effects=False)


def cut_expanded_graph(
    graph: Graph, leaves: Sequence[Symbol], cuts: Sequence[Symbol], outputs: Sequence[Symbol]
) -> Graph:
    """Do `cut_graph` at values that a gradient is computed from.

    Its uses of them show only once it is expanded, in reverse mode.
    """
    new_leaves = leaves[len(graph.inputs) :]
    expanded = expand_gradients(prune(graph, [*new_leaves, *cuts, *outputs]))
    symbols = [*expanded.inputs, *expanded.outputs]
    start = len(leaves)
    stop = start + len(cuts)
    return cut_graph(expanded, symbols[:start], symbols[start:stop], symbols[stop:])


def ancestors(
    graph: Graph, symbols: Sequence[Symbol], stop_at: Collection[Symbol] = ()
) -> list[GraphNode]:
    """List the nodes that lead to `symbols`, newest first, without passing those in `stop_at`."""
    needed = set(symbols)
    found = []
    for node in reversed(graph.nodes):
        if any(out in needed and out not in stop_at for out in node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found
