"""The remaining circular and hyperbolic functions, and their inverses."""

import numpy as np

from prim.dtypes import is_complex
from prim.families import elementwise
from prim.families.elementwise import INEXACT
from prim.op import Op
from prim.primitives.arithmetic import maximum, power
from prim.primitives.logic import equal
from prim.primitives.selection import select, stop_gradient
from prim.samples import Interval
from prim.value import Value

__all__ = ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan"]

_INSIDE_UNIT = Interval(-0.8, 0.8)


def _inverse_root(x: Value) -> Value:
    return power(x, exponent=-0.5)


def _one_minus_square(x: Value) -> Value:
    if is_complex(x):
        return (1 - x) * (1 + x)
    # The product keeps the value's digits near 1, and the difference keeps the derivative's near 0.
    return select(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _inside_unit(x: Value) -> tuple[Value, Value]:
    """Return where `x` is outside [-1, 1], and `x` with its reciprocal there, safe to square."""
    large = abs(x) > 1
    return large, select(large, 1 / select(large, x, 1), x)


def _atan_derivative(x: Value, _out: Value) -> Value:
    if is_complex(x):
        return 1 / (1 + x * x)
    large, small = _inside_unit(x)
    return select(large, small * small, 1) / (1 + small * small)


def _asinh_derivative(x: Value, _out: Value) -> Value:
    if is_complex(x):
        return _inverse_root(1 + x * x)
    large, small = _inside_unit(x)
    return select(large, abs(small), 1) * _inverse_root(1 + small * small)


def _over_squared_radius(x: Value, y: Value) -> Value:
    """Compute x / (x**2 + y**2), scaled so that the squares stay in range."""
    x, y = maximum.typed((x, y))
    scale = maximum(abs(stop_gradient(x)), abs(stop_gradient(y)))
    # Infinitely far out, any direction gives the limit, 0.
    far = equal(scale, np.inf)
    x = select(far, 1, x / scale)
    y = select(far, 1, y / scale)
    return x / (x * x + y * y) / scale


tan = elementwise(
    "tan",
    doc="Compute the tangent.",
    numpy=np.tan,
    derivative=lambda _x, out: 1 + out * out,
    check_on=Interval(-1.0, 1.0),
    accepts=INEXACT,
)

sinh = elementwise(
    "sinh",
    doc="Compute the hyperbolic sine.",
    numpy=np.sinh,
    derivative=lambda x, _out: cosh(x),
    accepts=INEXACT,
)

cosh: Op = elementwise(
    "cosh",
    doc="Compute the hyperbolic cosine.",
    numpy=np.cosh,
    derivative=lambda x, _out: sinh(x),
    accepts=INEXACT,
)

asin = elementwise(
    "asin",
    doc="Compute the inverse sine.",
    numpy=np.arcsin,
    derivative=lambda x, _out: _inverse_root(_one_minus_square(x)),
    check_on=_INSIDE_UNIT,
    accepts=INEXACT,
)

acos = elementwise(
    "acos",
    doc="Compute the inverse cosine.",
    numpy=np.arccos,
    derivative=lambda x, _out: -_inverse_root(_one_minus_square(x)),
    check_on=_INSIDE_UNIT,
    accepts=INEXACT,
)

atan = elementwise(
    "atan",
    doc="Compute the inverse tangent.",
    numpy=np.arctan,
    derivative=_atan_derivative,
    accepts=INEXACT,
)

atan2 = elementwise(
    "atan2",
    doc="Compute the angle of the point (x, y), given y first and x second.",
    numpy=np.arctan2,
    derivative=(
        lambda y, x, _out: _over_squared_radius(x, y),
        lambda y, x, _out: -_over_squared_radius(y, x),
    ),
    check_on=(Interval(0.5, 2.0), Interval(-2.0, 2.0)),
)

asinh = elementwise(
    "asinh",
    doc="Compute the inverse hyperbolic sine.",
    numpy=np.arcsinh,
    derivative=_asinh_derivative,
    accepts=INEXACT,
)

acosh = elementwise(
    "acosh",
    doc="Compute the inverse hyperbolic cosine.",
    numpy=np.arccosh,
    derivative=lambda x, _out: _inverse_root(x - 1) * _inverse_root(x + 1),
    check_on=Interval(1.5, 3.0),
    accepts=INEXACT,
)

atanh = elementwise(
    "atanh",
    doc="Compute the inverse hyperbolic tangent.",
    numpy=np.arctanh,
    derivative=lambda x, _out: 1 / _one_minus_square(x),
    check_on=_INSIDE_UNIT,
    accepts=INEXACT,
)
