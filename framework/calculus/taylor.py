"""Taylor mode: forward derivatives of any order, from the ordinary first-order rules.

A derivative is memoised by value and operator, and a product's is taken by Leibniz's rule over
memoised factors. Order n in one direction then costs n + 1 streams through each linear op and
O(n^2) elementwise work. Rules lead back to ops already met (sin to cos to sin), so equal
applications are merged, which closes those chains.

This is the only statement of the algebra. `jets` drives it as a function runs, and the compiler
drives it over a graph.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import prim
from framework.calculus.batching import Batched, any_example, unbatch
from framework.calculus.operators import (
    Direction,
    MultiIndex,
    Operator,
    Partial,
    chain_splits,
    leibniz_terms,
    product_splits,
    single,
)
from framework.calculus.streams import (
    Stream,
    live_in_any,
    masked,
    through_bilinear,
    through_linear,
    through_partial,
    through_quotient,
    through_rule,
    times,
    total,
)
from framework.core.levels import Wrapper, refuse_escaped
from prim.dtypes import is_inexact
from prim.families import BilinearOp, Composite, Elementwise
from prim.layout import astype, broadcast, expand_dims, zeros_like
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.shapes import type_of
from prim.value import Value

# Yields each (value, operator) whose stream it needs, is sent that stream, and returns its own.
Derivation: TypeAlias = Generator[tuple[Any, Operator], Stream | None, Stream | None]

NO_VARIABLES: frozenset[int] = frozenset()


class Series(Wrapper):
    """A value whose derivatives `taylor` can give. It depends on the `variables`, by number.

    `streams` holds those that were given or worked out in advance, if any were.
    """

    __slots__ = ("dtype", "shape", "streams", "taylor", "variables")

    def __init__(
        self,
        inner: Value,
        taylor: Taylor,
        variables: frozenset[int],
        streams: Mapping[Operator, Stream | None] | None = None,
    ) -> None:
        self.inner = inner
        self.level = taylor.level
        self.shape = inner.shape
        self.dtype = inner.dtype
        self.taylor = taylor
        self.variables = variables
        self.streams = streams

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        return self.taylor.apply(op, operands, attrs)


@dataclass(eq=False)
class Application:
    """An op, with the operands that it was applied to and its results."""

    op: Op
    inputs: Sequence[Any]
    attrs: Attrs
    outputs: Sequence[Any]


class Taylor:
    """Works out derivatives of the `Series` of one level, from the applications that made them."""

    def __init__(self, level: int) -> None:
        self.level = level
        self.forget()

    def forget(self) -> None:
        """Let go of every application and memoised stream."""
        self.producers: dict[Any, Application] = {}
        self._streams: dict[tuple[Any, Operator], Stream | None] = {}
        self._applied: dict[Hashable, tuple[Any, Sequence[Any]]] = {}
        self._rule_results: dict[Hashable, Any] = {}
        self._shifts: dict[Hashable, Series] = {}
        self._shift_origins: dict[Any, tuple[Any, Direction, MultiIndex]] = {}

    def owns(self, value: Any) -> bool:
        """Tell whether `value` is a series of this level."""
        return type(value) is Series and value.taylor is self

    def primal(self, value: Any) -> Any:
        """Strip the derivatives from a value."""
        return value.inner if self.owns(value) else value

    def variables_of(self, value: Any) -> frozenset[int]:
        """Give the numbers of the variables that a derivative of `value` can reach."""
        return value.variables if self.owns(value) else NO_VARIABLES

    def producer(self, value: Any) -> Application:
        """Find the application that made `value`."""
        return self.producers[value]

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply an op to series, once for equal operands. No derivative is worked out yet."""
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        identities = (repr(x) if type(x) in LITERALS else id(x) for x in operands)
        key = (op, *identities, *attrs.items())
        if key not in self._applied:
            # Keeping the operands keeps their ids unique.
            self._applied[key] = self.record(op, operands, attrs), operands
        return self._applied[key][0]

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply an op to the primal values, and note how its results were made."""
        result = op(*map(self.primal, operands), **attrs)
        if not op.differentiable:
            return result
        variables = NO_VARIABLES.union(*map(self.variables_of, operands))
        outputs = tuple(
            Series(out, self, variables) if is_inexact(out.dtype) else out
            for out in (result if op.multiple else [result])
        )
        application = Application(op, operands, attrs, outputs)
        self.producers.update(dict.fromkeys(filter(self.owns, outputs), application))
        return outputs if op.multiple else outputs[0]

    def stream(self, value: Any, operator: Operator) -> Stream | None:
        """Apply an operator to `value`. None stands for a result that is identically zero."""
        # Derivations are generators that yield what they need, so that depth costs no Python stack.
        stack: list[tuple[tuple[Any, Operator] | None, Derivation]] = [
            (None, _ask(value, operator))
        ]
        answer: Stream | None = None
        while stack:
            key, derivation = stack[-1]
            if key is not None:
                self.resume(key[0])
            try:
                value, operator = derivation.send(answer)
            except StopIteration as finished:
                answer = finished.value
                stack.pop()
                if key is not None:
                    self._streams[key] = answer
                continue
            answer = None
            if not operator[0].directions:
                answer = Stream(self.primal(value))
            elif self.owns(value) and value.streams is not None:
                answer = value.streams[operator]
            elif self.variables_of(value):
                if (value, operator) in self._streams:
                    answer = self._streams[value, operator]
                else:
                    stack.append(((value, operator), self._derive_possible(value, operator)))
        return answer

    def resume(self, value: Any) -> None:
        """Take note that the next ops are for a derivative of `value`."""

    def derive(self, value: Any, operator: Operator) -> Derivation:
        """Take one step: the operator on `value`, from derivatives of its producer's operands."""
        if value in self._shift_origins:
            return (yield from self._through_shift(value, operator))
        node = self.producer(value)
        position = next(k for k, out in enumerate(node.outputs) if out is value)
        if isinstance(node.op, Composite):
            return (yield self._decomposed(node)[position], operator)
        # First derivatives are cheapest from the partial, which all directions share.
        is_higher = any(len(term.directions) > 1 for term in operator)
        if is_higher and isinstance(node.op, Elementwise) and node.op.up_to_constant:
            return (yield node.op.up_to_constant(*node.inputs), operator)
        if node.op.linear and not node.op.multiple:
            streams = yield from self._operand_streams(node, position, operator)
            operands = list(map(self.primal, node.inputs))
            return through_linear(node.op, streams, operands, self.primal(value), node.attrs)
        if isinstance(node.op, BilinearOp) or node.op is prim.multiply:
            result = yield from self._through_product(node, operator)
        elif node.op is prim.divide and self.variables_of(node.inputs[1]):
            result = yield from self._through_quotient(node, operator)
        elif isinstance(node.op, Elementwise):
            result = yield from self._through_elementwise(node, node.op, operator)
        else:
            result = yield from self._through_jvp_rule(node, position, operator)
        return None if result is None else masked(broadcast(result.value, value.shape), result.live)

    def _derive_possible(self, value: Any, operator: Operator) -> Derivation:
        """Drop the terms along a variable that `value` does not depend on, and derive the rest."""
        variables = self.variables_of(value)
        possible = tuple(
            term for term in operator if all(number in variables for number, _ in term.directions)
        )
        if len(possible) == len(operator):
            return (yield from self.derive(value, operator))
        return (yield value, possible) if possible else None

    def _at_operand(self, node: Application, position: int, k: int, operator: Operator) -> Operator:
        """Restate an operator on a result for operand `k`, whose rows may lie on another axis."""
        if not any(x.ndim for term in operator for x in term.factors):
            return operator
        axis_map = node.op.axis_map([type_of(x) for x in node.op.typed(node.inputs)], node.attrs)
        followed = axis_map[position] if node.op.multiple else axis_map
        terms = []
        for term in operator:
            # An operand that does not follow the rows does not depend on the term's variables.
            has_rows = any(x.ndim for x in term.factors)
            terms.append(term._replace(axis=followed[term.axis][k] or 0) if has_rows else term)
        return tuple(terms)

    def _operand_streams(
        self, node: Application, position: int, operator: Operator
    ) -> Generator[tuple[Any, Operator], Stream | None, list[Stream | None]]:
        streams = []
        for k, operand in enumerate(node.inputs):
            streams.append((yield operand, self._at_operand(node, position, k, operator)))
        return streams

    def _decomposed(self, node: Application) -> Sequence[Any]:
        assert isinstance(node.op, Composite)
        if node not in self._rule_results:
            result = node.op.decompose(node.inputs, node.attrs)
            self._rule_results[node] = result if node.op.multiple else [result]
        return self._rule_results[node]

    def _through_product(self, node: Application, operator: Operator) -> Derivation:
        x, y = node.inputs
        of_x, of_y = yield from self._operand_streams(node, 0, operator)
        is_elementwise = node.op is prim.multiply
        if is_elementwise and x is y:
            # All the streams of a square share one doubling.
            products = [_Product(of_x, Stream(self.primal(prim.add(x, x))))]
        else:
            products = [
                _Product(of_x, Stream(self.primal(y))),
                _Product(Stream(self.primal(x)), of_y),
            ]
        if self.variables_of(x) and self.variables_of(y):
            for left, right, term, weight in product_splits(operator):
                a = yield x, left
                b = yield y, right
                products.append(_Product(a, b, term, weight))
        terms = []
        for a, b, term, weight in _collect_like_terms(products) if is_elementwise else products:
            product = times(a, b) if is_elementwise else through_bilinear(node.op, a, b, node.attrs)
            terms.append(_Weighted(product, term, weight))
        return _weighted_total(terms, node.outputs[0].ndim)

    def _through_quotient(self, node: Application, operator: Operator) -> Derivation:
        (out,) = node.outputs
        y = node.inputs[1]
        numerator, divisor = yield from self._operand_streams(node, 0, operator)
        terms = [_Weighted(times(Stream(self.primal(out)), divisor))]
        for left, right, term, weight in product_splits(operator):
            inner = yield y, right
            outer = (yield out, left) if inner else None
            terms.append(_Weighted(times(outer, inner), term, weight))
        return through_quotient(numerator, _weighted_total(terms, out.ndim), self.primal(y))

    def _through_elementwise(
        self, node: Application, op: Elementwise, operator: Operator
    ) -> Derivation:
        (out,) = node.outputs
        primals = list(map(self.primal, node.inputs))
        terms = []
        for k, operand in enumerate(node.inputs):
            if not self.variables_of(operand):
                continue
            if (node, k) not in self._rule_results:
                self._rule_results[node, k] = op.partial(k, node.inputs, out, node.attrs)
            partial = self._rule_results[node, k]
            if partial is None:
                continue
            if self.variables_of(partial):
                for left, right, term, weight in chain_splits(operator):
                    inner = yield operand, right
                    outer = (yield partial, left) if inner else None
                    terms.append(_Weighted(times(outer, inner), term, weight))
            top = yield operand, self._at_operand(node, 0, k, operator)
            terms.append(_Weighted(through_partial(op, k, self.primal(partial), top, primals)))
        return _weighted_total(terms, out.ndim)

    def _through_jvp_rule(self, node: Application, position: int, operator: Operator) -> Derivation:
        """Take one derivative by the op's rule, and the others of what that rule computes."""
        out = node.outputs[position]
        is_sum = len(operator) > 1 or operator[0].stack is not None
        terms = []
        if is_sum or len(operator[0].directions) == 1:
            # The operands' top orders enter linearly, so they stay collapsed in one stream.
            streams = yield from self._operand_streams(node, position, operator)
            terms.append(self._jvp(node, streams, False)[position])
        for term in operator:
            if len(term.directions) > 1:
                shifts = []
                for operand in node.inputs:
                    shifts.append((yield from self._shift(operand, term.directions, is_sum)))
                tangent = self._jvp(node, shifts, True)[position]
                if tangent is not None:
                    stream = yield tangent.value, single(term.directions[1:])
                    terms.append(weighted(stream, term, out.ndim))
        return total(terms)

    def _jvp(
        self, node: Application, streams: Sequence[Stream | None], tracked: bool
    ) -> Sequence[Stream | None]:
        """Apply the op's forward rule once for these streams, to series or to primal values."""
        if not any(streams):
            return [None] * len(node.outputs)
        key = (node, tracked, *(stream and tuple(map(id, stream)) for stream in streams))
        if key not in self._rule_results:
            operands = [x if tracked else self.primal(x) for x in node.inputs]
            outputs = tuple(x if tracked else self.primal(x) for x in node.outputs)
            out = outputs if node.op.multiple else outputs[0]
            found = through_rule(node.op, streams, operands, out, node.attrs)
            self._rule_results[key] = found, streams
        return self._rule_results[key][0]

    def _shift(
        self, value: Any, directions: MultiIndex, without_top: bool
    ) -> Generator[tuple[Any, Operator], Stream | None, Stream | None]:
        """Make the series of the derivative of `value` along the first of the directions.

        Its mask holds at every order. With `without_top`, the derivative along all of the
        directions counts as zero.
        """
        first = directions[0]
        streams = []
        for _, lower, _ in leibniz_terms(directions[1:])[: -1 if without_top else None]:
            streams.append((yield value, single((first, *lower))))
        if not any(streams):
            return None
        origin = (value, first, directions if without_top else ())
        if origin not in self._shifts:
            inner = streams[0].value if streams[0] else zeros_like(value)
            shift = self._shifts[origin] = Series(inner, self, self.variables_of(value))
            self._shift_origins[shift] = origin
        return Stream(self._shifts[origin], live_in_any(streams))

    def _through_shift(self, shift: Series, operator: Operator) -> Derivation:
        value, first, omitted = self._shift_origins[shift]
        (term,) = operator
        longer = single((first, *term.directions))
        return None if longer[0].directions == omitted else (yield value, longer)


class _Product(NamedTuple):
    """One term of Leibniz's rule: two streams, with `weight` times the coefficient of `term`."""

    left: Stream | None
    right: Stream | None
    term: Partial = Partial(())
    weight: float = 1


def _collect_like_terms(products: Sequence[_Product]) -> list[_Product]:
    """Merge the commutative products of equal factors, as a square or `f * f'` has in pairs."""
    collected: dict[Hashable, _Product] = {}
    for product in products:
        left, right, term, weight = product
        if left and right:
            factors = frozenset(tuple(map(id, stream)) for stream in (left, right))
            key = (factors, term.weight, term.stack, term.axis, *map(id, term.factors))
            earlier = collected[key].weight if key in collected else 0
            collected[key] = product._replace(weight=earlier + weight)
    return list(collected.values())


class _Weighted(NamedTuple):
    """A stream, with `weight` times the coefficient of `term`."""

    stream: Stream | None
    term: Partial = Partial(())
    weight: float = 1


def _weighted_total(terms: Sequence[_Weighted], ndim: int) -> Stream | None:
    """Add the terms up, applying each binomial weight of a derivative once."""
    groups: dict[Hashable, list[_Weighted]] = defaultdict(list)
    for x in terms:
        # Not by the coefficient's value, or the order of the sum would depend on the units.
        groups[id(x.term), x.weight].append(x)
    sums = []
    for group in groups.values():
        _, term, weight = group[0]
        sums.append(weighted(total([x.stream for x in group]), term, ndim, weight))
    return total(sums)


def weighted(stream: Stream | None, term: Partial, ndim: int, weight: float = 1) -> Stream | None:
    """Give a stream the coefficient of `term`, which is laid out for values of rank `ndim`."""
    if stream is None:
        return None
    value, live = stream
    if term.stack is not None:
        value = prim.reduce_sum(unbatch(value, *term.stack), 0)
        if type(live) is Batched and live.level == term.stack.level:
            live = any_example(live.inner)
    trailing_axes = range(1, ndim - term.axis)
    factors = [expand_dims(x, trailing_axes) if x.ndim else x for x in term.factors]
    # A sum of real derivatives may travel through complex values, or those of another precision.
    factors = [astype(x, value.dtype) for x in factors]
    coefficient: Any = math.prod(factors, start=float(term.weight * weight))
    if factors or coefficient != 1:
        value = prim.multiply(value, coefficient)
    return Stream(value, live)


def _ask(value: Any, operator: Operator) -> Derivation:
    return (yield value, operator)
