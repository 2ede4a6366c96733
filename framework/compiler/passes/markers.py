"""Ops that mark where derivatives start, or stand for them until they are expanded."""

from collections.abc import Sequence

from framework.calculus.gradient_op import GradientRequest, gradient
from framework.core.graph import Graph
from framework.core.replay import Replay, Visitor
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_inexact
from prim.families import Elementwise, Primitive
from prim.value import Value

variable = Elementwise(
    "variable",
    doc="The operand, as the gradient target of that number. No rewrite looks through it.",
    kernel=lambda x, *, number: x,
    partials=[1],
)

curve = Primitive(
    "curve",
    doc="The first operand, moving along a curve. The others are its derivatives, by `orders`.",
    kernel=lambda x, *_, **__: x,
    infer=lambda x, *_, **__: x,
    jvp=lambda tangents, *_, **__: tangents[0],
)

pending = Elementwise(
    "pending",
    doc="The derivative of the operand along the `directions`.",
    kernel=lambda x, *, directions: NotImplemented,
    partials=[None],
)


def replay_with_variables(
    graph: Graph, inputs: Sequence[Value], visit: Visitor | None = None
) -> list[Value]:
    """Replay `graph`, passing each gradient's targets and blocked values through a `variable`."""
    numbers: dict[Symbol, int] = {}
    for node in graph.nodes:
        if node.op is gradient:
            request = GradientRequest.of(node.inputs, node.attrs)
            for symbol in (*request.targets, *request.blocked):
                if is_inexact(symbol.dtype):
                    numbers.setdefault(symbol, len(numbers))

    def marked(symbols: Sequence[Symbol], values: Sequence[Value]) -> list[Value]:
        return [
            variable(value, number=numbers[symbol]) if symbol in numbers else value
            for symbol, value in zip(symbols, values, strict=True)
        ]

    def mark_results(node: GraphNode, replay: Replay) -> list[Value]:
        return marked(node.outputs, (visit and visit(node, replay)) or replay.apply(node))

    return Replay(graph, marked(graph.inputs, inputs)).run(mark_results)
