"""Activation functions."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels, channel_axis, in_training
from framework.ops import argmax, rand_like, sigmoid, split, tanh, unflatten
from framework.ops.arguments import TensorLike, as_floating, as_option, as_real_valued, as_value
from framework.ops.checking import check_name, checked, took_names_place
from framework.ops.in_place import in_place
from prim.composites.activations import SELU_ALPHA, SELU_SCALE
from prim.dims import may_equal
from prim.dtypes import as_dtype, int64
from prim.errors import ShapeError
from prim.layout import astype, expand_dims, reshaped, widened
from prim.op import Op
from prim.shapes import normalise_axis

__all__ = [
    "celu",
    "elu",
    "elu_",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "log_sigmoid",
    "log_softmax",
    "logsigmoid",
    "maxout",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_",
    "softplus",
    "softshrink",
    "softsign",
    "swiglu",
    "swish",
    "tanh",
    "tanh_",
    "tanhshrink",
    "thresholded_relu",
    "thresholded_relu_",
]


def _apply(op: Op, x: TensorLike, **settings: float) -> Tensor:
    value = as_floating(x)
    attrs = {name: as_option(name, setting) for name, setting in settings.items()}
    return wrap(op(value, **attrs))


def relu(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `max(x, 0)` elementwise. The derivative at 0 is 0."""
    return wrap(prim.relu(as_real_valued(x)))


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


@checked
def rrelu(
    x: TensorLike,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = True,
    name: str | None = None,
) -> Tensor:
    """Apply `leaky_relu` with a slope for each element, drawn uniformly from `lower` to `upper`.

    Outside `training`, the slope is the middle of that range.
    """
    lower = as_option("lower", lower)
    upper = as_option("upper", upper)
    if not 0 <= lower <= upper <= 1:
        raise ValueError(f"rrelu needs 0 <= lower <= upper <= 1, but got {lower} and {upper}.")
    value = as_floating(x)
    result = leaky_relu(value, (lower + upper) / 2).value
    if training:
        slopes = lower + (upper - lower) * rand_like(value).value
        result = in_training(prim.select(value < 0, value * slopes, value), result)
    return wrap(result)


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


@took_names_place("inplace")
def silu(x: TensorLike, inplace: bool = False, name: str | None = None) -> Tensor:
    """Compute `x * sigmoid(x)` elementwise. With `inplace`, `x` itself takes the result."""
    check_name(name)
    return _silu_in_place(x) if inplace else _apply(prim.silu, x)


def swish(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `silu`, under its other name."""
    return silu(x, name=name)


@checked
def swiglu(x: TensorLike, y: TensorLike = None, name: str | None = None) -> Tensor:
    """Compute `silu(x) * y`. Without `y`, the two are the halves of `x` along its last axis."""
    gate, signal = split(x, 2, -1) if y is None else (x, y)
    return silu(gate) * signal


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


logsigmoid = log_sigmoid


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


@checked
def maxout(x: TensorLike, groups: int, axis: int = 1, name: str | None = None) -> Tensor:
    """Take the largest of each `groups` consecutive elements along `axis`."""
    value = as_real_valued(x)
    axis = normalise_axis(axis, value.ndim)
    size = value.shape[axis]
    if groups < 1 or not may_equal(size % groups, 0):
        raise ShapeError(f"the {size} elements of axis {axis} do not divide into runs of {groups}")
    return unflatten(value, axis, [size // groups, groups]).max(axis + 1)


def _apply_along(op: Op, x: TensorLike, axis: int, dtype: Any) -> Tensor:
    value = as_floating(x) if dtype is None else astype(as_real_valued(x), as_dtype(dtype))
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


@checked
def gumbel_softmax(
    x: TensorLike,
    temperature: float = 1.0,
    hard: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """Sample `softmax((x + noise) / temperature)`, where the noise has Gumbel's distribution.

    With `hard`, the result is one-hot at the largest element, and keeps the derivatives of the soft
    sample.
    """
    temperature = as_option("temperature", temperature)
    if not temperature > 0:
        raise ValueError(f"gumbel_softmax: temperature must be positive, but is {temperature}.")
    value = as_floating(x)
    logits = wrap(widened(value))
    # A draw of exactly 0 would give -inf.
    noise = -(-rand_like(logits).clip(1e-30).log()).log()
    sample = softmax((logits + noise) / temperature, axis)
    if hard:
        axis = normalise_axis(axis, value.ndim)
        classes = prim.iota(size=value.shape[axis], dtype=int64)
        chosen = argmax(sample, axis, keepdim=True) == expand_dims(
            classes, range(1, value.ndim - axis)
        )
        sample = (sample - sample.detach()) + chosen
    return wrap(astype(sample.value, value.dtype))


elu_ = in_place(elu)
hardtanh_ = in_place(hardtanh)
leaky_relu_ = in_place(leaky_relu)
relu_ = in_place(relu)
softmax_ = in_place(softmax)
tanh_ = in_place(tanh)
thresholded_relu_ = in_place(thresholded_relu)
_silu_in_place = in_place(silu)
