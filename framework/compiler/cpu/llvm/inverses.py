"""The inverse circular and hyperbolic functions, built on one arctangent and on `maths.log1p`."""

import math

from framework.compiler.cpu.llvm.builder import Register
from framework.compiler.cpu.llvm.maths import copysign, fabs, log1p, polynomial
from framework.compiler.cpu.llvm.polynomials import atan_remainder, fit
from prim.dtypes import float32, float64

_ATAN_TERMS = {float32: 9, float64: 21}
# From here on, x * x + 1 and x * x - 1 are x * x to every digit, and the square would soon overflow.
_HUGE = 2.0**56


def atan2(y: Register, x: Register) -> Register:
    b, rise, run = y.builder, fabs(y), fabs(x)
    steep = rise > run
    ratio = b.select(steep, run, rise) / b.select(steep, rise, run)
    # Two zeros or two infinities have an angle, though they have no ratio.
    ratio = b.select(b.compare("==", rise, run), b.select(run > 0, 1, run), ratio)
    z = ratio * ratio
    angle = b.fma(
        ratio * z, polynomial(z, fit(atan_remainder, 0.0, 1.0, _ATAN_TERMS[y.dtype])), ratio
    )
    angle = b.select(steep, math.pi / 2 - angle, angle)
    return copysign(b.select(b.intrinsic("copysign", 1, x) < 0, math.pi - angle, angle), y)


def atan(x: Register) -> Register:
    return atan2(*x.builder.alike(x, 1))


def _other_leg(x: Register) -> Register:
    return x.builder.intrinsic("sqrt", (1 - x) * (1 + x))


def asin(x: Register) -> Register:
    return atan2(x, _other_leg(x))


def acos(x: Register) -> Register:
    return atan2(_other_leg(x), x)


def _log_of_sum(size: Register, less_one: Register) -> Register:
    """log(1 + less_one), which for a huge size is log(2 * size)."""
    b, huge = size.builder, size > _HUGE
    logarithm = log1p(b.select(huge, size, less_one))
    return b.select(huge, logarithm + math.log(2), logarithm)


def asinh(x: Register) -> Register:
    size, square = fabs(x), x * x
    return copysign(
        _log_of_sum(size, size + square / (1 + x.builder.intrinsic("sqrt", 1 + square))), x
    )


def acosh(x: Register) -> Register:
    b, excess = x.builder, x - 1
    return b.select(x < 1, math.nan, _log_of_sum(x, excess + b.intrinsic("sqrt", excess * (x + 1))))


def atanh(x: Register) -> Register:
    b, size = x.builder, fabs(x)
    return b.select(size > 1, math.nan, copysign(0.5 * log1p(2 * size / (1 - size)), x))
