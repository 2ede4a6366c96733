"""Expands every gradient of a graph, each in the direction that costs less."""

import math
from collections import Counter
from collections.abc import Callable

from framework.calculus.gradient_op import expand_gradients
from framework.calculus.taylor import Operator, Taylor, single
from framework.compiler.passes.collapse import Summand, Sums, collapse_sums, streams
from framework.compiler.passes.direction import Choice, choose_directions, pending
from framework.compiler.passes.variables import variable
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import Symbol
from prim.layout import add_up, broadcast, reshaped, zeros_like
from prim.shapes import Shape, element_count, type_of
from prim.value import Value


def expand_derivatives(
    graph: Graph, new_graph: Callable[[], Graph], collapse: bool
) -> tuple[Graph, list[str]]:
    """The graph without `gradient` nodes, and an account of the choices."""
    too_costly: dict[int, str] = {}
    while True:
        deferred, choices = choose_directions(graph, new_graph(), too_costly)
        sums = collapse_sums(deferred) if collapse else {}
        carried = streams(deferred, sums)
        if not (losers := _cheaper_in_reverse(choices, carried)):
            break
        too_costly |= losers
    if any(choice.order for choice in choices):
        graph = _expand_pending(deferred, sums, new_graph())
    return expand_gradients(graph), _account(choices, carried)


def _cheaper_in_reverse(choices: list[Choice], carried: set[Operator]) -> dict[int, str]:
    """Compare passes through the network, for each set of variables that are differentiated together."""
    groups: list[set[int]] = []
    forward = [{number for term in operator for number, _ in term.index_} for operator in carried]
    for numbers in [*forward, *(set(choice.targets) for choice in choices if choice.order)]:
        joined = numbers.union(*(group for group in groups if group & numbers))
        groups = [*(group for group in groups if not group & numbers), joined]
    losers: dict[int, str] = {}
    for group in groups:
        going_forward = sum(numbers <= group for numbers in forward)
        # A reverse sweep retraces everything before it, so each level of nesting doubles its cost.
        in_reverse = sum(
            2 ** (c.order - 1) for c in choices if c.order and group.issuperset(c.targets)
        )
        # On a tie forward mode wins only beside higher orders, whose values it then shares.
        if going_forward > in_reverse or (
            going_forward == in_reverse and all(c.order < 2 for c in choices)
        ):
            losers |= dict.fromkeys(
                group, f"forward mode needs {going_forward} streams and reverse mode {in_reverse}"
            )
    return losers


def _expand_pending(graph: Graph, sums: Sums, into: Graph) -> Graph:
    taylor = Taylor(into, {})

    def body(*inputs: Value) -> list[Value]:
        replay = Replay(graph, inputs)

        def laid_out(value: Value, shape: Shape) -> Value:
            return reshaped(value, () if element_count(value.shape) == 1 else shape)

        def factors(symbols: tuple[Symbol, ...], shape: Shape) -> tuple[Symbol, ...]:
            return tuple(laid_out(replay.values[x], shape) for x in symbols)

        def derivative(base: Symbol, operator: Operator) -> Value:
            operator = tuple(
                term._replace(factors=factors(term.factors, base.shape[:1])) for term in operator
            )
            result = taylor.derivative(replay.values[base], operator)
            return zeros_like(base) if result is None else result

        def summand(s: Summand, total: Symbol) -> Value:
            value = derivative(s.value, s.operator) if s.operator else replay.values[s.value]
            return laid_out(value, total.shape) * math.prod(
                factors(s.factors, total.shape), start=s.weight
            )

        # What a collapsed sum no longer uses is still expanded here, and dropped as dead code.
        for node in graph.nodes:
            out = node.outputs[0] if node.outputs else None
            if node.op is pending:
                replay.bind(node.outputs, [derivative(node.inputs[0], single(node.attrs["index"]))])
            elif out is not None and out in sums:
                replay.values[out] = broadcast(
                    add_up([summand(s, out) for s in sums[out]]), out.shape
                )
            else:
                replay.step(node)
            if node.op is variable:
                taylor.variables[node.attrs["number"]] = replay.values[node.outputs[0]]
        return [replay.values[symbol] for symbol in graph.outputs]

    return rebuild(body, map(type_of, graph.inputs), into)


def _account(choices: list[Choice], carried: set[Operator]) -> list[str]:
    alike = Counter((choice.line, choice.order, choice.reason) for choice in choices)
    lines = [
        f"{count} gradient{'s' * (count > 1)} at {line}: {f'forward, order {order}' if order else 'reverse'}: {reason}"
        for (line, order, reason), count in alike.items()
    ]
    if carried:
        collapsed = [len(operator) for operator in carried if len(operator) > 1]
        merged = f"; {sum(collapsed)} derivatives travel as {len(collapsed)}" if collapsed else ""
        lines.append(
            f"Taylor mode carries {len(carried)} derivative streams beside the values{merged}"
        )
    return lines
