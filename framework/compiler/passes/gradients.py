"""Expands every derivative of a graph, each gradient in the direction that costs less."""

from framework.calculus.gradient_op import expand_gradients
from framework.calculus.operators import Operator, single, with_lower_orders
from framework.compiler.conditions import Rewritten
from framework.compiler.passes.collapse import Sums, carried_streams
from framework.compiler.passes.columns import is_worth_separating, separate_columns
from framework.compiler.passes.direction import Choice, Veto, choose_directions
from framework.compiler.passes.expansion import Expander
from framework.compiler.passes.markers import curve, feeding_derivatives, pending
from framework.compiler.passes.reasons import GradientReason
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode
from prim.value import Value


def expand_derivatives(graph: Graph, expander: Expander, veto: Veto | None = None) -> Rewritten:
    """Replace `pending` nodes by Taylor streams, and `gradient` nodes too where that pays.

    The other gradients, and with a `veto` all, are expanded in reverse mode.
    """
    try:
        deferred, sums, choices = defer_gradients(graph, expander, veto)
        goes_forward = any(choice.order for choice in choices) or bool(feeding_derivatives(graph))
        expanded = expander.expand(deferred, sums) if goes_forward else Rewritten(graph)
    except NotImplementedError as error:
        if veto is not None:
            raise
        # A user's forward rule may be written in an op that has only a reverse rule.
        failed = Veto(GradientReason.RULE_FAILED, {"error": str(error)})
        return expand_derivatives(graph, expander, failed)
    decisions = [*(choice.decision for choice in choices), *expanded.decisions]
    streams = _without_curves(expanded.graph, expander)
    return Rewritten(expand_gradients(streams), decisions, expanded.risks)


def defer_gradients(
    graph: Graph, expander: Expander, veto: Veto | None = None
) -> tuple[Graph, Sums, list[Choice]]:
    """Turn the gradients that are cheaper forward into pending derivatives, and find their sums."""
    too_costly: dict[int, dict[str, int]] = {}
    units = expander.taken.units
    while True:
        deferred, choices = choose_directions(graph, expander.new_graph(), too_costly, units, veto)
        if expander.collapse and is_worth_separating(deferred):
            deferred = separate_columns(deferred, expander.new_graph())
        sums = expander.find_sums(deferred)
        if not (losers := _cheaper_in_reverse(graph, choices, carried_streams(deferred, sums))):
            return deferred, sums, choices
        too_costly |= losers


def _without_curves(graph: Graph, expander: Expander) -> Graph:
    """Drop the markers, so that calls on the same points share their forward and backward pass."""
    if not any(node.op is curve for node in graph.nodes):
        return graph

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        return replay.operands(node)[:1] if node.op is curve else None

    return map_nodes(graph, visit, expander.new_graph())


def _cheaper_in_reverse(
    graph: Graph, choices: list[Choice], carried: set[Operator]
) -> dict[int, dict[str, int]]:
    """Compare passes through the network, for each set of variables differentiated together.

    Returns the numbers of the variables for which reverse mode wins, with both costs.
    """
    forward = [choice for choice in choices if choice.order]
    variables_by_stream = list(map(_numbers_in, carried))
    groups: list[set[int]] = []
    for numbers in [*variables_by_stream, *(set(choice.targets) for choice in forward)]:
        joined = numbers.union(*(group for group in groups if group & numbers))
        groups = [*(group for group in groups if not group & numbers), joined]

    # Derivatives that were written in forward mode are carried either way, and through any backward
    # pass that they are taken of.
    written = [single(node.attrs["directions"]) for node in graph.nodes if node.op is pending]
    variables_by_written = list(map(_numbers_in, with_lower_orders(written)))
    differentiated = feeding_derivatives(graph)
    # On a tie forward mode wins only beside higher orders, whose values it then shares.
    wins_ties = any(choice.order > 1 or choice.node in differentiated for choice in forward)
    losers: dict[int, dict[str, int]] = {}
    for group in groups:
        streams = sum(numbers <= group for numbers in variables_by_stream)
        passes = always = sum(numbers <= group for numbers in variables_by_written)
        own = [choice for choice in forward if group.issuperset(choice.targets)]
        for choice in own:
            # A backward pass retraces all before it, so each level of nesting doubles its cost.
            passes += 2 ** (choice.order - 1) * (1 + always * (choice.node in differentiated))
        if streams > passes or (streams == passes and not wins_ties):
            costs = {"streams": streams, "passes": passes}
            losers |= {number: costs for choice in own for number in choice.targets}
    return losers


def _numbers_in(operator: Operator) -> set[int]:
    return {number for term in operator for number, _ in term.directions}
