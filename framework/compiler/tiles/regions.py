"""Finds the row-wise part of a graph and replaces it with tile kernels.

A value that needs a total over the rows starts a new phase. A later phase computes again the rows
that it needs from an earlier one, so that memory does not grow with the batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import prim
from framework.compiler.cpu.tiles.kernel import TileKernel
from framework.compiler.tiles.late_factors import defer_late_factors
from framework.compiler.tiles.row_slices import mask_row_slices
from framework.compiler.tiles.stacks import is_stacked, unstack_products
from framework.compiler.tiles.steps import SUMS, Kind, Region, classify, width_of
from framework.core.graph import Graph
from framework.core.pruning import has_effects
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType, float32, float64
from prim.families import Primitive
from prim.layout import add_up, reshaped
from prim.shapes import Type, type_of
from prim.value import Value

_FEWEST_ROWS = 8
# With more phases, as under batch normalisation, computing rows again costs more than tiling saves.
_MOST_PHASES = 3
# Layers wider than this are tiled only if there are enough rows to pay for each thread's own gradients.
_NARROW = 128

row_tiles = Primitive(
    "row_tiles",
    doc="A row-wise region, run tile by tile in native code.",
    kernel=lambda *arrays, kernel, types: kernel(arrays, types),
    infer=lambda *_, kernel, types: types,
    multiple=True,
)


class _Member(NamedTuple):
    kind: Kind
    with_rows: list[Symbol]


def cut_row_tiles(graph: Graph, hoist: bool) -> tuple[Graph, list[str]]:
    """The graph with a `row_tiles` node for each phase of each batch, and an account of them.

    With `hoist` it may gain results, which `late_factors` explains.
    """
    # A graph that may have to run again must be one that nobody can see running.
    hoist = hoist and not any(
        has_effects(node) or (node.op and node.op.reentrant) for node in graph.nodes
    )
    account, objections = [], {}
    for rows, dtype in _batches(graph):
        if members := _members(graph, rows, dtype):
            cut = _with_fewest_phases(_Cut(graph, members, rows, dtype), hoist)
            if objection := cut.objection():
                objections[rows, dtype] = f"{rows} rows: not tiled: {objection}"
            else:
                graph = cut.apply()
                account += [
                    f"{rows} rows, phase {k + 1}: {kernel.describe()}"
                    for k, kernel in enumerate(cut.kernels)
                ]
    return graph, account + [objections[batch] for batch in _batches(graph) if batch in objections]


def _batches(graph: Graph) -> list[tuple[int, DType]]:
    """The row counts of the layers' inputs, largest first."""
    products = [
        node for node in graph.nodes if node.op is prim.matmul and node.outputs[0].ndim == 2
    ]
    lefts = [node.inputs[0] for node in products if node.inputs[0].node.op is not prim.transpose]
    batches = dict.fromkeys(
        (int(x.shape[0]), x.dtype) for x in lefts if x.dtype in (float32, float64)
    )
    return sorted(
        (batch for batch in batches if batch[0] >= _FEWEST_ROWS), key=lambda batch: -batch[0]
    )


def _with_fewest_phases(cut: "_Cut", hoist: bool) -> "_Cut":
    """Try the rewrites that keep a backward pass in the same phase as its forward pass."""
    candidates = [cut]
    if any(node.op is prim.matmul and is_stacked(node.inputs[0], cut.rows) for node in cut.nodes):
        candidates.append(cut.of(unstack_products(cut.graph, cut.rows)))
    latest = candidates[-1]
    if latest.phases > 1 and any(
        node.op is prim.slice_axis and node.attrs["axis"] == 0 for node in latest.nodes
    ):
        candidates.append(cut.of(mask_row_slices(latest.graph, latest.able, cut.rows, cut.dtype)))
    latest = candidates[-1]
    if hoist and latest.phases > 1 and (graph := defer_late_factors(latest.graph, latest.able)):
        candidates.append(cut.of(graph))
    return min(candidates, key=lambda candidate: candidate.phases)


def _members(graph: Graph, rows: int, dtype: DType) -> dict[GraphNode, _Member]:
    """The nodes that a tile can carry out and that are linked, row by row, to a matrix product."""
    able = {node: _Member(*found) for node in graph.nodes if (found := classify(node, rows, dtype))}
    linked = defaultdict(list)
    for node, member in able.items():
        for x in member.with_rows:
            if x.node in able and able[x.node].kind not in SUMS:
                linked[node].append(x.node)
                linked[x.node].append(node)
    stack = [
        node
        for node, member in able.items()
        if member.kind is Kind.PRODUCT and node.inputs[0].shape[1] != 1
    ]
    reached = set(stack)
    while stack:
        fresh = set(linked[stack.pop()]) - reached
        reached |= fresh
        stack.extend(fresh)
    return {node: member for node, member in able.items() if node in reached}


class _Cut:
    """Splits a graph into the phases of one batch and the nodes around them."""

    def __init__(
        self, graph: Graph, members: dict[GraphNode, _Member], rows: int, dtype: DType
    ) -> None:
        self.graph, self.members, self.rows, self.dtype = graph, members, rows, dtype
        self.kernels: list[TileKernel] = []
        self.able = members
        self._find_users()
        self._number_phases()
        # A phase with no product of its own is not worth a pass through the network: it works on stored rows.
        busy = {self.phase[node] for node in members if node.op is prim.matmul}
        self.members = members = {
            node: member for node, member in members.items() if self.phase[node] in busy
        }
        self._find_users()
        self._number_phases()
        self.phases = 1 + max(self.phase[node] for node in members)

    def of(self, graph: Graph) -> "_Cut":
        """The cut of the same batch in a rewritten graph."""
        return _Cut(graph, _members(graph, self.rows, self.dtype), self.rows, self.dtype)

    def apply(self) -> Graph:
        return rebuild(self._replay, map(type_of, self.graph.inputs), Graph())

    def _has_rows(self, x: Symbol) -> bool:
        return x.node in self.members and self.members[x.node].kind not in SUMS

    def _operands(self, node: GraphNode) -> tuple[list[Symbol], list[Symbol]]:
        """Those that stay within a tile, and those that must be whole arrays."""
        member = self.members.get(node)
        if member is None:
            return [], list(node.inputs)
        inside = [x for x in member.with_rows if self._has_rows(x)]
        others = {Kind.CONTRACT: (), Kind.PRODUCT: node.inputs[1:]}.get(
            member.kind, [x for x in node.inputs if x not in member.with_rows]
        )
        return inside, [*(x for x in member.with_rows if not self._has_rows(x)), *others]

    def _find_users(self) -> None:
        """From the results back, so that a transpose which only a contraction used counts as dead."""
        self.users: dict[Symbol, list[GraphNode | None]] = defaultdict(list)
        whole = list(self.graph.outputs)
        for x in whole:
            self.users[x].append(None)
        self.nodes: list[GraphNode] = []
        for node in reversed(self.graph.nodes):
            if has_effects(node) or any(out in self.users for out in node.outputs):
                self.nodes.append(node)
                inside, outside = self._operands(node)
                whole += outside
                for x in (*inside, *outside):
                    self.users[x].append(node)
        self.nodes.reverse()
        self.stored = {x.node for x in whole if self._has_rows(x)}

    def _number_phases(self) -> None:
        """A member runs in its phase. Any other node runs before the phase of its number."""
        self.phase: dict[GraphNode, int] = {}
        last_effect = 0
        for node in self.nodes:
            inside, outside = self._operands(node)
            ready = [self.phase.get(x.node, 0) + (x.node in self.members) for x in outside]
            self.phase[node] = max([0, *ready, *(self.phase[x.node] for x in inside)])
            if has_effects(node):
                last_effect = self.phase[node] = max(self.phase[node], last_effect)

    def objection(self) -> str | None:
        """Why tiling would be slower, if it would."""
        if self.phases > _MOST_PHASES:
            return f"rows meet, or leave the row-wise ops, {self.phases - 1} times"
        products = [node for node, member in self.members.items() if member.kind is Kind.PRODUCT]
        readers = [
            user for node in self.stored for user in self.users[node.outputs[0]] if user is not None
        ]
        if any(user.op is prim.matmul for user in readers):
            return "some layer's weights are too large for the cache"
        widest = max(int(size) for node in products for size in node.inputs[1].shape)
        if widest > _NARROW and self.rows < 4 * widest:
            return f"there are too few for layers {widest} wide"
        loaded = {
            x for member in self.members.values() for x in member.with_rows if not self._has_rows(x)
        }
        crossing = sum(map(width_of, [*loaded, *(node.outputs[0] for node in self.stored)]))
        if 3 * crossing > sum(
            width_of(node.outputs[0]) for node in self.members if self._has_rows(node.outputs[0])
        ):
            return "most values enter or leave the row-wise ops"
        return None

    def _replay(self, *inputs: Value) -> list[Value]:
        replay = Replay(self.graph, inputs)
        for phase in range(self.phases + 1):
            due = [node for node in self.nodes if self.phase[node] == phase]
            for node in due:
                if node in self.members:
                    continue
                # A sum that a kernel has merged into another one is None.
                if node.op is prim.add and any(x is None for x in replay.operands(node)):
                    replay.values[node.outputs[0]] = add_up(replay.operands(node))
                else:
                    replay.step(node)
            ends = [
                n
                for n in due
                if n in self.stored or (n in self.members and self.members[n].kind in SUMS)
            ]
            if ends:
                self._call_kernel(ends, replay)
        return [replay.values[symbol] for symbol in self.graph.outputs]

    def _call_kernel(self, ends: Sequence[GraphNode], replay: Replay) -> None:
        region, needed = Region(), set(ends)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(x.node for x in self._operands(node)[0])
        for node in self.nodes:
            if node in needed and self._has_rows(node.outputs[0]):
                region.add(node, *self.members[node])
        groups = defaultdict(list)
        for node in ends:
            groups[self._merge_key(node)].append(node)
        types = []
        for first, *rest in groups.values():
            kind, (out,) = self.members[first].kind, first.outputs
            operands = (
                [x for node in (first, *rest) for x in self.members[node].with_rows]
                if kind in SUMS
                else [out]
            )
            region.add_result(kind if kind in SUMS else Kind.STORE, operands)
            types.append(
                Type((1, *operands[0].shape[1:]), out.dtype) if kind is Kind.TOTAL else type_of(out)
            )
        self.kernels.append(TileKernel(region, self.rows, self.dtype))
        results = row_tiles(
            *(replay.values[x] for x, _ in region.inputs),
            kernel=self.kernels[-1],
            types=tuple(types),
        )
        for (first, *rest), result in zip(groups.values(), results, strict=True):
            if self.members[first].kind is Kind.TOTAL:
                axes = [axis for axis in first.attrs["axis"] if result.shape[axis] != 1]
                result = reshaped(
                    prim.reduce_sum(result, axes) if axes else result, first.outputs[0].shape
                )
            replay.values.update(
                {first.outputs[0]: result} | {node.outputs[0]: None for node in rest}
            )

    def _merge_key(self, node: GraphNode) -> Any:
        """Equal for sums over rows that are only ever added together, as a weight's gradient from each stream is."""
        kind, with_rows = self.members[node]
        total = node.outputs[0]
        while (
            kind in SUMS
            and len(self.users[total]) == 1
            and (user := self.users[total][0]) is not None
        ):
            if (
                user.op is not prim.add
                or user in self.members
                or any(x.shape != total.shape for x in user.inputs)
            ):
                break
            total = user.outputs[0]
        return (
            total,
            kind,
            *(x.shape for x in with_rows),
            node.attrs.get("axis") if kind in SUMS else None,
        )
