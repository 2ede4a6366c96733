"""Normalisation over features, channels or the batch."""

import math
from collections.abc import Sequence

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels, channel_axis, per_axis
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked, took_names_place
from framework.ops.creation import delivered
from framework.ops.products import matmul
from framework.ops.sizes import as_sizes
from framework.programs.mode import training_flag
from prim.composites.normalisation import normalised
from prim.composites.scaling import centred_squares, count_of, squares
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, drop_axes, expand_dims, move_axis, reshaped, widened
from prim.op import Op
from prim.primitives.norms import root, sum_of_powers
from prim.primitives.reductions import largest
from prim.shapes import element_count, normalise_axes
from prim.value import Value

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "rms_norm",
]


def _over_last_axes(
    op: Op,
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike,
    bias: TensorLike,
    epsilon: float,
) -> Tensor:
    value = as_floating(x)
    shape = as_sizes(normalized_shape)
    first = value.ndim - len(shape)
    if first < 0 or not all(map(may_equal, value.shape[first:], shape)):
        raise ShapeError(
            f"{op.name}: the input's shape {list(value.shape)} must end with {list(shape)}."
        )
    result = op(value, axis=tuple(range(first, value.ndim)), epsilon=as_option("epsilon", epsilon))
    if weight is not None:
        result = result * reshaped(astype(as_value(weight), value.dtype), shape)
    if bias is not None:
        result = result + reshaped(astype(as_value(bias), value.dtype), shape)
    return wrap(result)


@checked
def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Normalise `x` to mean 0 and variance 1 over its last axes, then scale and shift it.

    `normalized_shape` gives the sizes of those axes. `weight` and `bias` have a value for each of
    their elements, and `epsilon` is added to the variance.
    """
    return _over_last_axes(prim.layer_norm, x, normalized_shape, weight, bias, epsilon)


@checked
def rms_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    eps: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Normalise `input` to a mean square of 1 over its last axes, then scale it by `weight`.

    `normalized_shape` gives the sizes of those axes, and `eps` is added to the mean square.
    """
    return _over_last_axes(prim.rms_norm, input, normalized_shape, weight, None, eps)


def _scale_and_shift(
    what: str, x: Value, axis: int, weight: TensorLike, bias: TensorLike
) -> Tensor:
    if weight is not None:
        x = x * along_channels(f"{what}: weight", as_value(weight), x, axis)
    if bias is not None:
        x = x + along_channels(f"{what}: bias", as_value(bias), x, axis)
    return wrap(x)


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
    """Normalise each example to mean 0 and variance 1 within each group of channels.

    `num_groups` must divide the channels. `weight` and `bias` then scale and shift each channel.
    """
    value = as_floating(x)
    axis = channel_axis(data_format, value.ndim)
    if num_groups < 1 or value.shape[axis] % num_groups:
        raise ShapeError(
            f"group_norm: {value.shape[axis]} channels do not divide into {num_groups} groups."
        )
    group_size = value.shape[axis] // num_groups
    shape = (*value.shape[:axis], num_groups, group_size, *value.shape[axis + 1 :])
    grouped = reshaped(value, shape)
    within = tuple(other for other in range(1, grouped.ndim) if other != axis)
    standard = prim.layer_norm(grouped, axis=within, epsilon=as_option("epsilon", epsilon))
    result = reshaped(standard, value.shape)
    return _scale_and_shift("group_norm", result, axis, weight, bias)


@checked
def instance_norm(
    x: TensorLike,
    running_mean: TensorLike = None,
    running_var: TensorLike = None,
    weight: TensorLike = None,
    bias: TensorLike = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Normalise each channel of each example to mean 0 and variance 1.

    `weight` and `bias` then scale and shift each channel. As in Paddle, the running statistics are
    neither read nor moved.
    """
    as_option("momentum", momentum)  # It has no effect, so a trainable one must be refused.
    if not use_input_stats:
        raise ValueError(
            "instance_norm: use_input_stats=False is not supported. "
            "To normalise by running statistics, call batch_norm."
        )
    value = as_floating(x)
    channels = value.shape[channel_axis(data_format, value.ndim)]
    return group_norm(value, channels, eps, weight, bias, data_format)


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
    """Normalise each channel by the batch's statistics in training, else by the running ones.

    Training moves `running_mean` and `running_var`, in place, to
    `momentum * running + (1 - momentum) * batch`. The variance is the biased one throughout. If
    `use_global_stats` is not None, it decides instead of `training` which statistics normalise;
    when it is true, the running ones do and are not moved.
    """
    value = as_floating(x)
    wide = widened(value)
    axis = channel_axis(data_format, value.ndim)
    running = [
        along_channels(f"batch_norm: {what}", prim.stop_gradient(as_value(statistic)), wide, axis)
        for what, statistic in (("running_mean", running_mean), ("running_var", running_var))
    ]
    epsilon = as_option("epsilon", epsilon)

    def by_running_stats() -> Value:
        mean, variance = running
        return (wide - mean) * (1 / prim.sqrt(variance + epsilon))

    batch: list[Value] = []
    use_batch_stats = training if use_global_stats is None else not use_global_stats
    if use_batch_stats:
        others = tuple(other for other in range(value.ndim) if other != axis)
        spread = centred_squares(wide, others, epsilon)
        batch = [spread.centre, spread.total / count_of(wide, others) * spread.scale * spread.scale]
        standard = normalised(spread, others, epsilon)
        flag = training_flag()
        if flag is not True:
            standard = prim.select(flag, standard, by_running_stats())
    else:
        standard = by_running_stats()
    result = _scale_and_shift("batch_norm", astype(standard, value.dtype), axis, weight, bias)
    if use_batch_stats and training and element_count(value.shape) != 0:
        momentum = as_option("momentum", momentum)
        for tensor, old, new in zip((running_mean, running_var), running, batch, strict=True):
            average = old * momentum + prim.stop_gradient(new) * (1 - momentum)
            tensor.overwrite(astype(reshaped(average, (value.shape[axis],)), tensor.dtype))
    return result


@checked
def local_response_norm(
    x: TensorLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Divide `x` by `(k + alpha * m) ** beta`, where `m` is the mean square of nearby channels.

    The mean is over `size` channels around each one. Those beyond the ends count as zeros.
    """
    value = as_floating(x)
    axis = channel_axis(data_format, value.ndim)
    (size,) = per_axis("local_response_norm: size", size, 1)
    wide = widened(value)
    means = prim.avg_pool(
        expand_dims(move_axis(wide * wide, axis, -1), -1),
        window=(size,),
        stride=(1,),
        padding=((size // 2, (size - 1) // 2),),
        exclusive=False,
    )
    nearby = wrap(move_axis(drop_axes(means, -1), -1, axis))
    return wrap(astype(wide / ((k + alpha * nearby) ** beta).value, value.dtype))


def unit_vectors(x: Value, p: float, axis: int, floor: float) -> Value:
    """Divide by `max(p-norm, floor)` along `axis`. Every derivative is finite at 0."""
    if not p > 0:
        raise ValueError(f"p must be positive, but is {p}.")
    if p == math.inf:
        return x / prim.maximum(largest(abs(x), axis), floor)
    axes = normalise_axes(axis, x.ndim)
    # The scale cancels, so the norm itself need not be in range.
    if p == 2:
        scaled, total, scale, _ = squares(x, axes, floor * floor)
    else:
        peak = prim.maximum(largest(abs(prim.stop_gradient(x)), axis), floor)
        scale = prim.select(peak > 0, peak, 1)
        scaled = x / scale
        total = sum_of_powers(scaled, axes, p)
    is_zero = total <= 0
    norm = root(prim.select(is_zero, 1, total), p)
    return scaled / prim.select(is_zero | (norm < floor / scale), floor / scale, norm)


@checked
@took_names_place("out")
def normalize(
    x: TensorLike,
    p: float = 2,
    axis: int = 1,
    epsilon: float = 1e-12,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Divide `x` by its `p`-norm along `axis`, or by `epsilon` where the norm is smaller.

    If `out` is given, it takes the result.
    """
    value = as_floating(x)
    units = unit_vectors(widened(value), as_option("p", p), axis, as_option("epsilon", epsilon))
    return delivered(wrap(astype(units, value.dtype)), out)


def as_matrix(weight: Value, axis: int) -> Value:
    """Lay a weight out with a row for each index along `axis`."""
    rows = move_axis(weight, axis, 0)
    return reshaped(rows, (rows.shape[0], element_count(rows.shape[1:])))


def power_iteration(
    matrix: Value, u: Value, v: Value, steps: int, epsilon: float
) -> tuple[Value, Value]:
    """Improve estimates of a matrix's leading left and right singular vectors, `u` and `v`."""
    for _ in range(steps):
        v = unit_vectors(matmul(u, matrix).value, 2.0, 0, epsilon)
        u = unit_vectors(matmul(matrix, v).value, 2.0, 0, epsilon)
    return u, v


def over_singular_value(weight: Value, axis: int, u: Value, v: Value) -> Tensor:
    """Divide a weight by the singular value that belongs to the singular vectors `u` and `v`."""
    return wrap(weight) / matmul(u, matmul(as_matrix(weight, axis), v))
