"""Finds the nodes that a tile can carry, and the axis along which each one's rows lie.

The op's axis map says whether rows stay apart, and where they go. The tables here only say which
ops have a step.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.effects import has_open_size
from framework.compiler.passes.independence import axis_maps, with_rows
from framework.compiler.resizing import as_count, byte_count
from framework.compiler.tiles.reasons import Refusal
from framework.compiler.tiles.region import StepKind
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.axis_maps import AxisMap
from prim.dtypes import DType, float32, float64, is_inexact
from prim.families import Elementwise
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import Shape, is_concrete, with_size

TILE_DTYPES = (float32, float64)

# Each reduction that has a step, and the elementwise op that combines two of its terms.
REDUCTIONS: dict[Op, Op] = {
    prim.reduce_sum: prim.add,
    prim.reduce_max: prim.maximum,
    prim.reduce_min: prim.minimum,
}

# The step for each op that is not elementwise. Some have a quicker one for contiguous features.
_KINDS: dict[Op, StepKind] = {
    prim.broadcast_to: StepKind.MAP,
    prim.reshape: StepKind.RESHAPE,
    prim.transpose: StepKind.PICK,
    prim.slice_axis: StepKind.SLICE,
    prim.unslice: StepKind.JOIN,
    prim.concat: StepKind.JOIN,
    prim.gather: StepKind.GATHER,
    prim.scatter_add: StepKind.SCATTER_ADD,
    prim.matmul: StepKind.PRODUCT,
    prim.cumsum: StepKind.CUMSUM,
    **dict.fromkeys(REDUCTIONS, StepKind.REDUCE),
}
# These have code for real floats only.
_ACCUMULATING = (StepKind.REDUCE, StepKind.CUMSUM, StepKind.SCATTER_ADD)


class Role(NamedTuple):
    """How a tile carries a node out.

    Attributes:
        axis: The result's axis of rows, or None for a sum over them.
        operand_axes: Each operand's axis of rows, or None if every row needs all of it.
    """

    kind: StepKind
    axis: int | None
    operand_axes: tuple[int | None, ...]

    def row_operands(self, node: GraphNode) -> list[tuple[Symbol, int]]:
        """List the operands that are read row by row, each with its axis of rows."""
        pairs = zip(node.inputs, self.operand_axes, strict=True)
        return [(x, axis) for x, axis in pairs if axis is not None]

    def weights(self, product: GraphNode) -> Symbol:
        """Return the factor of a product that all its rows share, or else the right one."""
        return product.inputs[0 if self.operand_axes[0] is None else 1]

    def attrs_for(self, node: GraphNode, rows: int) -> Attrs:
        """Return the attributes with which the op does the same for another number of rows."""
        return node.attrs if self.axis is None else with_rows(node.attrs, rows, self.axis)


def row_shape(x: Symbol, axis: int) -> Shape:
    """Return the shape of one row of `x`, whose rows lie along `axis`."""
    return with_size(x.shape, axis, 1)


def width_of(x: Symbol, axis: int) -> int:
    """Count the features in one row."""
    return as_count(math.prod(x.shape[:axis]) * math.prod(x.shape[axis + 1 :]))


def weight_bytes(product: GraphNode, rows: int) -> int:
    """Measure the matrix that a product of `rows` rows keeps in cache: a factor, or its result."""
    left, right = product.inputs
    matrix = min([right, left, *product.outputs], key=lambda x: rows in x.shape)
    return byte_count(matrix)


def axis_map_of(node: GraphNode) -> AxisMap | None:
    """Return the axis map of a node's first result. No op with several results has a step."""
    maps = axis_maps(node)
    return maps[0] if maps else None


class Batch(NamedTuple):
    """Some number of rows that go through matrix products in `dtype`, on a backend."""

    rows: int
    dtype: DType
    backend: HostBackend

    def classify_all(self, graph: Graph) -> dict[GraphNode, Role | Refusal]:
        """Classify every node, following the rows from one axis to another."""
        verdicts = {}
        row_axes: dict[Symbol, int] = {}
        for node in graph.nodes:
            verdict = verdicts[node] = self.classify(node, row_axes)
            if isinstance(verdict, Role) and verdict.axis is not None:
                row_axes[node.outputs[0]] = verdict.axis
            elif verdict is Refusal.NO_TILE_CODE and (axis_map := axis_map_of(node)):
                row_axes[node.outputs[0]] = self._possible_axes(node, axis_map, row_axes)[0]
        return verdicts

    def classify(self, node: GraphNode, row_axes: Mapping[Symbol, int]) -> Role | Refusal:
        """Say how a tile carries `node` out, or why it cannot.

        `row_axes` says where the rows of earlier values lie. Those of any other can only be its
        first axis.
        """
        values = (*node.inputs, *node.outputs)
        if not node.inputs or not any(self.rows in x.shape for x in values):
            return Refusal.NO_ROWS
        if any(0 in x.shape for x in values):
            return Refusal.EMPTY
        if has_open_size(node) or not all(is_concrete(x.shape) for x in values):
            return Refusal.SIZE_FROM_DATA
        if any(x.dtype not in TILE_DTYPES and is_inexact(x.dtype) for x in values):
            return Refusal.DTYPE
        if (role := self._as_sum(node, row_axes)) is not None:
            return self._refusal(node, role) or role
        axis_map = axis_map_of(node)
        if axis_map is None:
            return Refusal.UNDECLARED_AXES
        refusals = []
        for axis in self._possible_axes(node, axis_map, row_axes):
            kind = self._kind(node, axis, axis_map[axis])
            if kind is None:
                pairs = zip(node.inputs, axis_map[axis], strict=True)
                reads_all_rows = any(row_axes.get(x, k) != k for x, k in pairs)
                refusals.append(Refusal.MIXES_ROWS if reads_all_rows else Refusal.NO_TILE_CODE)
                continue
            role = Role(kind, axis, axis_map[axis])
            if (refusal := self._refusal(node, role)) is None:
                return role
            refusals.append(refusal)
        return refusals[0] if refusals else Refusal.MIXES_ROWS

    def _as_sum(self, node: GraphNode, row_axes: Mapping[Symbol, int]) -> Role | None:
        first = node.inputs[0]
        axis = row_axes.get(first, 0)
        if node.op is prim.reduce_sum and axis in node.attrs["axis"]:
            return Role(StepKind.TOTAL, None, (axis,)) if first.shape[axis] == self.rows else None
        if node.op is not prim.matmul or node.outputs[0].ndim != 2:
            return None
        is_loaded = first not in row_axes and row_axes.get(node.inputs[1]) == 0
        is_over_rows = axis == 1 or (is_loaded and first.shape[0] != self.rows)
        return Role(StepKind.CONTRACT, None, (1, 0)) if is_over_rows else None

    def _possible_axes(
        self, node: GraphNode, axis_map: AxisMap, row_axes: Mapping[Symbol, int]
    ) -> list[int]:
        """List the result's axes that can be the rows, the likeliest first.

        There are several only if another size happens to equal the number of rows. Any of them
        gives the right result; the one that keeps an operand in the tile saves a phase.
        """
        likely: list[int] = []
        others = []
        for axis, size in enumerate(node.outputs[0].shape):
            if size != self.rows:
                continue
            pairs = zip(node.inputs, axis_map[axis], strict=True)
            followed = [(x, k) for x, k in pairs if k is not None]
            if not followed:
                if axis == 0 and node.op is prim.broadcast_to:
                    others.append(axis)
            elif all(k == 0 or row_axes.get(x) == k for x, k in followed):
                stays = any(row_axes.get(x) == k and (k == 0) == (axis == 0) for x, k in followed)
                (likely if stays else others).append(axis)
            elif isinstance(node.op, Elementwise) and self._joins_rows(followed, row_axes):
                others.append(axis)
        return likely + others

    @staticmethod
    def _joins_rows(followed: Sequence[tuple[Symbol, int]], row_axes: Mapping[Symbol, int]) -> bool:
        """Check that some operands have their rows along these axes, and none along another."""
        known = [row_axes[x] == k for x, k in followed if x in row_axes]
        return bool(known) and all(known)

    def _kind(
        self, node: GraphNode, axis: int, operand_axes: Sequence[int | None]
    ) -> StepKind | None:
        """Choose the step for a node that keeps the rows along `axis` apart, if there is one."""
        op = node.op
        attrs = node.attrs
        assert op is not None
        if op not in _KINDS:
            lowering = self.backend.lowering(op, [x.dtype for x in node.inputs], attrs)
            return None if lowering is None else StepKind.MAP
        kind = _KINDS[op]
        (out,) = node.outputs
        if op is prim.transpose:
            feature_axes = [k for k in attrs["perm"] if k != operand_axes[0]]
            return StepKind.RESHAPE if feature_axes == sorted(feature_axes) else kind
        if kind in (StepKind.SLICE, StepKind.JOIN):
            outermost_feature_axis = int(axis == 0)
            is_contiguous = attrs["axis"] == outermost_feature_axis and attrs.get("step", 1) == 1
            return kind if is_contiguous else StepKind.PICK
        if kind is StepKind.PRODUCT:
            return kind if out.ndim == 2 else None
        if kind in _ACCUMULATING and out.dtype.kind != "f":
            return None
        if kind is StepKind.REDUCE:
            return kind if attrs["axis"] else None
        if kind in (StepKind.GATHER, StepKind.SCATTER_ADD):
            return kind if _has_uniform_indices(node, operand_axes) else None
        return kind

    def _refusal(self, node: GraphNode, role: Role) -> Refusal | None:
        """Check a step against the dtype of the tiles and the limits of the machine."""
        limits = self.backend.tile_limits
        (out,) = node.outputs
        is_product = role.kind in (StepKind.PRODUCT, StepKind.CONTRACT)
        if (is_product or role.axis is None) and out.dtype != self.dtype:
            return Refusal.DTYPE
        if is_product:
            fits = weight_bytes(node, self.rows) <= limits.weight_bytes
            return None if fits else Refusal.WEIGHTS_TOO_LARGE
        if role.axis is None or role.kind is StepKind.RESHAPE:
            return None
        width = width_of(out, role.axis)
        operand_widths = [width_of(x, axis) for x, axis in role.row_operands(node)]
        is_narrow = max([width, *operand_widths]) <= limits.widest_rearranged
        if is_narrow or _keeps_order(role, width, operand_widths):
            return None
        return Refusal.ROWS_TOO_WIDE


def _keeps_order(role: Role, width: int, operand_widths: Sequence[int]) -> bool:
    """Check that a step reads its operands' features in the order in which they lie in memory."""
    if role.axis or any(role.operand_axes):
        return False
    if role.kind is StepKind.MAP:
        return all(operand_width in (1, width) for operand_width in operand_widths)
    if role.kind is StepKind.REDUCE:
        return width == 1
    return role.kind in (StepKind.SLICE, StepKind.JOIN)


def _has_uniform_indices(node: GraphNode, operand_axes: Sequence[int | None]) -> bool:
    """Check that one table, with a position for each feature moved, serves all the rows."""
    if any(axis is not None for axis in operand_axes[1:]):
        return False
    if node.op is prim.gather:
        return True
    updates, *indices = node.inputs
    indexed = prim.gather.result_type([node.outputs[0], *indices], {})
    return bool(updates.shape == indexed.shape)
