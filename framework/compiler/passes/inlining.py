"""Inlines the nodes that the transforms of `fw.func` leave.

A `pullback` becomes its function, behind `variable` markers, and a `gradient` node. A `derivative`
becomes its function, behind `curve` markers, and `pending` nodes for its results. From there on it
makes no difference how a derivative was written. A `mapped_derivative` stays whole, for the pass
in `quadratic_forms`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import prim
from framework.calculus.derivative_op import derivative
from framework.calculus.gradient_op import GradientRequest
from framework.calculus.jets import Seed
from framework.calculus.mapped_derivative_op import mapped_derivative
from framework.calculus.operators import Operator
from framework.calculus.pullback_op import pullback
from framework.compiler.decisions import Decision
from framework.compiler.passes.markers import curve, pending, variable
from framework.compiler.passes.reasons import TransformReason
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.symbol import GraphNode
from prim.dtypes import is_inexact
from prim.layout import add_up, zeros_like
from prim.value import Value


class Inliner:
    """A visitor that inlines into the graph `into`. Each call's markers take new `numbers`."""

    def __init__(self, into: Graph, numbers: Iterator[int]) -> None:
        self.decisions: list[Decision] = []
        self.has_inlined = False
        self.has_batches = False
        self._into = into
        self._numbers = numbers

    def __call__(self, node: GraphNode, replay: Replay) -> Sequence[Value] | None:
        if node.op is mapped_derivative:
            self.has_batches = True
            operands = list(map(self._into.own, _operands(node, replay)))
            return self._into.append(node.op, operands, replay.attrs(node))
        if node.op is not derivative and node.op is not pullback:
            return None
        self.has_inlined = True
        inline = self._derivative if node.op is derivative else self._pullback
        return inline(node, replay)

    def _pullback(self, node: GraphNode, replay: Replay) -> Sequence[Value]:
        attrs = replay.attrs(node)
        body = attrs["body"]
        operands = _operands(node, replay)
        inputs = operands[: len(body.inputs)]
        for k in attrs["targets"]:
            inputs[k] = variable(inputs[k], number=next(self._numbers))
        outputs = list(map(self._into.own, Replay(body, inputs).run(self)))
        self._into.line = node.line
        seeds = operands[len(inputs) :]
        targets = [inputs[k] for k in attrs["targets"]]
        return GradientRequest(outputs, seeds, targets, stacked=attrs["stacked"]).defer()

    def _derivative(self, node: GraphNode, replay: Replay) -> Sequence[Value]:
        attrs = replay.attrs(node)
        body = attrs["body"]
        operators = attrs["operators"]
        order = max(len(term.directions) for operator in operators for term in operator)
        decision = TransformReason.TAYLOR.about(node, transform=attrs["transform"], order=order)
        self.decisions.append(decision)
        operands = _operands(node, replay)
        inputs = operands[: len(body.inputs)]
        seeds = dict(zip(attrs["seeds"], operands[len(inputs) :], strict=True))
        numbers = self._mark(inputs, seeds)
        results = Replay(body, inputs).run(self)
        self._into.line = node.line
        return [_apply(operator, y, numbers) for operator in operators for y in results]

    def _mark(self, inputs: list[Value], seeds: dict[Seed, Value]) -> dict[int, int]:
        """Pass the inputs through their curves' markers, and give each curve's number."""
        curves: dict[int, dict[int, dict[int, Value]]] = defaultdict(lambda: defaultdict(dict))
        for seed, tangent in seeds.items():
            curves[seed.curve][seed.argument][seed.order] = tangent
        numbers = {name: next(self._numbers) for name in curves}
        for name, moved in curves.items():
            for k, by_order in moved.items():
                given = by_order.values()
                inputs[k] = curve(inputs[k], *given, number=numbers[name], orders=tuple(by_order))
        return numbers


def _operands(node: GraphNode, replay: Replay) -> list[Any]:
    """Undo the cuts that only told the tape what is read, so that all calls see the same values."""
    operands: list[Any] = replay.operands(node)
    for k in node.attrs.get("unread", ()):
        if operands[k].node.op is prim.stop_gradient:
            (operands[k],) = operands[k].node.inputs
    return operands


def _apply(operator: Operator, y: Value, numbers: dict[int, int]) -> Value:
    terms = []
    for term in operator:
        # A curve that moves none of the body's inputs has no marker.
        if is_inexact(y.dtype) and all(name in numbers for _, name in term.directions):
            directions = tuple(sorted((numbers[name], 0) for _, name in term.directions))
            terms.append(pending(y, directions=directions))
    return add_up(terms) if terms else zeros_like(y)
