"""Taylor mode over a graph as it is recorded. The graph must merge equal nodes."""

from typing import Any

import numpy as np

import prim
from framework.calculus.gradient_op import gradient
from framework.calculus.operators import Direction, Operator, single
from framework.calculus.streams import Stream, masked, total
from framework.calculus.taylor import NO_VARIABLES, Derivation, Taylor, weighted
from framework.compiler.conditions import Units
from framework.compiler.passes.markers import curve, pending, variable
from framework.core.graph import Graph
from framework.core.levels import new_level
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_inexact
from prim.layout import broadcast, zeros_like
from prim.value import Value

# A `variable` moves along one column of its flattened rows, or along all of them at once.
EVERY_COLUMN = -1


class GraphTaylor(Taylor):
    """Differentiates the symbols of `graph` along its `variable` and `curve` markers."""

    def __init__(self, graph: Graph, units: Units = ()) -> None:
        super().__init__(new_level())
        self.graph = graph
        self._units = dict(units)
        self._variables: dict[Symbol, frozenset[int]] = {}
        self._scanned = 0

    def step(self, direction: Direction) -> float:
        """Return how far a `variable` moves along a direction. Streams are not divided by that."""
        return 2.0 ** self._units.get(direction, 0)

    def derivative(self, value: Value, operator: Operator) -> Value | None:
        """Record the operator applied to `value`. None stands for zero."""
        line = self.graph.line
        stream = self.stream(value, operator)
        self.graph.line = line
        return None if stream is None else stream.value

    def dense_derivative(self, value: Value, operator: Operator) -> Value:
        """Record the operator applied to `value`, even if that is zero."""
        result = self.derivative(value, operator)
        return zeros_like(value) if result is None else result

    def variables_of(self, value: Any) -> frozenset[int]:
        if not isinstance(value, Symbol):
            return super().variables_of(value)
        for node in self.graph.nodes[self._scanned :]:
            self.scan(node)
        self._scanned = len(self.graph.nodes)
        return self._variables.get(value, NO_VARIABLES)

    def scan(self, node: GraphNode) -> None:
        """Note what the results of a new node depend on."""
        reached = {node.attrs["number"]} if node.op in (variable, curve) else set()
        for x, source in zip(node.inputs, node.sources, strict=True):
            if source is not None:
                reached.update(self._variables.get(x, NO_VARIABLES))
        if reached:
            floating = [out for out in node.outputs if is_inexact(out.dtype)]
            self._variables.update(dict.fromkeys(floating, frozenset(reached)))

    def producer(self, value: Any) -> Any:
        return value.node if isinstance(value, Symbol) else super().producer(value)

    def resume(self, value: Any) -> None:
        # A stream is attributed to the line of the op that it passes through.
        if isinstance(value, Symbol) and value.node.line:
            self.graph.line = value.node.line

    def derive(self, value: Any, operator: Operator) -> Derivation:
        if not isinstance(value, Symbol) or value.node.op not in (variable, curve):
            return (yield from super().derive(value, operator))
        # Its own direction picks one of the marker's derivatives. The others differentiate that.
        node = value.node
        start, *given = node.inputs
        by_order = dict(zip(node.attrs.get("orders", ()), given, strict=True))
        passing = []
        streams = []
        for term in operator:
            others = [x for x in term.directions if x[0] != node.attrs["number"]]
            order = len(term.directions) - len(others)
            if not order:
                passing.append(term)
            elif order in by_order:
                streams.append(weighted((yield by_order[order], single(others)), term, start.ndim))
            elif node.op is variable and len(term.directions) == 1:
                streams.append(weighted(self._seed(value, *term.directions), term, start.ndim))
        if passing:
            streams.append((yield start, tuple(passing)))
        stream = total(streams)
        return stream and stream._replace(value=broadcast(stream.value, value.shape))

    def _seed(self, target: Symbol, direction: Direction) -> Stream | None:
        """Give a variable's derivative along one of its own columns."""
        _, column = direction
        if column == EVERY_COLUMN:
            return Stream(broadcast(np.asarray(self.step(direction), target.dtype), target.shape))
        row = np.zeros((1, *map(int, target.shape[1:])), target.dtype)
        row.flat[column] = self.step(direction)
        return masked(prim.broadcast_to(row, shape=target.shape), row != 0)


class DeferringTaylor(GraphTaylor):
    """Differentiates through expressions of `pending` derivatives, and leaves all else pending."""

    def __init__(self, graph: Graph, units: Units = ()) -> None:
        super().__init__(graph, units)
        self._over_pending: set[GraphNode] = set()

    def scan(self, node: GraphNode) -> None:
        super().scan(node)
        sources = (source[0] for source in node.sources if source)
        if node.op is pending or not self._over_pending.isdisjoint(sources):
            self._over_pending.add(node)

    def derive(self, value: Any, operator: Operator) -> Derivation:
        node = value.node if isinstance(value, Symbol) else None
        (term,) = operator
        if node is not None and node.op is pending:
            directions = tuple(sorted(node.attrs["directions"] + term.directions))
            return Stream(pending(node.inputs[0], directions=directions))
        # A gradient that stays in reverse mode can be differentiated only once it is expanded.
        is_opened = node is None or (node in self._over_pending and node.op is not gradient)
        if is_opened or value.node.op in (variable, curve, prim.reshape):
            return (yield from super().derive(value, operator))
        return Stream(pending(value, directions=term.directions))
