"""Takes apart batches that were joined only to go through a network together.

After `concat([interior, boundary])`, row i of a layer's output no longer belongs to row i of either
piece. Applied to each piece on its own, the same ops keep its rows apart, and Taylor mode applies.
"""

import itertools

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.passes.independence import keeps_rows_apart, with_rows
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.variables import variable
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.families import Elementwise
from prim.shapes import type_of
from prim.value import Value

# Each piece gets its own copy of the network's code.
_MOST_PIECES = 8


def split_joined_batches(graph: Graph) -> Graph:
    """Split at each `concat` of rows that has, for a piece, the target of a gradient that is differentiated again."""
    requests = [
        GradientRequest.of(node.inputs, node.attrs) for node in graph.nodes if node.op is gradient
    ]
    points = {x for request in requests[:-1] for x in request.targets}
    joins = {
        node
        for node in graph.nodes
        if node.op is prim.concat and node.attrs["axis"] == 0 and len(node.inputs) <= _MOST_PIECES
        if not points.isdisjoint(node.inputs)
    }
    if not joins:
        return graph

    def body(*inputs: Value) -> list[Value]:
        replay, pieces = Replay(graph, inputs), dict[Symbol, list[Value]]()
        for node in graph.nodes:
            into.line = node.line
            parts = (
                replay.operands(node) if node in joins else _piece_by_piece(node, replay, pieces)
            )
            if parts is None:
                replay.step(node)
            else:
                # The joined form is dropped unless something needs it, and a slice of it finds its piece.
                pieces[node.outputs[0]], replay.values[node.outputs[0]] = (
                    parts,
                    prim.concat(*parts, axis=0),
                )
        return [replay.values[symbol] for symbol in graph.outputs]

    into = Simplifier()
    return rebuild(body, map(type_of, graph.inputs), into)


def _piece_by_piece(
    node: GraphNode, replay: Replay, pieces: dict[Symbol, list[Value]]
) -> list[Value] | None:
    """The node's result for each piece, if it acts on each row alone."""
    op, splits = (
        node.op,
        {tuple(piece.shape[0] for piece in pieces[x]) for x in node.inputs if x in pieces},
    )
    if op is None or op is variable or len(splits) != 1:
        return None
    if not keeps_rows_apart(node, tuple(x in pieces for x in node.inputs)):
        return None
    (sizes,), out = splits, node.outputs[0]
    may_have_rows = (
        isinstance(op, Elementwise) or op is prim.concat or (op is prim.matmul and out.ndim > 2)
    )

    def part(x: Symbol, k: int, start: int) -> Value:
        if x in pieces:
            return pieces[x][k]
        if may_have_rows and x.ndim == out.ndim and x.shape[0] == out.shape[0]:
            return prim.slice_axis(replay.values[x], axis=0, start=start, size=sizes[k], step=1)
        return replay.values[x]

    return [
        op(*(part(x, k, start) for x in node.inputs), **with_rows(node.attrs, size))
        for k, (start, size) in enumerate(
            zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        )
    ]
