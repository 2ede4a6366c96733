"""Lays points that come as a grid out as rows, which is what Taylor mode and row tiles look for.

A layer applied to `[a, b, features]` reshapes it to rows and back. Here every op that treats the
points of such a grid alike is restated on `[a * b, ...]`, so that the reshapes between them cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.reverse import BackwardSlice
from framework.compiler.passes.independence import axis_maps
from framework.compiler.passes.markers import curve, variable
from framework.compiler.passes.simplify import Simplifier
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode
from prim.families import Elementwise, Reduction
from prim.layout import broadcast, reshaped
from prim.operand import Attrs
from prim.shapes import Shape
from prim.value import Value


def flatten_grids(graph: Graph) -> Graph:
    """Flatten each grid that a layer is applied to and that some gradient's target lies on."""
    targets = [node.outputs[0].shape for node in graph.nodes if node.op is variable]
    before_products = [node.inputs[0].node for node in graph.nodes if node.op is prim.matmul]
    grids = dict.fromkeys(
        node.inputs[0].shape[:-1]
        for node in before_products
        if node.op is prim.reshape
        and node.outputs[0].ndim == 2
        and node.inputs[0].shape[-1:] == node.attrs["shape"][1:]
    )
    for grid in grids:
        has_target = any(shape[: len(grid)] == grid for shape in targets)
        if len(grid) > 1 and math.prod(grid) != grid[0] and has_target:
            graph = map_nodes(graph, _Flattener(grid), Simplifier())
    # Where each network has its own points, the layers keep their shapes.
    for grid in _network_grids(graph):
        graph = map_nodes(graph, _Flattener(grid).markers_only, Simplifier())
    return graph


def _network_grids(graph: Graph) -> list[Shape]:
    """Find each `[networks, points]` of a target that goes through a batched product."""
    products = [node for node in graph.nodes if node.op is prim.matmul and node.inputs[0].ndim == 3]
    points = [node.outputs[0] for node in graph.nodes if node.op is variable]
    grids: list[Shape] = []
    for left, right in (node.inputs for node in products):
        grid = left.shape[:2]
        own = [x.source for x in points if x.shape[:2] == grid]
        if own and grid[1] != 1 and grid not in grids:
            moving, others = (BackwardSlice([x.source], own).targets for x in (left, right))
            grids += [grid] if moving and not others else []
    return grids


class _Flattener:
    """A visitor that restates the ops on one grid."""

    def __init__(self, grid: Shape) -> None:
        self._grid = grid
        self._rank = len(grid)

    def __call__(self, node: GraphNode, replay: Replay) -> list[Value] | None:
        results = self._on_rows(node, replay.operands(node))
        if results is None:
            return None
        return [reshaped(x, out.shape) for x, out in zip(results, node.outputs, strict=True)]

    def markers_only(self, node: GraphNode, replay: Replay) -> list[Value] | None:
        """Visit just the nodes that say where derivatives start."""
        return self(node, replay) if node.op in (variable, curve, gradient) else None

    def _on_rows(self, node: GraphNode, operands: list[Value]) -> Sequence[Value] | None:
        """Compute the results, in any shape, from flattened operands. None if the op cannot."""
        op = node.op
        assert op is not None
        if op is gradient:
            return self._request(GradientRequest.of(operands, node.attrs)).defer()
        if not operands or not node.outputs:
            return None
        shape = node.outputs[0].shape
        if (isinstance(op, Elementwise) or op is curve) and self._is_on_grid(shape):
            return [op(*(self._aligned(x, len(shape)) for x in operands), **node.attrs)]
        if op is prim.broadcast_to and self._is_on_grid(shape):
            return [broadcast(self._aligned(operands[0], len(shape)), self._flat(shape))]
        if isinstance(op, Reduction) and self._reduces_whole_grid(node):
            return [op(self._rows(operands[0]), **self._renumbered(node.attrs))]
        on_grid = self._operands_on_grid(node)
        if on_grid is None or "shape" in node.attrs:
            return None
        # The built-in families name their axes by these attributes alone.
        if (op.linear or isinstance(op, Reduction)) and {"axis", "perm"} & node.attrs.keys():
            return [op(*map(self._rows, operands), **self._renumbered(node.attrs))]
        # Any other op keeps its rank, with all the points along the grid's first axis.
        for k in on_grid:
            points, *rest = self._flat(operands[k].shape)
            operands[k] = reshaped(operands[k], (points, *[1] * (self._rank - 1), *rest))
        results = op(*operands, **node.attrs)
        return results if op.multiple else [results]

    def _operands_on_grid(self, node: GraphNode) -> list[int] | None:
        """List the operands whose grid each result follows. None if the op tells points apart."""
        maps = axis_maps(node)
        if maps is None or not all(self._is_on_grid(out.shape) for out in node.outputs):
            return None
        on_grid = []
        for k in range(len(node.inputs)):
            followed = {tuple(axes[k] for axes in axis_map[: self._rank]) for axis_map in maps}
            if followed == {tuple(range(self._rank))}:
                on_grid.append(k)
            elif followed != {(None,) * self._rank}:
                return None
        return on_grid or None

    def _reduces_whole_grid(self, node: GraphNode) -> bool:
        reduces_all = set(range(self._rank)).issubset(node.attrs["axis"])
        return reduces_all and self._is_on_grid(node.inputs[0].shape)

    def _renumbered(self, attrs: Attrs) -> dict[str, Any]:
        """Restate the attributes that name axes for flattened operands."""

        def renumber(axes: Any) -> Any:
            if isinstance(axes, tuple):
                return tuple(dict.fromkeys(map(renumber, axes)))
            return axes if axes < 0 else max(axes - self._rank + 1, 0)

        return {name: renumber(x) if name in ("axis", "perm") else x for name, x in attrs.items()}

    def _request(self, request: GradientRequest) -> GradientRequest:
        # A target is a reshape of its flattened variable, so flattening it gives that variable.
        outputs = [self._rows(x) for x in request.outputs]
        targets = [self._rows(x) for x in request.targets]
        blocked = [self._rows(x) for x in request.blocked]
        stack = request.seeds[0].shape[: request.stacked]
        pairs = zip(request.seeds, outputs, strict=True)
        seeds = [reshaped(seed, (*stack, *y.shape)) for seed, y in pairs]
        return GradientRequest(outputs, seeds, targets, blocked, request.stacked)

    def _is_on_grid(self, shape: Shape) -> bool:
        return shape[: self._rank] == self._grid

    def _flat(self, shape: Shape) -> Shape:
        return (math.prod(shape[: self._rank]), *shape[self._rank :])

    def _rows(self, x: Value) -> Value:
        return reshaped(x, self._flat(x.shape)) if self._is_on_grid(x.shape) else x

    def _aligned(self, x: Value, ndim: int) -> Value:
        """Lay an operand of an elementwise op out to broadcast against the flattened result."""
        if x.ndim <= ndim - self._rank:
            return x
        shape = (*[1] * (ndim - x.ndim), *x.shape)
        if math.prod(shape[: self._rank]) == 1:
            return reshaped(x, self._flat(shape))
        return self._rows(broadcast(x, (*self._grid, *shape[self._rank :])))
