"""Activation functions.

A piecewise one feeds each piece an input on which it is finite, so `select` suffices. Conditions
are written so that a NaN takes a piece that passes it on.
"""

import math

import numpy as np

from prim.families import composite
from prim.primitives import erfc, exp, expm1, log, log1p, reduce_sum, select, sigmoid, tanh
from prim.primitives.reductions import largest
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = [
    "celu",
    "elu",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "selu",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "tanhshrink",
    "thresholded_relu",
]

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772

_SMOOTH = Sample((2, 3))
# Points on every piece of the piecewise activations, away from their kinks.
_PIECES = np.array([[-3.6, -1.7, -0.3], [0.2, 1.4, 3.3]])


@composite(
    samples=[Sample(_PIECES)],
    kernel=lambda x: np.maximum(x, 0),
    vjp=lambda g, out, _x: select(out <= 0, 0, g),
)
def relu(x: Value) -> Value:
    """Compute max(x, 0). The derivative at 0 is 0."""
    return select(x <= 0, 0, x)


@composite(samples=[Sample(_PIECES, negative_slope=0.2)])
def leaky_relu(x: Value, *, negative_slope: float = 0.01) -> Value:
    """Scale x by `negative_slope` where it is negative. The derivative at 0 is 1."""
    return select(x < 0, x * negative_slope, x)


@composite(samples=[Sample(_PIECES)])
def thresholded_relu(x: Value, *, threshold: float = 1.0, value: float = 0.0) -> Value:
    """Keep x above `threshold`, and give `value` elsewhere."""
    return select(x <= threshold, value, x)


@composite(samples=[Sample(_PIECES, alpha=0.7)])
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """Keep x where it is positive, and give alpha * (exp(x) - 1) elsewhere."""
    positive = x > 0
    return select(positive, x, alpha * expm1(select(positive, 0, x)))


@composite(samples=[Sample(_PIECES, alpha=0.7)])
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    """Keep x where it is positive, and give alpha * (exp(x / alpha) - 1) elsewhere."""
    positive = x > 0
    return select(positive, x, alpha * expm1(select(positive, 0, x) / alpha))


@composite(samples=[Sample(_PIECES)])
def selu(x: Value, *, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA) -> Value:
    """Apply `elu` with the constants that keep mean 0 and variance 1."""
    return scale * elu(x, alpha=alpha)


@composite(samples=[Sample(_PIECES)])
def hardtanh(x: Value, *, low: float = -1.0, high: float = 1.0) -> Value:
    """Clamp x between two bounds. The derivative on them is 0."""
    return select(x <= low, low, select(x >= high, high, x))


@composite(samples=[Sample(_PIECES)])
def hardsigmoid(x: Value, *, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    """Clamp slope * x + offset between 0 and 1."""
    return hardtanh(x * slope + offset, low=0.0, high=1.0)


@composite(samples=[Sample(_PIECES)])
def hardswish(x: Value) -> Value:
    """Compute x * hardsigmoid(x)."""
    inner = hardtanh(x, low=-3.0, high=3.0)
    return select(x >= 3, x, inner * (inner + 3) / 6)


@composite(samples=[Sample(_PIECES)])
def hardshrink(x: Value, *, threshold: float = 0.5) -> Value:
    """Set x to 0 where it is within `threshold` of 0."""
    return select(abs(x) <= threshold, 0, x)


@composite(samples=[Sample(_PIECES)])
def softshrink(x: Value, *, threshold: float = 0.5) -> Value:
    """Move x towards 0 by `threshold`, stopping there."""
    return select(abs(x) <= threshold, 0, select(x > 0, x - threshold, x + threshold))


@composite(samples=[Sample(_PIECES)])
def softsign(x: Value) -> Value:
    """Compute `x / (1 + |x|)`."""
    # Far out, the quotient rule would subtract two nearly equal terms.
    far = abs(x) > 1
    gap = 1 / (1 + abs(x))
    return select(far, select(x > 0, 1 - gap, gap - 1), select(far, 0, x) * gap)


@composite(samples=[Sample(_PIECES), Sample(Draw((3,), Interval(-0.09, 0.09)))])
def tanhshrink(x: Value) -> Value:
    """Compute x - tanh(x)."""
    # Near 0 the difference cancels. Lambert's continued fraction gives it as x * r / (1 + r).
    near = abs(x) < 0.25
    small = select(near, x, 0)
    square = small * small
    rest: Value | int = 0
    for odd in range(17, 1, -2):
        rest = square / (odd + rest)
    return select(near, small * rest / (1 + rest), x - tanh(x))


@composite(samples=[_SMOOTH, Sample(np.array([0.0, -30.0, 30.0]))])
def softplus(x: Value) -> Value:
    """Compute log(1 + exp(x))."""
    # Both pieces are the whole function, so unlike with max() and abs() there is no kink at 0.
    positive = x > 0
    return select(positive, x, 0) + log1p(exp(select(positive, -x, x)))


@composite(samples=[_SMOOTH])
def log_sigmoid(x: Value) -> Value:
    """Compute log(sigmoid(x))."""
    return -softplus(-x)


@composite(samples=[_SMOOTH])
def silu(x: Value) -> Value:
    """Compute x * sigmoid(x)."""
    return x * sigmoid(x)


@composite(samples=[_SMOOTH])
def mish(x: Value) -> Value:
    """Compute x * tanh(softplus(x))."""
    return x * tanh(softplus(x))


@composite(samples=[_SMOOTH, Sample((2, 3), approximate=True)])
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """Multiply x by the normal distribution function of x, or by its tanh approximation."""
    # Beyond 40 the factor is exactly 0 or 1, and powers of x in its derivatives could overflow.
    clamped = hardtanh(x, low=-40.0, high=40.0)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps the left tail.
        return x * sigmoid(
            math.sqrt(8 / math.pi) * (clamped + 0.044715 * clamped * clamped * clamped)
        )
    return x * (0.5 * erfc(clamped * -math.sqrt(0.5)))


def _shifted(x: Value, axis: int) -> Value:
    # The shift keeps exp() in range, and cancels in the result. It is differentiated all the same:
    # the largest entry's derivative then comes out as minus the sum of the others', not as 1 -
    # 0.999...
    return x - largest(x, axis)


def _through_shift(g: Value, weights: Value, axis: int) -> Value:
    """Restore the digits that a dominant entry of `g` lost, from the fact that `g` sums to 0."""
    return g - weights * reduce_sum(g, axis, keepdims=True)


def _softmax_vjp(g: Value, out: Value, _x: Value, *, axis: int = -1) -> Value:
    return _through_shift(out * (g - reduce_sum(g * out, axis, keepdims=True)), out, axis)


def _log_softmax_vjp(g: Value, out: Value, _x: Value, *, axis: int = -1) -> Value:
    weights = exp(out)
    return _through_shift(g - weights * reduce_sum(g, axis, keepdims=True), weights, axis)


_ALONG_AXES = [Sample((2, 3), axis=0), Sample((4,), axis=-1)]


@composite(samples=_ALONG_AXES, vjp=_softmax_vjp)
def softmax(x: Value, *, axis: int = -1) -> Value:
    """Scale exp(x) to sum to 1 along `axis`. An entry of -inf gets 0."""
    weights = exp(_shifted(x, axis))
    return weights / reduce_sum(weights, axis, keepdims=True)


@composite(samples=_ALONG_AXES, vjp=_log_softmax_vjp)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """Compute the logarithm of the softmax along `axis`, safely for large inputs."""
    shifted = _shifted(x, axis)
    return shifted - log(reduce_sum(exp(shifted), axis, keepdims=True))
