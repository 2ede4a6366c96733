"""Runs what tiles cannot carry as a loop over chunks of the points.

Wide layers then take no more memory for more points. Several networks in one batched product are
taken one at a time, so that each can be tiled.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.decisions import Decision
from framework.compiler.native.ops import loop
from framework.compiler.passes.independence import with_rows
from framework.compiler.resizing import as_count, byte_count, computed
from framework.compiler.tiles.classification import Batch, Role
from framework.compiler.tiles.hoisting import hoist_late_factors
from framework.compiler.tiles.objections import MOST_PHASES
from framework.compiler.tiles.outlining import Outliner
from framework.compiler.tiles.phases import Partition
from framework.compiler.tiles.reasons import Tiling
from framework.compiler.tiles.row_slices import mask_row_slices
from framework.compiler.tiles.slices import Points
from framework.core.bodies import step_types
from framework.core.graph import Graph, trace
from framework.core.replay import Replay, attribute_to, keeping_line
from framework.core.symbol import GraphNode, Symbol
from prim.families import Elementwise
from prim.layout import expand_dims, move_axis, reshaped, zeros_like
from prim.operand import Attrs
from prim.shapes import is_concrete, type_of, with_size
from prim.value import Value

# A chunk's products give this many times the bytes of their weights, which each chunk packs anew.
_RESULTS_PER_WEIGHT = 24
# Within these bounds, in bytes. Smaller chunks would leave threads idle.
_SMALLEST_CHUNK = 6 * 2**20
_LARGEST_CHUNK = 16 * 2**20
# But a product of fewer rows would spend its time on that packing.
_FEWEST_ROWS = 384
# A loop pays once the products give this many bytes.
_LEAST_BYTES = 32 * 2**20
# A network is worth its own tiles with so many rows, and so many for each feature.
_ROWS_PER_NETWORK = 192
_ROWS_PER_FEATURE = 4


class _Plan(NamedTuple):
    partition: Partition[Points]
    size: int
    decision: Decision


class _Work(NamedTuple):
    """A phase: its nodes, what they read by slices or whole, and its results, with their axes."""

    nodes: Sequence[GraphNode]
    sliced: Sequence[tuple[Symbol, int]]
    whole: Sequence[Symbol]
    sums: Sequence[Sequence[GraphNode]]
    stored: Sequence[tuple[Symbol, int]]


def cut_chunks(graph: Graph, hoist: bool, backend: HostBackend) -> tuple[Graph, list[Decision]]:
    """Replace each phase that is worth it with a `loop` node, whose body awaits the last passes.

    With `hoist` the graph may gain results, which `hoist_late_factors` explains.
    """
    decisions = []
    tried: list[int] = []
    while plan := _network_plan(graph, hoist, backend, tried) or _chunk_plan(graph, hoist, backend):
        graph = _ChunkOutliner(plan.partition, plan.size).outline()
        decisions.append(plan.decision)
    return graph, decisions


def _network_plan(
    graph: Graph, hoist: bool, backend: HostBackend, tried: list[int]
) -> _Plan | None:
    for product in _products(graph.nodes):
        left, weights = product.inputs
        count = as_count(weights.shape[0])
        if weights.ndim != 3 or left.ndim > 3 or count in (1, *tried):
            continue
        needed = max(_ROWS_PER_NETWORK, _ROWS_PER_FEATURE * as_count(max(weights.shape[1:])))
        if (
            left.shape[-2] < needed
            or byte_count(weights) // count > backend.tile_limits.weight_bytes
        ):
            continue
        tried.append(count)
        partition = _partition(graph, Points(count, backend), hoist)
        if 0 < partition.phase_count <= MOST_PHASES and len(_products(list(partition.members))) > 1:
            return _Plan(partition, 1, Tiling.BY_NETWORK.about(product, count=count))
    return None


def _chunk_plan(graph: Graph, hoist: bool, backend: HostBackend) -> _Plan | None:
    products = _products(graph.nodes)
    if sum(byte_count(node.outputs[0]) for node in products) < _LEAST_BYTES:
        return None
    plans = []
    for rows in dict.fromkeys(_point_counts(products)):
        partition = _partition(graph, Points(rows, backend), hoist)
        inside = [x for x in _products(list(partition.members)) if x not in partition.stored]
        inside = [x for x in inside if partition.members[x].axis is not None]
        nbytes = sum(byte_count(node.outputs[0]) for node in inside)
        leaving = sum(byte_count(out) for node in partition.stored for out in node.outputs)
        if partition.phase_count <= MOST_PHASES and nbytes >= _LEAST_BYTES and 2 * leaving < nbytes:
            plans.append((nbytes - leaving, nbytes, partition, inside))
    if not plans:
        return None
    _, nbytes, partition, inside = max(plans, key=lambda plan: plan[0])
    weights = sum(map(byte_count, {node.inputs[1] for node in inside if node.inputs[1].ndim == 2}))
    rows = partition.batch.rows
    tallest = max(as_count(node.outputs[0].shape[-2]) for node in inside)
    size = computed(_chunk_size, rows, nbytes, weights, tallest)
    if 2 * size > rows:
        return None
    return _Plan(partition, size, Tiling.CHUNKED.about(inside[0], rows=rows, size=size))


def _chunk_size(points: int, nbytes: int, weight_bytes: int, product_rows: int) -> int:
    """Choose how many points to take at a time: if possible, a number that leaves none over."""
    wanted = min(max(_RESULTS_PER_WEIGHT * weight_bytes, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    fewest = _FEWEST_ROWS * points // product_rows if weight_bytes else 0
    best = max(1, points * wanted // nbytes, fewest)
    # The points left over need a body of their own, which doubles the time to compile.
    # Only a small chunk may shrink by half, or the memory would vary with the count of points.
    is_small = 2 * wanted < _LARGEST_CHUNK and 2 * fewest <= best
    near = range(best, best // 2 if is_small else best * 3 // 4, -1)
    return next((size for size in near if points % size == 0), best)


def _products(nodes: Sequence[GraphNode]) -> list[GraphNode]:
    return [x for x in nodes if x.op is prim.matmul and all(is_concrete(y.shape) for y in x.inputs)]


def _point_counts(products: Sequence[GraphNode]) -> Iterator[int]:
    """Yield the rows of each layer, and the points that those are reshaped from."""
    for node in products:
        x = node.inputs[0]
        if x.node.op is prim.reshape and x.node.inputs[0].ndim and x.node.inputs[0].shape[0] > 1:
            yield as_count(x.node.inputs[0].shape[0])
        if x.node.op is not prim.transpose and x.shape[0] > 1:
            yield as_count(x.shape[0])


def _partition(graph: Graph, points: Points, hoist: bool) -> Partition[Points]:
    """Partition the graph, after the rewrites for tiles if they save a phase."""
    tried = [Partition(graph, points)]
    if tried[0].phase_count > 1:
        batch = Batch(points.rows, _products(graph.nodes)[0].outputs[0].dtype, points.backend)
        if masked := mask_row_slices(tried[0], batch):
            tried.append(Partition(masked[0], points))
    last = tried[-1]
    if hoist and last.phase_count > 1 and (hoisted := hoist_late_factors(last.graph, last.linked)):
        tried.append(Partition(hoisted, points))
    return min(tried, key=lambda partition: partition.phase_count or math.inf)


class _ChunkOutliner(Outliner[Points]):
    """Outlines a phase as a loop over chunks of `size` points, and one more for any left over."""

    def __init__(self, partition: Partition[Points], size: int) -> None:
        super().__init__(partition)
        self._size = size
        self._points = partition.batch.rows

    def outline_phase(
        self, phase: int, groups: Sequence[Sequence[GraphNode]], replay: Replay
    ) -> None:
        work = self._work(phase, groups)
        constants = [replay.values[x] for x in work.whole]
        totals = [zeros_like(group[0].outputs[0]) for group in work.sums]
        left_over = self._points % self._size
        runs = [(0, self._points // self._size, self._size)]
        runs += [(self._points - left_over, 1, left_over)] if left_over else []
        pieces = []
        for start, steps, size in runs:
            stacks = [
                self._as_stack(replay.values[x], k, start, steps, size) for x, k in work.sliced
            ]
            operands = [*totals, *stacks, *constants]
            types = step_types(list(map(type_of, operands)), len(totals), len(stacks))
            found = loop(
                *operands,
                body=trace(partial(self._step, work, size), types),
                carried=len(totals),
                stacked=len(stacks),
                length=steps,
                name="chunks",
                tests_first=False,
            )
            totals = found[: len(totals)]
            pieces.append(found[len(totals) :])
        self.results.update(zip([group[0].outputs[0] for group in work.sums], totals, strict=True))
        for (x, axis), *stacks in zip(work.stored, *pieces, strict=True):
            self.results[x] = prim.concat(*(_joined(stack, axis) for stack in stacks), axis=axis)

    def _work(self, phase: int, groups: Sequence[Sequence[GraphNode]]) -> _Work:
        nodes = self.partition.computed_in(phase)
        roles = self.partition.members
        own = {(out, roles[node].axis) for node in nodes for out in node.outputs}
        read = (pair for n in nodes for pair in zip(n.inputs, roles[n].operand_axes, strict=True))
        outside = [pair for pair in dict.fromkeys(read) if pair not in own]
        keeping = [node for node, home in self.partition.kept.items() if home == phase]
        ends = dict.fromkeys([*(group[0] for group in groups), *keeping])
        return _Work(
            nodes,
            sliced=[(x, axis) for x, axis in outside if axis is not None],
            whole=[x for x, axis in outside if axis is None],
            sums=[group for group in groups if roles[group[0]].axis is None],
            stored=[(x, k) for n in ends if (k := roles[n].axis) is not None for x in n.outputs],
        )

    def _step(self, work: _Work, size: int, *inputs: Value) -> list[Value]:
        """Record the body for `size` points. It takes the totals so far, and then the operands."""
        totals = list(inputs[: len(work.sums)])
        total_of = {node: k for k, group in enumerate(work.sums) for node in group}
        operands = [*work.sliced, *((x, None) for x in work.whole)]
        values = dict(zip(operands, inputs[len(totals) :], strict=True))
        with keeping_line():
            for node in work.nodes:
                attribute_to(node)
                self._apply(node, self.partition.members[node], size, values)
                if node in total_of:
                    totals[total_of[node]] += values[node.outputs[0], None]
        return [*totals, *(values[pair] for pair in work.stored)]

    def _apply(
        self, node: GraphNode, role: Role, size: int, values: dict[tuple[Symbol, int | None], Value]
    ) -> None:
        op = node.op
        assert op is not None
        operands = [values[pair] for pair in zip(node.inputs, role.operand_axes, strict=True)]
        attrs = node.attrs
        if role.axis is not None:
            rows = node.outputs[0].shape[role.axis] // self._points * size
            attrs = with_rows(attrs, as_count(rows), role.axis)
        is_single = role.axis == 0 and size == 1 and node.outputs[0].shape[0] == self._points
        found = (_without_first_axis if is_single else _as_it_is)(node, operands, attrs)
        values.update(zip([(out, role.axis) for out in node.outputs], found, strict=True))

    def _as_stack(self, x: Value, axis: int, start: int, steps: int, size: int) -> Value:
        """Lay so many chunks of `size` points, from point `start` on, along a new first axis."""
        each = x.shape[axis] // self._points
        chunks = prim.slice_axis(x, axis=axis, start=start * each, size=steps * size * each, step=1)
        shape = (*x.shape[:axis], steps, size * each, *x.shape[axis + 1 :])
        return move_axis(reshaped(chunks, shape), axis, 0)


def _joined(stack: Value, axis: int) -> Value:
    steps, *shape = stack.shape
    return reshaped(move_axis(stack, 0, axis), with_size(tuple(shape), axis, steps * shape[axis]))


def _as_it_is(node: GraphNode, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
    assert node.op is not None
    result = node.op(*operands, **attrs)
    return result if node.op.multiple else [result]


def _without_first_axis(
    node: GraphNode, operands: Sequence[Value], attrs: Attrs
) -> Sequence[Value]:
    """Apply an op to one network with no axis for that, so that its rows come first."""
    op = node.op
    ndim = node.outputs[0].ndim
    if op is prim.transpose and attrs["perm"][0] == 0:
        attrs = {"perm": tuple(axis - 1 for axis in attrs["perm"][1:])}
    elif op is prim.broadcast_to:
        attrs = {"shape": attrs["shape"][1:]}
    elif op in (prim.slice_axis, prim.unslice, prim.concat):
        attrs = {**attrs, "axis": attrs["axis"] % ndim - 1}
    elif not isinstance(op, Elementwise) and (op is not prim.matmul or ndim < 3):
        return _as_it_is(node, operands, attrs)
    squeezed = [reshaped(x, x.shape[1:]) if x.ndim == ndim else x for x in operands]
    return [expand_dims(x, 0) for x in _as_it_is(node, squeezed, attrs)]
