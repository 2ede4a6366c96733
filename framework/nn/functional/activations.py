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
    value = as_floating(x)
    attrs = {name: as_option(name, setting) for name, setting in settings.items()}
    return wrap(op(value, **attrs))


def relu(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `max(x, 0)` elementwise. The derivative at 0 is 0."""
    return wrap(prim.relu(as_value(x)))


def relu6(x: TensorLike, name: str | None = None) -> Tensor:
    """Clip each element to the range from 0 to 6."""
    return hardtanh(x, 0.0, 6.0)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01, name: str | None = None) -> Tensor:
    """Multiply the negative elements by `negative_slope`, and keep the others."""
    return _apply(prim.leaky_relu, x, negative_slope=negative_slope)


@checked
def prelu(
    x: TensorLike, weight: TensorLike, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Apply `leaky_relu` with a trainable slope.

    `weight` holds one slope, or one for each channel. `data_format` says where the channels are.
    """
    value = as_floating(x)
    slope = as_value(weight)
    if slope.shape in ((), (1,)):
        slope = reshaped(astype(slope, value.dtype), ())
    else:
        slope = along_channels("prelu: weight", slope, value, channel_axis(data_format, value.ndim))
    return wrap(prim.select(value > 0, value, value * slope))


def thresholded_relu(
    x: TensorLike, threshold: float = 1.0, value: float = 0.0, name: str | None = None
) -> Tensor:
    """Keep the elements above `threshold`, and replace the others with `value`."""
    return _apply(prim.thresholded_relu, x, threshold=threshold, value=value)


def elu(x: TensorLike, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """Keep the positive elements, and map the others to `alpha * (exp(x) - 1)`."""
    return _apply(prim.elu, x, alpha=alpha)


def celu(x: TensorLike, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """Keep the positive elements, and map the others to `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise ValueError("celu: alpha must not be 0.")
    return _apply(prim.celu, x, alpha=alpha)


def selu(
    x: TensorLike, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA, name: str | None = None
) -> Tensor:
    """Compute `scale * elu(x, alpha)`, by default with the self-normalising constants."""
    return _apply(prim.selu, x, scale=scale, alpha=alpha)


def gelu(x: TensorLike, approximate: bool | str = False, name: str | None = None) -> Tensor:
    """Multiply `x` by the standard normal distribution function of `x`.

    With `approximate=True` or "tanh", use the approximation by `tanh`.
    """
    if approximate not in (True, False, "tanh", "none"):
        raise ValueError(
            f"gelu: approximate must be True, False, 'tanh' or 'none', not {approximate!r}."
        )
    return wrap(prim.gelu(as_floating(x), approximate=approximate in (True, "tanh")))


def silu(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * sigmoid(x)` elementwise."""
    return _apply(prim.silu, x)


swish = silu


def mish(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * tanh(softplus(x))` elementwise."""
    return _apply(prim.mish, x)


def softplus(
    x: TensorLike, beta: float = 1, threshold: float = 20, name: str | None = None
) -> Tensor:
    """Compute `log(1 + exp(beta * x)) / beta` elementwise.

    Nothing overflows, so the default `threshold` is not applied and the tail keeps its curvature.
    With a lower one, the result is `x` itself where `beta * x` is above it.
    """
    if beta == 0:
        raise ValueError("softplus: beta must not be 0.")
    value = as_floating(x)
    beta = as_option("beta", beta)
    threshold = as_option("threshold", threshold)
    result = prim.softplus(value) if beta == 1 else prim.softplus(value * beta) / beta
    return wrap(result if threshold >= 20 else prim.select(value * beta > threshold, value, result))


def log_sigmoid(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `log(sigmoid(x))` elementwise, without overflow."""
    return _apply(prim.log_sigmoid, x)


def softsign(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x / (1 + abs(x))` elementwise."""
    return _apply(prim.softsign, x)


def tanhshrink(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x - tanh(x)` elementwise."""
    return _apply(prim.tanhshrink, x)


def hardtanh(x: TensorLike, min: float = -1.0, max: float = 1.0, name: str | None = None) -> Tensor:
    """Clip each element to the range from `min` to `max`."""
    if min > max:
        raise ValueError(f"hardtanh: min ({min}) is above max ({max}).")
    return _apply(prim.hardtanh, x, low=min, high=max)


def hardsigmoid(
    x: TensorLike, slope: float = 1 / 6, offset: float = 0.5, name: str | None = None
) -> Tensor:
    """Compute `slope * x + offset`, clipped to the range from 0 to 1."""
    return _apply(prim.hardsigmoid, x, slope=slope, offset=offset)


def hardswish(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * hardsigmoid(x)` elementwise."""
    return _apply(prim.hardswish, x)


def hardshrink(x: TensorLike, threshold: float = 0.5, name: str | None = None) -> Tensor:
    """Set the elements that are within `threshold` of 0 to 0, and keep the others."""
    return _apply(prim.hardshrink, x, threshold=threshold)


def softshrink(x: TensorLike, threshold: float = 0.5, name: str | None = None) -> Tensor:
    """Move each element towards 0 by `threshold`, stopping at 0."""
    if threshold < 0:
        raise ValueError(f"softshrink: threshold must not be negative, but is {threshold}.")
    return _apply(prim.softshrink, x, threshold=threshold)


@checked
def glu(x: TensorLike, axis: int = -1, name: str | None = None) -> Tensor:
    """Multiply the first half of `x` along `axis` by the sigmoid of the second half."""
    signal, gate = split(x, 2, axis)
    return signal * sigmoid(gate)


def _apply_along(op: Op, x: TensorLike, axis: int, dtype: Any) -> Tensor:
    value = as_floating(x) if dtype is None else astype(as_value(x), as_dtype(dtype))
    axis = normalise_axis(axis, value.ndim or 1)
    result = op(reshaped(value, value.shape or (1,)), axis=axis)
    return wrap(reshaped(result, value.shape))


@checked
def softmax(
    x: TensorLike,
    axis: int = -1,
    dtype: Any = None,
    name: str | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Compute `exp(x)`, scaled to sum to 1 along `axis`, without overflow.

    An element of -inf gets 0, and a row of nothing else gets NaN. `x` is first cast to `dtype`, if
    that is given. `dim` is another name for `axis`.
    """
    return _apply_along(prim.softmax, x, axis if dim is None else dim, dtype)


@checked
def log_softmax(
    x: TensorLike,
    axis: int = -1,
    dtype: Any = None,
    name: str | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Compute the logarithm of `softmax` along `axis`, without overflow.

    `x` is first cast to `dtype`, if that is given. `dim` is another name for `axis`.
    """
    return _apply_along(prim.log_softmax, x, axis if dim is None else dim, dtype)
