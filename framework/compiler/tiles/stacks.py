"""Gives each matrix product the batch's own rows, where it had several for each of them.

Under `vmap`, the k tangents of a point go through a layer as `[rows * k, width]`. As k products of
`[rows, width]` they stay in the point's tile.
"""

from collections.abc import Sequence

import prim
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.tiles.classification import Batch, Role
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, reshaped
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value

# The products are written out, so a taller stack would be slow to compile.
_TALLEST = 32
# Fewer points would not fill two tiles, whereas their stack does.
_FEWEST_POINTS = 96


def is_stacked(x: Symbol, rows: int) -> bool:
    """Check whether `x` is a matrix with a few consecutive rows for each row of a value."""
    if x.node.op is not prim.reshape or x.ndim != 2 or x.node.inputs[0].shape[:1] != (rows,):
        return False
    if rows < _FEWEST_POINTS or x.shape[1] == 0 or not is_concrete(x.shape):
        return False
    return x.shape[0] % rows == 0 and 2 <= x.shape[0] // rows <= _TALLEST


def unstack_products(graph: Graph, batch: Batch) -> Graph:
    """Do the row-wise work on such matrices for one member of the stack at a time."""
    return map_nodes(graph, _Unstacker(batch).visit, Simplifier(final=True))


class _Unstacker:
    """Keeps each stacked value both whole and in parts. The form that nothing uses is pruned."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._parts: dict[Symbol, list[Value]] = {}
        self._row_axes: dict[Symbol, int] = {}

    def visit(self, node: GraphNode, replay: Replay) -> Sequence[Value] | None:
        if len(node.outputs) != 1:
            return None
        (out,) = node.outputs
        rows = self._batch.rows
        if is_stacked(out, rows):
            (stack,) = replay.apply(node)
            self._parts[out] = _split(stack, rows)
            self._row_axes[out] = 0
            return [stack]

        stacked = [x for x in node.inputs if x in self._parts]
        if not stacked:
            return None
        height = len(self._parts[stacked[0]])
        role = self._batch._replace(rows=rows * height).classify(node, self._row_axes)
        # Exactly the stacked operands must be read row by row, along their own axes.
        if not isinstance(role, Role) or role.operand_axes != tuple(
            map(self._row_axes.get, node.inputs)
        ):
            return None
        assert node.op is not None
        attrs = role.attrs_for(node, rows)
        results = []
        for k in range(height):
            operands = [
                self._parts[x][k] if x in self._parts else replay.values[x] for x in node.inputs
            ]
            results.append(node.op(*operands, **attrs))
        if role.axis is None:
            return [add_up(results)]
        self._parts[out] = results
        self._row_axes[out] = role.axis
        return [_interleave(results, role.axis, out.shape)]


def _split(stack: Value, rows: int) -> list[Value]:
    """Take `[rows * k, width]` apart into k matrices of `[rows, width]`."""
    width = stack.shape[1]
    flat = reshaped(stack, (rows, element_count(stack.shape) // rows))
    starts = range(0, flat.shape[1], width)
    return [prim.slice_axis(flat, axis=1, start=start, size=width, step=1) for start in starts]


def _interleave(parts: Sequence[Value], axis: int, shape: Shape) -> Value:
    """Stack values again, so that along `axis` row i of each comes before row i + 1 of any."""
    part_shape = parts[0].shape
    flat_shape = (*part_shape[: axis + 1], element_count(part_shape[axis + 1 :]))
    joined = prim.concat(*(reshaped(part, flat_shape) for part in parts), axis=axis + 1)
    return reshaped(joined, shape)
