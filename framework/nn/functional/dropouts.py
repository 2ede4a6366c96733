"""Dropout."""

import prim
from framework.core.placement import place_of
from framework.core.random import next_key
from framework.core.tensor import Tensor
from framework.nn.functional.arguments import channel_axis, check_choice, check_rank, in_training
from framework.ops.arguments import TensorLike, as_floating, as_option, wrap_distinct
from framework.ops.checking import checked
from framework.ops.in_place import in_place
from framework.ops.sizes import Axis
from prim.composites.activations import SELU_ALPHA, SELU_SCALE
from prim.dtypes import float32
from prim.shapes import normalise_axes
from prim.value import Value

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]


def _probability(what: str, p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{what}: p must be between 0 and 1, but is {p}.")
    return as_option("p", p)


def _kept(x: Value, p: float, axis: Axis) -> Value:
    """Draw a mask that varies along `axis` and is false with probability `p`."""
    varying = normalise_axes(axis, x.ndim)
    shape = tuple(size if k in varying else 1 for k, size in enumerate(x.shape))
    return prim.random_uniform(next_key(place_of(x)), shape=shape, dtype=float32) >= p


@checked
def dropout(
    x: TensorLike,
    p: float = 0.5,
    axis: Axis = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Tensor:
    """Set each element to 0 with probability `p`, if `training`.

    Given `axis`, one choice is made for each position along those axes, and the other axes share
    it. The mean is kept by scaling up in training or, with `mode="downscale_in_infer"`, by scaling
    down outside it. With `inplace`, `x` itself takes the result.
    """
    if isinstance(inplace, str):  # The mode may also stand fifth.
        mode = inplace
    elif inplace:
        return _dropout_in_place(x, p, axis, training, mode=mode)
    check_choice("dropout: mode", mode, ("upscale_in_train", "downscale_in_infer"))
    if isinstance(axis, bool):
        raise TypeError(f"dropout: the third argument is the axis. Write training={axis}.")
    p = _probability("dropout", p)
    value = as_floating(x)
    upscale = mode == "upscale_in_train"
    result = value if upscale else value * (1 - p)
    if training and p > 0:
        scaled = value * (1 / (1 - p)) if upscale and p < 1 else value
        result = in_training(prim.select(_kept(value, p, axis), scaled, 0), result)
    return wrap_distinct(result, value)


_dropout_in_place = in_place(dropout)


def _drop_channels(axes: int, x: TensorLike, p: float, training: bool, data_format: str) -> Tensor:
    value = as_floating(x)
    check_rank(f"dropout{axes}d", value, axes, data_format)
    return dropout(value, p, (0, channel_axis(data_format, value.ndim)), training)


@checked
def dropout1d(
    input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Apply `dropout` to whole channels of [batch, channels, length] or [channels, length]."""
    value = as_floating(input)
    if value.ndim != 2:
        check_rank("dropout1d", value, 1, "NCL")
    return dropout(input, p, tuple(range(value.ndim - 1)), training, inplace)


@checked
def dropout2d(
    x: TensorLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Apply `dropout` to whole channels: each channel of each image is kept or set to 0."""
    return _drop_channels(2, x, p, training, data_format)


@checked
def dropout3d(
    x: TensorLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Tensor:
    """Apply `dropout` to whole channels: each channel of each volume is kept or set to 0."""
    return _drop_channels(3, x, p, training, data_format)


def _alpha_dropout(what: str, x: TensorLike, p: float, training: bool, axis: Axis) -> Tensor:
    p = _probability(what, p)
    value = as_floating(x)
    if not training or p == 0:
        return wrap_distinct(value, value)
    floor = -SELU_SCALE * SELU_ALPHA
    gain = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0
    dropped = gain * (prim.select(_kept(value, p, axis), value, floor) - p * floor)
    return wrap_distinct(in_training(dropped, value), value)


@checked
def alpha_dropout(
    x: TensorLike, p: float = 0.5, training: bool = True, name: str | None = None
) -> Tensor:
    """Set each element to the lower limit of `selu` with probability `p`, if `training`.

    The result is then scaled and shifted, so that a mean of 0 and a variance of 1 are kept.
    """
    return _alpha_dropout("alpha_dropout", x, p, training, None)


@checked
def feature_alpha_dropout(
    x: TensorLike, p: float = 0.5, training: bool = True, name: str | None = None
) -> Tensor:
    """Apply `alpha_dropout` to whole channels of [batch, channels, ...]."""
    return _alpha_dropout("feature_alpha_dropout", x, p, training, (0, 1))
