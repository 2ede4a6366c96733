"""Taylor mode: a value that carries all its derivatives along one curve, from the first-order rules alone.

Linear ops act on each derivative and products follow Leibniz's rule. For any other op, derivative
`k` of the result is derivative `k - 1` of what its `jvp` rule makes of series. Rules lead back to
ops already met (sin to cos to sin), so remembering each application keeps the cost polynomial.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

import prim
from framework.core.levels import Wrapper, refuse_escaped
from prim.families import Bilinear, Composite, Elementwise
from prim.layout import add_up, zeros_like
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.value import Value

# By level, the applications made so far while one of the caller's ops is being expanded.
_EXPANDING: ContextVar[dict[int, dict[Hashable, Any]] | None] = ContextVar(
    "expanding", default=None
)


class Series(Wrapper):
    """`inner`, and its derivatives up to `order`. `derive(k)` works one out; None stands for zero."""

    __slots__ = ("derive", "dtype", "known", "order", "shape")

    def __init__(
        self, inner: Value, derive: Callable[[int], Value], order: int, level: int
    ) -> None:
        self.inner, self.derive, self.order, self.level = inner, derive, order, level
        self.shape, self.dtype, self.known = inner.shape, inner.dtype, [inner]

    def derivative(self, k: int) -> Value:
        while len(self.known) <= k:
            self.known.append(self.derive(len(self.known)))
        return self.known[k]

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        expanding = _EXPANDING.get() or {}
        if self.level in expanding:
            return self._remembered(expanding[self.level], op, operands, attrs)
        token = _EXPANDING.set({**expanding, self.level: {}})
        try:
            # Finishing each of the caller's ops at once keeps the recursion shallow and frees the rest.
            with np.errstate(all="ignore"):
                result = self.apply(op, operands, attrs)
                return tuple(map(self._finished, result)) if op.multiple else self._finished(result)
        finally:
            _EXPANDING.reset(token)

    def _finished(self, value: Value) -> Value:
        primal, derivatives = split_series(value, self.level, self.order)
        return make_series(primal, derivatives, self.level)

    def _remembered(
        self, memory: dict[Hashable, Any], op: Op, operands: Sequence[Value], attrs: Attrs
    ) -> Value:
        key = (op, *(repr(x) if type(x) in LITERALS else id(x) for x in operands), *attrs.items())
        if key not in memory:
            memory[key] = (
                self._expand(op, operands, attrs),
                operands,
            )  # Keeping the operands keeps their ids unique.
        return memory[key][0]

    def _expand(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        primals = [self._term(x, 0) for x in operands]
        result = op(*primals, **attrs)
        if not op.differentiable or not (op.multiple or result.dtype.kind == "f"):
            return result

        def by_linearity(k: int) -> Value:
            terms = [self._term(x, k) for x in operands]
            return (
                None
                if all(term is None for term in terms)
                else op.jvp(terms, primals, result, attrs)
            )

        def by_leibniz(k: int) -> Value:
            pairs = [
                (math.comb(k, j), self._term(operands[0], j), self._term(operands[1], k - j))
                for j in range(k + 1)
            ]
            terms = [
                (count, op(a, b, **attrs))
                for count, a, b in pairs
                if a is not None and b is not None
            ]
            return add_up([term if count == 1 else term * float(count) for count, term in terms])

        @functools.cache
        def rate() -> Any:
            return op.jvp([self._shifted(x) for x in operands], operands, expanded, attrs)

        def series(out: Value, derive: Callable[[int], Value]) -> Value:
            return Series(out, derive, self.order, self.level) if out.dtype.kind == "f" else out

        def by_rule(k: int, index: int | None = None) -> Value:
            return self._term(rate() if index is None else rate()[index], k - 1)

        expanded: Any
        if op.multiple:
            expanded = tuple(
                series(out, functools.partial(by_rule, index=i)) for i, out in enumerate(result)
            )
        elif op.linear or (isinstance(op, Elementwise) and not any(map(callable, op.partials))):
            expanded = series(result, by_linearity)
        else:
            expanded = series(
                result, by_leibniz if op is prim.multiply or isinstance(op, Bilinear) else by_rule
            )
        return expanded

    def _term(self, value: Value, k: int) -> Value:
        if type(value) is Series and value.level == self.level:
            return value.derivative(k)
        return None if k else value

    def _shifted(self, value: Value) -> Value:
        """The series of the first derivative of `value`."""
        if type(value) is not Series or value.level != self.level:
            return None
        memory = (_EXPANDING.get() or {})[self.level]
        if id(value) not in memory:
            first = value.derivative(1)
            first = zeros_like(value) if first is None else first
            memory[id(value)] = Series(
                first, lambda k: value.derivative(k + 1), self.order, self.level
            )
        return memory[id(value)]


def make_series(primal: Value, derivatives: Sequence[Value], level: int) -> Value:
    """`primal` with its first, second and later derivatives, any of which may be None."""
    if all(derivative is None for derivative in derivatives):
        return primal
    return Series(primal, lambda k: derivatives[k - 1], len(derivatives), level)


def split_series(value: Value, level: int, order: int) -> tuple[Value, list[Value]]:
    """The primal, and the derivatives at that level, each perhaps None."""
    if type(value) is Series and value.level == level:
        return value.inner, [value.derivative(k) for k in range(1, order + 1)]
    return value, [None] * order
