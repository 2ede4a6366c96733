"""Replaces the members of each phase with one `row_tiles` node."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic

import prim
from framework.compiler.tiles.classification import Batch, row_shape
from framework.compiler.tiles.phases import BatchT, Partition
from framework.compiler.tiles.region import StepKind, row_tiles
from framework.compiler.tiles.region_builder import RegionBuilder
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, move_axis, reshaped
from prim.shapes import Type, type_of
from prim.value import Value


def outline_phases(partition: Partition[Batch]) -> tuple[Graph, list[GraphNode]]:
    """Return the graph with its phases outlined, and their `row_tiles` nodes in order."""
    graph = _TileOutliner(partition).outline()
    kernels = [node for node in graph.nodes if node.op is row_tiles]
    return graph, [node for node in kernels if _is_for(node, partition.batch)]


def _is_for(kernel: GraphNode, batch: Batch) -> bool:
    return bool(kernel.attrs["rows"] == batch.rows and kernel.attrs["region"].dtype == batch.dtype)


def _in_phase_order(partition: Partition[BatchT]) -> Graph:
    """View the graph with the members of each phase together, after all that they wait for."""
    ordered = Graph()
    ordered.inputs = partition.graph.inputs
    ordered.outputs = partition.graph.outputs
    ordered.nodes = sorted(
        partition.graph.nodes, key=lambda node: (partition.phase[node], node in partition.members)
    )
    return ordered


class Outliner(Generic[BatchT]):
    """Records each phase's node in place of its first member, and gives the members' values."""

    def __init__(self, partition: Partition[BatchT]) -> None:
        self.partition = partition
        self.results: dict[Symbol, Value] = {}
        self._members = partition.members
        self._outlined: set[int] = set()
        # None stands for the graph's caller.
        self._users: dict[Symbol, list[GraphNode | None]] = defaultdict(list)
        for x in partition.graph.outputs:
            self._users[x].append(None)
        for node in partition.graph.nodes:
            for x in node.inputs:
                self._users[x].append(node)

    def outline(self) -> Graph:
        return map_nodes(_in_phase_order(self.partition), self._visit)

    def outline_phase(
        self, phase: int, groups: Sequence[Sequence[GraphNode]], replay: Replay
    ) -> None:
        """Record a phase, and add to `results`. The first node of each group gets their sum."""
        raise NotImplementedError

    def _visit(self, node: GraphNode, replay: Replay) -> list[Value | None] | None:
        """Give None for a value that stays in the tiles, or that is merged into another sum."""
        if node not in self._members:
            operands = replay.operands(node)
            has_merged_term = node.op is prim.add and any(x is None for x in operands)
            return [add_up(operands)] if has_merged_term else None
        phase = self.partition.phase[node]
        if phase not in self._outlined:
            self._outlined.add(phase)
            groups = defaultdict(list)
            for end in self.partition.results_of(phase):
                groups[self._merge_key(end)].append(end)
            if groups:
                self.outline_phase(phase, list(groups.values()), replay)
        return list(map(self.results.get, node.outputs))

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


class _TileOutliner(Outliner[Batch]):
    def __init__(self, partition: Partition[Batch]) -> None:
        super().__init__(partition)
        self._kept: dict[tuple[Symbol, int | None], Value] = {}

    def outline_phase(
        self, phase: int, groups: Sequence[Sequence[GraphNode]], replay: Replay
    ) -> None:
        partition = self.partition
        builder = RegionBuilder(partition.batch, replay.values, self._kept)
        for node in partition.computed_in(phase):
            if self._members[node].axis is not None:
                builder.add(node, self._members[node])
        slots = {group[0]: self._add_result(builder, group) for group in groups}
        keeping = [node for node, home in partition.kept.items() if home == phase]
        with_rows = [(node.outputs[0], self._members[node].axis) for node in keeping]
        kept_slots = {(x, axis): builder.add_kept(x, axis or 0) for x, axis in with_rows}
        results = builder.record()
        for node, slot in slots.items():
            self.results[node.outputs[0]] = self._finish(node, results[slot])
        self._kept.update({key: results[slot] for key, slot in kept_slots.items()})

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
