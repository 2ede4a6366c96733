"""Copies of graphs: exact, without the backward pass, or in primitives."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import prim
from framework.calculus.gradient_op import expand_gradients
from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import evaluate
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import type_of


def copy_nodes(
    nodes: Iterable[GraphNode],
    target: Graph,
    copies: dict[Symbol, Symbol],
    dropped: Collection[Symbol] = (),
    fallbacks: Mapping[Symbol, Symbol] | None = None,
    false: Symbol | None = None,
) -> None:
    """Append the nodes to `target`, and enter their results in `copies`, unless they are there already.

    What makes or depends on a `dropped` symbol is left out. A result left out that has a fallback reads as that.
    A `select` on the symbol that is known to be `false` no longer needs its first branch.
    """
    for node in nodes:
        assert node.op is not None
        if node.outputs and all(out in copies for out in node.outputs):
            continue
        if any(out in dropped for out in node.outputs) or not all(x in copies for x in node.inputs):
            copies.update(
                {
                    out: copies[fallbacks[out]]
                    for out in node.outputs
                    if fallbacks and out in fallbacks
                }
            )
            continue
        target.line = node.line
        op, operands = node.op, [copies[x] for x in node.inputs]
        if (
            op is prim.select
            and operands[0] is false
            and operands[2].shape == node.outputs[0].shape
        ):
            op, operands = prim.identity, operands[2:]
        # Not inferred again: a size that the data decide would get a new name, unknown to later attributes.
        target.nodes.append(
            target._node(op, tuple(operands), node.attrs, map(type_of, node.outputs))
        )
        copies.update(zip(node.outputs, target.nodes[-1].outputs, strict=True))


def training_only(
    nodes: Sequence[GraphNode],
    gradients: Collection[Symbol],
    updates: Collection[Symbol],
    feeds: Collection[Symbol],
) -> set[Symbol]:
    """The gradients, and an optimizer's bookkeeping after them: what no feed affects and only training uses."""
    first = next(
        (k for k, node in enumerate(nodes) if any(out in gradients for out in node.outputs)),
        len(nodes),
    )
    trained, fed = set(gradients), set(feeds)
    for node in nodes:
        # What reads an updated value may be anyone's.
        if any(x in trained and x not in updates for x in node.inputs):
            trained.update(node.outputs)
        if not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
    found, serving, wanted = set(gradients), set(updates), set[Symbol]()
    for node in reversed(nodes[first:]):
        if (
            not serving.isdisjoint(node.outputs)
            and fed.isdisjoint(node.outputs)
            and wanted.isdisjoint(node.outputs)
        ):
            found.update(node.outputs)
        (serving if any(out in found or out in trained for out in node.outputs) else wanted).update(
            node.inputs
        )
    return found


def copy_as_primitives(source: Graph, target: Graph, copies: dict[Symbol, Symbol]) -> None:
    """`copy_nodes` for a whole graph, with its composites decomposed and its gradients expanded."""
    symbols = [out for node in source.nodes for out in node.outputs]
    plain = in_primitives(prune(source, symbols))
    plain_copies = {
        mine: copies[theirs] for mine, theirs in zip(plain.inputs, source.inputs, strict=True)
    }
    copy_nodes(plain.nodes, target, plain_copies)
    copies.update(
        {symbol: plain_copies[out] for symbol, out in zip(symbols, plain.outputs, strict=True)}
    )


def in_primitives(graph: Graph, keep_gradients: bool = False) -> Graph:
    """An equivalent graph without composites, `gradient` nodes or dead code, in its branches and loops too."""
    with prim.prim_guard():
        expanded = graph if keep_gradients else expand_gradients(graph)
        plain = trace(lambda *inputs: evaluate(expanded, inputs), map(type_of, graph.inputs))
    for node in plain.nodes:
        node.attrs = {
            key: in_primitives(x, keep_gradients) if isinstance(x, Graph) else x
            for key, x in node.attrs.items()
        }
    return prune(plain)
