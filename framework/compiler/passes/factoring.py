"""Takes a shared matrix out of a sum of products: `a @ b + a @ c` is `a @ (b + c)`.

The terms of a separable network's residual are such products. Only rounding differs, while the sum
of matrices is of moderate size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.compiler.conditions import Rewritten, is_moderate, regroup
from framework.compiler.effects import after_effects
from framework.compiler.passes.collapse import Summand, laid_out, open_sum
from framework.compiler.passes.reasons import ProductReason
from framework.compiler.resizing import as_count
from framework.core.graph import Graph, use_counts
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, broadcast
from prim.shapes import element_count, is_concrete
from prim.value import Value

# In multiply-adds. Smaller products are left as they are written.
_LEAST_WORK = 2_000_000
# A weight further from 1 might take the matrix that it scales out of range.
_LARGEST_WEIGHT = 2.0**20


class _Factored(NamedTuple):
    """Groups of products, each with the position of the operand that they share, and the rest."""

    groups: Sequence[tuple[int, Sequence[Summand]]]
    others: Sequence[Summand]


def factor_sums(graph: Graph, into: Graph) -> Rewritten:
    """Join the products in each sum that share an operand, and that nothing else uses."""
    uses = use_counts(graph)
    large = {node for node in graph.nodes if _is_large(node) and uses[node.outputs[0]] == 1}
    if len(large) < 2:
        return Rewritten(graph)
    # The condition must be known before any effect.
    late = after_effects(graph)
    large = {node for node in large if node.outputs[0] not in late}
    inside: set[Symbol] = set()
    sums: dict[GraphNode, _Factored] = {}
    for node in reversed(graph.nodes):
        if node.op in (prim.add, prim.subtract) and node.outputs[0] not in inside:
            factored = _factored(open_sum(node.outputs[0], uses, None, inside), large)
            if factored.groups:
                sums[node] = factored
    if not sums:
        return Rewritten(graph)

    conditions: list[Value] = []

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if node not in sums:
            return None
        shape = node.outputs[0].shape
        terms = []
        for shared, group in sums[node].groups:
            operands = _joined(shared, group, replay)
            conditions.append(is_moderate(operands[1 - shared]))
            terms.append(prim.matmul(*operands))
        terms += [replay.values[x.value] * x.weight for x in sums[node].others]
        return [broadcast(add_up([laid_out(x, shape) for x in terms]), shape)]

    decisions = [
        ProductReason.FACTORED.about(node, products=len(group))
        for node, factored in sums.items()
        for _, group in factored.groups
    ]
    return regroup(graph, visit, conditions, into, decisions)


def _is_large(node: GraphNode) -> bool:
    if node.op is not prim.matmul or node.outputs[0].dtype.kind != "f":
        return False
    if not all(is_concrete(x.shape) for x in node.inputs):
        return False
    terms = as_count(node.inputs[0].shape[-1])
    return terms * as_count(element_count(node.outputs[0].shape)) >= _LEAST_WORK


def _factored(summands: Sequence[Summand], large: set[GraphNode]) -> _Factored:
    if not all(1 / _LARGEST_WEIGHT <= abs(x.weight) <= _LARGEST_WEIGHT for x in summands):
        return _Factored([], summands)
    groups = []
    for shared in (0, 1):
        sharing = defaultdict(list)
        for x in summands:
            if x.value.node in large:
                operands = x.value.node.inputs
                sharing[operands[shared], operands[1 - shared].ndim].append(x)
        found = [group for group in sharing.values() if len(group) > 1 and _are_alike(group)]
        groups += [(shared, group) for group in found]
        taken = {x.value for group in found for x in group}
        summands = [x for x in summands if x.value not in taken]
    return _Factored(groups, summands)


def _are_alike(group: Sequence[Summand]) -> bool:
    shapes = [[x.shape for x in summand.value.node.inputs] for summand in group]
    return all(own == shapes[0] for own in shapes)


def _joined(shared: int, group: Sequence[Summand], replay: Replay) -> list[Value]:
    """Give the operands of the one product that stands for a group."""
    operands = replay.operands(group[0].value.node)
    terms = [replay.operands(x.value.node)[1 - shared] * x.weight for x in group]
    operands[1 - shared] = add_up(terms)
    return operands
