"""The inverse circular and hyperbolic functions, built on one arctangent and on `maths.log1p`."""

import math

from framework.compiler.llvm.builder import Register
from framework.compiler.llvm.maths import copysign, fabs, log1p, polynomial
from framework.compiler.llvm.polynomials import atan_remainder, fit
from prim.dtypes import float32, float64

_ATAN_TERMS = {float32: 9, float64: 21}
# Above this, x * x + 1 and x * x - 1 are x * x to every digit, and the square soon overflows.
_HUGE = 2.0**56


def atan2(y: Register, x: Register) -> Register:
    b = y.builder
    abs_y = fabs(y)
    abs_x = fabs(x)
    steep = abs_y > abs_x
    ratio = b.select(steep, abs_x, abs_y) / b.select(steep, abs_y, abs_x)
    # Two zeros or two infinities have an angle, though they have no ratio.
    ratio = b.select(b.compare("==", abs_y, abs_x), b.select(abs_x > 0, 1, abs_x), ratio)
    z = ratio * ratio
    coefficients = fit(atan_remainder, 0.0, 1.0, _ATAN_TERMS[y.dtype])
    angle = b.fma(ratio * z, polynomial(z, coefficients), ratio)
    angle = b.select(steep, math.pi / 2 - angle, angle)
    x_is_negative = b.intrinsic("copysign", 1, x) < 0  # Also for -0.0.
    angle = b.select(x_is_negative, math.pi - angle, angle)
    return copysign(angle, y)


def atan(x: Register) -> Register:
    return atan2(*x.builder.alike(x, 1))


def _sqrt_one_minus_square(x: Register) -> Register:
    """Compute `sqrt(1 - x**2)`, without cancellation near 1."""
    return x.builder.intrinsic("sqrt", (1 - x) * (1 + x))


def asin(x: Register) -> Register:
    return atan2(x, _sqrt_one_minus_square(x))


def acos(x: Register) -> Register:
    return atan2(_sqrt_one_minus_square(x), x)


def _log1p_or_asymptote(magnitude: Register, argument: Register) -> Register:
    """Compute `log1p(argument)`, or its asymptote `log(2 * magnitude)` where that is huge."""
    b = magnitude.builder
    huge = magnitude > _HUGE
    logarithm = log1p(b.select(huge, magnitude, argument))
    return b.select(huge, logarithm + math.log(2), logarithm)


def asinh(x: Register) -> Register:
    magnitude = fabs(x)
    square = x * x
    root = x.builder.intrinsic("sqrt", 1 + square)
    argument = magnitude + square / (1 + root)
    return copysign(x.builder.minimum(magnitude, _log1p_or_asymptote(magnitude, argument)), x)


def acosh(x: Register) -> Register:
    b = x.builder
    excess = x - 1
    outside_domain = x < 1
    argument = excess + b.intrinsic("sqrt", excess * (x + 1))
    return b.select(outside_domain, math.nan, _log1p_or_asymptote(x, argument))


def atanh(x: Register) -> Register:
    magnitude = fabs(x)
    outside_domain = magnitude > 1
    result = x.builder.maximum(magnitude, 0.5 * log1p(2 * magnitude / (1 - magnitude)))
    return x.builder.select(outside_domain, math.nan, copysign(result, x))
