"""Follows axes through a graph: where each came from, and which are only ever summed over."""

from collections import defaultdict
from typing import NamedTuple

import prim
from framework.compiler.passes.independence import axis_maps
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_inexact
from prim.families import BilinearOp, Elementwise

_LAYOUTS = (prim.reshape, prim.transpose, prim.broadcast_to)


class Origin(NamedTuple):
    """A value of which another is only a layout, with the axis behind each axis of that other.

    None stands for an axis of size 1, or one along which the value is repeated. `path` lists the
    values on the way, from the other to this one.
    """

    value: Symbol
    axes: tuple[int | None, ...]
    path: tuple[Symbol, ...]


def origin_of(x: Symbol) -> Origin:
    """Look through transposes, broadcasts, and reshapes that only add or drop axes of size 1."""
    axes = tuple(None if size == 1 else axis for axis, size in enumerate(x.shape))
    path = [x]
    while x.node.op in _LAYOUTS:
        (operand,) = x.node.inputs
        (axis_map,) = axis_maps(x.node) or [()]
        followed = [axis for (axis,) in axis_map]
        if any(size != 1 and axis not in followed for axis, size in enumerate(operand.shape)):
            break
        axes = tuple(None if axis is None else followed[axis] for axis in axes)
        path.append(x := operand)
    return Origin(x, axes, tuple(path))


class SummedAxes:
    """Says along which axes a value could be replaced by its mean, with no result changed."""

    def __init__(self, graph: Graph) -> None:
        self._users: dict[Symbol, list[tuple[GraphNode, int]]] = defaultdict(list)
        self._returned = set(graph.outputs)
        for node in graph.nodes:
            for position, x in enumerate(node.inputs):
                self._users[x].append((node, position))

    def is_summed(self, x: Symbol, axis: int) -> bool:
        """Tell whether nothing reads `x` but through its sum along `axis`."""
        seen = {(x, axis)}
        unchecked = [(x, axis)]
        while unchecked:
            x, axis = unchecked.pop()
            if x in self._returned:
                return False
            for node, position in self._users[x]:
                if node.op is prim.reduce_sum and axis in node.attrs["axis"]:
                    continue
                following = _commuting_axis(node, position, axis)
                if following is None:
                    return False
                if (later := (node.outputs[0], following)) not in seen:
                    seen.add(later)
                    unchecked.append(later)
        return True


def _commuting_axis(node: GraphNode, position: int, axis: int) -> int | None:
    """Find the result's axis that follows an operand's, if a sum along it commutes with the op."""
    op = node.op
    maps = axis_maps(node)
    if op is None or op.effectful or maps is None or len(maps) != 1:
        return None
    inexact = tuple(k for k, x in enumerate(node.inputs) if is_inexact(x.dtype))
    if op.linear or op is prim.stop_gradient:
        groups = [inexact]
    elif isinstance(op, BilinearOp):
        groups = [(position,)]
    else:
        groups = list(op.linear_in) if isinstance(op, Elementwise) else []
    for result_axis, followed in enumerate(maps[0]):
        if followed[position] == axis and is_inexact(node.outputs[0].dtype):
            # Any operand outside the group is a coefficient, and must be the same all along.
            varying = {k for k, own in enumerate(followed) if own is not None}
            return result_axis if any(map(varying.issubset, groups)) else None
    return None
