"""Lays points that come as a grid out as rows, which is what Taylor mode and row tiles look for.

A layer applied to `[a, b, features]` reshapes it to rows and back. Here every op that treats the points
of such a grid alike is restated on `[a * b, ...]`, so that the reshapes between them cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.variables import variable
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode
from prim.families import Elementwise, Reduction
from prim.layout import broadcast, reshaped
from prim.shapes import Shape, type_of
from prim.value import Value


def flatten_grids(graph: Graph) -> Graph:
    """Flatten each grid that a layer is applied to and that some gradient's target lies on."""
    targets = [node.outputs[0].shape for node in graph.nodes if node.op is variable]
    reshapes = [node.inputs[0].node for node in graph.nodes if node.op is prim.matmul]
    grids = dict.fromkeys(
        node.inputs[0].shape[:-1]
        for node in reshapes
        if node.op is prim.reshape
        and node.outputs[0].ndim == 2
        and node.inputs[0].shape[-1:] == node.attrs["shape"][1:]
    )
    for grid in grids:
        if (
            len(grid) > 1
            and math.prod(grid) != grid[0]
            and any(shape[: len(grid)] == grid for shape in targets)
        ):
            graph = _Flattening(grid).apply(graph)
    return graph


class _Flattening:
    def __init__(self, grid: Shape) -> None:
        self.grid, self.rank = grid, len(grid)

    def apply(self, graph: Graph) -> Graph:
        def body(*inputs: Value) -> list[Value]:
            replay = Replay(graph, inputs)
            for node in graph.nodes:
                into.line = node.line
                if (results := self._on_rows(node, replay.operands(node))) is None:
                    replay.step(node)
                else:
                    replay.bind(
                        node.outputs,
                        [
                            reshaped(x, out.shape)
                            for x, out in zip(results, node.outputs, strict=True)
                        ],
                    )
            return [replay.values[symbol] for symbol in graph.outputs]

        into = Simplifier()
        return rebuild(body, map(type_of, graph.inputs), into)

    def _on_rows(self, node: GraphNode, operands: list[Value]) -> Sequence[Value] | None:
        """The node's results, in any shape, from flattened operands. None if it tells the grid's axes apart."""
        op, attrs = node.op, node.attrs
        if op is gradient:
            return self._request(GradientRequest.of(operands, attrs)).defer()
        if op is None or op.multiple or not operands:
            return None
        shape = node.outputs[0].shape
        if isinstance(op, Elementwise) and self._is_on_grid(shape):
            return [op(*(self._aligned(x, len(shape)) for x in operands), **attrs)]
        if op is prim.broadcast_to and self._is_on_grid(shape):
            return [broadcast(self._aligned(operands[0], len(shape)), self._flat(shape))]
        if self._is_on_grid(operands[0].shape) and (moved := self._renumbered(node)) is not None:
            return [op(*map(self._rows, operands), **{**attrs, **moved})]
        return None

    def _renumbered(self, node: GraphNode) -> dict[str, Any] | None:
        """The attributes that name axes, for flattened operands."""
        op, attrs, own = node.op, node.attrs, tuple(range(self.rank))

        def renumber(axes: Sequence[int]) -> tuple[int, ...]:
            return tuple(dict.fromkeys(max(axis - self.rank + 1, 0) for axis in axes))

        if op in (prim.slice_axis, prim.unslice, prim.concat) and attrs["axis"] not in own:
            return {"axis": renumber([attrs["axis"]])[0]}
        if op is prim.transpose and attrs["perm"][: self.rank] == own:
            return {"perm": renumber(attrs["perm"])}
        if isinstance(op, Reduction) and len({axis in attrs["axis"] for axis in own}) == 1:
            return {"axis": renumber(attrs["axis"])}
        return None

    def _request(self, request: GradientRequest) -> GradientRequest:
        # A target's value is a reshape of its flattened variable, so flattening it gives that variable.
        outputs, targets, blocked = (
            [self._rows(x) for x in values]
            for values in (request.outputs, request.targets, request.blocked)
        )
        stack = request.seeds[0].shape[: request.stacked]
        seeds = [
            reshaped(seed, (*stack, *y.shape))
            for seed, y in zip(request.seeds, outputs, strict=True)
        ]
        return GradientRequest(outputs, seeds, targets, blocked, request.stacked)

    def _is_on_grid(self, shape: Shape) -> bool:
        return shape[: self.rank] == self.grid

    def _flat(self, shape: Shape) -> Shape:
        return (math.prod(shape[: self.rank]), *shape[self.rank :])

    def _rows(self, x: Value) -> Value:
        return reshaped(x, self._flat(x.shape)) if self._is_on_grid(x.shape) else x

    def _aligned(self, x: Value, ndim: int) -> Value:
        """An operand of an elementwise op on the grid, such that it broadcasts against the flattened result."""
        if x.ndim <= ndim - self.rank:
            return x
        shape = (*[1] * (ndim - x.ndim), *x.shape)
        if math.prod(shape[: self.rank]) == 1:
            return reshaped(x, self._flat(shape))
        return self._rows(broadcast(x, (*self.grid, *shape[self.rank :])))
