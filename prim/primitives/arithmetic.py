"""Arithmetic, powers, extremes and rounding."""

import math
from collections.abc import Sequence

import numpy as np

from prim.dtypes import is_complex, is_inexact
from prim.errors import DTypeError
from prim.families import Elementwise, elementwise
from prim.families.elementwise import ANY, INEXACT, NUMBERS, ORDERED, REALS
from prim.layout import times
from prim.op import Rule
from prim.operand import Attrs
from prim.primitives.logic import equal
from prim.primitives.selection import cast, select, stop_gradient
from prim.primitives.transcendental import exp, log
from prim.registry import register
from prim.samples import Draw, Interval, Sample
from prim.shapes import Type
from prim.value import Value

__all__ = [
    "abs",
    "add",
    "divide",
    "floor",
    "floor_divide",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "pow",
    "power",
    "remainder",
    "round",
    "sign",
    "sqrt",
    "subtract",
]

_POSITIVE = Interval(0.5, 2.0)
_ANYWHERE = Interval(-2.0, 2.0)

add = elementwise(
    "add",
    doc="Add two operands.",
    numpy=np.add,
    derivative=(1, 1),
    linear_in=[(0, 1)],
    accepts=ANY,
)

subtract = elementwise(
    "subtract",
    doc="Subtract the second operand from the first.",
    numpy=np.subtract,
    derivative=(1, -1),
    linear_in=[(0, 1)],
    accepts=NUMBERS,
)

negative = elementwise(
    "negative",
    doc="Negate each element.",
    numpy=np.negative,
    derivative=-1,
    linear_in=[(0,)],
    accepts=NUMBERS,
)

multiply = elementwise(
    "multiply",
    doc="Multiply two operands.",
    numpy=np.multiply,
    derivative=(lambda _x, y, _out: y, lambda x, _y, _out: x),
    linear_in=[(0,), (1,)],
    accepts=ANY,
)

divide = elementwise(
    "divide",
    doc="Divide the first operand by the second.",
    numpy=np.divide,
    derivative=(lambda _x, y, _out: _reciprocal(y), lambda _x, y, out: -(out / y)),
    linear_in=[(0,)],
    check_on=(_ANYWHERE, _POSITIVE),
    accepts=INEXACT,
)
# The partial out / y is often out of range where its product with the cotangent is not, as in the
# second derivative of log(1e-25 * x).
divide.products = {1: lambda g, _x, y, out: times(-(g / y), out)}


def _reciprocal(y: Value | float) -> Value | float:
    return float("inf") if type(y) in (int, float) and y == 0 else 1 / y


sqrt = elementwise(
    "sqrt",
    doc="Compute the square root.",
    numpy=np.sqrt,
    derivative=lambda _x, out: 0.5 / out,
    check_on=_POSITIVE,
    accepts=INEXACT,
)


def _power_derivative(x: Value, _out: Value, *, exponent: float) -> Value | float | None:
    # Stopping at exponent 0 keeps every derivative of a polynomial finite at x = 0.
    if exponent in (0, 1):
        return exponent or None
    if exponent < 0:
        # A quotient's derivatives stay in range for longer than ever lower powers do.
        return exponent * divide(power(x, exponent=exponent), x)
    return exponent * (x if exponent == 2 else power(x, exponent=exponent - 1))


class _Power(Elementwise):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        result = super().infer(types, attrs)
        if not is_inexact(result.dtype) and isinstance(attrs["exponent"], float):
            raise DTypeError("a float exponent needs a floating base; cast it")
        return result


def _power(x: np.ndarray, *, exponent: float) -> np.ndarray:
    if exponent == 2 and is_inexact(x.dtype):
        return np.square(x)
    return np.power(x, exponent, dtype=x.dtype)


power = register(
    _Power(
        "power",
        doc="Raise each element to a constant exponent.",
        kernel=_power,
        partials=[_power_derivative],
        samples=[Sample((2, 3), exponent=3), Sample(Draw((2, 3), _POSITIVE), exponent=-1.5)],
        accepts=NUMBERS,
    )
)


def _pow_partial_base(x: Value, y: Value, _out: Value) -> Value:
    x, y = pow.typed((x, y))
    # At 0 ** 0 the derivative is 0 * inf as written. Any finite second factor gives the right 0.
    return y * pow(x, select(equal(x, 0) & equal(y, 0), 1, y) - 1)


def _pow_partial_exponent(x: Value | float, y: Value, out: Value) -> Value:
    if (type(x) is int or type(x) is float) and x > 0:
        return out * math.log(x)
    x, y = pow.typed((x, y))
    if is_complex(x):
        return out * log(select(equal(x, 0), 1, x))
    # At x = 0, the derivatives of x**y * log(x) along x are 0 below order y and infinite from there
    # on. So are those of -x**y if y is not whole, and of -x**(y - 0.5) if it is.
    zero = equal(x, 0) & (y > 0)
    fixed = stop_gradient(y)
    base = select(zero, x, 1)
    fractional = select(equal(fixed, floor(fixed)), fixed - 0.5, fixed)
    stand_in = pow(base, select(zero, fractional, 1))
    # Each further log(x) only flips the sign. A stand-in that moved with y would double the work at
    # every order.
    flips = exp(select(zero & (y < math.inf), fixed - y, 0))
    return select(zero, 0 - stand_in * flips, out * log(select(zero, 1, x)))


pow = elementwise(
    "pow",
    doc="Raise the first operand to the second.",
    numpy=np.power,
    derivative=(_pow_partial_base, _pow_partial_exponent),
    check_on=(_POSITIVE, _ANYWHERE),
    accepts=NUMBERS,
)

sign = elementwise(
    "sign", doc="Return -1, 0 or 1, by the sign.", numpy=np.sign, derivative=None, accepts=REALS
)

abs = elementwise(
    "abs",
    doc="Compute the absolute value. Its derivative at 0 is 0.",
    numpy=np.abs,
    derivative=lambda x, _out: sign(x),
    accepts=REALS,
)


def _maximum_partial(x: Value, y: Value) -> Value:
    x, y = maximum.typed((x, y))
    return select(equal(x, y), 0.5, cast(x > y, dtype=x.dtype))


class _Extreme(Elementwise):
    """The larger or the smaller of two operands.

    The one not chosen gets exactly zero, even from an infinite gradient, as in `sqrt(maximum(x,
    0))`.
    """

    def takes_part(self, k: int, operands: Sequence[Value]) -> Value:
        x, y = self.typed(operands)
        # A NaN operand leaves both partials 0, and must not hide a NaN in the gradient.
        # The partials do not read the result.
        is_flat = equal(self.partial(k, operands, x, {}), 0)
        return ~(is_flat & ((x < y) | (x > y)))

    def scale(
        self, k: int, tangent: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value:
        chosen = select(self.takes_part(k, operands), tangent, 0)
        return chosen * self.partial(k, operands, out, attrs)


def _extreme(name: str, which: str, kernel: Rule, partials: Sequence[Rule]) -> Elementwise:
    doc = f"Take the {which} of two operands. A tie shares the gradient equally."
    samples = [Sample(Draw((2, 3), _ANYWHERE), Draw((3,), _ANYWHERE))]
    return register(
        _Extreme(name, doc=doc, kernel=kernel, partials=partials, samples=samples, accepts=ORDERED)
    )


maximum = _extreme(
    "maximum",
    "larger",
    np.maximum,
    (lambda x, y, _out: _maximum_partial(x, y), lambda x, y, _out: _maximum_partial(y, x)),
)

minimum = _extreme(
    "minimum",
    "smaller",
    np.minimum,
    (lambda x, y, _out: _maximum_partial(y, x), lambda x, y, _out: _maximum_partial(x, y)),
)

floor = elementwise("floor", doc="Round down to a whole number.", numpy=np.floor, derivative=None)

round = elementwise(
    "round", doc="Round to the nearest whole number, ties to even.", numpy=np.rint, derivative=None
)

floor_divide = elementwise(
    "floor_divide",
    doc="Divide and round down, as in Python.",
    numpy=np.floor_divide,
    derivative=(None, None),
    check_on=(_ANYWHERE, _POSITIVE),
    accepts=REALS,
)

remainder = elementwise(
    "remainder",
    doc="Compute the remainder with the sign of the divisor, as in Python.",
    numpy=np.remainder,
    derivative=(1, lambda x, y, _out: -floor_divide(x, y)),
    check_on=(_ANYWHERE, _POSITIVE),
    accepts=REALS,
)
