"""Finds sums of pending derivatives that can travel as one stream.

A Laplacian in d dimensions then needs d + 2 streams, not 2d + 1. Only a derivative that nothing else
needs is worth absorbing: the lower orders are computed anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import prim
from framework.calculus.taylor import Index, Operator, Term, splits
from framework.compiler.passes.direction import pending
from framework.compiler.passes.rewrites import scalar_of
from framework.core.graph import Graph
from framework.core.symbol import Symbol
from prim.op import Op
from prim.shapes import element_count


class Summand(NamedTuple):
    """`weight` times the product of the `factors` times `value`, or times an operator on it."""

    value: Symbol
    weight: float = 1.0
    factors: tuple[Symbol, ...] = ()
    operator: Operator | None = None


Sums = dict[Symbol, list[Summand]]
_SIGNS: dict[Op | None, tuple[int, ...]] = {
    prim.add: (1, 1),
    prim.subtract: (1, -1),
    prim.negative: (-1,),
    prim.reshape: (1,),
}


def collapse_sums(graph: Graph) -> Sums:
    """For each sum in which derivatives merge, the summands to compute it from."""
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    sums: Sums = {}
    inside: set[Symbol] = set()
    late = _after_a_network(graph)
    for node in reversed(graph.nodes):
        if node.op in (prim.add, prim.subtract) and node.outputs[0] not in inside:
            sums[node.outputs[0]] = _summands(node.outputs[0], uses, late, inside)

    derivatives = [node.outputs[0] for node in graph.nodes if node.op is pending]
    summed = Counter(s.value for summands in sums.values() for s in summands)
    needed = {_index(d) for d in derivatives if summed[d] < uses[d]}
    needed |= {part for d in derivatives for _, part, _ in splits(_index(d))[:-1]}
    merged = {total: _merged(summands, needed) for total, summands in sums.items()}
    merged = {
        total: summands for total, summands in merged.items() if any(s.operator for s in summands)
    }
    return merged if len(streams(graph, merged)) < len(streams(graph, {})) else {}


def streams(graph: Graph, sums: Sums) -> set[Operator]:
    """Every derivative that has to be carried through the graph, if these sums are collapsed."""
    live = set(graph.outputs)
    operators: set[Operator] = set()
    for node in reversed(graph.nodes):
        out = node.outputs[0] if node.outputs else None
        if out in sums and out in live:
            live.update(x for s in sums[out] for x in (s.value, *s.factors))
            operators.update(s.operator for s in sums[out] if s.operator)
        elif not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            operators.update([(Term(node.attrs["index"]),)] if node.op is pending else [])
    indices = {term.index_ for operator in operators for term in operator}
    return operators | {(Term(part),) for index in indices for _, part, _ in splits(index)[1:-1]}


def _index(derivative: Symbol) -> Index:
    return derivative.node.attrs["index"]


def _after_a_network(graph: Graph) -> set[Symbol]:
    """Values that are no use as coefficients of a stream, because they are not known until it has run."""
    late: set[Symbol] = set()
    for node in graph.nodes:
        if node.op in (pending, prim.matmul) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    return late


def _summands(
    total: Symbol, uses: Counter[Symbol], late: set[Symbol], inside: set[Symbol]
) -> list[Summand]:
    """Open a sum up, through the linear steps that nothing else uses. Those are added to `inside`.

    Each summand and factor has one element, or as many as the sum and in the same order.
    """
    count = element_count(total.shape)
    summands, stack = [], [Summand(total)]
    while stack:
        summand = stack.pop()
        private = summand.value is total or uses[summand.value] == 1
        parts = (
            _parts(summand, late)
            if private and element_count(summand.value.shape) == count
            else None
        )
        if parts is None or any(
            element_count(part.value.shape) not in (1, count) for part in parts
        ):
            summands.append(summand)
        else:
            inside.add(summand.value)
            stack.extend(reversed(parts))
    return summands


def _parts(summand: Summand, late: set[Symbol]) -> list[Summand] | None:
    node, weight = summand.value.node, summand.weight
    if node.op in _SIGNS:
        pairs = zip(node.inputs, _SIGNS[node.op], strict=True)
        return [summand._replace(value=x, weight=weight * sign) for x, sign in pairs]
    if node.op is prim.divide and (divisor := scalar_of(node.inputs[1])):
        return [summand._replace(value=node.inputs[0], weight=weight / divisor)]
    if node.op is prim.multiply:
        for x, factor in (node.inputs, node.inputs[::-1]):
            if number := scalar_of(factor):
                return [summand._replace(value=x, weight=weight * number)]
            whole = element_count(factor.shape) == element_count(summand.value.shape)
            if element_count(factor.shape) == 1 or (whole and x in late and factor not in late):
                return [summand._replace(value=x, factors=(*summand.factors, factor))]
    return None


def _merged(summands: Iterable[Summand], needed: set[Index]) -> list[Summand]:
    result, by_base = [], defaultdict(list)
    for summand in summands:
        # A coefficient commutes with row-wise ops if it is one number for each row, or for all.
        commutes = all(
            element_count(factor.shape) in (1, *summand.value.shape[:1])
            for factor in summand.factors
        )
        if summand.value.node.op is pending and commutes and _index(summand.value) not in needed:
            by_base[summand.value.node.inputs[0]].append(summand)
        else:
            result.append(summand)
    for base, group in by_base.items():
        group.sort(key=lambda summand: _index(summand.value))
        # Scaled to start with 1, so that the equations of a system share one stream.
        scale = group[0].weight
        operator = tuple(Term(_index(s.value), s.weight / scale, s.factors) for s in group)
        result += [Summand(base, scale, (), operator)] if len(group) > 1 else group
    return result
