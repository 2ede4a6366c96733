"""Ops that mark where derivatives start, or stand for them until they are expanded."""

import itertools
from collections.abc import Iterator, Sequence

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.reverse import nodes_under
from framework.core.graph import Graph
from framework.core.node import Node
from framework.core.replay import Replay, Visitor
from framework.core.symbol import GraphNode, Symbol
from prim.axis_maps import broadcast_axes
from prim.dtypes import is_inexact
from prim.families import Elementwise, Primitive
from prim.families.elementwise import INEXACT
from prim.value import Value

variable = Elementwise(
    "variable",
    doc="The operand, as the gradient target of that number. No rewrite looks through it.",
    kernel=lambda x, *, number: x,
    partials=[1],
    accepts=INEXACT,
)

curve = Primitive(
    "curve",
    doc="The first operand, moving along a curve. The others are its derivatives, by `orders`.",
    kernel=lambda x, *_, **__: x,
    infer=lambda x, *_, **__: x,
    axis_map=lambda *types, **_: broadcast_axes([x.shape for x in types]),
    vjp=lambda g, _out, _x, *given, **_: (g, *[None] * len(given)),
    jvp=lambda tangents, *_, **__: tangents[0],
)

pending = Elementwise(
    "pending",
    doc="The derivative of the operand along the `directions`.",
    kernel=lambda x, *, directions: NotImplemented,
    partials=[None],
    accepts=INEXACT,
)


def before_reshapes(x: Symbol) -> Symbol:
    """Go back over the reshapes that gave `x`."""
    while x.node.op is prim.reshape:
        (x,) = x.node.inputs
    return x


def unused_numbers(graph: Graph) -> Iterator[int]:
    """Count on from the numbers that the markers of `graph` have."""
    used = [node.attrs["number"] for node in graph.nodes if node.op in (variable, curve)]
    return itertools.count(max(used, default=-1) + 1)


def variable_numbers(graph: Graph) -> set[int]:
    return {node.attrs["number"] for node in graph.nodes if node.op is variable}


def feeding_derivatives(graph: Graph) -> set[Node]:
    """Find the nodes that some `pending` derivative passes through, or starts from."""
    bases = [node.inputs[0].source for node in graph.nodes if node.op is pending]
    return set(nodes_under(bases, (), oldest=0))


def replay_with_variables(
    graph: Graph, inputs: Sequence[Value], unused: Iterator[int], visit: Visitor | None = None
) -> list[Value]:
    """Replay `graph`, passing each gradient's targets and blocked values through a `variable`.

    Their numbers are taken from `unused`.
    """
    numbers: dict[Symbol, int] = {}
    for node in graph.nodes:
        if node.op is gradient:
            request = GradientRequest.of(node.inputs, node.attrs)
            for symbol in (*request.targets, *request.blocked):
                if is_inexact(symbol.dtype) and symbol not in numbers:
                    numbers[symbol] = next(unused)

    def marked(symbols: Sequence[Symbol], values: Sequence[Value]) -> list[Value]:
        return [
            variable(value, number=numbers[symbol]) if symbol in numbers else value
            for symbol, value in zip(symbols, values, strict=True)
        ]

    def mark_results(node: GraphNode, replay: Replay) -> list[Value]:
        return marked(node.outputs, (visit and visit(node, replay)) or replay.apply(node))

    return Replay(graph, marked(graph.inputs, inputs)).run(mark_results)
