"""Takes apart batches that were joined only to go through a network together.

After `concat([interior, boundary])`, row i of a layer's output no longer belongs to row i of either
piece. Applied to each piece on its own, the same ops keep its rows apart, and Taylor mode applies.
"""

import itertools
from typing import NamedTuple

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.passes.independence import axis_maps, following_axis, with_rows
from framework.compiler.passes.markers import variable
from framework.compiler.passes.simplify import Simplifier
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.value import Value

# Each piece gets its own copy of the network's code.
_MOST_PIECES = 8


class _Split(NamedTuple):
    """A value as the pieces that it is joined from along `axis`."""

    pieces: list[Value]
    axis: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(piece.shape[self.axis] for piece in self.pieces)


def split_joined_batches(graph: Graph) -> Graph:
    """Split at each `concat` of rows that takes in the target of a gradient other than the last."""
    gradients = [node for node in graph.nodes if node.op is gradient]
    points = {x for n in gradients[:-1] for x in GradientRequest.of(n.inputs, n.attrs).targets}
    joins = {
        node
        for node in graph.nodes
        if node.op is prim.concat and node.attrs["axis"] == 0 and len(node.inputs) <= _MOST_PIECES
        if not points.isdisjoint(node.inputs)
    }
    if not joins:
        return graph
    splits: dict[Symbol, _Split] = {}

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        split: _Split | None
        if node in joins:
            split = _Split(replay.operands(node), 0)
        elif (split := _piece_by_piece(node, replay, splits)) is None:
            return None
        splits[node.outputs[0]] = split
        # The joined form is dropped unless something needs it, and a slice of it finds its piece.
        return [prim.concat(*split.pieces, axis=split.axis)]

    return map_nodes(graph, visit, Simplifier())


def _piece_by_piece(node: GraphNode, replay: Replay, splits: dict[Symbol, _Split]) -> _Split | None:
    """Apply the node to each piece, if it acts on each row alone."""
    split_operands = {k: splits[x] for k, x in enumerate(node.inputs) if x in splits}
    all_sizes = {split.sizes for split in split_operands.values()}
    if node.op is None or node.op is variable or node.op.multiple or len(all_sizes) != 1:
        return None
    if (maps := axis_maps(node)) is None:
        return None
    axis = following_axis(maps[0], {k: split.axis for k, split in split_operands.items()})
    if axis is None or node.attrs.get("shape", node.outputs[0].shape) != node.outputs[0].shape:
        return None

    (sizes,) = all_sizes
    starts = itertools.accumulate(sizes, initial=0)
    results = []
    for number, (size, start) in enumerate(zip(sizes, starts, strict=False)):
        operands = replay.operands(node)
        for k, followed in enumerate(maps[0][axis]):
            if k in split_operands:
                operands[k] = split_operands[k].pieces[number]
            elif followed is not None:
                window = {"axis": followed, "start": start, "size": size, "step": 1}
                operands[k] = prim.slice_axis(operands[k], **window)
        results.append(node.op(*operands, **with_rows(node.attrs, size, axis)))
    return _Split(results, axis)
