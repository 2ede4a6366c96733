"""Dropout."""

import prim
from framework.core.random import next_key
from framework.core.tensor import Tensor
from framework.nn.functional.arguments import channels_last, check_choice
from framework.ops.arguments import TensorLike, as_floating, as_option, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import Axis
from framework.static import training_flag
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
    """In training, each element zeroed with probability `p`; given `axis`, each slice along those axes.

    The mean is kept by scaling up in training or, with `mode="downscale_in_infer"`, down outside it.
    """
    check_choice("dropout: mode", mode, ("upscale_in_train", "downscale_in_infer"))
    if isinstance(axis, bool):
        raise TypeError(f"dropout: the third argument is the axis. Write training={axis}.")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, but is {p}.")
    value, p, upscale = as_floating(x), as_option("p", p), mode == "upscale_in_train"
    result = value if upscale else value * (1 - p)
    if training and p > 0:
        varying = normalise_axes(axis, value.ndim)
        shape = tuple(size if along in varying else 1 for along, size in enumerate(value.shape))
        kept = prim.random_uniform(next_key(), shape=shape, dtype=float32) >= p
        dropped = prim.select(kept, value * (1 / (1 - p)) if upscale and p < 1 else value, 0)
        result = (
            dropped if (flag := training_flag()) is True else prim.select(flag, dropped, result)
        )
    return wrap_distinct(result, value)


@checked
def dropout2d(
    x: TensorLike,
    p: float = 0.5,
    training: bool = True,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Dropout of whole channels of images."""
    _, axis = channels_last("dropout2d", x, 2, data_format)
    return dropout(x, p, (0, axis), training)
