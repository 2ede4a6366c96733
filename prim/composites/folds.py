"""Products, log-sums, variances and norms over axes."""

import math
from functools import reduce

import numpy as np

from prim.composites.maths import root_of_sum
from prim.composites.statistics import mean
from prim.dims import max_size
from prim.families import composite
from prim.layout import astype, drop_axes, full, reshaped, widened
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
    stop_gradient,
)
from prim.primitives.reductions import largest
from prim.samples import Draw, Interval, Sample
from prim.shapes import Axes, element_count, normalise_axes, with_size
from prim.value import Value

__all__ = ["logsumexp", "prod", "variance", "vector_norm"]

_SAMPLES = [Sample((2, 3), axis=(1,), keepdims=True), Sample((2, 2, 2), axis=(0, 2))]
# So few, as the coordinates of a point are, are written out: plain products fuse, and take Taylor mode.
_FEW_FACTORS = 16


@composite(
    samples=_SAMPLES,
    kernel=lambda x, *, axis=None, keepdims=False: np.multiply.reduce(
        x, axis, x.dtype, keepdims=keepdims
    ),
)
def prod(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Product over axes. Zeros are ordinary points at every order."""
    axes = normalise_axes(axis, x.ndim)
    for a in axes:
        if x.shape[a] in range(1, _FEW_FACTORS + 1):
            x = reduce(
                multiply,
                [slice_axis(x, axis=a, start=k, size=1, step=1) for k in range(int(x.shape[a]))],
            )
            continue
        running = concat(full(with_size(x.shape, a, 1), 1, x.dtype), cumprod(x, axis=a), axis=a)
        x = slice_axis(running, axis=a, start=x.shape[a], size=1, step=1)
    return x if keepdims else drop_axes(x, axes)


@composite(samples=_SAMPLES)
def logsumexp(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Logarithm of the sum of exponentials. Elements of -inf get no gradient, even if all are."""
    axes, wide = normalise_axes(axis, x.ndim), widened(x)
    top = largest(wide, axes)
    hits, infinite = equal(wide, top), equal(abs(top), math.inf)
    # A sole largest element is the 1 in log1p, so that it does not swamp the digits of the others.
    sole = equal(reduce_sum(astype(hits, wide.dtype), axes, keepdims=True), 1)
    total = reduce_sum(
        exp(select((hits & sole) | infinite, -math.inf, wide - top)), axes, keepdims=True
    )
    result = select(
        equal(top, -math.inf), -math.inf, top + log1p(select(sole | infinite, total, total - 1))
    )
    return astype(result if keepdims else drop_axes(result, axes), x.dtype)


@composite(samples=[*_SAMPLES, Sample((4,), correction=0)])
def variance(x: Value, *, axis: Axes = None, keepdims: bool = False, correction: int = 1) -> Value:
    """Sum of squared distances from the mean, over the count less `correction`."""
    wide = widened(x)
    count = max_size(
        element_count(x.shape[a] for a in normalise_axes(axis, x.ndim)) - correction, 0
    )
    total = reduce_sum(
        power(wide - mean(wide, axis=axis, keepdims=True), exponent=2), axis, keepdims
    )
    return astype(total / size_value(size=count, dtype=wide.dtype), x.dtype)


@composite(
    samples=[
        *_SAMPLES,
        Sample(Draw((2, 3), Interval(0.5, 2.0)), p=3.0),
        Sample((2, 3), p=math.inf, axis=(1,)),
    ]
)
def vector_norm(x: Value, *, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Value:
    """The p-norm over axes, without overflow, and with slope 0 at 0."""
    axes, wide = normalise_axes(axis, x.ndim), widened(x)
    if p == 1 or any(x.shape[a] == 0 for a in axes):
        return reduce_sum(abs(x), axes, keepdims)
    if p == 0:
        return reduce_sum(astype(not_equal(x, 0), x.dtype), axes, keepdims)
    extreme = largest if p > 0 else reduce_min
    if math.isinf(p):
        size = extreme(abs(x), axes, keepdims)
        return select(size < 0, 0, size)  # An axis that is fed empty gives -inf.
    scale = extreme(abs(stop_gradient(wide)), axes, keepdims=True)
    scale = select((scale > 0) & (scale < math.inf), scale, 1)
    # An even power needs no abs(), whose kink would spoil higher derivatives at a zero element.
    total = reduce_sum(
        power((wide if p % 2 == 0 else abs(wide)) / scale, exponent=p), axes, keepdims
    )
    return astype(reshaped(scale, total.shape) * root_of_sum(total, p), x.dtype)
