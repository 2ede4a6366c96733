"""Proves, from the ops' axis maps, that row i of a value depends on row i of a variable alone."""

from collections.abc import Mapping, Sequence

from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.axis_maps import AxisMap
from prim.dtypes import is_inexact
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import type_of, with_size


def axis_maps(node: GraphNode) -> Sequence[AxisMap] | None:
    """Give the axis map of each of a node's results, or None if its op declares none."""
    assert node.op is not None
    declared = node.op.axis_map([type_of(x) for x in node.inputs], node.attrs)
    return declared if declared is None or node.op.multiple else [declared]


def following_axis(axis_map: AxisMap, operand_axes: Mapping[int, int]) -> int | None:
    """Find the result axis that follows these axes, given by the position of their operand."""
    for axis, followed in enumerate(axis_map):
        if all(followed[k] == operand_axis for k, operand_axis in operand_axes.items()):
            return axis
    return None


def result_row_axes(
    node: GraphNode, varying: Flags, row_axes: Mapping[Symbol, int]
) -> dict[Symbol, int] | None:
    """Find where the rows of the `varying` operands lie in each result. None if they may mix."""
    operands = {k: x for k, x in enumerate(node.inputs) if varying[k]}
    if not all(x in row_axes for x in operands.values()) or (maps := axis_maps(node)) is None:
        return None
    operand_axes = {k: row_axes[x] for k, x in operands.items()}
    found = {}
    for out, axis_map in zip(node.outputs, maps, strict=True):
        if is_inexact(out.dtype):
            if (axis := following_axis(axis_map, operand_axes)) is None:
                return None
            found[out] = axis
    return found


def row_axes_of(graph: Graph, variable: Symbol) -> dict[Symbol, int]:
    """Find each value that keeps the rows of `variable` apart, and the axis that they lie along."""
    row_axes = {variable: 0}
    dependent = {variable}
    for node in graph.nodes:
        pairs = zip(node.inputs, node.sources, strict=True)
        varying = tuple(source is not None and x in dependent for x, source in pairs)
        if any(varying):
            dependent.update(node.outputs)
            row_axes.update(result_row_axes(node, varying, row_axes) or {})
    return row_axes


def keeps_elements_apart(node: GraphNode, varying: Flags) -> bool:
    """Tell whether each element of the result reads only that element of the `varying` operands."""
    maps = axis_maps(node)
    if maps is None or len(maps) != 1:
        return False
    positions = [k for k, varies in enumerate(varying) if varies]
    return all(node.inputs[k].shape == node.outputs[0].shape for k in positions) and all(
        followed[k] == axis for axis, followed in enumerate(maps[0]) for k in positions
    )


def with_rows(attrs: Attrs, rows: int, axis: int = 0) -> Attrs:
    """Restate the attributes of an op that keeps rows apart for another number of rows."""
    return {**attrs, "shape": with_size(attrs["shape"], axis, rows)} if "shape" in attrs else attrs
