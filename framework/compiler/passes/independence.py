"""Proves, from the ops' axis maps, that row i of a value depends on row i of a variable alone."""

from collections.abc import Mapping, Sequence

import prim
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.axis_maps import AxisMap
from prim.dtypes import is_inexact
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Shape, element_count, type_of, with_size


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
    node: GraphNode, varying: Flags, row_axes: Mapping[Symbol, range]
) -> dict[Symbol, range] | None:
    """Find where the rows of the `varying` operands lie in each result. None if they may mix.

    A reshape may spread them over consecutive axes, as it does to give each network its share.
    """
    operands = {k: x for k, x in enumerate(node.inputs) if varying[k]}
    if not all(x in row_axes for x in operands.values()) or (maps := axis_maps(node)) is None:
        return None
    spans = {k: row_axes[x] for k, x in operands.items()}
    found = {}
    for out, axis_map in zip(node.outputs, maps, strict=True):
        if is_inexact(out.dtype):
            span = _following_span(axis_map, spans)
            if span is None and node.op is prim.reshape:
                span = _reshaped_span(node.inputs[0].shape, spans[0], out.shape)
            if span is None:
                return None
            found[out] = span
    return found


def _following_span(axis_map: AxisMap, spans: Mapping[int, range]) -> range | None:
    if len(set(map(len, spans.values()))) != 1:
        return None
    by_axis = (dict(zip(spans, axes, strict=True)) for axes in zip(*spans.values(), strict=True))
    found = [following_axis(axis_map, axes) for axes in by_axis]
    span = range(found[0] or 0, (found[0] or 0) + len(found))
    return span if found == list(span) else None


def _reshaped_span(old: Shape, span: range, new: Shape) -> range | None:
    """Find the fewest axes that hold just the rows, with as many elements before them."""
    counts = [element_count(new[:k]) for k in range(len(new) + 1)]
    before = element_count(old[: span.start])
    through = element_count(old[: span.stop])
    if before not in counts or through not in counts or before == through:
        return None
    return range(max(k for k, count in enumerate(counts) if count == before), counts.index(through))


def row_axes_of(graph: Graph, variable: Symbol) -> dict[Symbol, int]:
    """Find each value that keeps the rows of `variable` apart along one axis, and that axis."""
    row_axes = {variable: range(1)}
    dependent = {variable}
    for node in graph.nodes:
        pairs = zip(node.inputs, node.sources, strict=True)
        varying = tuple(source is not None and x in dependent for x, source in pairs)
        if any(varying):
            dependent.update(node.outputs)
            found = result_row_axes(node, varying, row_axes) or {}
            row_axes.update({x: span for x, span in found.items() if len(span) == 1})
    return {x: span.start for x, span in row_axes.items()}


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
