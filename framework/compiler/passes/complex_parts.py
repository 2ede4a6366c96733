"""Restates complex arithmetic in real and imaginary parts, so that no backend need know of it.

Each op reads its operands' parts and joins its result's, so the dataflow that derivatives follow
is unchanged. Between two such ops the join and the reading cancel. An op with no formula here, such
as an FFT, keeps its complex operands and runs by its own kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import prim
from framework.compiler.passes.markers import pending
from framework.compiler.passes.rewrites import scalar_of
from framework.core.symbol import Symbol
from prim.dtypes import DType, bool_, is_complex, real_dtype
from prim.families import BilinearOp
from prim.layout import add_up, astype, full, zeros_like
from prim.op import Op
from prim.operand import Attrs
from prim.primitives.complex_numbers import from_parts, part
from prim.primitives.norms import scale_for
from prim.value import Value

# These apply to each part alone, as do the ops that declare themselves linear.
_PARTWISE = (prim.add, prim.subtract, prim.negative, prim.identity, prim.stop_gradient, pending)


class _Parts(NamedTuple):
    """A complex value. None stands for a part that is the constant 0, and so costs nothing."""

    real: Any
    imaginary: Any

    @staticmethod
    def of(z: Value) -> "_Parts":
        real, imaginary = _dense_parts(z)
        if _is_zero(imaginary):
            return _Parts(real, None)
        return _Parts(None if _is_zero(real) else real, imaginary)

    def joined(self) -> Value:
        like = self.imaginary if self.real is None else self.real
        return from_parts(*(zeros_like(like) if x is None else x for x in self))

    def conjugate(self) -> "_Parts":
        return _Parts(self.real, _negated(self.imaginary))

    def map(self, function: Callable[[Value], Value]) -> "_Parts":
        return _Parts(*(x if x is None else function(x) for x in self))


def split_complex(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Record an op that takes or gives complex values as real ones. None says that it stays."""
    if not any(map(is_complex, inputs)) and not (op is prim.cast and attrs["dtype"].kind == "c"):
        return None
    if op in (prim.as_real, prim.fft, prim.irfft) or op.effectful or op.multiple:
        return None
    op.result_type(inputs, attrs)  # The parts might be accepted where the whole is not.
    if op in _FORMULAS:
        return _FORMULAS[op](*inputs, **attrs)
    if op is prim.multiply or isinstance(op, BilinearOp):
        x, y = map(_Parts.of, inputs)
        return _product(x, y, lambda a, b: op(a, b, **attrs)).joined()
    if op.linear or op in _PARTWISE:
        sides = [[part(x, which) if is_complex(x) else x for x in inputs] for which in (0, 1)]
        return from_parts(*(op(*side, **attrs) for side in sides))
    return None


def _dense_parts(z: Value) -> tuple[Value, Value]:
    return part(z, 0), part(z, 1)


def _is_zero(x: Any) -> bool:
    while x.node.op in (prim.broadcast_to, prim.reshape, prim.transpose):
        (x,) = x.node.inputs
    return scalar_of(x) == 0


def _negated(x: Value | None) -> Value | None:
    return None if x is None else -x


def _product(x: _Parts, y: _Parts, multiply: Callable[[Value, Value], Value]) -> _Parts:
    def times(a: Value | None, b: Value | None) -> Value | None:
        return None if a is None or b is None else multiply(a, b)

    return _Parts(
        add_up([times(x.real, y.real), _negated(times(x.imaginary, y.imaginary))]),
        add_up([times(x.real, y.imaginary), times(x.imaginary, y.real)]),
    )


def _divide(numerator: Value, divisor: Value) -> Value:
    x = _Parts.of(numerator)
    y = _Parts.of(divisor)
    if y.imaginary is None:
        return x.map(lambda side: side / y.real).joined()
    # The scale cancels. It keeps the squares in range.
    sizes = (abs(prim.stop_gradient(side)) for side in _dense_parts(divisor))
    scale = scale_for(prim.maximum(*sizes))
    scaled = y.map(lambda side: side / scale)
    square = _product(scaled, scaled.conjugate(), prim.multiply).real
    inverse = scaled.conjugate().map(lambda side: side / square)
    return _product(x, inverse, prim.multiply).map(lambda side: side / scale).joined()


def _exp(z: Value) -> Value:
    size, angle = _Parts.of(z)
    if angle is None:
        return _Parts(prim.exp(size), None).joined()
    turn = _Parts(prim.cos(angle), prim.sin(angle))
    if size is None:
        return turn.joined()
    # In two halves, since a part may be in range where the modulus is not.
    root = prim.exp(0.5 * size)
    return turn.map(lambda side: side * root * root).joined()


def _cast(x: Value, *, dtype: DType) -> Value:
    if dtype == bool_:
        return prim.not_equal(x, 0)
    if dtype.kind != "c":
        return astype(part(x, 0), dtype)
    sides = _dense_parts(x) if is_complex(x) else (x, full((), 0, real_dtype(dtype)))
    return from_parts(*(astype(side, real_dtype(dtype)) for side in sides))


def _equal(x: Value, y: Value) -> Value:
    real, imaginary = map(prim.equal, _dense_parts(x), _dense_parts(y))
    return real & imaginary


_FORMULAS: dict[Op, Callable[..., Value | None]] = {
    prim.cast: _cast,
    prim.conj: lambda z: _Parts.of(z).conjugate().joined(),
    prim.divide: _divide,
    prim.equal: _equal,
    prim.exp: _exp,
    prim.not_equal: lambda x, y: ~_equal(x, y),
    prim.power: lambda z, *, exponent: z * z if exponent == 2 else None,
}
