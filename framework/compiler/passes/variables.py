"""Marks the values that gradients are taken with respect to, so that rewrites cannot merge them away."""

from collections.abc import Sequence

from framework.calculus.gradient_op import GradientRequest, gradient
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.symbol import Symbol
from prim.families import Elementwise
from prim.value import Value

# The operand, as the variable of that number. No rewrite looks through it.
variable = Elementwise("variable", doc="", kernel=lambda x, *, number: x, partials=[1])


def replay_with_variables(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Replay `graph`, passing each gradient's targets and blocked values through a `variable` node."""
    requests = [
        GradientRequest.of(node.inputs, node.attrs) for node in graph.nodes if node.op is gradient
    ]
    marked = dict.fromkeys(x for request in requests for x in (*request.targets, *request.blocked))
    numbers = {symbol: number for number, symbol in enumerate(marked)}
    replay = Replay(graph, inputs)

    def mark(symbols: Sequence[Symbol]) -> None:
        for symbol in symbols:
            if symbol in numbers and symbol.dtype.kind == "f":
                replay.values[symbol] = variable(replay.values[symbol], number=numbers[symbol])

    mark(graph.inputs)
    for node in graph.nodes:
        replay.step(node)
        mark(node.outputs)
    return [replay.values[symbol] for symbol in graph.outputs]
