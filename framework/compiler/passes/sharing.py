"""Lets the transforms that are applied at one point share their markers, and so their streams.

Each call of a transform marks its own copy of its argument. If its function reaches the point
through that copy alone, a marker on the point itself gives the same derivative. Nested and separate
calls then differentiate the very same values, along directions with the same names.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.operators import Direction
from framework.compiler.effects import is_ordered
from framework.compiler.passes.markers import before_reshapes, curve, pending, variable
from framework.compiler.passes.rewrites import constant_of
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.layout import reshaped
from prim.shapes import Shape, is_concrete, type_of
from prim.value import Value


@dataclass
class _Point:
    """The markers that a value gets, in `shape`: lines, by tangent, and a numbered `variable`."""

    shape: Shape
    number: int | None = None
    lines: dict[Symbol, int] = field(default_factory=dict)


def share_markers(graph: Graph, into: Graph) -> Graph:
    """Move each marker back to its point, wherever that changes no derivative."""
    free = _free_nodes(graph)
    shared = _shared_markers(graph, free)
    points, renamed = _name_directions(shared)
    tangents = [tangent for point in points.values() for tangent in point.lines]
    first = prune(graph, [x for x in tangents if x.node in free], keep_effects=False).nodes

    marked: dict[Symbol, Value] = {}

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if node in shared:
            return [marked[shared[node]]]
        if node.op is not pending:
            return None
        directions = sorted(renamed.get(x, x) for x in node.attrs["directions"])
        return [pending(*replay.operands(node), directions=tuple(directions))]

    def mark(symbols: Sequence[Symbol], values: dict[Symbol, Value]) -> None:
        for x in filter(points.__contains__, symbols):
            value = reshaped(values[x], points[x].shape)
            for tangent, number in points[x].lines.items():
                value = curve(value, values[tangent], number=number, orders=(1,))
            if points[x].number is not None:
                value = variable(value, number=points[x].number)
            marked[x] = value
            values[x] = reshaped(value, x.shape)

    def body(*inputs: Value) -> list[Value]:
        replay = Replay(graph, inputs)
        for node in first:
            replay.step(node)
        mark(graph.inputs, replay.values)
        done = set(first)
        for node in graph.nodes:
            if node not in done:
                replay.step(node, visit)
                mark(node.outputs, replay.values)
        return [replay.values[x] for x in graph.outputs]

    return rebuild(body, map(type_of, graph.inputs), into)


def _free_nodes(graph: Graph) -> set[GraphNode]:
    """Find the inputs and nodes that can be computed before any marker."""
    points = {_start(node).node for node in graph.nodes if node.op in (variable, curve)}
    free = {x.node for x in graph.inputs} - points
    for node in graph.nodes:
        if node not in points and not is_ordered(node) and all(x.node in free for x in node.inputs):
            free.add(node)
    return free


def _shared_markers(graph: Graph, free: set[GraphNode]) -> dict[GraphNode, Symbol]:
    """Give each marker that can move the point that it moves to."""
    paths = _Paths(graph)
    results = _differentiated(graph)
    shared: dict[GraphNode, Symbol] = {}
    shapes: dict[Symbol, Shape] = {}
    for marker in _movable(graph):
        (out,) = marker.outputs
        point = shared.get(_start(marker).node, _start(marker))
        given = marker.inputs[1:]
        is_ready = all(x.node in free or x.node.serial < point.node.serial for x in given)
        is_bypassed = any(paths.bypasses(y, point, out) for y in results[_number(marker)])
        if is_ready and not is_bypassed and shapes.setdefault(point, out.shape) == out.shape:
            shared[marker] = point
    return shared


def _movable(graph: Graph) -> Iterator[GraphNode]:
    """Yield the variables that block no gradient, and the straight lines that move one value."""
    markers = [node for node in graph.nodes if node.op in (variable, curve)]
    moved = Counter(map(_number, markers))
    requests = [GradientRequest.of(n.inputs, n.attrs) for n in graph.nodes if n.op is gradient]
    blocked = {x.node for request in requests for x in request.blocked}
    for node in markers:
        is_straight = node.attrs.get("orders", (1,)) == (1,)
        if is_straight and moved[_number(node)] == 1 and node not in blocked:
            yield node


def _differentiated(graph: Graph) -> dict[int, list[Symbol]]:
    """List, by the number of each marker, the values whose derivative along it is asked for."""
    results: dict[int, list[Symbol]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is pending:
            for number, _ in set(node.attrs["directions"]):
                results[number] += node.inputs
        elif node.op is gradient:
            request = GradientRequest.of(node.inputs, node.attrs)
            for x in request.targets:
                results[x.node.attrs.get("number", -1)] += request.outputs
    return results


class _Paths:
    """Says through which marked copies of a point each value depends on that point."""

    def __init__(self, graph: Graph) -> None:
        markers = [node for node in graph.nodes if node.op in (variable, curve)]
        copies = dict.fromkeys(x for node in markers for x in (_start(node), *node.outputs))
        bits = {x: 1 << k for k, x in enumerate(copies)}
        # The bits of a value and of the copies that are made from it.
        self._below = dict(bits)
        for node in reversed(markers):
            self._below[_start(node)] |= self._below[node.outputs[0]]
        # The bits of the last copy on each path to a value.
        self._last = defaultdict(int, {x: bits.get(x, 0) for x in graph.inputs})
        for node in graph.nodes:
            pairs = zip(node.inputs, node.sources, strict=True)
            of_operands = [self._last[x] if source else 0 for x, source in pairs]
            if node.op in (variable, curve):
                of_operands[0] &= ~bits[_start(node)]
            last = 0
            for of_operand in of_operands:
                last |= of_operand
            self._last.update({out: last | bits.get(out, 0) for out in node.outputs})

    def bypasses(self, y: Symbol, point: Symbol, copy: Symbol) -> bool:
        """Tell whether `y` depends on `point` other than through that copy of it."""
        return bool(self._last[y] & self._below[point] & ~self._below[copy])


def _name_directions(
    shared: dict[GraphNode, Symbol],
) -> tuple[dict[Symbol, _Point], dict[Direction, Direction]]:
    """Choose each point's markers, and say what becomes of the direction of each line."""
    points = {x: _Point(marker.outputs[0].shape) for marker, x in shared.items()}
    for marker, x in shared.items():
        if marker.op is variable and points[x].number is None:
            points[x].number = _number(marker)
    renamed = {}
    for marker, x in shared.items():
        if marker.op is variable:
            continue
        point = points[x]
        tangent = marker.inputs[1]
        if point.number is not None and (column := _unit_column(tangent, point.shape)) is not None:
            direction = (point.number, column)
        else:
            direction = (point.lines.setdefault(tangent, _number(marker)), 0)
        renamed[_number(marker), 0] = direction
    return points, renamed


def _unit_column(tangent: Symbol, shape: Shape) -> int | None:
    """Find the column of a point in which `tangent` is 1, if it is 0 in all the others."""
    row = constant_of(tangent.node.inputs[0] if tangent.node.op is prim.broadcast_to else tangent)
    if row is None or not shape or not is_concrete(shape):
        return None
    if len(row.shape) == len(shape) and row.shape[0] != 1:
        return None
    units = np.broadcast_to(row, (1, *map(int, shape[1:])))
    columns = np.flatnonzero(units)
    return int(columns[0]) if len(columns) == 1 and units.sum() == 1 else None


def _start(marker: GraphNode) -> Symbol:
    """Give the value that is marked, before any reshapes, since other users may skip those."""
    return before_reshapes(marker.inputs[0])


def _number(marker: GraphNode) -> int:
    return marker.attrs["number"]
