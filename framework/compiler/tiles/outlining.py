"""Replaces the members of each phase with one `row_tiles` node."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import prim
from framework.compiler.tiles.classification import Batch, row_shape
from framework.compiler.tiles.phases import Partition
from framework.compiler.tiles.region import StepKind, row_tiles
from framework.compiler.tiles.region_builder import RegionBuilder
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, move_axis, reshaped
from prim.shapes import Type, type_of
from prim.value import Value


def outline_phases(partition: Partition) -> tuple[Graph, list[GraphNode]]:
    """Return the graph with its phases outlined, and their `row_tiles` nodes in order."""
    graph = map_nodes(_in_phase_order(partition), _Outliner(partition).visit)
    kernels = [node for node in graph.nodes if node.op is row_tiles]
    return graph, [node for node in kernels if _is_for(node, partition.batch)]


def _is_for(kernel: GraphNode, batch: Batch) -> bool:
    return bool(kernel.attrs["rows"] == batch.rows and kernel.attrs["region"].dtype == batch.dtype)


def _in_phase_order(partition: Partition) -> Graph:
    """View the graph with the members of each phase together, after all that they wait for."""
    ordered = Graph()
    ordered.inputs = partition.graph.inputs
    ordered.outputs = partition.graph.outputs
    ordered.nodes = sorted(
        partition.graph.nodes, key=lambda node: (partition.phase[node], node in partition.members)
    )
    return ordered


class _Outliner:
    """Records each phase's node in place of its first member, and gives the members' values."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._members = partition.members
        self._results: dict[GraphNode, Value] = {}
        self._outlined: set[int] = set()
        # None stands for the graph's caller.
        self._users: dict[Symbol, list[GraphNode | None]] = defaultdict(list)
        for x in partition.graph.outputs:
            self._users[x].append(None)
        for node in partition.graph.nodes:
            for x in node.inputs:
                self._users[x].append(node)

    def visit(self, node: GraphNode, replay: Replay) -> list[Value | None] | None:
        """Give None for a value that stays in the tiles, or that is merged into another sum."""
        if node not in self._members:
            operands = replay.operands(node)
            has_merged_term = node.op is prim.add and any(x is None for x in operands)
            return [add_up(operands)] if has_merged_term else None
        phase = self._partition.phase[node]
        if phase not in self._outlined:
            self._outlined.add(phase)
            self._outline(phase, replay)
        return [self._results.get(node)]

    def _outline(self, phase: int, replay: Replay) -> None:
        partition = self._partition
        ends = partition.results_of(phase)
        if not ends:
            return
        builder = RegionBuilder(partition.batch, replay.values)
        for node in partition.computed_in(phase):
            if self._members[node].axis is not None:
                builder.add(node, self._members[node])
        groups = defaultdict(list)
        for node in ends:
            groups[self._merge_key(node)].append(node)
        slots = {group[0]: self._add_result(builder, group) for group in groups.values()}
        results = builder.record()
        for node, slot in slots.items():
            self._results[node] = self._finish(node, results[slot])

    def _merge_key(self, node: GraphNode) -> Hashable:
        """Return a key that is equal for sums over rows that are only ever added together.

        The gradients of one weight from each derivative stream are such sums.
        """
        role = self._members[node]
        if role.axis is not None:
            return node
        total = node.outputs[0]
        while len(self._users[total]) == 1:
            (user,) = self._users[total]
            if user is None or user.op is not prim.add or user in self._members:
                break
            if any(x.shape != total.shape for x in user.inputs):
                break
            total = user.outputs[0]
        return total, role, tuple(x.shape for x in node.inputs), node.attrs.get("axis")

    def _add_result(self, builder: RegionBuilder, group: Sequence[GraphNode]) -> int:
        role = self._members[group[0]]
        (out,) = group[0].outputs
        if role.axis is not None:
            return builder.add_store(out, role.axis)
        operands = [pair for node in group for pair in role.row_operands(node)]
        if role.kind is StepKind.TOTAL:
            return builder.add_sum(role.kind, operands, Type(row_shape(*operands[0]), out.dtype))
        return builder.add_sum(role.kind, operands, type_of(out))

    def _finish(self, node: GraphNode, result: Value) -> Value:
        """Turn a kernel's result into the node's. The kernel sums over nothing but the rows."""
        role = self._members[node]
        if role.axis is not None:
            return move_axis(result, 0, role.axis)
        if role.kind is StepKind.CONTRACT:
            return result
        axes = [axis for axis in node.attrs["axis"] if result.shape[axis] != 1]
        total = prim.reduce_sum(result, axes) if axes else result
        return reshaped(total, node.outputs[0].shape)
