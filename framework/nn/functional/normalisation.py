"""Normalisation over features, channels or the batch."""

from collections.abc import Sequence

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels, channel_axis
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked
from framework.ops.sizes import as_sizes
from framework.static import training_flag
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, reshaped, widened
from prim.op import Op
from prim.primitives.reductions import largest
from prim.shapes import element_count
from prim.value import Value

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "normalize", "rms_norm"]


def _over_last_axes(
    op: Op,
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike,
    bias: TensorLike,
    epsilon: float,
) -> Tensor:
    value, shape = as_floating(x), as_sizes(normalized_shape)
    first = value.ndim - len(shape)
    if first < 0 or not all(map(may_equal, value.shape[first:], shape)):
        raise ShapeError(
            f"{op.name}: the input's shape {list(value.shape)} must end with {list(shape)}."
        )
    result = op(value, axis=tuple(range(first, value.ndim)), epsilon=as_option("epsilon", epsilon))
    if weight is not None:
        result = result * reshaped(astype(as_value(weight), value.dtype), shape)
    return wrap(
        result if bias is None else result + reshaped(astype(as_value(bias), value.dtype), shape)
    )


@checked
def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """`x` with mean 0 and variance 1 over its last axes, then scaled and shifted."""
    return _over_last_axes(prim.layer_norm, x, normalized_shape, weight, bias, epsilon)


@checked
def rms_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    eps: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """`input` with mean square 1 over its last axes, then scaled."""
    return _over_last_axes(prim.rms_norm, input, normalized_shape, weight, None, eps)


def _scaled_by_channel(
    what: str, x: Value, axis: int, weight: TensorLike, bias: TensorLike
) -> Tensor:
    if weight is not None:
        x = x * along_channels(f"{what}: weight", as_value(weight), x, axis)
    return wrap(x if bias is None else x + along_channels(f"{what}: bias", as_value(bias), x, axis))


@checked
def group_norm(
    x: TensorLike,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: TensorLike = None,
    bias: TensorLike = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Each example normalised within each group of channels, then scaled and shifted by channel."""
    value = as_floating(x)
    axis = channel_axis(data_format, value.ndim)
    if num_groups < 1 or value.shape[axis] % num_groups:
        raise ShapeError(
            f"group_norm: {value.shape[axis]} channels do not divide into {num_groups} groups."
        )
    grouped = reshaped(
        value,
        (
            *value.shape[:axis],
            num_groups,
            value.shape[axis] // num_groups,
            *value.shape[axis + 1 :],
        ),
    )
    within = tuple(other for other in range(1, grouped.ndim) if other != axis)
    result = reshaped(
        prim.layer_norm(grouped, axis=within, epsilon=as_option("epsilon", epsilon)), value.shape
    )
    return _scaled_by_channel("group_norm", result, axis, weight, bias)


@checked
def instance_norm(
    x: TensorLike,
    *,
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Each channel of each example normalised by itself, then scaled and shifted."""
    value = as_floating(x)
    return group_norm(
        value, value.shape[channel_axis(data_format, value.ndim)], eps, weight, bias, data_format
    )


@checked
def batch_norm(
    x: TensorLike,
    running_mean: Tensor,
    running_var: Tensor,
    weight: TensorLike = None,
    bias: TensorLike = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Each channel normalised by the batch's statistics in training, else by the running ones.

    Training moves each running statistic to `momentum * running + (1 - momentum) * batch`. The
    variance is the biased one throughout.
    """
    value = as_floating(x)
    wide, axis = widened(value), channel_axis(data_format, value.ndim)
    running = [
        along_channels(f"batch_norm: {what}", prim.stop_gradient(as_value(statistic)), wide, axis)
        for what, statistic in (("running_mean", running_mean), ("running_var", running_var))
    ]
    batch: list[Value] = []
    mean, variance = running
    if training if use_global_stats is None else not use_global_stats:
        others = tuple(other for other in range(value.ndim) if other != axis)
        centred = wide - (mean := prim.mean(wide, axis=others, keepdims=True))
        batch = [mean, variance := prim.mean(centred * centred, axis=others, keepdims=True)]
        if (flag := training_flag()) is not True:
            mean, variance = (
                prim.select(flag, *choices) for choices in zip(batch, running, strict=True)
            )
    normalised = astype(
        (wide - mean) * (1 / prim.sqrt(variance + as_option("epsilon", epsilon))), value.dtype
    )
    result = _scaled_by_channel("batch_norm", normalised, axis, weight, bias)
    if batch and training and element_count(value.shape) != 0:
        for tensor, old, new in zip((running_mean, running_var), running, batch, strict=True):
            blend = old * as_option("momentum", momentum) + prim.stop_gradient(new) * (
                1 - float(momentum)
            )
            tensor.overwrite(astype(reshaped(blend, (value.shape[axis],)), tensor.dtype))
    return result


def floored_norm(x: Value, p: float, axis: int, floor: float) -> Value:
    """max(p-norm, floor), with the axis kept. Every derivative is finite at x = 0."""
    if not p > 0:
        raise ValueError(f"p must be positive, but is {p}.")
    top = largest(abs(x), axis)
    if p == float("inf"):
        return prim.maximum(top, floor)
    # The norm is homogeneous, so a constant scale changes nothing but keeps the powers in range.
    zero = top <= 0
    scale = prim.select(zero, 1, prim.stop_gradient(top))
    scaled = x / scale if p % 2 == 0 else abs(x / scale)
    total = prim.select(
        zero, 1, prim.reduce_sum(prim.power(scaled, exponent=p), axis, keepdims=True)
    )
    norm = scale * (prim.sqrt(total) if p == 2 else prim.power(total, exponent=1 / p))
    return prim.select(zero | (norm < floor), floor, norm)


@checked
def normalize(
    x: TensorLike, p: float = 2, axis: int = 1, epsilon: float = 1e-12, name: str | None = None
) -> Tensor:
    """x / max(p-norm of x along `axis`, epsilon)."""
    value = as_floating(x)
    wide = widened(value)
    return wrap(
        astype(
            wide / floored_norm(wide, as_option("p", p), axis, as_option("epsilon", epsilon)),
            value.dtype,
        )
    )
