"""Functions of one image. Each gives an array for an array, and a tensor for a tensor.

An array is `[height, width]` or `[height, width, channels]`. A tensor is `[channels, height,
width]`, or a batch of those.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.nn import functional as F
from prim.dtypes import float32, float64, uint8
from prim.errors import ShapeError

__all__ = ["center_crop", "crop", "hflip", "normalize", "pad", "resize", "to_tensor", "vflip"]

Image: TypeAlias = Any
Size: TypeAlias = int | Sequence[int]

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic")


def height_and_width(img: Image) -> tuple[int, int]:
    """Return an image's size, after checking that it is an image."""
    if not isinstance(img, Tensor | np.ndarray):
        raise TypeError(
            f"An image must be a tensor or an array, not a {type(img).__name__}. "
            "Convert it with np.asarray or ToTensor first."
        )
    is_tensor = isinstance(img, Tensor)
    if img.ndim not in ((3, 4) if is_tensor else (2, 3)):
        layout = "[channels, height, width]" if is_tensor else "[height, width, channels]"
        raise ShapeError(f"This image must be {layout}, but has shape {list(img.shape)}.")
    height, width = img.shape[-2:] if is_tensor else img.shape[:2]
    return height, width


def size_pair(size: Size) -> tuple[int, int]:
    """Return a height and a width. One number stands for both."""
    pair = np.broadcast_to(size, 2).tolist() if np.size(size) <= 2 else []
    if not pair or min(pair) < 1:
        raise ValueError(f"A size must be one or two positive numbers, not {size}.")
    return int(pair[0]), int(pair[1])


def with_channels(img: Image) -> Image:
    """Return a tensor as it is, and anything else as an array of three axes."""
    img = img if isinstance(img, Tensor) else np.asarray(img)
    height_and_width(img)
    return img[..., None] if img.ndim == 2 else img


def _through_tensor(img: Image, function: Callable[[Tensor], Tensor]) -> Image:
    """Apply a function of a tensor whose last axes are the height and the width."""
    height_and_width(img)
    if isinstance(img, Tensor):
        return function(img)
    result = function(ops.to_tensor(np.moveaxis(with_channels(img), -1, 0))).numpy()
    return result[0] if img.ndim == 2 else np.moveaxis(result, 0, -1)


def _has_channels_first(data_format: str) -> bool:
    if data_format not in ("CHW", "HWC"):
        raise ValueError(f'data_format must be "CHW" or "HWC", not {data_format!r}.')
    return data_format == "CHW"


def to_tensor(pic: Image, data_format: str = "CHW") -> Tensor:
    """Make a tensor of an array or a PIL image. Bytes become float32 between 0 and 1."""
    channels_first = _has_channels_first(data_format)
    pic = with_channels(pic)
    if isinstance(pic, Tensor):
        return pic if channels_first else ops.moveaxis(pic, -3, -1)
    tensor = ops.to_tensor(np.moveaxis(pic, -1, 0) if channels_first else pic)
    return tensor.astype(float32) / 255 if tensor.dtype == uint8 else tensor


def normalize(
    img: Image,
    mean: float | Sequence[float],
    std: float | Sequence[float],
    data_format: str = "CHW",
    to_rgb: bool = False,
) -> Image:
    """Return `(img - mean) / std`, with a number or one value for each channel.

    `data_format` says where the channels are, in an array too. `to_rgb` first reverses them.
    """
    axis = -3 if _has_channels_first(data_format) else -1
    is_tensor = isinstance(img, Tensor)
    img = img if is_tensor else np.asarray(img)
    height_and_width(img)
    if img.ndim == 2:
        img = np.expand_dims(img, axis)
    dtype = img.dtype if img.dtype.kind == "f" else float32
    shape = (-1, 1, 1) if axis == -3 else (-1,)
    shift = np.asarray(mean, dtype).reshape(shape)
    scale = np.asarray(std, dtype).reshape(shape)
    if {shift.size, scale.size} - {1, img.shape[axis]} or not scale.all():
        raise ValueError(
            f"normalize: the image has {img.shape[axis]} channels as {data_format}, which need a "
            f"mean and a std other than 0 each, but got {mean} and {std}."
        )
    if to_rgb:
        img = ops.flip(img, axis) if is_tensor else np.flip(img, axis)
    return (img.astype(dtype) - shift) / scale


def crop(img: Image, top: int, left: int, height: int, width: int) -> Image:
    """Cut out a rectangle, which must lie inside the image."""
    rows, columns = height_and_width(img)
    if not (0 <= top <= top + height <= rows and 0 <= left <= left + width <= columns):
        raise ValueError(
            f"crop: {height} by {width} pixels from ({top}, {left}) do not lie inside an image of "
            f"{rows} by {columns}."
        )
    window = slice(top, top + height), slice(left, left + width)
    return img[..., *window] if isinstance(img, Tensor) else img[window]


def center_crop(img: Image, output_size: Size) -> Image:
    """Cut out the middle."""
    rows, columns = height_and_width(img)
    height, width = size_pair(output_size)
    return crop(img, round((rows - height) / 2), round((columns - width) / 2), height, width)


def hflip(img: Image) -> Image:
    """Swap left and right."""
    return _through_tensor(img, lambda x: ops.flip(x, -1))


def vflip(img: Image) -> Image:
    """Swap top and bottom."""
    return _through_tensor(img, lambda x: ops.flip(x, -2))


def pad(
    img: Image,
    padding: Size,
    fill: float | Sequence[float] = 0,
    padding_mode: str = "constant",
) -> Image:
    """Add a border of one width, of (horizontal, vertical) ones, or (left, top, right, bottom).

    The modes are NumPy's "constant", "edge", "reflect" and "symmetric". `fill` is the constant, or
    one for each channel.
    """
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"pad: padding_mode must be in {_PADDING_MODES}, not {padding_mode!r}.")
    if np.size(padding) not in (1, 2, 4) or np.min(padding) < 0:
        raise ValueError(f"pad: padding must be 1, 2 or 4 widths of 0 or more, not {padding}.")
    left, top, right, bottom = np.resize(padding, 4).tolist()
    rows, columns = height_and_width(img)
    mode: Any = "edge" if padding_mode == "constant" else padding_mode

    def padded(x: Tensor) -> Tensor:
        x = ops.index_select(x, np.pad(np.arange(rows), (top, bottom), mode), -2)
        x = ops.index_select(x, np.pad(np.arange(columns), (left, right), mode), -1)
        if padding_mode != "constant":
            return x
        inside = np.pad(np.ones((rows, columns), bool), ((top, bottom), (left, right)))
        return ops.where(inside, x, np.asarray(fill, x.dtype).reshape(-1, 1, 1))

    return _through_tensor(img, padded)


def resize(img: Image, size: Size, interpolation: str = "bilinear") -> Image:
    """Resample to (height, width). One number is for the shorter side, and keeps the proportions.

    `interpolation` is "nearest", "bilinear" or "bicubic". Integers are rounded, and kept in range.
    """
    if interpolation not in _INTERPOLATIONS:
        raise ValueError(
            f"resize: interpolation must be one of {_INTERPOLATIONS}, not {interpolation!r}."
        )
    old = height_and_width(img)
    new = list(size_pair(size))
    if np.ndim(size) == 0:
        new = [new[0] * length // min(old) for length in old]

    def resized(x: Tensor) -> Tensor:
        batch = x.reshape([-1, *x.shape[-3:]])
        if x.dtype.kind == "f":
            result = F.interpolate(batch, new, mode=interpolation)
        else:
            limits = np.iinfo(x.dtype)
            result = F.interpolate(batch.astype(float64), new, mode=interpolation)
            result = (result + 0.5).floor().clip(limits.min, limits.max).astype(x.dtype)
        return result.reshape([*x.shape[:-2], *new])

    return _through_tensor(img, resized)
