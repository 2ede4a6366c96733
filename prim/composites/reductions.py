"""Means, products, log-sums, variances and norms over axes."""

import math
from functools import reduce

import numpy as np

from prim.composites.scaling import deviations, headroom, rescued
from prim.dims import max_size
from prim.families import composite
from prim.layout import astype, drop_axes, full, widened
from prim.primitives import (
    concat,
    cumprod,
    equal,
    exp,
    log1p,
    multiply,
    not_equal,
    power,
    reduce_min,
    reduce_sum,
    select,
    size_value,
    slice_axis,
    sqrt,
)
from prim.primitives.norms import p_norm
from prim.primitives.reductions import largest
from prim.samples import Draw, Interval, Sample
from prim.shapes import Axes, element_count, normalise_axes, with_size
from prim.value import Value

__all__ = ["logsumexp", "mean", "prod", "standard_deviation", "variance", "vector_norm"]

_SAMPLES = [Sample((2, 3), axis=(1,), keepdims=True), Sample((2, 2, 2), axis=(0, 2))]
# Up to this many factors are multiplied one by one, because plain products fuse.
_FEW_FACTORS = 16


@composite(samples=[Sample((2, 3), axis=(1,), keepdims=True), Sample((2, 3))])
def mean(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Average over axes."""
    wide = widened(x)
    count = element_count(x.shape[a] for a in normalise_axes(axis, x.ndim))
    # No guard against an overflowing sum, as `deviations` has: it would cost every loss a pass.
    total = reduce_sum(wide, axis, keepdims)
    return astype(total / size_value(size=count, dtype=wide.dtype), x.dtype)


@composite(
    samples=_SAMPLES,
    kernel=lambda x, *, axis=None, keepdims=False: np.multiply.reduce(
        x, axis, x.dtype, keepdims=keepdims
    ),
)
def prod(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Multiply over axes. Zeros are ordinary points at every order."""
    axes = normalise_axes(axis, x.ndim)
    for a in axes:
        if x.shape[a] in range(1, _FEW_FACTORS + 1):
            count = int(x.shape[a])
            factors = [slice_axis(x, axis=a, start=k, size=1, step=1) for k in range(count)]
            x = reduce(multiply, factors)
            continue
        running = concat(full(with_size(x.shape, a, 1), 1, x.dtype), cumprod(x, axis=a), axis=a)
        x = slice_axis(running, axis=a, start=x.shape[a], size=1, step=1)
    return x if keepdims else drop_axes(x, axes)


@composite(samples=_SAMPLES)
def logsumexp(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Compute log(sum(exp(x))) over axes. Elements of -inf get no gradient, even if all are."""
    axes = normalise_axes(axis, x.ndim)
    wide = widened(x)
    top = largest(wide, axes)
    hits = equal(wide, top)
    infinite = equal(abs(top), math.inf)
    # A sole largest element is the 1 in log1p, so that it does not swamp the digits of the others.
    sole = equal(reduce_sum(astype(hits, wide.dtype), axes, keepdims=True), 1)
    terms = exp(select((hits & sole) | infinite, -math.inf, wide - top))
    total = reduce_sum(terms, axes, keepdims=True)
    is_void = equal(top, -math.inf)
    result = select(is_void, -math.inf, top + log1p(select(sole | infinite, total, total - 1)))
    return astype(result if keepdims else drop_axes(result, axes), x.dtype)


@composite(samples=[*_SAMPLES, Sample((4,), correction=0)])
def variance(x: Value, *, axis: Axes = None, keepdims: bool = False, correction: int = 1) -> Value:
    """Sum the squared distances from the mean, and divide by the count less `correction`."""
    axes = normalise_axes(axis, x.ndim)
    centred = deviations(widened(x), axes)
    divisor = degrees_of_freedom(centred, axes, correction)
    # Not on a scale: its square would overflow in derivatives that are themselves in range.
    result = rescued(
        reduce_sum(power(centred, exponent=2), axes, keepdims) / divisor,
        lambda: reduce_sum(centred * (centred / divisor), axes, keepdims),
    )
    return astype(result, x.dtype)


@composite(samples=[*_SAMPLES, Sample((4,), correction=0)])
def standard_deviation(
    x: Value, *, axis: Axes = None, keepdims: bool = False, correction: int = 1
) -> Value:
    """Compute the root of `variance`, even where that is out of range. The derivative at 0 is 0."""
    axes = normalise_axes(axis, x.ndim)
    wide = widened(x)
    # The deviations and their norm may overflow where the result does not.
    shrink = headroom(wide, axes)
    length = p_norm(deviations(wide if shrink is None else wide * shrink, axes), axes, True, p=2)
    result = length / sqrt(degrees_of_freedom(wide, axes, correction))
    result = result if shrink is None else result / shrink
    return astype(result if keepdims else drop_axes(result, axes), x.dtype)


def degrees_of_freedom(x: Value, axes: tuple[int, ...], correction: int) -> Value:
    """Count the elements over axes less `correction`, as a number of the dtype of `x`."""
    count = element_count(x.shape[a] for a in axes)
    return size_value(size=max_size(count - correction, 0), dtype=x.dtype)


@composite(
    samples=[
        *_SAMPLES,
        Sample(Draw((2, 3), Interval(0.5, 2.0)), p=3.0),
        Sample((2, 3), p=math.inf, axis=(1,)),
    ]
)
def vector_norm(x: Value, *, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Value:
    """Compute the p-norm over axes, without overflow. The derivative at 0 is 0."""
    axes = normalise_axes(axis, x.ndim)
    if p == 1 or any(x.shape[a] == 0 for a in axes):
        return reduce_sum(abs(x), axes, keepdims)
    if p == 0:
        return reduce_sum(astype(not_equal(x, 0), x.dtype), axes, keepdims)
    if math.isinf(p):
        size = (largest if p > 0 else reduce_min)(abs(x), axes, keepdims)
        return select(size < 0, 0, size)  # An axis that is fed empty gives -inf.
    return astype(p_norm(widened(x), axes, keepdims, p=p), x.dtype)
