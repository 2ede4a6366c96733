"""Functions that move the elements of images between the channels and the spatial axes."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import channel_axis, check_rank, per_axis
from framework.ops.arguments import TensorLike, as_floating, as_value
from framework.ops.checking import checked
from framework.ops.padding import pad
from framework.ops.sizes import as_shape, as_sizes
from prim.composites.convolution import window_counts, windows_of
from prim.dims import Size, may_equal
from prim.errors import ShapeError
from prim.layout import move_axis, reshaped
from prim.shapes import Shape
from prim.value import Value

__all__ = ["channel_shuffle", "fold", "pixel_shuffle", "pixel_unshuffle", "unfold", "zeropad2d"]


def _channels_first(what: str, x: TensorLike, data_format: str) -> tuple[Value, int]:
    """Rearrange images of any dtype as [batch, channels, height, width]."""
    value = as_value(x)
    check_rank(what, value, 2, data_format)
    axis = channel_axis(data_format, value.ndim)
    return move_axis(value, axis, 1), axis


def _quotient(size: Size, divisor: int, described: str) -> Size:
    if not may_equal(size % divisor, 0):
        raise ShapeError(f"{described} must be a multiple of {divisor}, but is {size}")
    return size // divisor


def _permuted(x: Value, split: Shape, perm: tuple[int, ...], merged: Shape) -> Value:
    return reshaped(prim.transpose(reshaped(x, split), perm=perm), merged)


@checked
def pixel_shuffle(
    x: TensorLike, upscale_factor: int, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Spread each `upscale_factor ** 2` channels over a square block of pixels in one channel."""
    value, axis = _channels_first("pixel_shuffle", x, data_format)
    (side,) = per_axis("pixel_shuffle: upscale_factor", upscale_factor, 1)
    batch, channels, height, width = value.shape
    channels = _quotient(channels, side * side, "the number of channels")
    split = (batch, channels, side, side, height, width)
    merged = (batch, channels, height * side, width * side)
    return wrap(move_axis(_permuted(value, split, (0, 1, 4, 2, 5, 3), merged), 1, axis))


@checked
def pixel_unshuffle(
    x: TensorLike, downscale_factor: int, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Turn each square block of pixels into channels: the inverse of `pixel_shuffle`."""
    value, axis = _channels_first("pixel_unshuffle", x, data_format)
    (side,) = per_axis("pixel_unshuffle: downscale_factor", downscale_factor, 1)
    batch, channels, height, width = value.shape
    height = _quotient(height, side, "the height")
    width = _quotient(width, side, "the width")
    split = (batch, channels, height, side, width, side)
    merged = (batch, channels * side * side, height, width)
    return wrap(move_axis(_permuted(value, split, (0, 1, 3, 5, 2, 4), merged), 1, axis))


@checked
def channel_shuffle(
    x: TensorLike, groups: int, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Cut the channels into `groups` runs, and interleave those."""
    value, axis = _channels_first("channel_shuffle", x, data_format)
    (groups,) = per_axis("channel_shuffle: groups", groups, 1)
    batch, channels, *sizes = value.shape
    split = (batch, groups, _quotient(channels, groups, "the number of channels"), *sizes)
    return wrap(move_axis(_permuted(value, split, (0, 2, 1, 3, 4), value.shape), 1, axis))


def _patch_geometry(
    what: str, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any
) -> dict[str, Any]:
    edges = as_sizes(paddings)
    top, left, bottom, right = per_axis(
        f"{what}: paddings", edges * 2 if len(edges) == 2 else paddings, 4, minimum=0
    )
    return {
        "window": per_axis(f"{what}: kernel_sizes", kernel_sizes, 2),
        "stride": per_axis(f"{what}: strides", strides, 2),
        "padding": ((top, bottom), (left, right)),
        "dilation": per_axis(f"{what}: dilations", dilations, 2),
    }


@checked
def unfold(
    x: TensorLike,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    name: str | None = None,
) -> Tensor:
    """Cut images into the windows of `conv2d`, as [batch, channels * window size, windows].

    `paddings` is one number, one for each axis, or [top, left, bottom, right].
    """
    value, _ = _channels_first("unfold", x, "NCHW")
    geometry = _patch_geometry("unfold", kernel_sizes, strides, paddings, dilations)
    windows = windows_of(move_axis(value, 1, -1), **geometry)
    batch, rows, columns, height, width, channels = windows.shape
    merged = (batch, channels * height * width, rows * columns)
    return wrap(_permuted(windows, windows.shape, (0, 5, 3, 4, 1, 2), merged))


@checked
def fold(
    x: TensorLike,
    output_sizes: Any,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    name: str | None = None,
) -> Tensor:
    """Add windows up into images of `output_sizes`: the transpose of `unfold`."""
    value = as_floating(x)
    geometry = _patch_geometry("fold", kernel_sizes, strides, paddings, dilations)
    sizes = as_shape(output_sizes)
    if len(sizes) == 1:
        sizes *= 2
    if value.ndim != 3 or len(sizes) != 2:
        raise ShapeError(
            "the input must be [batch, channels * window size, windows], "
            "and output_sizes one number or two"
        )
    rows, columns = window_counts(sizes, **geometry)
    height, width = geometry.pop("window")
    batch, entries, count = value.shape
    if not may_equal(count, rows * columns):
        raise ShapeError(f"images of {list(sizes)} have {rows * columns} windows, not {count}")
    channels = _quotient(entries, height * width, "the size of axis 1")
    split = reshaped(value, (batch, channels, height, width, rows, columns))
    geometry["padding"] = tuple(before for before, _ in geometry["padding"])
    images = prim.overlap_add(
        prim.transpose(split, perm=(0, 4, 5, 2, 3, 1)), sizes=sizes, **geometry
    )
    return wrap(move_axis(images, -1, 1))


@checked
def zeropad2d(
    x: TensorLike, padding: Any, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Put zeros around each image. `padding` is [left, right, top, bottom]."""
    return pad(x, padding, data_format=data_format)
