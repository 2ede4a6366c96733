"""Splits the row-wise nodes of a batch into phases: passes over the rows, each one kernel.

A value that needs a total over the rows, or any op outside the tiles, starts a new phase. A later
phase computes again the rows that it needs from an earlier one. It reads the results of products
instead, as long as those take a bounded amount of memory.
"""

from collections import defaultdict
from typing import Generic, NamedTuple, Protocol, TypeVar

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.effects import has_open_size
from framework.compiler.resizing import byte_count
from framework.compiler.tiles.classification import Role
from framework.compiler.tiles.reasons import Refusal
from framework.compiler.tiles.region import StepKind
from framework.core.graph import Graph
from framework.core.pruning import has_effects
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import element_count

# With fewer terms, computing a product again takes less time than writing and reading its result.
_FEWEST_TERMS_KEPT = 24
# The same for the instructions of a function such as sin, and for a value's features.
_LEAST_COST_KEPT = 12
_WIDEST_KEPT = 4
_MOST_BYTES_KEPT = 256 * 2**20


class Rows(Protocol):
    """Some number of rows, and a way to say what can be done with them."""

    @property
    def rows(self) -> int: ...

    @property
    def backend(self) -> HostBackend: ...

    def classify_all(self, graph: Graph) -> dict[GraphNode, Role | Refusal]: ...


BatchT = TypeVar("BatchT", bound=Rows)


class Obstacle(NamedTuple):
    """A node for which the rows must stop, and why."""

    node: GraphNode
    cause: Refusal


class Partition(Generic[BatchT]):
    """The nodes of a graph that run in the tiles of one batch, and the phase of every node.

    Attributes:
        linked: The nodes that a tile can carry and that are linked, row by row, to a product.
        members: Those of them that do run in tiles.
        phase: A member runs in its phase. Any other node runs before the phase of its number.
        stored: The members whose rows are also needed as a whole array, in the graph's order.
        kept: The members that later phases read, each with the phase that computes it.
    """

    def __init__(self, graph: Graph, batch: BatchT) -> None:
        self.graph = graph
        self.batch = batch
        self.verdicts = batch.classify_all(graph)
        self.linked = _linked_to_products(self.verdicts)
        self._assign(self.linked)
        if any(self.phase[node] for node in self.members):
            self._assign(self._without_early_results())
        # A phase with no product is not worth a pass through the network: it works on stored rows.
        busy = {self.phase[node] for node in self.members if node.op is prim.matmul}
        # A transpose stays while a member reads it, or its operand might be loaded twice.
        staying = {
            node: role
            for node, role in self.members.items()
            if self.phase[node] in busy or role.axis
        }
        if len(staying) < len(self.members):
            self._assign(staying)
        self.phase_count = 1 + max((self.phase[node] for node in self.members), default=-1)
        needed_whole = {x for node in graph.nodes for x in self._whole_operands[node]}
        needed_whole.update(graph.outputs)
        self.stored = [
            node
            for node, role in self.members.items()
            if role.axis is not None and not needed_whole.isdisjoint(node.outputs)
        ]
        self.kept: dict[GraphNode, int] = {}
        if self.phase_count > 1:
            self._keep_dear_values()

    @property
    def kept_bytes(self) -> int:
        return sum(byte_count(node.outputs[0]) for node in self.kept)

    def is_in_tile(self, x: Symbol, axis: int | None) -> bool:
        """Check that a member computes `x` with its rows along `axis`."""
        return axis is not None and x.node in self.members and self.members[x.node].axis == axis

    def results_of(self, phase: int) -> list[GraphNode]:
        """List the members of a phase whose results leave the tiles: sums, and stored rows."""
        stored = set(self.stored)
        return [
            node
            for node, role in self.members.items()
            if self.phase[node] == phase and (role.axis is None or node in stored)
        ]

    def computed_in(self, phase: int) -> list[GraphNode]:
        """List, in order, the members that a phase computes. Some belong to earlier phases."""
        needed = {*self.results_of(phase), *(x for x, home in self.kept.items() if home == phase)}
        for node in reversed(self.members):
            if node in needed and self.kept.get(node, phase) == phase:
                needed.update(x.node for x in self._tile_operands[node])
        return [x for x in self.members if x in needed and self.kept.get(x, phase) == phase]

    def _without_early_results(self) -> dict[GraphNode, Role]:
        """Drop what is needed whole and waits for no product, such as a count of the points."""
        early: dict[GraphNode, None] = {}
        for node in self.members:
            is_first = not self.phase[node] and node.op is not prim.matmul
            if is_first and all(x.node in early for x in self._tile_operands[node]):
                early[node] = None
        dropped = {x.node for node in self.graph.nodes for x in self._whole_operands[node]}
        for node in reversed(early):
            if node in dropped:
                dropped.update(x.node for x in self._tile_operands[node])
        pairs = self.members.items()
        return {node: role for node, role in pairs if node not in early or node not in dropped}

    def _keep_dear_values(self) -> None:
        dear = self._dear_members()
        for phase in range(self.phase_count):
            self.kept.update({node: phase for node in self.computed_in(phase) if node in dear})
        read = {
            x.node
            for phase in range(self.phase_count)
            for node in self.computed_in(phase)
            for x in self._tile_operands[node]
            if self.kept.get(x.node, phase) < phase
        }
        self.kept = {node: phase for node, phase in self.kept.items() if node in read}
        if self.kept_bytes > _MOST_BYTES_KEPT:
            self.kept = {}

    def _dear_members(self) -> set[GraphNode]:
        """Find the products that are worth keeping, and narrow or costly values after one."""
        dear = set()
        after = set()
        for node, role in self.members.items():
            if role.axis is None:
                continue
            if role.kind is StepKind.PRODUCT and node.inputs[0].shape[-1] >= _FEWEST_TERMS_KEPT:
                dear.add(node)
                after.add(node)
            elif any(x.node in after for x in self._tile_operands[node]):
                after.add(node)
                is_narrow = element_count(node.outputs[0].shape) <= _WIDEST_KEPT * self.batch.rows
                if is_narrow or self._is_costly(node):
                    dear.add(node)
        return dear

    def _is_costly(self, node: GraphNode) -> bool:
        assert node.op is not None
        lowering = self.batch.backend.lowering(node.op, [x.dtype for x in node.inputs], node.attrs)
        return lowering is not None and lowering.cost >= _LEAST_COST_KEPT

    def obstacle_before(self, phase: int) -> Obstacle:
        """Find the node that keeps a phase, other than the first, from joining the one before."""
        node = next(node for node in self.members if self.phase[node] == phase)
        path = []
        while node not in self.members or self.phase[node] == phase:
            path.append(node)
            awaited = [x.node for x in self._whole_operands[node] if self._ready(x) == phase]
            # Otherwise the node has effects, and waits for earlier ones.
            node = awaited[0] if awaited else self._first_effect(phase)
        if self.members[node].axis is None:
            return Obstacle(node, Refusal.SUMS_ROWS)
        return self._first_obstacle(path[::-1])

    def exits(self) -> list[Obstacle]:
        """List the nodes, outside the tiles, for which rows are stored."""
        escaped = {out for node in self.stored for out in node.outputs}
        obstacles = []
        for node in self.graph.nodes:
            if node in self.members or escaped.isdisjoint(node.inputs):
                continue
            verdict = self.verdicts[node]
            if isinstance(verdict, Refusal):
                obstacles.append(Obstacle(node, verdict))
            else:
                escaped.update(node.outputs)
        return obstacles

    def _first_effect(self, phase: int) -> GraphNode:
        return next(n for n in self.graph.nodes if self.phase[n] == phase and _keeps_order(n))

    def _first_obstacle(self, path: list[GraphNode]) -> Obstacle:
        """Find the node to blame on a path from stored rows to the member that waits for them."""
        for node in path:
            verdict = self.verdicts[node]
            if isinstance(verdict, Refusal):
                return Obstacle(node, verdict)
            if verdict.axis is None:
                return Obstacle(node, Refusal.SUMS_ROWS)
        # Every node keeps its own rows apart, so one of them reads all of another's for each row.
        return Obstacle(path[-1], Refusal.MIXES_ROWS)

    def _assign(self, candidates: dict[GraphNode, Role]) -> None:
        """Make the candidates members, and give every node its earliest phase."""
        self.members = _without_idle_transposes(candidates)
        self._tile_operands: dict[GraphNode, list[Symbol]] = {}
        self._whole_operands: dict[GraphNode, list[Symbol]] = {}
        self.phase: dict[GraphNode, int] = {}
        last_effect = 0
        for node in self.graph.nodes:
            inside = self._tile_operands[node] = []
            whole = self._whole_operands[node] = []
            if node in self.members:
                for x, axis in zip(node.inputs, self.members[node].operand_axes, strict=True):
                    (inside if self.is_in_tile(x, axis) else whole).append(x)
            else:
                whole += node.inputs
            phase = max([0, *map(self._ready, whole), *(self.phase[x.node] for x in inside)])
            if _keeps_order(node):
                phase = last_effect = max(phase, last_effect)
            self.phase[node] = phase

    def _ready(self, x: Symbol) -> int:
        """Return the first phase that can read the whole of `x`."""
        return self.phase.get(x.node, 0) + (x.node in self.members)


def _keeps_order(node: GraphNode) -> bool:
    """A size that the data decide is known only once the node that finds it has run."""
    return has_effects(node) or has_open_size(node)


def _linked_to_products(verdicts: dict[GraphNode, Role | Refusal]) -> dict[GraphNode, Role]:
    roles = {node: role for node, role in verdicts.items() if isinstance(role, Role)}
    neighbours = defaultdict(list)
    for node, role in roles.items():
        for x, axis in role.row_operands(node):
            if x.node in roles and roles[x.node].axis == axis:
                neighbours[node].append(x.node)
                neighbours[x.node].append(node)
    stack = [
        node
        for node, role in roles.items()
        if role.kind is StepKind.PRODUCT and not role.axis and node.inputs[0].shape[-1] != 1
    ]
    reached = set(stack)
    while stack:
        fresh = set(neighbours[stack.pop()]) - reached
        reached |= fresh
        stack.extend(fresh)
    return {node: role for node, role in roles.items() if node in reached}


def _without_idle_transposes(members: dict[GraphNode, Role]) -> dict[GraphNode, Role]:
    """Drop the values whose rows leave the first axis and never come back to it, nor are summed.

    Outside the tiles a transpose is free, and what follows it runs as well there.
    """
    read: set[tuple[Symbol, int]] = set()
    kept = []
    for node, role in reversed(members.items()):
        is_read = any((out, role.axis) in read for out in node.outputs)
        if not role.axis or is_read or role.kind is StepKind.PRODUCT:
            kept.append((node, role))
            read.update(role.row_operands(node))
    return dict(reversed(kept))
