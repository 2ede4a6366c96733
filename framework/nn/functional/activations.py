"""Activation functions."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels, channel_axis
from framework.ops import sigmoid, split, tanh
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked
from prim.composites.activations import SELU_ALPHA, SELU_SCALE
from prim.dtypes import as_dtype
from prim.layout import astype, reshaped
from prim.op import Op
from prim.shapes import normalise_axis

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "swish",
    "tanh",
    "tanhshrink",
    "thresholded_relu",
]


def _apply(op: Op, x: TensorLike, **settings: float) -> Tensor:
    return wrap(
        op(as_floating(x), **{name: as_option(name, setting) for name, setting in settings.items()})
    )


def relu(x: TensorLike, name: str | None = None) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    return wrap(prim.relu(as_value(x)))


def relu6(x: TensorLike, name: str | None = None) -> Tensor:
    """x held between 0 and 6."""
    return hardtanh(x, 0.0, 6.0)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01, name: str | None = None) -> Tensor:
    """x, scaled by `negative_slope` where it is negative."""
    return _apply(prim.leaky_relu, x, negative_slope=negative_slope)


@checked
def prelu(
    x: TensorLike, weight: TensorLike, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """`leaky_relu` with a trainable slope: one, or one for each channel."""
    value, slope = as_floating(x), as_value(weight)
    if slope.shape in ((), (1,)):
        slope = reshaped(astype(slope, value.dtype), ())
    else:
        slope = along_channels("prelu: weight", slope, value, channel_axis(data_format, value.ndim))
    return wrap(prim.select(value > 0, value, value * slope))


def thresholded_relu(
    x: TensorLike, threshold: float = 1.0, value: float = 0.0, name: str | None = None
) -> Tensor:
    """x above `threshold`, else `value`."""
    return _apply(prim.thresholded_relu, x, threshold=threshold, value=value)


def elu(x: TensorLike, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return _apply(prim.elu, x, alpha=alpha)


def celu(x: TensorLike, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """x where it is positive, else alpha * (exp(x / alpha) - 1)."""
    if alpha == 0:
        raise ValueError("celu: alpha must not be 0.")
    return _apply(prim.celu, x, alpha=alpha)


def selu(
    x: TensorLike, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA, name: str | None = None
) -> Tensor:
    """scale * elu(x, alpha)."""
    return _apply(prim.selu, x, scale=scale, alpha=alpha)


def gelu(x: TensorLike, approximate: bool | str = False, name: str | None = None) -> Tensor:
    """x times the normal distribution function of x, or its tanh approximation."""
    if approximate not in (True, False, "tanh", "none"):
        raise ValueError(
            f"gelu: approximate must be True, False, 'tanh' or 'none', not {approximate!r}."
        )
    return wrap(prim.gelu(as_floating(x), approximate=approximate in (True, "tanh")))


def silu(x: TensorLike, name: str | None = None) -> Tensor:
    """x * sigmoid(x)."""
    return _apply(prim.silu, x)


swish = silu


def mish(x: TensorLike, name: str | None = None) -> Tensor:
    """x * tanh(softplus(x))."""
    return _apply(prim.mish, x)


def softplus(
    x: TensorLike, beta: float = 1, threshold: float = 20, name: str | None = None
) -> Tensor:
    """log(1 + exp(beta * x)) / beta.

    Nothing overflows, so the default `threshold` is not applied and the tail keeps its curvature.
    With a lower one, the result is x itself where beta * x is above it.
    """
    if beta == 0:
        raise ValueError("softplus: beta must not be 0.")
    value, beta, threshold = (
        as_floating(x),
        as_option("beta", beta),
        as_option("threshold", threshold),
    )
    result = prim.softplus(value) if beta == 1 else prim.softplus(value * beta) / beta
    return wrap(result if threshold >= 20 else prim.select(value * beta > threshold, value, result))


def log_sigmoid(x: TensorLike, name: str | None = None) -> Tensor:
    """log(sigmoid(x))."""
    return _apply(prim.log_sigmoid, x)


def softsign(x: TensorLike, name: str | None = None) -> Tensor:
    """x / (1 + |x|)."""
    return _apply(prim.softsign, x)


def tanhshrink(x: TensorLike, name: str | None = None) -> Tensor:
    """x - tanh(x)."""
    return _apply(prim.tanhshrink, x)


def hardtanh(x: TensorLike, min: float = -1.0, max: float = 1.0, name: str | None = None) -> Tensor:
    """x held between `min` and `max`."""
    if min > max:
        raise ValueError(f"hardtanh: min ({min}) is above max ({max}).")
    return _apply(prim.hardtanh, x, low=min, high=max)


def hardsigmoid(
    x: TensorLike, slope: float = 1 / 6, offset: float = 0.5, name: str | None = None
) -> Tensor:
    """slope * x + offset, held between 0 and 1."""
    return _apply(prim.hardsigmoid, x, slope=slope, offset=offset)


def hardswish(x: TensorLike, name: str | None = None) -> Tensor:
    """x * hardsigmoid(x)."""
    return _apply(prim.hardswish, x)


def hardshrink(x: TensorLike, threshold: float = 0.5, name: str | None = None) -> Tensor:
    """x, or 0 where it is within `threshold` of 0."""
    return _apply(prim.hardshrink, x, threshold=threshold)


def softshrink(x: TensorLike, threshold: float = 0.5, name: str | None = None) -> Tensor:
    """x moved towards 0 by `threshold`, stopping there."""
    if threshold < 0:
        raise ValueError(f"softshrink: threshold must not be negative, but is {threshold}.")
    return _apply(prim.softshrink, x, threshold=threshold)


@checked
def glu(x: TensorLike, axis: int = -1, name: str | None = None) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    signal, gate = split(x, 2, axis)
    return signal * sigmoid(gate)


def _normalised(op: Op, x: TensorLike, axis: int, dtype: Any) -> Tensor:
    value = as_floating(x) if dtype is None else astype(as_value(x), as_dtype(dtype))
    axis = normalise_axis(axis, value.ndim or 1)
    return wrap(reshaped(op(reshaped(value, value.shape or (1,)), axis=axis), value.shape))


@checked
def softmax(
    x: TensorLike,
    axis: int = -1,
    dtype: Any = None,
    name: str | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """exp(x) scaled to sum to 1 along `axis`. An entry of -inf gets 0; a row of nothing else is NaN."""
    return _normalised(prim.softmax, x, axis if dim is None else dim, dtype)


@checked
def log_softmax(
    x: TensorLike,
    axis: int = -1,
    dtype: Any = None,
    name: str | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Logarithm of the softmax along `axis`."""
    return _normalised(prim.log_softmax, x, axis if dim is None else dim, dtype)
