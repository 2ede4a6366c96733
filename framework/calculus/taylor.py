"""Taylor mode: higher forward derivatives of a graph's values, from the ordinary first-order rules.

A derivative is memoised by value and sorted multi-index, and a product's is taken by Leibniz's rule
over memoised factors. Order n in one direction then costs n + 1 streams through each linear op and
O(n^2) elementwise work. The graph must merge equal nodes, which closes chains such as tanh's.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import prim
from framework.calculus.streams import Stream, masked, moved_mask, times, total
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.families import Bilinear, Elementwise
from prim.layout import broadcast, expand_dims
from prim.operand import LITERALS
from prim.value import Value

# A variable's number, and a position in its flattened rows or EVERY_COLUMN.
Direction: TypeAlias = tuple[int, int]
Index: TypeAlias = tuple[Direction, ...]
EVERY_COLUMN = -1


class Term(NamedTuple):
    """`weight` times the `factors`, each 0-d or with a number for each row, times the derivative along `index_`."""

    index_: Index
    weight: float = 1.0
    factors: tuple[Symbol, ...] = ()


# A sum of derivatives. It commutes with linear ops, so it travels through them as a single stream.
Operator: TypeAlias = tuple[Term, ...]


Derivation: TypeAlias = Generator[tuple[Value, Operator], Stream | None, Stream | None]


def single(index: Index) -> Operator:
    """The operator of one derivative."""
    return (Term(index),)


@cache
def splits(index: Index) -> list[tuple[int, Index, Index]]:
    """The terms of Leibniz's rule: a binomial weight, and the parts of `index` that go to each factor."""
    counts = sorted(Counter(index).items())
    terms = []
    for taken in itertools.product(*(range(count + 1) for _, count in counts)):
        shares = [
            (direction, count, k) for (direction, count), k in zip(counts, taken, strict=True)
        ]
        left = tuple(direction for direction, _, k in shares for _ in range(k))
        right = tuple(direction for direction, count, k in shares for _ in range(count - k))
        terms.append((math.prod(math.comb(count, k) for _, count, k in shares), left, right))
    return terms


class Taylor:
    """Derivatives along the columns of `variables`, by number, in the graph that is being recorded."""

    def __init__(self, graph: Graph, variables: dict[int, Symbol]) -> None:
        self.graph, self.variables = graph, variables
        self._streams: dict[tuple[Symbol, Operator], Stream | None] = {}
        self._depends_on: dict[Symbol, frozenset[int]] = {}
        self._scanned = 0

    def derivative(self, value: Symbol, operator: Operator) -> Value:
        """The operator applied to `value`, or None if that is identically zero."""
        # Derivations are generators that yield what they need, so that depth costs no Python stack.
        stack = [((value, operator), self.derive(value, operator))]
        answer: Stream | None = None
        while stack:
            key, derivation = stack[-1]
            try:
                needed = derivation.send(answer)
            except StopIteration as finished:
                answer = self._streams[key] = finished.value
                stack.pop()
                continue
            answer = self._streams.get(needed)
            if needed not in self._streams:
                stack.append((needed, self.derive(*needed)))
        return None if answer is None else answer.value

    def derive(self, value: Value, operator: Operator) -> Derivation:
        """One step: the operator on `value`, from derivatives of its node's operands."""
        if not operator[0].index_:
            return Stream(value)
        moving = self.depends_on(value)
        possible = tuple(
            term for term in operator if all(number in moving for number, _ in term.index_)
        )
        if possible != operator:
            return (yield value, possible) if possible else None
        node, op = value.node, value.node.op
        if any(value is self.variables[number] for number in moving):
            return total([_weighted(_unit(value, term.index_), term) for term in operator])
        if op.linear:
            return (yield from self._through_linear(node, operator))
        if isinstance(op, Bilinear) or op is prim.multiply:
            result = yield from self._through_product(node, operator)
        elif isinstance(op, Elementwise):
            result = yield from self._through_elementwise(node, operator)
        else:
            result = yield from self._one_order_at_a_time(node, operator)
        return None if result is None else masked(broadcast(result.value, value.shape), result.live)

    def depends_on(self, value: Value) -> frozenset[int]:
        """The numbers of the variables that a derivative of `value` can reach."""
        numbers = (
            {symbol: number for number, symbol in self.variables.items()}
            if self._is_behind()
            else {}
        )
        for node in self.graph.nodes[self._scanned :]:
            inputs = [
                x for x, source in zip(node.inputs, node.sources, strict=True) if source is not None
            ]
            reached = _NOTHING.union(*(self._depends_on.get(x, _NOTHING) for x in inputs))
            for out in node.outputs:
                if out.dtype.kind == "f":
                    self._depends_on[out] = reached | {numbers[out]} if out in numbers else reached
        self._scanned = len(self.graph.nodes)
        return self._depends_on.get(value, _NOTHING) if isinstance(value, Symbol) else _NOTHING

    def _is_behind(self) -> bool:
        return self._scanned < len(self.graph.nodes)

    def _through_linear(self, node: GraphNode, operator: Operator) -> Derivation:
        assert node.op is not None
        streams = []
        for operand in node.inputs:
            streams.append((yield operand, operator))
        if not any(streams):
            return None
        result = node.op.jvp(
            [s and s.value for s in streams], node.inputs, node.outputs[0], node.attrs
        )
        return masked(result, moved_mask(node, streams))

    def _through_product(self, node: GraphNode, operator: Operator) -> Derivation:
        assert node.op is not None
        x, y = node.inputs
        product = (
            times
            if node.op is prim.multiply
            else partial(_bilinear, partial(node.op, **node.attrs))
        )
        terms = [product((yield x, operator), Stream(y)), product(Stream(x), (yield y, operator))]
        if self.depends_on(x) and self.depends_on(y):
            for term in operator:
                for weight, left, right in splits(term.index_)[1:-1]:
                    terms.append(
                        _weighted(
                            product((yield x, single(left)), (yield y, single(right))), term, weight
                        )
                    )
        return total(terms)

    def _through_elementwise(self, node: GraphNode, operator: Operator) -> Derivation:
        """With slope p, the first derivative is p * a'. Leibniz's rule takes the rest of each index."""
        assert isinstance(node.op, Elementwise)
        terms = []
        for k, operand in enumerate(node.inputs):
            slope = (
                node.op.partial(k, node.inputs, node.outputs[0], node.attrs)
                if self.depends_on(operand)
                else None
            )
            if slope is None:
                continue
            if type(slope) in LITERALS:
                terms.append(_weighted((yield operand, operator), Term((), slope)))
                continue
            slope = self.graph.own(slope)
            for term in operator:
                for weight, left, right in reversed(splits(term.index_[1:])[1:]):
                    inner = yield operand, single((term.index_[0], *right))
                    outer = (yield slope, single(left)) if inner else None
                    terms.append(_weighted(times(outer, inner), term, weight))
            terms.append(
                times(Stream(slope, node.op.takes_part(k, node.inputs)), (yield operand, operator))
            )
        return total(terms)

    def _one_order_at_a_time(self, node: GraphNode, operator: Operator) -> Derivation:
        assert node.op is not None and not node.op.multiple
        terms = []
        for term in operator:
            streams = []
            for operand in node.inputs:
                streams.append((yield operand, single(term.index_[:1])))
            if any(streams):
                first = node.op.jvp(
                    [s and s.value for s in streams], node.inputs, node.outputs[0], node.attrs
                )
                terms.append(
                    None
                    if first is None
                    else _weighted((yield first, single(term.index_[1:])), term)
                )
        return total(terms)


_NOTHING: frozenset[int] = frozenset()


def _unit(variable: Symbol, index: Index) -> Stream | None:
    if len(index) > 1:
        return None
    column = index[0][1]
    if column == EVERY_COLUMN:
        return Stream(broadcast(np.ones((), variable.dtype), variable.shape))
    row: Any = np.zeros((1, *map(int, variable.shape[1:])), variable.dtype)
    row.flat[column] = 1
    return masked(prim.broadcast_to(row, shape=variable.shape), row != 0)


def _bilinear(op: Callable[..., Value], a: Stream | None, b: Stream | None) -> Stream | None:
    return None if a is None or b is None else Stream(op(a.value, b.value))


def _weighted(stream: Stream | None, term: Term, weight: float = 1) -> Stream | None:
    if stream is None:
        return None
    factors = [expand_dims(x, range(1, stream.value.ndim)) if x.ndim else x for x in term.factors]
    return stream._replace(
        value=stream.value * math.prod(factors, start=float(term.weight * weight))
    )
