"""Gives each matrix product the batch's own rows, where it had several for each of them.

Under `vmap`, the k tangents of a point go through a layer as `[rows * k, width]`. As k products of
`[rows, width]` they stay in the point's tile.
"""

import prim
from framework.compiler.passes.simplify import Simplifier
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.families import Elementwise
from prim.layout import add_up, matrix_transpose, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value

# The products are written out, so a longer stack would be slow to compile.
_TALLEST = 32
# Fewer points would not fill two tiles, whereas their stack does.
_FEWEST_POINTS = 96


def is_stacked(x: Symbol, rows: int) -> bool:
    """Whether `x` is a matrix with a few consecutive rows for each row of a value."""
    if x.node.op is not prim.reshape or x.ndim != 2 or x.node.inputs[0].shape[:1] != (rows,):
        return False
    return (
        rows >= _FEWEST_POINTS
        and x.shape[1] != 0
        and x.shape[0] in range(2 * rows, _TALLEST * rows + 1, rows)
    )


def unstack_products(graph: Graph, rows: int) -> Graph:
    """The graph with the work on such matrices done for one layer of the stack at a time."""

    def body(*inputs: Value) -> list[Value]:
        replay, layers = Replay(graph, inputs), dict[Symbol, list[Value]]()
        for node in graph.nodes:
            out = node.outputs[0] if node.outputs else None
            if out is not None and is_stacked(out, rows):
                replay.step(node)
                flat, width = (
                    reshaped(replay.values[out], (rows, element_count(out.shape) // rows)),
                    out.shape[1],
                )
                starts = range(0, flat.shape[1], int(width))
                layers[out] = [
                    prim.slice_axis(flat, axis=1, start=at, size=width, step=1) for at in starts
                ]
            elif out is not None and (pairs := _contracted(node, layers)):
                replay.values[out] = add_up([prim.matmul(matrix_transpose(x), y) for x, y in pairs])
            elif out is not None and (results := _layer_by_layer(node, replay, layers)):
                layers[out], replay.values[out] = (
                    results,
                    reshaped(prim.concat(*results, axis=1), out.shape),
                )
            else:
                replay.step(node)
        return [replay.values[symbol] for symbol in graph.outputs]

    return rebuild(body, map(type_of, graph.inputs), Simplifier(final=True))


def _contracted(
    node: GraphNode, layers: dict[Symbol, list[Value]]
) -> list[tuple[Value, Value]] | None:
    """The pairs whose products add up to `x.T @ y`, if the node is that for two stacks."""
    if node.op is not prim.matmul or node.inputs[0].node.op is not prim.transpose:
        return None
    x, y = node.inputs[0].node.inputs[0], node.inputs[1]
    return list(zip(layers[x], layers[y], strict=True)) if x in layers and y in layers else None


def _layer_by_layer(
    node: GraphNode, replay: Replay, layers: dict[Symbol, list[Value]]
) -> list[Value] | None:
    op, stacks = node.op, [layers[x] for x in node.inputs if x in layers]
    if op is None or not stacks or node.outputs[0].ndim != 2:
        return None
    if op is prim.matmul and node.inputs[0] in layers:
        return [prim.matmul(x, replay.values[node.inputs[1]]) for x in stacks[0]]
    if isinstance(op, Elementwise) and all(
        x in layers or x.ndim < 2 or x.shape[0] == 1 for x in node.inputs
    ):
        return [
            op(
                *(layers[x][k] if x in layers else replay.values[x] for x in node.inputs),
                **node.attrs,
            )
            for k in range(len(stacks[0]))
        ]
    return None
