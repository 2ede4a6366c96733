"""Sums, and sums of squares, whose steps stay in range whenever the result does.

A scale or a shift cancels in the result, so it is a constant for every derivative.

Where the elements are at hand, the plain formula is tried first, and nearly always serves. A graph
must hold the safe one.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from prim.dtypes import DType, is_complex
from prim.operand import RECORDER
from prim.primitives import (
    maximum,
    minimum,
    power,
    reduce_sum,
    select,
    size_value,
    sqrt,
    stop_gradient,
)
from prim.primitives.norms import scale_for
from prim.primitives.reductions import largest, smallest
from prim.primitives.selection import finite_or
from prim.shapes import element_count
from prim.value import Value

# Fewer than 2**32 terms that are scaled by this cannot overflow their sum.
_SHRINK = 2.0**-32
# A mean of this many standard deviations would leave its rounding error in every deviation.
_FAR_FROM_ZERO = 16

# On plain arrays the operators are NumPy's own, which warn of an overflow that is then mended.
quietly = np.errstate(all="ignore")


def _elements(x: Value) -> np.ndarray | np.generic | None:
    """Return the array that `x` holds, or None in a graph or under `vmap`."""
    # The safe formulas refuse complex numbers, whose plain squares are not sizes.
    if RECORDER.get() is not None or is_complex(x):
        return None
    held = stop_gradient(x)
    return held if isinstance(held, np.ndarray | np.generic) else None


@quietly
def rescued(plain: Value, fallback: Callable[[], Value]) -> Value:
    """Take the value of `fallback()` where `plain` is not finite, and keep its derivatives."""
    held = _elements(plain)
    if held is not None and (np.isfinite(held).all() if held.ndim else math.isfinite(held)):
        return plain
    return finite_or(plain, stop_gradient(fallback()))


def count_of(x: Value, axes: tuple[int, ...]) -> Value | float:
    """Count the elements that a reduction over `axes` takes, as a number that can divide `x`."""
    count = element_count(x.shape[a] for a in axes)
    return float(count) if type(count) is int else size_value(size=count, dtype=x.dtype)


def _average(x: Value, axes: tuple[int, ...]) -> Value:
    """Average over axes, even where the sum overflows."""
    count = count_of(x, axes)
    return rescued(
        reduce_sum(x, axes, keepdims=True) / count,
        lambda: reduce_sum(stop_gradient(x) * _SHRINK, axes, keepdims=True) / (count * _SHRINK),
    )


@quietly
def deviations(x: Value, axes: tuple[int, ...]) -> Value:
    """Subtract the mean over axes. Equal elements give exactly 0, however large they are."""
    # The second mean takes out the rounding error of the first.
    rough = x - _average(stop_gradient(x), axes)
    return rough - _average(rough, axes)


def headroom(x: Value, axes: tuple[int, ...]) -> Value | None:
    """Choose powers of two that keep the norm of the deviations in range. None stands for ones."""
    limit = float(np.finfo(x.dtype).max) * _SHRINK
    held = _elements(x)
    if held is not None and -limit < held.min(initial=0) and held.max(initial=0) < limit:
        return None
    is_huge = largest(abs(stop_gradient(x)), axes) > limit
    count = size_value(size=element_count(x.shape[a] for a in axes), dtype=x.dtype)
    return select(is_huge, 1 / scale_for(4 * sqrt(count)), 1)


class Squares(NamedTuple):
    """The elements are `centre + scaled * scale`, and `total` is the sum of `scaled**2`.

    The summed axes are kept.
    """

    scaled: Value
    total: Value
    scale: Any = 1.0
    centre: Any = 0.0

    @quietly
    def root(self, count: Value | float, epsilon: float) -> Value:
        """Compute `sqrt(sum of squares / count + epsilon)`, in units of `scale`."""
        return sqrt(self.total / count + epsilon / self.scale / self.scale)


@quietly
def squares(x: Value, axes: tuple[int, ...], epsilon: float = 0.0) -> Squares:
    """Sum the squares over axes, on a scale at which they and `epsilon` are in range."""
    if _elements(x) is not None:
        plain = _summed(x, axes)
        if _is_moderate(plain, epsilon):
            return plain
    scale = scale_for(largest(abs(stop_gradient(x)), axes), _floor(epsilon))
    return _summed(x * (1 / scale), axes)._replace(scale=scale)


@quietly
def centred_squares(x: Value, axes: tuple[int, ...], epsilon: float = 0.0) -> Squares:
    """Do as `squares` does, for the deviations from the mean."""
    if _elements(x) is not None:
        plain = _centred(x, axes)
        if _is_moderate(plain, epsilon) and _is_near_zero(plain, count_of(x, axes), epsilon):
            return plain
    low = smallest(stop_gradient(x), axes)
    high = largest(stop_gradient(x), axes)
    # Moving the range until it touches 0 shrinks every element, and makes equal ones exactly 0.
    shift = minimum(maximum(low, 0), high)
    scale = scale_for(maximum(high - shift, shift - low), _floor(epsilon))
    found = _centred((x - shift) * (1 / scale), axes)
    return found._replace(scale=scale, centre=shift + found.centre * scale)


def _summed(x: Value, axes: tuple[int, ...]) -> Squares:
    return Squares(x, reduce_sum(power(x, exponent=2), axes, keepdims=True))


def _centred(x: Value, axes: tuple[int, ...]) -> Squares:
    centre = reduce_sum(x, axes, keepdims=True) / count_of(x, axes)
    return _summed(x - centre, axes)._replace(centre=centre)


def _floor(epsilon: float) -> float:
    return math.sqrt(max(epsilon, 0))


@cache
def _moderate_limit(dtype: DType) -> float:
    """Bound the sums of squares whose first few powers, as derivatives take them, are in range."""
    return 2.0 ** (np.finfo(dtype).maxexp // 4)


def _is_moderate(plain: Squares, epsilon: float) -> bool:
    total = stop_gradient(plain.total)
    limit = _moderate_limit(total.dtype)
    return bool(((total < limit) & (total > 1 / limit - epsilon)).all())


def _is_near_zero(plain: Squares, count: Value | float, epsilon: float) -> bool:
    deviation = np.sqrt(stop_gradient(plain.total) / count + abs(epsilon))
    return bool((abs(stop_gradient(plain.centre)) < _FAR_FROM_ZERO * deviation).all())
