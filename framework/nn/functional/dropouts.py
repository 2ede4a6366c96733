"""Dropout."""

import prim
from framework.core.placement import place_of
from framework.core.random import next_key
from framework.core.tensor import Tensor
from framework.nn.functional.arguments import channels_last, check_choice
from framework.ops.arguments import TensorLike, as_floating, as_option, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import Axis
from framework.programs.mode import training_flag
from prim.dtypes import float32
from prim.shapes import normalise_axes

__all__ = ["dropout", "dropout2d"]


@checked
def dropout(
    x: TensorLike,
    p: float = 0.5,
    axis: Axis = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Tensor:
    """Set each element to 0 with probability `p`, if `training`.

    Given `axis`, one choice is made for each position along those axes, and the other axes share
    it. The mean is kept by scaling up in training or, with `mode="downscale_in_infer"`, by scaling
    down outside it.
    """
    check_choice("dropout: mode", mode, ("upscale_in_train", "downscale_in_infer"))
    if isinstance(axis, bool):
        raise TypeError(f"dropout: the third argument is the axis. Write training={axis}.")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, but is {p}.")
    value = as_floating(x)
    p = as_option("p", p)
    upscale = mode == "upscale_in_train"
    result = value if upscale else value * (1 - p)
    if training and p > 0:
        varying = normalise_axes(axis, value.ndim)
        shape = tuple(size if k in varying else 1 for k, size in enumerate(value.shape))
        kept = prim.random_uniform(next_key(place_of(value)), shape=shape, dtype=float32) >= p
        scaled = value * (1 / (1 - p)) if upscale and p < 1 else value
        dropped = prim.select(kept, scaled, 0)
        flag = training_flag()
        result = dropped if flag is True else prim.select(flag, dropped, result)
    return wrap_distinct(result, value)


@checked
def dropout2d(
    x: TensorLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Apply `dropout` to whole channels: each channel of each image is kept or set to 0."""
    _, axis = channels_last("dropout2d", x, 2, data_format)
    return dropout(x, p, (0, axis), training)
