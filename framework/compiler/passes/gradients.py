"""Expands every gradient of a graph, each in the direction that costs less."""

from typing import Any

from framework.calculus.gradient_op import expand_gradients, gradient
from framework.calculus.operators import Operator
from framework.compiler.conditions import Rewritten
from framework.compiler.passes.collapse import Sums, carried_streams
from framework.compiler.passes.direction import Choice, choose_directions
from framework.compiler.passes.expansion import Expander
from framework.compiler.passes.markers import variable
from framework.compiler.passes.reasons import GradientReason
from framework.core.graph import Graph
from framework.core.symbol import GraphNode


def expand_either_way(graph: Graph, expander: Expander) -> Rewritten:
    """Replace the `gradient` nodes by Taylor streams where that pays, and else by reverse mode."""
    try:
        deferred, sums, choices = defer_gradients(graph, expander)
        goes_forward = any(choice.order for choice in choices)
        expanded = expander.expand(deferred, sums, variable) if goes_forward else Rewritten(graph)
    except NotImplementedError as error:
        # A user's forward rule may be written in an op that has only a reverse rule.
        return expand_in_reverse(graph, GradientReason.RULE_FAILED, error=str(error))
    decisions = [*(choice.decision for choice in choices), *expanded.decisions]
    return Rewritten(expand_gradients(expanded.graph), decisions, expanded.risks)


def expand_in_reverse(
    graph: Graph, reason: GradientReason, culprit: GraphNode | None = None, **facts: Any
) -> Rewritten:
    """Replace every `gradient` node by reverse mode, for one reason."""
    nodes = [node for node in graph.nodes if node.op is gradient]
    decisions = [reason.about(culprit or node, gradient=node.line, **facts) for node in nodes]
    return Rewritten(expand_gradients(graph), decisions)


def defer_gradients(graph: Graph, expander: Expander) -> tuple[Graph, Sums, list[Choice]]:
    """Turn the gradients that are cheaper forward into pending derivatives, and find their sums."""
    too_costly: dict[int, dict[str, int]] = {}
    while True:
        deferred, choices = choose_directions(
            graph, expander.new_graph(), too_costly, expander.taken.units
        )
        sums = expander.find_sums(deferred)
        if not (losers := _cheaper_in_reverse(choices, carried_streams(deferred, sums))):
            return deferred, sums, choices
        too_costly |= losers


def _cheaper_in_reverse(choices: list[Choice], carried: set[Operator]) -> dict[int, dict[str, int]]:
    """Compare passes through the network, for each set of variables differentiated together.

    Returns the numbers of the variables for which reverse mode wins, with both costs.
    """
    forward = [choice for choice in choices if choice.order]
    variables_by_stream = [
        {number for term in operator for number, _ in term.directions} for operator in carried
    ]
    groups: list[set[int]] = []
    for numbers in [*variables_by_stream, *(set(choice.targets) for choice in forward)]:
        joined = numbers.union(*(group for group in groups if group & numbers))
        groups = [*(group for group in groups if not group & numbers), joined]

    # On a tie forward mode wins only beside higher orders, whose values it then shares.
    wins_ties = any(choice.order > 1 for choice in forward)
    losers: dict[int, dict[str, int]] = {}
    for group in groups:
        streams = sum(numbers <= group for numbers in variables_by_stream)
        # A backward pass retraces everything before it, so each level of nesting doubles its cost.
        passes = sum(2 ** (c.order - 1) for c in forward if group.issuperset(c.targets))
        if streams > passes or (streams == passes and not wins_ties):
            losers |= {number: {"streams": streams, "passes": passes} for number in group}
    return losers
