"""Expands `pending` derivatives into Taylor streams."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.operators import Operator, single
from framework.compiler.conditions import (
    Precautions,
    Rewritten,
    Risk,
    all_hold,
    is_moderate,
)
from framework.compiler.decisions import Decision
from framework.compiler.passes.collapse import (
    Summand,
    Sums,
    carried_streams,
    collapse_sums,
    laid_out,
    moved_coefficients,
    streams_read,
)
from framework.compiler.passes.graph_taylor import GraphTaylor
from framework.compiler.passes.markers import (
    feeding_derivatives,
    pending,
    variable_numbers,
)
from framework.compiler.passes.reasons import StreamReason
from framework.compiler.passes.units import is_in_range, rescaled_values
from framework.core.graph import Graph
from framework.core.node import Node
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, broadcast
from prim.shapes import Shape, type_of
from prim.value import Value


class Expander(NamedTuple):
    """How to expand: into which kind of graph, whether sums collapse, and with what precautions."""

    new_graph: Callable[[], Graph]
    collapse: bool
    taken: Precautions

    def find_sums(self, graph: Graph) -> Sums:
        return collapse_sums(graph) if self.collapse else {}

    def expand(self, graph: Graph, sums: Sums) -> Rewritten:
        """Replace each `pending` node by its stream, and each of the `sums` by its summands."""
        coefficients = moved_coefficients(sums)
        decisions = []
        if coefficients and self.taken.coefficients_stay:
            sums = collapse_sums(graph, move_coefficients=False)
            decisions.append(StreamReason.COEFFICIENTS_STAY.about())
        units = self.taken.units
        if units:
            steps = ", ".join(f"{2.0**exponent:.2g}" for _, exponent in units)
            decisions.append(StreamReason.IN_UNITS.about(steps=steps))
        taylor = GraphTaylor(self.new_graph(), units)
        risks: list[Risk] = []
        checks_streams = Risk.STREAM not in self.taken.avoided

        def body(*inputs: Value) -> list[Value]:
            expansion = _Expansion(Replay(graph, inputs), sums, taylor, feeding_derivatives(graph))
            results = expansion.replay.run(expansion.visit)
            values = expansion.replay.values
            conditions = {
                Risk.COEFFICIENT: [is_moderate(values[x], count) for x, count in coefficients],
                Risk.STREAM: list(expansion.streams_in_range()) if checks_streams else [],
            }
            risks.extend(risk for risk, found in conditions.items() if found)
            return [*results, *(all_hold(conditions[risk]) for risk in risks)]

        expanded = rebuild(body, map(type_of, graph.inputs), taylor.graph)
        return Rewritten(expanded, [*_describe(carried_streams(graph, sums)), *decisions], risks)


class _Expansion(NamedTuple):
    replay: Replay
    sums: Sums
    taylor: GraphTaylor
    differentiated: set[Node]

    def visit(self, node: GraphNode, replay: Replay) -> list[Value] | None:
        if node.op is gradient and node in self.differentiated:
            return GradientRequest.of(replay.operands(node), node.attrs).in_reverse()
        # What a collapsed sum no longer uses is still expanded here, and dropped as dead code.
        if node.op is pending:
            return [self._dense_stream(node.inputs[0], single(node.attrs["directions"]))]
        if len(node.outputs) == 1 and (out := node.outputs[0]) in self.sums:
            terms = [self._summand(summand, out.shape) for summand in self.sums[out]]
            return [broadcast(add_up(terms), out.shape)]
        return None

    def streams_in_range(self) -> Iterator[Value]:
        """Yield a condition for each stream that could leave the range before its result does."""
        graph = self.replay.graph
        rescaled = rescaled_values(graph)
        # The tangents of a curve are the caller's, and eager mode carries the same streams.
        variables = variable_numbers(graph)
        for base, operator in streams_read(graph, self.sums):
            higher = [term.directions for term in operator if len(term.directions) > 1]
            if base in rescaled and any(x in variables for term in higher for x, _ in term):
                value = self.replay.values[base]
                stream = self.taylor.derivative(value, self._restated(operator, value))
                if stream is not None:
                    yield is_in_range(stream, value)

    def _summand(self, summand: Summand, shape: Shape) -> Value:
        value = self.replay.values[summand.value]
        if summand.operator:
            value = self._dense_stream(summand.value, summand.operator)
        value = laid_out(value, shape)
        if summand.factors:
            value = value * math.prod(self._factors(summand.factors, shape))
        return _times_number(value, summand.weight)

    def _dense_stream(self, base: Symbol, operator: Operator) -> Value:
        value = self.replay.values[base]
        return self.taylor.dense_derivative(value, self._restated(operator, value))

    def _restated(self, operator: Operator, value: Value) -> Operator:
        """Give an operator the new graph's factors, with one number for each row of `value`."""
        rows = value.shape[:1]
        return tuple(term._replace(factors=self._factors(term.factors, rows)) for term in operator)

    def _factors(self, symbols: Sequence[Any], shape: Shape) -> tuple[Value, ...]:
        return tuple(laid_out(self.replay.values[x], shape) for x in symbols)


def _describe(carried: set[Operator]) -> list[Decision]:
    """Say how many streams are carried, and how many derivatives collapsed into some of them."""
    decisions = [StreamReason.CARRIED.about(streams=len(carried))] if carried else []
    if sizes := [len(operator) for operator in carried if len(operator) > 1]:
        decisions.append(StreamReason.COLLAPSED.about(derivatives=sum(sizes), streams=len(sizes)))
    return decisions


def _times_number(value: Value, number: float) -> Value:
    """Multiply by a number that the dtype may not hold, in stages that lead to the product."""
    stage = 2.0 ** (np.finfo(value.dtype).maxexp // 2)
    while not 1 / stage <= abs(number) <= stage:
        factor = stage if abs(number) > 1 else 1 / stage
        value = value * factor
        number /= factor
    return value * number
