"""Arithmetic, powers, extremes and rounding."""

import math
from collections.abc import Sequence

import numpy as np

from prim.errors import DTypeError
from prim.families import Elementwise, elementwise
from prim.families.elementwise import ANY, NUMBERS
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

_POSITIVE, _ANYWHERE = Interval(0.5, 2.0), Interval(-2.0, 2.0)

add = elementwise(
    "add",
    doc="Sum of two operands.",
    numpy=np.add,
    derivative=(1, 1),
    linear_in=[(0, 1)],
    accepts=ANY,
)

subtract = elementwise(
    "subtract",
    doc="Difference of two operands.",
    numpy=np.subtract,
    derivative=(1, -1),
    linear_in=[(0, 1)],
    accepts=NUMBERS,
)

negative = elementwise(
    "negative",
    doc="Each element negated.",
    numpy=np.negative,
    derivative=-1,
    linear_in=[(0,)],
    accepts=NUMBERS,
)

multiply = elementwise(
    "multiply",
    doc="Product of two operands.",
    numpy=np.multiply,
    derivative=(lambda _x, y, _out: y, lambda x, _y, _out: x),
    linear_in=[(0,), (1,)],
    accepts=ANY,
)

divide = elementwise(
    "divide",
    doc="Quotient of two operands.",
    numpy=np.divide,
    derivative=(lambda _x, y, _out: _reciprocal(y), lambda _x, y, out: -(out / y)),
    linear_in=[(0,)],
    check_on=(_ANYWHERE, _POSITIVE),
)


def _reciprocal(y: Value) -> Value:
    return float("inf") if type(y) in (int, float) and y == 0 else 1 / y


sqrt = elementwise(
    "sqrt",
    doc="Square root.",
    numpy=np.sqrt,
    derivative=lambda _x, out: 0.5 / out,
    check_on=_POSITIVE,
)


def _power_slope(x: Value, _out: Value, *, exponent: float) -> Value:
    # Stopping at exponent 0 keeps every derivative of a polynomial finite at x = 0.
    if exponent in (0, 1):
        return exponent or None
    return exponent * (x if exponent == 2 else power(x, exponent=exponent - 1))


class _Power(Elementwise):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        result = super().infer(types, attrs)
        if result.dtype.kind != "f" and isinstance(attrs["exponent"], float):
            raise DTypeError("a float exponent needs a floating base; cast it")
        return result


def _power(x: np.ndarray, *, exponent: float) -> np.ndarray:
    return (
        np.square(x)
        if exponent == 2 and x.dtype.kind == "f"
        else np.power(x, exponent, dtype=x.dtype)
    )


power = register(
    _Power(
        "power",
        doc="Each element raised to a constant exponent.",
        kernel=_power,
        partials=[_power_slope],
        samples=[Sample((2, 3), exponent=3), Sample(Draw((2, 3), _POSITIVE), exponent=-1.5)],
        accepts=NUMBERS,
    )
)


def _pow_slope_in_base(x: Value, y: Value, _out: Value) -> Value:
    x, y = pow.typed((x, y))
    # At 0 ** 0 the slope is 0 * inf as written. Any finite second factor gives the right 0.
    return y * pow(x, select(equal(x, 0) & equal(y, 0), 1, y) - 1)


def _pow_slope_in_exponent(x: Value, y: Value, out: Value) -> Value:
    if type(x) in (int, float) and x > 0:
        return out * math.log(x)
    x, y = pow.typed((x, y))
    # At x = 0, the derivatives of x**y * log(x) along x are 0 below order y and infinite from there on.
    # So are those of -x**y if y is not whole, and of -x**(y - 0.5) if it is.
    zero = equal(x, 0) & (y > 0)
    fixed = stop_gradient(y)
    stand_in = pow(
        select(zero, x, 1), select(zero, select(equal(fixed, floor(fixed)), fixed - 0.5, fixed), 1)
    )
    # Each further log(x) only flips the sign. A stand-in that moved with y would double the work at every order.
    flips = exp(select(zero & (y < math.inf), fixed - y, 0))
    return select(zero, 0 - stand_in * flips, out * log(select(zero, 1, x)))


pow = elementwise(
    "pow",
    doc="The first operand raised to the second.",
    numpy=np.power,
    derivative=(_pow_slope_in_base, _pow_slope_in_exponent),
    check_on=(_POSITIVE, _ANYWHERE),
    accepts=NUMBERS,
)

sign = elementwise(
    "sign", doc="-1, 0 or 1, by the sign.", numpy=np.sign, derivative=None, accepts=NUMBERS
)

abs = elementwise(
    "abs",
    doc="Absolute value, with slope 0 at 0.",
    numpy=np.abs,
    derivative=lambda x, _out: sign(x),
    accepts=NUMBERS,
)


def _share_of_larger(x: Value, y: Value) -> Value:
    x, y = maximum.typed((x, y))
    return select(equal(x, y), 0.5, cast(x > y, dtype=x.dtype))


class _Extreme(Elementwise):
    """The operand not chosen gets exactly zero, even from an infinite gradient, as in `sqrt(maximum(x, 0))`."""

    def takes_part(self, k: int, operands: Sequence[Value]) -> Value:
        x, y = self.typed(operands)
        # A NaN operand leaves both shares 0, and must not hide a NaN in the gradient.
        return ~(equal(self.partial(k, operands, None, {}), 0) & ((x < y) | (x > y)))

    def scale(
        self, k: int, change: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value:
        return select(self.takes_part(k, operands), change, 0) * self.partial(
            k, operands, out, attrs
        )


def _extreme(name: str, which: str, kernel: Rule, partials: Sequence[Rule]) -> Elementwise:
    doc = f"The {which} of two operands. A tie shares the gradient equally."
    samples = [Sample(Draw((2, 3), _ANYWHERE), Draw((3,), _ANYWHERE))]
    return register(
        _Extreme(name, doc=doc, kernel=kernel, partials=partials, samples=samples, accepts=ANY)
    )


maximum = _extreme(
    "maximum",
    "larger",
    np.maximum,
    (lambda x, y, _out: _share_of_larger(x, y), lambda x, y, _out: _share_of_larger(y, x)),
)

minimum = _extreme(
    "minimum",
    "smaller",
    np.minimum,
    (lambda x, y, _out: _share_of_larger(y, x), lambda x, y, _out: _share_of_larger(x, y)),
)

floor = elementwise(
    "floor", doc="The largest whole number not above each element.", numpy=np.floor, derivative=None
)

round = elementwise(
    "round", doc="The nearest whole number, ties to even.", numpy=np.rint, derivative=None
)

floor_divide = elementwise(
    "floor_divide",
    doc="Quotient rounded down, as in Python.",
    numpy=np.floor_divide,
    derivative=(None, None),
    check_on=(_ANYWHERE, _POSITIVE),
    accepts=NUMBERS,
)

remainder = elementwise(
    "remainder",
    doc="Remainder with the sign of the divisor, as in Python.",
    numpy=np.remainder,
    derivative=(1, lambda x, y, _out: -floor_divide(x, y)),
    check_on=(_ANYWHERE, _POSITIVE),
    accepts=NUMBERS,
)
