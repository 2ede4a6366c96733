"""Takes the products that share a matrix, as a layer's Taylor streams do, as one taller product.

On a GPU a launch costs more than a small product does. So the graph is also put in the order of
its layers, in which all the elementwise work between two products can fuse.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import prim
from framework.compiler.conditions import Rewritten
from framework.compiler.decisions import Decision, Reason
from framework.compiler.effects import is_ordered
from framework.core.graph import Graph, use_counts
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.families import Reduction
from prim.layout import matrix_transpose
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class Stacked(Reason):
    """Which products run as one."""

    ROWS = "{op}: {count} products with the same matrix are one product"
    SUM = "{op}: a sum of {count} products is one product"


def stack_products(graph: Graph) -> Rewritten:
    """Stack the products of each layer, unless some node must keep its place."""
    if any(map(is_ordered, graph.nodes)):
        return Rewritten(graph)
    phases = _phases(graph)
    stacker = _Stacker(graph, phases)
    if not stacker.groups:
        return Rewritten(graph)
    by_layer = Graph()
    by_layer.inputs = graph.inputs
    by_layer.outputs = graph.outputs
    by_layer.nodes = sorted(graph.nodes, key=phases.__getitem__)
    by_layer.notes = graph.notes
    return Rewritten(map_nodes(by_layer, stacker, _Verbatim()), stacker.decisions)


class _Verbatim(Graph):
    """Takes nodes as they are, so that an optimizer's update stays whole under any switch."""

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return self.append(op, list(map(self.own, operands)), attrs)


def _is_product(node: GraphNode) -> bool:
    """Tell whether a node multiplies a matrix by another or a column. Thinner products fuse."""
    if node.op is not prim.matmul or any(x.ndim != 2 for x in node.inputs):
        return False
    return all(size > 1 for size in node.inputs[0].shape)


def _phases(graph: Graph) -> dict[GraphNode, int]:
    """Give each product an odd phase, as early as can be, and the nodes between them even ones.

    What leads to a product comes as late as it can, so that it need not be kept. The rest comes as
    early as it can, while its operands are still in registers.
    """
    phases: dict[GraphNode, int] = {}
    for node in graph.nodes:
        ready = max((_ready(x.node, phases) for x in node.inputs), default=0)
        phases[node] = ready + _is_product(node)
    due: dict[GraphNode, int] = {}
    for node in reversed(graph.nodes):
        if _is_product(node) or node in due:
            phases[node] = phases[node] if _is_product(node) else due[node]
            latest = phases[node] - _is_product(node)
            due.update({x.node: min(due.get(x.node, latest), latest) for x in node.inputs})
    for node in graph.nodes:
        if not _is_product(node) and node not in due:
            # To read a total ends the loop that sums it, so that waits for the layer's products.
            waits = [
                _ready(x.node, phases) + 2 * isinstance(x.node.op, Reduction) for x in node.inputs
            ]
            phases[node] = max(waits, default=0)
    return phases


def _ready(node: GraphNode, phases: dict[GraphNode, int]) -> int:
    """Return the first even phase in which a node's results can be read."""
    phase = phases.get(node, 0)
    return phase + phase % 2


def _transposed(x: Symbol) -> Symbol | None:
    is_transpose = x.node.op is prim.transpose and x.node.attrs["perm"] == (1, 0)
    return x.node.inputs[0] if is_transpose else None


def _rows(product: GraphNode) -> Symbol:
    """Return the left operand of a product, or what that is the transpose of."""
    source = _transposed(product.inputs[0])
    return product.inputs[0] if source is None else source


class _Stacker:
    """A visitor. It gives None for a term that has become part of an earlier term of its sum."""

    def __init__(self, graph: Graph, phases: dict[GraphNode, int]) -> None:
        self.decisions: list[Decision] = []
        uses = use_counts(graph)
        sums = {x: node for node in graph.nodes if node.op is prim.add for x in node.inputs}

        def whole_sum(x: Symbol) -> Symbol:
            while uses[x] == 1 and x in sums and sums[x].outputs[0].shape == x.shape:
                (x,) = sums[x].outputs
            return x

        by_key: defaultdict[Hashable, list[GraphNode]] = defaultdict(list)
        for node in filter(_is_product, graph.nodes):
            left, right = node.inputs
            shared = right if _transposed(left) is None else whole_sum(node.outputs[0])
            by_key[_transposed(left) is None, phases[node], left.shape, shared].append(node)
        self.groups = {node: group for group in by_key.values() if len(group) > 1 for node in group}
        # Stacks of the same values are one stack, if they are in the same order. So a cotangent
        # takes the rank of the value that it meets in a weight's gradient.
        self._ranks = {x: k for k, node in enumerate(graph.nodes) for x in node.outputs}
        self._ranks |= {x: ~k for k, x in enumerate(graph.inputs)}
        for node in self.groups:
            if (rows := _transposed(node.inputs[0])) is not None:
                self._ranks[node.inputs[1]] = self._ranks[rows]
        self._stacks: dict[tuple[Symbol, ...], Value] = {}
        self._results: dict[GraphNode, Value | None] = {}

    def __call__(self, node: GraphNode, replay: Replay) -> Sequence[Value | None] | None:
        if node in self.groups:
            if node not in self._results:
                self._stack(self.groups[node], replay)
            return [self._results[node]]
        terms = replay.operands(node)
        if node.op is prim.add and any(term is None for term in terms):
            return [terms[1] if terms[0] is None else terms[0]]
        return None

    def _stack(self, group: list[GraphNode], replay: Replay) -> None:
        def stacked(values: Sequence[Symbol]) -> Value:
            key = tuple(values)
            if key not in self._stacks:
                self._stacks[key] = prim.concat(*(replay.values[x] for x in values), axis=0)
            return self._stacks[key]

        lefts = {node: _rows(node) for node in group}
        group = sorted(group, key=lambda node: self._ranks[lefts[node]])
        first = group[0]
        rows = stacked([lefts[node] for node in group])
        if lefts[first] is first.inputs[0]:
            product = rows @ replay.values[first.inputs[1]]
            size = first.outputs[0].shape[0]
            part = partial(prim.slice_axis, product, axis=0, size=size, step=1)
            self._results |= {node: part(start=k * size) for k, node in enumerate(group)}
            self.decisions.append(Stacked.ROWS.about(first, count=len(group)))
        else:
            self._results |= dict.fromkeys(group)
            self._results[first] = matrix_transpose(rows) @ stacked([x.inputs[1] for x in group])
            self.decisions.append(Stacked.SUM.about(first, count=len(group)))
