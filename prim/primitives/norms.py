"""Lengths, whose powers may be out of range where they and their derivatives are not.

These are primitives because a scale would not cancel in time: a formula that divides by one and
multiplies by it again takes cotangents and second derivatives out of range in between. Their
derivatives are unit vectors, in which it does.
"""

import math

import numpy as np

from prim.families import elementwise, reduction
from prim.families.elementwise import FLOATS
from prim.layout import reshaped
from prim.primitives.arithmetic import maximum, minimum, power, sign, sqrt
from prim.primitives.logic import equal
from prim.primitives.reductions import largest, reduce_sum, smallest
from prim.primitives.selection import select, stop_gradient
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["hypot", "p_norm"]


def scale_for(peak: Value, floor: float = 0.0) -> Value:
    """Choose a power of two near `peak`, or near `floor` if that is larger.

    It and its reciprocal are normal numbers, so scaling by either is exact.
    """
    info = np.finfo(peak.dtype)
    size = minimum(maximum(peak, max(floor, float(info.tiny))), 1 / float(info.tiny))
    step = 2.0 ** (info.nmant + 1)
    is_large = size > 1
    size = select(is_large, size * (1 / step), size)
    # The sum rounds `size` up to a power of two, or to 0 if it is one (Rump's NextPowerTwo).
    rounded = maximum((size * step + size) - size * step, size)
    return select(is_large, rounded * step, rounded)


def _cone_tip(length: Value) -> Value:
    """Give 0, with a derivative that is NaN where `length` is 0: a norm has no second one there."""
    at_tip = equal(length, 0)
    return select(at_tip, sqrt(select(at_tip, length, 1)), 0)


def sum_of_powers(x: Value, axis: tuple[int, ...], p: float, keepdims: bool = True) -> Value:
    """Sum `abs(x) ** p` over axes."""
    # An even power needs no abs(), whose kink would spoil higher derivatives at a zero element.
    return reduce_sum(power(x if p % 2 == 0 else abs(x), exponent=p), axis, keepdims)


def root(total: Value, p: float) -> Value:
    """Take the p-th root."""
    return sqrt(total) if p == 2 else power(total, exponent=1 / p)


def _scaled_norm(x: Value, *, axis: tuple[int, ...], keepdims: bool, p: float) -> Value:
    peak = (largest if p > 0 else smallest)(abs(x), axis)
    # Only the peak itself keeps a high power in range.
    scale = scale_for(peak) if p == 2 else select((peak > 0) & (peak < math.inf), peak, 1)
    total = sum_of_powers(x * (1 / scale) if p == 2 else x / scale, axis, p, keepdims)
    return root(total, p) * reshaped(scale, total.shape)


def _norm(x: np.ndarray, *, axis: tuple[int, ...], keepdims: bool, p: float) -> Value:
    if p == 2:
        total = reduce_sum.kernel(np.square(x), axis=axis, keepdims=keepdims)
        info = np.finfo(x.dtype)
        if ((total > info.tiny / info.eps**2) & (total < np.inf)).all():
            return np.sqrt(total)
    return _scaled_norm(x, axis=axis, keepdims=keepdims, p=p)


def _norm_partial(x: Value, out: Value, axis: tuple[int, ...], *, p: float) -> Value:
    at_tip = equal(out, 0)
    # Not x / out: `out` may have overflowed, or lost digits as a subnormal.
    scale = minimum(select(at_tip, 1, stop_gradient(out)), float(np.finfo(x.dtype).max))
    scaled = x / scale
    if p < 1:
        # Under a negative power, one zero element gives a norm of 0 whatever the others are.
        scaled = select(at_tip, 1, scaled)
    total = select(at_tip, 1, sum_of_powers(scaled, axis, p))
    if p == 2:
        return scaled / (sqrt(total) + _cone_tip(out))
    odd = (
        power(scaled, exponent=p - 1)
        if p % 2 == 0
        else sign(scaled) * power(abs(scaled), exponent=p - 1)
    )
    return select(at_tip, 0, odd * power(total, exponent=1 / p - 1)) + _cone_tip(out)


p_norm = reduction(
    "p_norm",
    doc="Compute the p-norm over axes, for a finite p other than 0. Its derivative at 0 is 0.",
    numpy=_norm,
    partial=_norm_partial,
    accepts=FLOATS,
    samples=[
        Sample((2, 3, 2), axis=(0, 2), keepdims=False, p=2),
        Sample(Draw((2, 3), Interval(0.5, 2.0)), axis=(1,), keepdims=True, p=-1.5),
    ],
)
p_norm.expansion = _scaled_norm


def _hypot(x: Value, y: Value) -> Value:
    scale = scale_for(maximum(abs(x), abs(y)))
    length = sqrt(power(x / scale, exponent=2) + power(y / scale, exponent=2)) * scale
    # Infinite even if the other side is NaN, as IEEE 754 has it.
    return select(equal(abs(x), math.inf) | equal(abs(y), math.inf), math.inf, length)


def _cosine(x: Value, y: Value, out: Value) -> Value:
    """Compute x / hypot(x, y), from the ratio of the shorter side to the longer.

    No derivative of that form is a difference of nearly equal terms.
    """
    x, y = maximum.typed((x, y))
    # Beside an infinite side a finite one vanishes, and two infinite ones count as equal.
    far = equal(abs(x), math.inf) | equal(abs(y), math.inf)
    x, y = (select(far, select(equal(abs(side), math.inf), sign(side), 0), side) for side in (x, y))
    is_longer = abs(x) >= abs(y)
    ratio = select(is_longer, y, x) / abs(select(equal(out, 0), 1, select(is_longer, x, y)))
    return select(is_longer, sign(x), ratio) / sqrt(1 + ratio * ratio) + _cone_tip(out)


hypot = elementwise(
    "hypot",
    doc="Compute sqrt(x**2 + y**2), without overflow.",
    numpy=np.hypot,
    derivative=(_cosine, lambda x, y, out: _cosine(y, x, out)),
    check_on=(Interval(0.5, 2.0), Interval(-2.0, 2.0)),
)
hypot.expansion = _hypot
