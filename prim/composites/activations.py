"""Activation functions."""

import math

import numpy as np

from prim.families import composite
from prim.operand import Value
from prim.primitives import erf, exp, log, reduce_max, reduce_sum, select, sigmoid, stop_gradient, tanh
from prim.samples import Sample

__all__ = ["gelu", "log_softmax", "relu", "silu", "softmax"]


@composite(samples=[Sample((2, 3))], kernel=lambda x: np.maximum(x, 0))
def relu(x: Value) -> Value:
    """max(x, 0), with slope 0 at 0."""
    # Tested this way round so that a NaN passes through.
    return select(x <= 0, 0, x)


@composite(samples=[Sample((2, 3))])
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@composite(samples=[Sample((2, 3)), Sample((2, 3), approximate=True)])
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """x times the normal distribution function of x, or its tanh approximation."""
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _shifted(x: Value, axis: int) -> Value:
    # The shift only keeps exp() in range. It cancels in the result, so it needs no gradient.
    return x if x.shape[axis] == 0 else x - reduce_max(stop_gradient(x), axis, keepdims=True)


@composite(
    samples=[Sample((2, 3), axis=0), Sample((4,), axis=-1)],
    vjp=lambda g, out, _x, *, axis=-1: out * (g - reduce_sum(g * out, axis, keepdims=True)),
)
def softmax(x: Value, *, axis: int = -1) -> Value:
    """exp(x) scaled to sum to 1 along `axis`."""
    weights = exp(_shifted(x, axis))
    return weights / reduce_sum(weights, axis, keepdims=True)


@composite(
    samples=[Sample((2, 3), axis=0), Sample((4,), axis=-1)],
    vjp=lambda g, out, _x, *, axis=-1: g - exp(out) * reduce_sum(g, axis, keepdims=True),
)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """Logarithm of the softmax along `axis`, safe for large inputs."""
    shifted = _shifted(x, axis)
    return shifted - log(reduce_sum(exp(shifted), axis, keepdims=True))
