"""Keeps Taylor streams in range when the inputs are in physical units.

If a function changes over a length L, the stream of order k is L ** -k times its value all through
the network, which float32 may not hold although it holds the derivative that is asked for. Along a
step of about L, each stream is instead as large as its value, and each gradient divides by the step
once, where eager mode does. A step is a power of two, so it changes no digit.

Compiled code only checks that its streams are moderate. If not, a survey finds the lengths.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

import prim
from framework.calculus.gradient_op import gradient
from framework.calculus.operators import Direction, single
from framework.compiler.conditions import Units, all_hold, is_within, magnitude, moderate_limit
from framework.compiler.effects import after_effects
from framework.compiler.passes.graph_taylor import GraphTaylor
from framework.compiler.passes.markers import curve, pending, variable, variable_numbers
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType
from prim.families import BilinearOp, Elementwise
from prim.primitives.complex_numbers import modulus
from prim.shapes import type_of
from prim.value import Value


def rescaled_values(graph: Graph) -> set[Symbol]:
    """Find the values with a product between them and a variable.

    Any other stream is about as large as the derivative that it ends in. One that passes through a
    reverse gradient is what eager mode carries too.
    """
    varying: set[Symbol] = set()
    rescaled: set[Symbol] = set()
    for node in graph.nodes:
        if node.op is variable or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            is_product = node.op in (prim.multiply, prim.divide) or isinstance(node.op, BilinearOp)
            if is_product or not rescaled.isdisjoint(node.inputs):
                rescaled.update(node.outputs)
    return rescaled - _after_gradients(graph)


def _after_gradients(graph: Graph) -> set[Symbol]:
    after: set[Symbol] = set()
    for node in graph.nodes:
        if node.op is gradient or any(x in after for x in compress(node.inputs, node.sources)):
            after.update(node.outputs)
    return after


def is_in_range(stream: Value, value: Value) -> Value:
    """Tell whether a stream is moderate beside its value. One that is all zeros may have sunk."""
    return is_within(magnitude(stream) / magnitude(value), moderate_limit(value.dtype))


class Rates(NamedTuple):
    """How fast the operands of nonlinear ops change along a direction, as binary exponents."""

    slowest: float
    fastest: float


class Survey(NamedTuple):
    """Says how to read the results of a graph from `survey_graph`.

    Attributes:
        directions: The direction of each rate, in the order of the results.
        leeway: For each direction, the binary exponent up to which a rate gives moderate streams.
        widest: The largest binary exponent that a step may have.
    """

    directions: Sequence[Direction]
    leeway: Mapping[Direction, float]
    widest: int

    def rates(self, readings: Sequence[np.ndarray]) -> dict[Direction, Rates]:
        """Sum up the readings. A direction along which nothing changes is left out."""
        exponents = defaultdict(list)
        for direction, rate in zip(self.directions, map(float, readings), strict=True):
            if 0 < rate < math.inf:
                exponents[direction].append(math.log2(rate))
        return {direction: Rates(min(found), max(found)) for direction, found in exponents.items()}

    def units_for(self, rates: Mapping[Direction, Rates], units: Units) -> Units:
        """Choose the steps. One that is nearly right stays, so that drift compiles nothing."""
        steps = dict(units)
        for direction, (_, fastest) in rates.items():
            if abs(fastest + steps.get(direction, 0)) > self.leeway[direction] / 2:
                is_plain = abs(fastest) <= self.leeway[direction] / 2
                step = max(-self.widest, min(-round(fastest), self.widest))
                steps[direction] = 0 if is_plain else step
        return tuple(sorted((direction, step) for direction, step in steps.items() if step))

    def is_too_wide(self, rates: Mapping[Direction, Rates]) -> bool:
        """Tell whether some direction has lengths so far apart that no step suits them all."""
        return any(
            fastest - slowest > 2 * self.leeway[direction]
            for direction, (slowest, fastest) in rates.items()
        )


def survey_graph(graph: Graph, into: Graph) -> tuple[Graph, Survey]:
    """Make a graph that measures the rates of change behind the `pending` nodes of `graph`.

    Its last result says whether all the values that those differentiate are finite.
    """
    left_out = after_effects(graph) | _after_gradients(graph)
    derivatives = [
        node for node in graph.nodes if node.op is pending and node.inputs[0] not in left_out
    ]
    bases = list(dict.fromkeys(node.inputs[0] for node in derivatives))
    narrowest = min((base.dtype for base in bases), key=lambda dtype: dtype.itemsize)
    leeway = _leeway(derivatives, variable_numbers(graph), narrowest)
    forward_pass = prune(graph, bases, keep_effects=False)
    taylor = GraphTaylor(into)
    directions = []

    def measure(*inputs: Value) -> list[Value]:
        values = Replay(forward_pass, inputs).run()
        is_finite = all_hold([magnitude(value) < math.inf for value in values])
        rates = []
        for operand in dict.fromkeys(_curved_operands(list(into.nodes), taylor)):
            # An operand of sin counts from 1, and one of a power from its own size.
            size = prim.maximum(_finite_magnitude(operand), 1)
            for direction in leeway:
                if (change := taylor.derivative(operand, single([direction]))) is not None:
                    directions.append(direction)
                    rates.append(_finite_magnitude(change) / size)
        return [*rates, is_finite]

    surveying = rebuild(measure, map(type_of, graph.inputs), into)
    return surveying, Survey(directions, leeway, -np.finfo(narrowest).minexp)


def _leeway(
    derivatives: Iterable[GraphNode], variables: set[int], dtype: DType
) -> dict[Direction, float]:
    orders: dict[Direction, int] = defaultdict(int)
    for node in derivatives:
        for direction in node.attrs["directions"]:
            orders[direction] = max(orders[direction], len(node.attrs["directions"]))
    bits = math.log2(moderate_limit(dtype))
    return {
        direction: bits / order for direction, order in orders.items() if direction[0] in variables
    }


def _curved_operands(nodes: Iterable[GraphNode], taylor: GraphTaylor) -> Iterator[Symbol]:
    """Yield the varying operands of the nodes that make higher derivatives out of first ones."""
    for node in nodes:
        op = node.op
        assert op is not None
        if op.linear or not any(map(taylor.variables_of, node.outputs)):
            continue
        varying = {k for k, x in enumerate(node.inputs) if taylor.variables_of(x)}
        if op in (variable, curve):
            is_affine = True
        elif isinstance(op, Elementwise):
            is_affine = any(map(varying.issubset, op.linear_in))
        else:
            is_affine = isinstance(op, BilinearOp) and len(varying) == 1
        if not is_affine:
            yield from (node.inputs[k] for k in sorted(varying))


def _finite_magnitude(x: Value) -> Value:
    return magnitude(prim.select(modulus(x) < math.inf, x, 0))
