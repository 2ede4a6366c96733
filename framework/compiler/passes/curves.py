"""Expands the `derivative` nodes that `jvp`, `jet` and `laplacian` leave.

Each body is inlined behind `curve` markers, with `pending` nodes for its results. A derivative of
such a result only lengthens a multi-index, and sums collapse, just as with nested gradients.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from framework.calculus.derivative_op import derivative
from framework.calculus.jets import Seed
from framework.calculus.operators import Operator, single
from framework.compiler.conditions import Rewritten
from framework.compiler.decisions import Decision
from framework.compiler.passes.expansion import Expander
from framework.compiler.passes.graph_taylor import DeferringTaylor
from framework.compiler.passes.markers import curve
from framework.compiler.passes.reasons import TransformReason
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up
from prim.value import Value


class Inliner:
    """A visitor that inlines each `derivative` node into the graph `into`."""

    def __init__(self, into: Graph) -> None:
        self.decisions: list[Decision] = []
        self._into = into
        self._taylor = DeferringTaylor(into, curve)
        self._numbers = itertools.count()
        # The numbers of the curves that are straight lines, and move only one value.
        self._lines: set[int] = set()

    def __call__(self, node: GraphNode, replay: Replay) -> list[Value] | None:
        if node.op is not derivative:
            return None
        attrs = replay.attrs(node)
        body = attrs["body"]
        operators = attrs["operators"]
        order = max(len(term.directions) for operator in operators for term in operator)
        decision = TransformReason.TAYLOR.about(node, transform=attrs["transform"], order=order)
        self.decisions.append(decision)
        operands = [self._into.own(x) for x in replay.operands(node)]
        inputs = operands[: len(body.inputs)]
        seeds = dict(zip(attrs["seeds"], operands[len(inputs) :], strict=True))
        numbers = self._mark(inputs, seeds)
        results = Replay(body, inputs).run(self)
        self._into.line = node.line
        return [self._apply(operator, y, numbers) for operator in operators for y in results]

    def _mark(self, inputs: list[Symbol], seeds: dict[Seed, Symbol]) -> dict[int, int]:
        """Pass the inputs through their curves' markers, and give each curve's number."""
        curves: dict[int, dict[int, dict[int, Symbol]]] = defaultdict(lambda: defaultdict(dict))
        for seed, tangent in seeds.items():
            curves[seed.curve][seed.argument][seed.order] = tangent
        numbers: dict[int, int] = {}
        for name, moved in curves.items():
            is_line = [list(by_order) for by_order in moved.values()] == [[1]]
            if is_line:
                ((k, by_order),) = moved.items()
                others = [*inputs[:k], *inputs[k + 1 :], *seeds.values()]
                number = self._enclosing_line(inputs[k], by_order[1], others)
                if number is not None:
                    numbers[name] = number
                    continue
            number = numbers[name] = next(self._numbers)
            if is_line:
                self._lines.add(number)
            for k, by_order in moved.items():
                orders = tuple(by_order)
                inputs[k] = curve(inputs[k], *by_order.values(), number=number, orders=orders)
        return numbers

    def _enclosing_line(self, x: Symbol, tangent: Symbol, others: Sequence[Symbol]) -> int | None:
        """Find a line along which `x` already moves by `tangent`, and the `others` stay still.

        A derivative along the new line is then one along that, so the two can share their streams.
        """
        moving = set[int]().union(*map(self._taylor.variables_of, others))
        while x.node.op is curve:
            start, *given = x.node.inputs
            number = x.node.attrs["number"]
            if number in self._lines and number not in moving and given[0] is tangent:
                return number
            moving.update(*map(self._taylor.variables_of, given))
            x = start
        return None

    def _apply(self, operator: Operator, y: Value, numbers: dict[int, int]) -> Value:
        terms = []
        for term in operator:
            # A curve that moves none of the body's inputs has no marker, so this gives zero.
            directions = [(numbers.get(name, -1), 0) for _, name in term.directions]
            terms.append(self._taylor.dense_derivative(y, single(directions)))
        return add_up(terms)


def expand_curves(graph: Graph, expander: Expander) -> Rewritten:
    """Expand the pending derivatives of a graph that an `Inliner` built, and drop its markers."""
    expanded = expander.expand(graph, expander.find_sums(graph), curve)

    def drop_marker(node: GraphNode, replay: Replay) -> list[Any] | None:
        return [replay.values[node.inputs[0]]] if node.op is curve else None

    # Separate calls on the same points then share their forward pass, and so their backward pass.
    return expanded._replace(graph=map_nodes(expanded.graph, drop_marker, expander.new_graph()))
