"""Elementwise functions, arranged so that every derivative is accurate too."""

import math

import numpy as np

from prim.families import composite
from prim.operand import Value
from prim.primitives import equal, exp, log1p, maximum, power, select, sin, sqrt, stop_gradient
from prim.samples import Draw, Interval, Sample

__all__ = ["clip", "hypot", "lerp", "logaddexp", "sinc"]

_SINC_SERIES = [(-1) ** k * 4**k / math.factorial(2 * k + 1) for k in range(14)]


@composite(samples=[Sample((2, 3)), Sample(Draw((3,), Interval(-0.1, 0.1)))])
def sinc(x: Value) -> Value:
    """sin(pi x) / (pi x), and 1 at 0."""
    # The quotient's derivatives cancel all their digits near 0, so a series in (angle / 2)**2 serves there.
    angle = math.pi * x
    near = abs(angle) < 2
    square = power(0.5 * select(near, angle, 0), exponent=2)
    series: Value = _SINC_SERIES[-1]
    for coefficient in reversed(_SINC_SERIES[:-1]):
        series = series * square + coefficient
    far = select(near, 1, angle)
    return select(near, series, sin(far) / far)


@composite(samples=[Sample((2, 3), (3,))], kernel=np.logaddexp)
def logaddexp(x: Value, y: Value) -> Value:
    """log(exp(x) + exp(y)). An operand of -inf gets no gradient."""
    x, y = maximum.typed((x, y))
    # Either arrangement is the whole smooth function, so choosing one adds no kink at a tie.
    ordered = x >= y
    high, low = select(ordered, x, y), select(ordered, y, x)
    gap = select(equal(x, y) & equal(abs(x), math.inf), -math.inf, low - high)
    return select(equal(x, y) & equal(x, -math.inf), -math.inf, high + log1p(exp(gap)))


def root_of_sum(total: Value, p: float = 2) -> Value:
    """The p-th root of a sum of p-th powers. At 0 it has a norm's conventional slope, 0."""
    # A norm has no second derivative at 0. The power 1.5 has slope 0 there, and then gives NaN rather than a number.
    zero = equal(total, 0)
    safe = select(zero, 1, total)
    root = sqrt(safe) if p == 2 else power(safe, exponent=1 / p)
    return select(zero, power(select(zero, total, 1), exponent=1.5), root)


def usable_scale(magnitude: Value) -> Value:
    """`magnitude` where one can divide by it, else 1."""
    return select((magnitude > 0) & (magnitude < math.inf), magnitude, 1)


@composite(samples=[Sample(Draw((2, 3), Interval(0.5, 2.0)), (3,))])
def hypot(x: Value, y: Value) -> Value:
    """sqrt(x**2 + y**2), without overflow."""
    x, y = maximum.typed((x, y))
    scale = usable_scale(maximum(abs(stop_gradient(x)), abs(stop_gradient(y))))
    length = scale * root_of_sum(power(x / scale, exponent=2) + power(y / scale, exponent=2))
    # Infinite even if the other side is NaN, as IEEE 754 has it.
    return select(equal(abs(x), math.inf), abs(x), select(equal(abs(y), math.inf), abs(y), length))


@composite(samples=[Sample((2, 3), Draw((3,), Interval(-1.0, -0.5)), Draw((), Interval(0.5, 1.0)))])
def clip(x: Value, low: Value, high: Value) -> Value:
    """`x` held between two bounds, with slope 1 on the bounds themselves."""
    raised = select(x < low, low, x)
    return select(raised > high, high, raised)


@composite(samples=[Sample((2, 3), (3,), (2, 1))])
def lerp(x: Value, y: Value, weight: Value) -> Value:
    """x + weight * (y - x), exact at both ends."""
    x, y, weight = maximum.typed((x, y, weight))
    return select(weight < 0.5, x + weight * (y - x), y - (1 - weight) * (y - x))
