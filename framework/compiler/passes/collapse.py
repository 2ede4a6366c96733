"""Finds sums of pending derivatives that can travel as one stream.

A Laplacian in d dimensions then needs d + 2 streams, not 2d + 1. Only a derivative that nothing
else needs is worth absorbing: the lower orders are computed anyway. The order just below a sum's
highest is needed only in one combination for each direction, so it may collapse too.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import prim
from framework.calculus.operators import (
    MultiIndex,
    Operator,
    Partial,
    leibniz_terms,
    single,
    with_lower_orders,
)
from framework.compiler.conditions import moderate_limit
from framework.compiler.passes.independence import row_axes_of
from framework.compiler.passes.markers import pending, variable
from framework.compiler.passes.rewrites import scalar_of
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.layout import reshaped
from prim.op import Op
from prim.shapes import Shape, element_count
from prim.value import Value


class Summand(NamedTuple):
    """`weight` times the product of the `factors` times `value`, or times an operator on it."""

    value: Symbol
    weight: float = 1.0
    factors: tuple[Symbol, ...] = ()
    operator: Operator | None = None


Sums: TypeAlias = dict[Symbol, list[Summand]]

_SIGNS: dict[Op | None, tuple[int, ...]] = {
    prim.add: (1, 1),
    prim.subtract: (1, -1),
    prim.negative: (-1,),
    prim.reshape: (1,),
}
# A weight of 1 saves a product, so the other weights may take this share of a dtype's exponents.
_WEIGHT_RANGE = 1 / 64


def collapse_sums(graph: Graph, move_coefficients: bool = True) -> Sums:
    """List, for each sum in which derivatives merge, the summands to compute it from.

    Without `move_coefficients`, a product is opened up only if one factor is a constant.
    """
    users = [node for node in graph.nodes if not _reshapes_derivative(node)]
    uses = Counter(map(_unshaped, [*graph.outputs, *(x for node in users for x in node.inputs)]))
    late = _after_a_network(graph) if move_coefficients else None
    sums: Sums = {}
    inside: set[Symbol] = set()
    for node in reversed(graph.nodes):
        if node.op in (prim.add, prim.subtract) and node.outputs[0] not in inside:
            sums[node.outputs[0]] = open_sum(node.outputs[0], uses, late, inside)

    derivatives = [node.outputs[0] for node in graph.nodes if node.op is pending]
    summed = Counter(summand.value for summands in sums.values() for summand in summands)
    needed = {_directions(x) for x in derivatives if summed[x] < uses[x]}
    needed |= {lower for x in derivatives for _, lower, _ in leibniz_terms(_directions(x))[:-1]}
    commutes = _commutation_test(graph)

    def can_merge(summand: Summand) -> bool:
        if summand.value.node.op is not pending or _directions(summand.value) in needed:
            return False
        return all(commutes(factor, summand.value) for factor in summand.factors)

    collapsed = {}
    for total, summands in sums.items():
        merged = _merged(summands, can_merge)
        if any(summand.operator for summand in merged):
            collapsed[total] = merged
    deeper = {total: list(map(_collapsed_below, merged)) for total, merged in collapsed.items()}
    choices: list[Sums] = [{}, collapsed, deeper]
    return min(choices, key=lambda choice: len(carried_streams(graph, choice)))


def moved_coefficients(sums: Sums) -> list[tuple[Symbol, int]]:
    """List the factors that the sums regroup, each with the number of factors in its product.

    An infinite one would turn into NaN inside a network, or when spread over a sum.
    """
    summands = [summand for summands in sums.values() for summand in summands]
    products: list[tuple[Any, ...]] = [summand.factors for summand in summands]
    products += [term.factors for summand in summands for term in summand.operator or ()]
    return list(dict.fromkeys((x, len(factors)) for factors in products for x in factors))


def streams_read(graph: Graph, sums: Sums) -> list[tuple[Symbol, Operator]]:
    """List the values and the operators on them that the results need if these sums collapse."""
    live = set(graph.outputs)
    found = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs):
            continue
        if node.outputs[0] in sums:
            for summand in sums[node.outputs[0]]:
                live.update([summand.value, *summand.factors])
                if summand.operator:
                    found.append((summand.value, summand.operator))
        else:
            live.update(node.inputs)
            if node.op is pending:
                found.append((node.inputs[0], single(node.attrs["directions"])))
    return found


def carried_streams(graph: Graph, sums: Sums) -> set[Operator]:
    """Find every derivative that has to be carried through the graph if these sums collapse."""
    return set(with_lower_orders(operator for _, operator in streams_read(graph, sums)))


def _reshapes_derivative(node: GraphNode) -> bool:
    return node.op is prim.reshape and node.inputs[0].node.op is pending


def _unshaped(x: Symbol) -> Symbol:
    """See through the reshape of a derivative, which several terms of a sum may share."""
    return x.node.inputs[0] if _reshapes_derivative(x.node) else x


def _directions(derivative: Symbol) -> MultiIndex:
    return derivative.node.attrs["directions"]


def _commutation_test(graph: Graph) -> Callable[[Symbol, Symbol], bool]:
    """Make a test of whether a factor of a pending derivative can travel with its stream.

    It can if it is one number, or one for each row where the rows are proved to stay apart.
    """
    variables = {n.attrs["number"]: n.outputs[0] for n in graph.nodes if n.op is variable}

    @cache
    def row_axes(number: int) -> dict[Symbol, int]:
        return row_axes_of(graph, variables[number]) if number in variables else {}

    def commutes(factor: Symbol, derivative: Symbol) -> bool:
        count = element_count(factor.shape)
        (base,) = derivative.node.inputs
        if count == 1:
            return True
        numbers = {number for number, _ in _directions(derivative)}
        return (count,) == base.shape[:1] and all(row_axes(n).get(base) == 0 for n in numbers)

    return commutes


def _after_a_network(graph: Graph) -> set[Symbol]:
    """Find the values that cannot weight a stream, because they are known only once it has run."""
    late: set[Symbol] = set()
    for node in graph.nodes:
        if node.op in (pending, prim.matmul) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    return late


def open_sum(
    total: Symbol, uses: Counter[Symbol], late: set[Symbol] | None, inside: set[Symbol]
) -> list[Summand]:
    """Open a sum up, through the linear steps that nothing else uses. Those join `inside`.

    Each summand and factor has one element, or as many as the sum and in the same order.
    """
    count = element_count(total.shape)
    summands = []
    stack = [Summand(total)]
    while stack:
        summand = stack.pop()
        summand = summand._replace(value=_unshaped(summand.value))
        is_private = summand.value is total or uses[summand.value] == 1
        is_whole = element_count(summand.value.shape) == count
        parts = _parts(summand, late) if is_private and is_whole else None
        if parts is None or any(element_count(x.value.shape) not in (1, count) for x in parts):
            summands.append(summand)
        else:
            inside.add(summand.value)
            stack.extend(reversed(parts))
    return summands


def laid_out(value: Value, shape: Shape) -> Value:
    """Give a summand or a factor the shape of its sum, or none if it is one number."""
    return reshaped(value, () if element_count(value.shape) == 1 else shape)


def _parts(summand: Summand, late: set[Symbol] | None) -> list[Summand] | None:
    """Restate a summand in the operands of the op that made it, if that op is linear in them.

    With no `late` values given, only constants count as coefficients.
    """
    node = summand.value.node
    weight = summand.weight
    if node.op in _SIGNS:
        pairs = zip(node.inputs, _SIGNS[node.op], strict=True)
        return [summand._replace(value=x, weight=weight * sign) for x, sign in pairs]
    if node.op is prim.divide and (divisor := scalar_of(node.inputs[1])):
        return _reweighted(summand, node.inputs[0], weight / divisor)
    if node.op is prim.multiply:
        for x, factor in (node.inputs, node.inputs[::-1]):
            if number := scalar_of(factor):
                return _reweighted(summand, x, weight * number)
            if late is None:
                continue
            is_whole = element_count(factor.shape) == element_count(summand.value.shape)
            if element_count(factor.shape) == 1 or (is_whole and x in late and factor not in late):
                return [summand._replace(value=x, factors=(*summand.factors, factor))]
    return None


def _reweighted(summand: Summand, value: Symbol, weight: float) -> list[Summand] | None:
    is_usable = sys.float_info.min <= abs(weight) < math.inf
    return [summand._replace(value=value, weight=weight)] if is_usable else None


def _merged(summands: Iterable[Summand], can_merge: Callable[[Summand], bool]) -> list[Summand]:
    """Join the derivatives of one value into one operator on it."""
    result = []
    by_base = defaultdict(list)
    for summand in summands:
        if can_merge(summand):
            by_base[summand.value.node.inputs[0]].append(summand)
        else:
            result.append(summand)
    for base, group in by_base.items():
        # Beside the largest weight, a far smaller one would underflow.
        least = max(abs(x.weight) for x in group) / moderate_limit(base.dtype) ** 2
        alike = [x for x in group if abs(x.weight) >= least]
        result += [x for x in group if abs(x.weight) < least]
        result += alike if len(alike) == 1 else [_as_operator(base, alike)]
    return result


def _as_operator(base: Symbol, group: Sequence[Summand]) -> Summand:
    """Take a common scale out, so that the equations of a system share one stream.

    That is the first weight, times a power of two that brings the largest near 1. Such a power
    changes no digit, so the results do not depend on the units.
    """
    group = sorted(group, key=lambda summand: _directions(summand.value))
    first = group[0].weight
    _, excess = math.frexp(max(abs(x.weight / first) for x in group))
    is_near = excess <= _WEIGHT_RANGE * np.finfo(base.dtype).maxexp
    scale = first if is_near else math.ldexp(first, excess - 1)
    terms = [Partial(_directions(x.value), x.weight / scale, x.factors) for x in group]
    return Summand(base, scale, (), tuple(terms))


def _collapsed_below(summand: Summand) -> Summand:
    """Mark the highest terms of a summand's operator, if each coefficient is one number."""
    if not summand.operator:
        return summand
    order = max(len(term.directions) for term in summand.operator)
    terms = []
    for term in summand.operator:
        is_uniform = all(element_count(x.shape) == 1 for x in term.factors)
        is_highest = len(term.directions) == order
        terms.append(term._replace(collapses_below=order > 2 and is_highest and is_uniform))
    return summand._replace(operator=tuple(terms))
