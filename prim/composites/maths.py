"""Elementwise functions, arranged so that every derivative is accurate too."""

import math

import numpy as np

from prim.families import composite
from prim.primitives import equal, exp, log1p, maximum, power, round, select, sin, sqrt, where
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["clip", "hypot", "lerp", "logaddexp", "sinc"]

_SINC_SERIES = [(-1) ** k * 4**k / math.factorial(2 * k + 1) for k in range(14)]


@composite(samples=[Sample((2, 3)), Sample(Draw((3,), Interval(-0.1, 0.1)))])
def sinc(x: Value) -> Value:
    """Compute sin(pi x) / (pi x), and 1 at 0."""
    # The quotient's derivatives cancel all their digits near 0, so a series in (angle / 2)**2
    # serves there.
    angle = math.pi * x
    near = abs(angle) < 2
    square = power(0.5 * select(near, angle, 0), exponent=2)
    series: Value | float = _SINC_SERIES[-1]
    for coefficient in reversed(_SINC_SERIES[:-1]):
        series = series * square + coefficient
    # Whole numbers come off exactly, before the product with pi can round the fraction away.
    whole = round(x)
    sign = 1 - 2 * abs(whole - 2 * round(0.5 * whole))
    return select(near, series, sign * sin(math.pi * (x - whole)) / select(near, 1, angle))


@composite(samples=[Sample((2, 3), (3,))], kernel=np.logaddexp)
def logaddexp(x: Value, y: Value) -> Value:
    """Compute log(exp(x) + exp(y)). An operand of -inf gets no gradient."""
    x, y = maximum.typed((x, y))
    # Either arrangement is the whole smooth function, so choosing one adds no kink at a tie.
    ordered = x >= y
    high = select(ordered, x, y)
    low = select(ordered, y, x)
    gap = select(equal(x, y) & equal(abs(x), math.inf), -math.inf, low - high)
    return select(equal(x, y) & equal(x, -math.inf), -math.inf, high + log1p(exp(gap)))


def root_of_sum(total: Value, p: float = 2) -> Value:
    """Take the p-th root of a sum of p-th powers, with a norm's conventional derivative 0 at 0."""
    # A norm has no second derivative at 0. The power 1.5 has derivative 0 there, and then gives NaN
    # rather than a number.
    zero = equal(total, 0)
    safe = select(zero, 1, total)
    root = sqrt(safe) if p == 2 else power(safe, exponent=1 / p)
    return select(zero, power(select(zero, total, 1), exponent=1.5), root)


@composite(samples=[Sample(Draw((2, 3), Interval(0.5, 2.0)), (3,))])
def hypot(x: Value, y: Value) -> Value:
    """Compute sqrt(x**2 + y**2), without overflow."""
    x, y = maximum.typed((x, y))
    # As the longer side plus a rest, no derivative along it is a difference of nearly equal terms.
    ordered = abs(x) >= abs(y)
    long = select(ordered, x, y)
    short = select(ordered, y, x)
    origin = equal(x, 0) & equal(y, 0)
    scale = abs(select(origin, 1, long))
    ratio = short / scale
    tip = root_of_sum(
        power(select(origin, x, 1), exponent=2) + power(select(origin, y, 1), exponent=2)
    )
    length = select(origin, tip, scale + short * (ratio / (1 + sqrt(1 + ratio * ratio))))
    # Infinite even if the other side is NaN, as IEEE 754 has it.
    return select(equal(abs(x), math.inf), abs(x), select(equal(abs(y), math.inf), abs(y), length))


@composite(samples=[Sample((2, 3), Draw((3,), Interval(-1.0, -0.5)), Draw((), Interval(0.5, 1.0)))])
def clip(x: Value, low: Value, high: Value) -> Value:
    """Clamp `x` between two bounds. The derivative on the bounds themselves is 1."""
    # `where`, since what is clipped has often overflowed, as in exp(x).clip(max=5).
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


@composite(samples=[Sample((2, 3), (3,), (2, 1))])
def lerp(x: Value, y: Value, weight: Value) -> Value:
    """Compute x + weight * (y - x), exactly at both ends."""
    x, y, weight = maximum.typed((x, y, weight))
    return select(weight < 0.5, x + weight * (y - x), y - (1 - weight) * (y - x))
