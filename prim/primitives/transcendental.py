"""Exponentials, logarithms, and the circular and hyperbolic functions."""

import math

import numpy as np

from prim.families import Elementwise, elementwise
from prim.families.elementwise import INEXACT
from prim.primitives.selection import select
from prim.samples import Interval
from prim.value import Value

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "sech_squared", "sigmoid", "sin", "tanh"]

exp = elementwise(
    "exp",
    doc="Compute the exponential.",
    numpy=np.exp,
    derivative=lambda _x, out: out,
    accepts=INEXACT,
)

expm1 = elementwise(
    "expm1",
    doc="Compute exp(x) - 1, accurately near 0.",
    numpy=np.expm1,
    # Not out + 1, which rounds to zero in the left tail.
    derivative=lambda x, _out: exp(x),
    accepts=INEXACT,
)

log = elementwise(
    "log",
    doc="Compute the natural logarithm.",
    numpy=np.log,
    derivative=lambda x, _out: 1 / x,
    check_on=Interval(0.5, 3.0),
    accepts=INEXACT,
)


def _log1p(x: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(x):  # NumPy's own loses the digits of a small real part.
        from scipy.special import log1p

        return log1p(x)
    return np.log1p(x)


log1p = elementwise(
    "log1p",
    doc="Compute log(1 + x), accurately near 0.",
    numpy=_log1p,
    derivative=lambda x, _out: 1 / (1 + x),
    check_on=Interval(-0.5, 2.0),
    accepts=INEXACT,
)

sin = elementwise(
    "sin", doc="Compute the sine.", numpy=np.sin, derivative=lambda x, _out: cos(x), accepts=INEXACT
)

cos: Elementwise = elementwise(
    "cos",
    doc="Compute the cosine.",
    numpy=np.cos,
    derivative=lambda x, _out: -sin(x),
    accepts=INEXACT,
)

tanh = elementwise(
    "tanh",
    doc="Compute the hyperbolic tangent.",
    numpy=np.tanh,
    # Not 1 - out**2, which rounds to zero in the tails while the derivative is still representable.
    derivative=lambda x, _out: sech_squared(x),
    accepts=INEXACT,
)


def _sech_squared(x: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(x):  # The reciprocal of a complex infinity is NaN.
        small = np.exp(np.where(x.real < 0, x, -x))
        return np.square(2 * small / (1 + small * small))
    return np.square(np.reciprocal(np.cosh(x)))


sech_squared: Elementwise = elementwise(
    "sech_squared",
    doc="Compute 1 / cosh(x)**2, the derivative of tanh.",
    numpy=_sech_squared,
    derivative=lambda x, out: -2 * (tanh(x) * out),
    accepts=INEXACT,
)
# 1 - tanh(x)**2 cancels in the tails. Its derivatives do not, since they lose the 1.
sech_squared.up_to_constant = lambda x: -(tanh(x) * tanh(x))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "c":
        is_left = x.real < 0
        small = np.exp(np.where(is_left, x, -x))
        return np.where(is_left, small, 1) / (1 + small)
    # Both exponents are at most 0, so nothing overflows and the left tail keeps its digits.
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


sigmoid = elementwise(
    "sigmoid",
    doc="Compute the logistic function 1 / (1 + exp(-x)).",
    numpy=_sigmoid,
    # Not out * (1 - out), which rounds to zero in the right tail.
    derivative=lambda x, _out: 0.25 * sech_squared(0.5 * x),
    accepts=INEXACT,
)


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return np.asarray(erf(x), x.dtype)


def erf_derivative(x: Value) -> Value:
    """Compute the derivative of `erf`."""
    # It is 0 long before 40, and beyond that the powers of x in its own derivatives overflow.
    clamped = select(abs(x) > 40, 40, x)
    return 2 / math.sqrt(math.pi) * exp(-(clamped * clamped))


erf = elementwise(
    "erf",
    doc="Compute the error function.",
    numpy=_erf,
    derivative=lambda x, _out: erf_derivative(x),
)
