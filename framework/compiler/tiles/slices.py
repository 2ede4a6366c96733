"""Finds the nodes that can be applied to one slice of some points at a time.

This is what `classification` does for tiles, but for ordinary loops and products. So any native op
will do, and an axis may hold several elements for each point, as a reshape leaves them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.effects import after_effects
from framework.compiler.native.kernels import is_lowered
from framework.compiler.passes.independence import axis_maps
from framework.compiler.tiles.classification import Role
from framework.compiler.tiles.reasons import Refusal
from framework.compiler.tiles.region import StepKind
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol


class Points(NamedTuple):
    """Some number of points. A value has them along an axis whose size is a multiple of that."""

    rows: int
    backend: HostBackend

    def classify_all(self, graph: Graph) -> dict[GraphNode, Role | Refusal]:
        """Classify every node. Of the kinds of step, only products and sums are told apart."""
        verdicts: dict[GraphNode, Role | Refusal] = {}
        axes: dict[Symbol, int] = {}
        # A loop's body may have conditions, which must be known before any effect.
        late = after_effects(graph)
        limits = self.backend.kernel_limits.in_loops
        for node in graph.nodes:
            # A normal draw ends in NumPy.
            becomes_native = is_lowered(node, limits) and node.op is not prim.random_normal
            is_native = becomes_native or self.backend.runs_natively(node)
            if not is_native or not node.inputs or not late.isdisjoint(node.outputs):
                verdicts[node] = Refusal.NO_TILE_CODE
                continue
            verdict = verdicts[node] = _as_sum(node, axes) or self._as_slices(node, axes)
            if isinstance(verdict, Role) and verdict.axis is not None:
                axes.update(dict.fromkeys(node.outputs, verdict.axis))
        return verdicts

    def _as_slices(self, node: GraphNode, axes: Mapping[Symbol, int]) -> Role | Refusal:
        out = node.outputs[0]
        maps = axis_maps(node)
        if maps is None or not out.ndim:
            return Refusal.UNDECLARED_AXES
        if node.op is prim.reshape and self._regroups_points(node, axes):
            return Role(StepKind.RESHAPE, 0, (0,))
        kind = StepKind.PRODUCT if node.op is prim.matmul else StepKind.MAP
        for axis, followed in enumerate(maps[0]):
            pairs = [(x, k) for x, k in zip(node.inputs, followed, strict=True) if k is not None]
            is_repeated = axis == 0 and node.op is prim.broadcast_to
            starts = out.shape[axis] == self.rows and (bool(pairs) or is_repeated)
            is_shared = all(other[axis : axis + 1] == (followed,) for other in maps)
            can_read = all(k == 0 or axes.get(x) == k for x, k in pairs)
            if is_shared and can_read and (starts or any(axes.get(x) == k for x, k in pairs)):
                return Role(kind, axis, followed)
        return Refusal.MIXES_ROWS

    def _regroups_points(self, node: GraphNode, axes: Mapping[Symbol, int]) -> bool:
        """Check for a reshape that keeps each point's elements together, along the first axis."""
        (x,) = node.inputs
        sizes = [*x.shape[:1], *node.outputs[0].shape[:1]]
        has_points = axes.get(x) == 0 or self.rows in sizes
        return has_points and len(sizes) == 2 and all(size % self.rows == 0 for size in sizes)


def _as_sum(node: GraphNode, axes: Mapping[Symbol, int]) -> Role | None:
    first, *others = map(axes.get, node.inputs)
    if node.op is prim.reduce_sum and first in node.attrs["axis"]:
        return Role(StepKind.TOTAL, None, (first,))
    is_over_rows = first == 1 or (first is None and others == [0])
    if node.op is prim.matmul and node.outputs[0].ndim == 2 and is_over_rows:
        return Role(StepKind.CONTRACT, None, (1, 0))
    return None
