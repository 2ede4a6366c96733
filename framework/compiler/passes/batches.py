"""Takes apart batches that were joined only to go through a network together.

After `concat([interior, boundary])`, row i of a layer's output no longer belongs to row i of either
piece. Applied to each piece on its own, the same ops keep its rows apart, and Taylor mode applies.

Points may also arrive joined, with derivatives that are read on the interior rows alone. Cut
there, the boundary rows carry no streams.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.decisions import Decision
from framework.compiler.passes.independence import axis_maps, following_axis, with_rows
from framework.compiler.passes.markers import curve, pending, unused_numbers, variable
from framework.compiler.passes.reasons import StreamReason
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.windows import derivative_windows
from framework.compiler.resizing import as_count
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


def split_batches(graph: Graph) -> tuple[Graph, list[Decision]]:
    """Split at each `concat` of rows that takes in a target, and at each target's window."""
    gradients = [node for node in graph.nodes if node.op is gradient]
    points = {x for n in gradients[:-1] for x in GradientRequest.of(n.inputs, n.attrs).targets}
    joins = {
        node
        for node in graph.nodes
        if node.op is prim.concat and node.attrs["axis"] == 0 and len(node.inputs) <= _MOST_PIECES
        if not points.isdisjoint(node.inputs)
    }
    windows = {} if joins else derivative_windows(graph)
    if not joins and not windows:
        return graph, []
    splits: dict[Symbol, _Split] = {}
    numbers = unused_numbers(graph)

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        split: _Split | None
        if node.op is gradient and windows:
            return _gradient_by_pieces(node, replay, splits)
        if node in joins:
            split = _Split(replay.operands(node), 0)
        elif node.op is variable and (window := windows.get(node.outputs[0])):
            (x,) = replay.operands(node)
            pieces = _cut(x, 0, window.sizes(as_count(x.shape[0])))
            split = _Split([variable(piece, number=next(numbers)) for piece in pieces], 0)
        elif (split := _piece_by_piece(node, replay, splits)) is None:
            return None
        splits[node.outputs[0]] = split
        # The joined form is dropped unless something needs it, and a slice of it finds its piece.
        return [prim.concat(*split.pieces, axis=split.axis)]

    decisions = [
        StreamReason.WINDOW.about(rows=x.shape[0], start=window.start, stop=window.stop)
        for x, window in windows.items()
    ]
    return map_nodes(graph, visit, Simplifier()), decisions


def _cut(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        prim.slice_axis(x, axis=axis, start=start, size=size, step=1)
        for size, start in zip(sizes, starts, strict=False)
    ]


def _gradient_by_pieces(
    node: GraphNode, replay: Replay, splits: dict[Symbol, _Split]
) -> list[Value]:
    """Take the gradient for each piece of a target that was cut, and join the results."""
    request = GradientRequest.of(replay.operands(node), node.attrs)
    targets = GradientRequest.of(node.inputs, node.attrs).targets
    pieces = [splits[x].pieces if x in splits else [replay.values[x]] for x in targets]
    found = iter(request._replace(targets=list(itertools.chain(*pieces))).defer())
    results = []
    for out, own in zip(node.outputs, pieces, strict=True):
        parts = list(itertools.islice(found, len(own)))
        if len(parts) > 1:
            splits[out] = _Split(parts, 0)
        results.append(prim.concat(*parts, axis=0) if len(parts) > 1 else parts[0])
    return results


def _piece_by_piece(node: GraphNode, replay: Replay, splits: dict[Symbol, _Split]) -> _Split | None:
    """Apply the node to each piece, if it acts on each row alone."""
    split_operands = {k: splits[x] for k, x in enumerate(node.inputs) if x in splits}
    all_sizes = {split.sizes for split in split_operands.values()}
    if (
        node.op is None
        or node.op in (variable, curve, pending)
        or node.op.multiple
        or len(all_sizes) != 1
    ):
        return None
    if (maps := axis_maps(node)) is None:
        return None
    axis = following_axis(maps[0], {k: split.axis for k, split in split_operands.items()})
    if axis is None or node.attrs.get("shape", node.outputs[0].shape) != node.outputs[0].shape:
        return None

    (sizes,) = all_sizes
    columns = []
    for k, (x, followed) in enumerate(zip(replay.operands(node), maps[0][axis], strict=True)):
        if k in split_operands:
            columns.append(split_operands[k].pieces)
        else:
            columns.append([x] * len(sizes) if followed is None else _cut(x, followed, sizes))
    pairs = zip(sizes, *columns, strict=True)
    return _Split([node.op(*xs, **with_rows(node.attrs, size, axis)) for size, *xs in pairs], axis)
