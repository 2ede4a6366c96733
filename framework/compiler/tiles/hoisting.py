"""Hoists a factor that is known only after a total over the rows to the end of the backward pass.

The gradient of an RMSE is that of the sum of squares, times one number. Applied first, the number
makes the backward pass wait for every row, in a second phase. Applied to the finished sums, it
does not.

Only results that come after a sum or a matrix product are computed that way, since those round
differently in any case. `1 - (x / x.max()) ** 2` is computed as it is written, and never negative.
"""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

import prim
from framework.compiler.conditions import all_hold, is_within, moderate_limit
from framework.compiler.passes.rewrites import scalar_of
from framework.compiler.passes.simplify import Simplifier
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_inexact
from prim.layout import broadcast, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value


class _Factored(NamedTuple):
    """Stands for `value` times the 0-d `factor`. `summed` if the factor has passed a sum."""

    value: Value
    factor: Symbol
    summed: bool


def hoist_late_factors(graph: Graph, tiled: Collection[GraphNode]) -> Graph | None:
    """Scale the `tiled` nodes as late as they can be. Return None if no factor moves.

    That is the same arithmetic only while each factor is of moderate size, as zero and infinity
    would meet other operands than they do as written, and while the unscaled values stay in range.
    So the graph gains a last result, which says whether all that held.
    """
    into = Simplifier(rewriting=False)
    hoister = _Hoister(tiled)

    def body(*inputs: Value) -> list[Value]:
        results = Replay(graph, inputs).run(hoister.visit)
        live = set(prune(into, map(into.own, results)).nodes)
        conditions = [
            _stayed_in_range(product, factor)
            for product, factor in hoister.applied.items()
            if product.node in live
        ]
        if conditions:
            conditions += [_is_moderate(x) for x in hoister.factors if x.node in live]
            results.append(all_hold(conditions))
        return results

    hoisted = rebuild(body, map(type_of, graph.inputs), into)
    return hoisted if len(hoisted.outputs) > len(graph.outputs) else None


class _Hoister:
    """Keeps each scaled value also as its two factors. The product is pruned if nothing uses it."""

    def __init__(self, tiled: Collection[GraphNode]) -> None:
        self._tiled = tiled
        self._late: set[Symbol] = set()
        self._factored: dict[Symbol, _Factored] = {}
        # An ordered set of the hoisted factors, and the scaled results, each with its factor.
        self.factors: dict[Symbol, None] = {}
        self.applied: dict[Symbol, Value] = {}

    def visit(self, node: GraphNode, replay: Replay) -> Sequence[Value] | None:
        if node in self._tiled or not self._late.isdisjoint(node.inputs):
            self._late.update(node.outputs)
        # Sums are added before they are scaled, so that a tile still keeps one for each weight.
        if node not in self._tiled and node.op not in (prim.add, prim.transpose):
            return None
        values = [
            self._factored[x].value if x in self._factored else replay.values[x]
            for x in node.inputs
        ]
        result = self._take_factor(node, values, replay) or self._pass_factor_on(node, values)
        if result is None:
            return None
        self._factored[node.outputs[0]] = result
        self.factors[result.factor] = None
        if not result.summed:
            return None
        product = prim.multiply(result.value, result.factor)
        self.applied[product] = result.factor
        return [product]

    def _take_factor(
        self, node: GraphNode, values: Sequence[Value], replay: Replay
    ) -> _Factored | None:
        """Leave a late number out, if the node multiplies or divides by one."""
        if node.op not in (prim.multiply, prim.divide):
            return None
        positions = [k for k, x in enumerate(node.inputs) if self._is_late_number(x)]
        if len(positions) != 1 or (node.op is prim.divide and positions != [1]):
            return None
        (k,) = positions
        number = reshaped(replay.values[node.inputs[k]], ())
        other = self._factored.get(node.inputs[1 - k])
        value = broadcast(values[1 - k], node.outputs[0].shape)
        factor = node.op(1 if other is None else other.factor, number)
        return _Factored(value, factor, summed=False)

    def _pass_factor_on(self, node: GraphNode, values: Sequence[Value]) -> _Factored | None:
        """Leave the operands' factors out, if the node is linear in whatever has one."""
        op = node.op
        assert op is not None
        scaled = [self._factored[x] for x in node.inputs if x in self._factored]
        if not scaled:
            return None
        factors = [x.factor for x in scaled]
        summed = op in (prim.matmul, prim.reduce_sum) or all(x.summed for x in scaled)
        scales_numerator = op is prim.divide and node.inputs[1] not in self._factored
        if op in (prim.multiply, prim.matmul) or scales_numerator:
            return _Factored(op(*values), reduce(prim.multiply, factors), summed)
        # A cast would need the factor in another dtype.
        is_linear = op in (prim.add, prim.subtract, prim.negative) or (
            op.linear and op is not prim.cast
        )
        # Conditions and indices are not terms.
        terms = [x for x in node.inputs if is_inexact(x.dtype)]
        all_scaled = all(x in self._factored or _is_zero(x) for x in terms)
        if is_linear and all_scaled and len(set(factors)) == 1:
            return _Factored(op(*values, **node.attrs), factors[0], summed)
        return None

    def _is_late_number(self, x: Symbol) -> bool:
        return x in self._late and element_count(x.shape) == 1 and is_inexact(x.dtype)


def _is_zero(x: Symbol) -> bool:
    return scalar_of(x.node.inputs[0] if x.node.op is prim.broadcast_to else x) == 0


def _is_moderate(factor: Value) -> Value:
    return is_within(abs(factor), moderate_limit(factor.dtype))


def _stayed_in_range(product: Value, factor: Value) -> Value:
    """Check that `product`, before it was scaled, neither overflowed nor lost digits that count."""
    limits = np.finfo(product.dtype)
    peak = prim.reduce_max(abs(product), tuple(range(product.ndim)))
    # A factor below 1 would only have made the terms underflow sooner.
    kept_digits = (abs(factor) <= 1) | (peak > abs(factor) * float(limits.tiny / limits.eps))
    return (peak < np.inf) & kept_digits
