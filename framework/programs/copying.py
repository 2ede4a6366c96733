"""Copies of graphs: exact, without the backward pass, or in primitives."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import dropwhile

import prim
from framework.calculus.gradient_op import expand_gradients
from framework.core.graph import Graph, append_typed
from framework.core.pruning import prune
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import type_of


def copy_nodes(
    nodes: Iterable[GraphNode],
    target: Graph,
    copies: dict[Symbol, Symbol],
    dropped: Collection[Symbol] = (),
    substitutes: Mapping[Symbol, Symbol] | None = None,
    false: Symbol | None = None,
) -> None:
    """Append the nodes to `target` and enter their results in `copies`, unless they are there.

    A node that makes or depends on a `dropped` symbol is left out, and its results read as their
    `substitutes` if they have any. A `select` on the symbol `false` loses its first branch.

    This is no replay: dead nodes stay, since any value may be fetched, and types are not inferred
    again, since a size that the data decide would get a name unknown to nodes added later.
    """
    substitutes = substitutes or {}
    for node in nodes:
        if node.outputs and all(out in copies for out in node.outputs):
            continue
        if any(out in dropped for out in node.outputs) or any(x not in copies for x in node.inputs):
            for out in node.outputs:
                if out in substitutes:
                    copies[out] = copies[substitutes[out]]
            continue
        op = node.op
        assert op is not None
        operands = tuple(copies[x] for x in node.inputs)
        selects_on_false = op is prim.select and operands[0] is false
        if selects_on_false and operands[2].shape == node.outputs[0].shape:
            op = prim.identity
            operands = operands[2:]
        target.line = node.line
        copy = append_typed(target, op, operands, node.attrs, map(type_of, node.outputs))
        copies.update(zip(node.outputs, copy.outputs, strict=True))


def training_only(
    nodes: Sequence[GraphNode],
    gradients: Collection[Symbol],
    updates: Collection[Symbol],
    feeds: Collection[Symbol],
) -> set[Symbol]:
    """Find what a copy for testing drops: the gradients, and an optimizer's bookkeeping.

    Bookkeeping comes after the first gradient, depends on no feed, and is used by training alone.
    """
    from_gradients = set(gradients)
    from_feeds = set(feeds)
    for node in nodes:
        # A node that reads an updated value may belong to inference too.
        if any(x in from_gradients and x not in updates for x in node.inputs):
            from_gradients.update(node.outputs)
        if not from_feeds.isdisjoint(node.inputs):
            from_feeds.update(node.outputs)

    dropped = set(gradients)
    used_in_training = set(updates)
    used_in_inference: set[Symbol] = set()
    later_nodes = list(dropwhile(lambda node: dropped.isdisjoint(node.outputs), nodes))
    for node in reversed(later_nodes):
        if (
            not used_in_training.isdisjoint(node.outputs)
            and from_feeds.isdisjoint(node.outputs)
            and used_in_inference.isdisjoint(node.outputs)
        ):
            dropped.update(node.outputs)
        if any(out in dropped or out in from_gradients for out in node.outputs):
            used_in_training.update(node.inputs)
        else:
            used_in_inference.update(node.inputs)
    return dropped


def copy_as_primitives(source: Graph, target: Graph, copies: dict[Symbol, Symbol]) -> None:
    """Do `copy_nodes` for a whole graph, with composites decomposed and gradients expanded."""
    symbols = [out for node in source.nodes for out in node.outputs]
    plain = in_primitives(prune(source, symbols))
    plain_copies = dict(zip(plain.inputs, [copies[x] for x in source.inputs], strict=True))
    copy_nodes(plain.nodes, target, plain_copies)
    for symbol, out in zip(symbols, plain.outputs, strict=True):
        copies[symbol] = plain_copies[out]


def in_primitives(graph: Graph, keep_gradients: bool = False) -> Graph:
    """Rewrite a graph and its bodies without composites, `gradient` nodes or dead code."""
    with prim.prim_guard():
        expanded = graph if keep_gradients else expand_gradients(graph)
        plain = map_nodes(expanded, lambda node, replay: None)
    for node in plain.nodes:
        node.attrs = {
            key: in_primitives(value, keep_gradients) if isinstance(value, Graph) else value
            for key, value in node.attrs.items()
        }
    return plain
