"""Elementwise functions, arranged so that every derivative is accurate too."""

import math

import numpy as np

from prim.composites.scaling import rescued
from prim.families import composite
from prim.primitives import (
    equal,
    exp,
    log1p,
    maximum,
    minimum,
    power,
    round,
    select,
    sin,
    stop_gradient,
    where,
)
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["clip", "lerp", "logaddexp", "sinc"]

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


def clamp_cosine(cosine: Value) -> Value:
    """Take off the rounding error that carries a cosine past ±1, and keep every derivative."""
    fixed = stop_gradient(cosine)
    return cosine - (fixed - minimum(maximum(fixed, -1), 1))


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
    near_x = weight < 0.5
    start = select(near_x, x, y)
    step = select(near_x, weight, weight - 1)

    def with_care() -> Value:
        stays = (equal(step, 0) | equal(x, y)) & equal(x, x) & equal(y, y) & equal(step, step)
        half_gap = 0.5 * y - 0.5 * x
        by_halves = 2 * (0.5 * start + step * half_gap)
        weighted = (1 - weight) * x + weight * y
        return select(stays, start, select(abs(half_gap) < math.inf, by_halves, weighted))

    return rescued(start + step * (y - x), with_care)
