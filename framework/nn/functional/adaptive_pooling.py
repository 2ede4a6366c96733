"""Adaptive pooling, which chooses its bins so that the result has a given size.

Of `count` bins, bin `i` runs from `floor(i * size / count)` up to `ceil((i + 1) * size / count)`.
"""

import math
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import channels_last, per_axis
from framework.nn.functional.pooling import first_position, flat_positions
from framework.ops.arguments import TensorLike, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import is_sequence
from prim.layout import broadcast, expand_dims, move_axis, reshaped
from prim.value import Value

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
]


def _bin_counts(what: str, output_size: Any, axes: int) -> list[tuple[int, int]]:
    """Pair each pooled axis of a channels-last input with its number of bins."""
    given = list(output_size) if is_sequence(output_size) else [output_size]
    counts = per_axis(f"{what}: output_size", [1 if n is None else n for n in given], axes)
    return [(k + 1, count) for k, count in enumerate(counts) if given[k % len(given)] is not None]


def _bins(x: Value, axis: int, count: int, fill: float) -> tuple[Value, np.ndarray | None]:
    """Replace `axis` by [count, the longest bin], and complete the shorter bins with `fill`.

    Also return the bins' lengths, unless they tile the axis.
    """
    size = x.shape[axis]
    if count == 1 or size % count == 0:
        return reshaped(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])), None
    starts = np.arange(count) * int(size) // count
    ends = -(-np.arange(1, count + 1) * int(size) // count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    inside: np.ndarray = positions < ends[:, None]
    inside = inside.reshape(*positions.shape, *[1] * (x.ndim - 1))
    bins = prim.gather(move_axis(x, axis, 0), np.minimum(positions, size - 1))
    bins = prim.select(inside, bins, fill)
    return move_axis(move_axis(bins, 1, axis + 1), 0, axis), ends - starts


def average_bins(x: Value, axis: int, count: int) -> Value:
    """Average one axis over `count` bins."""
    bins, lengths = _bins(x, axis, count, 0)
    if lengths is None:
        return prim.mean(bins, axis=(axis + 1,))
    lengths = lengths.reshape(count, *[1] * (x.ndim - axis - 1))
    return prim.reduce_sum(bins, axis + 1) / lengths.astype(x.dtype)


def _adaptive_avg_pool(axes: int, x: TensorLike, output_size: Any, data_format: str) -> Tensor:
    what = f"adaptive_avg_pool{axes}d"
    value, channels = channels_last(what, x, axes, data_format)
    result = value
    for axis, count in _bin_counts(what, output_size, axes):
        result = average_bins(result, axis, count)
    return wrap_distinct(move_axis(result, -1, channels), value)


def _adaptive_max_pool(axes: int, x: TensorLike, output_size: Any, return_mask: bool) -> Any:
    what = f"adaptive_max_pool{axes}d"
    value, channels = channels_last(what, x, axes, ("NCL", "NCHW", "NCDHW")[axes - 1])
    positions = broadcast(flat_positions(value), value.shape) if return_mask else None
    for axis, count in _bin_counts(what, output_size, axes):
        bins, _ = _bins(value, axis, count, -math.inf)
        value = prim.reduce_max(bins, axis + 1)
        if positions is not None:
            candidates, _ = _bins(positions, axis, count, -1)
            positions = first_position(bins, expand_dims(value, axis + 1), candidates, [axis + 1])
    result = wrap(move_axis(value, -1, channels))
    return result if positions is None else (result, wrap(move_axis(positions, -1, channels)))


@checked
def adaptive_avg_pool1d(x: TensorLike, output_size: Any, name: str | None = None) -> Tensor:
    """Average [batch, channels, length] over `output_size` bins that cover the length."""
    return _adaptive_avg_pool(1, x, output_size, "NCL")


@checked
def adaptive_avg_pool2d(
    x: TensorLike, output_size: Any, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Average each image over a grid of bins that covers it.

    `output_size` is the number of bins for both axes or for each. None keeps an axis as it is.
    """
    return _adaptive_avg_pool(2, x, output_size, data_format)


@checked
def adaptive_avg_pool3d(
    x: TensorLike, output_size: Any, data_format: str = "NCDHW", name: str | None = None
) -> Tensor:
    """Average each volume over a grid of bins, as `adaptive_avg_pool2d` does an image."""
    return _adaptive_avg_pool(3, x, output_size, data_format)


@checked
def adaptive_max_pool1d(
    x: TensorLike, output_size: Any, return_mask: bool = False, name: str | None = None
) -> Any:
    """Take the largest element of each of `output_size` bins that cover the length.

    With `return_mask`, return also the position of each.
    """
    return _adaptive_max_pool(1, x, output_size, return_mask)


@checked
def adaptive_max_pool2d(
    x: TensorLike, output_size: Any, return_mask: bool = False, name: str | None = None
) -> Any:
    """Take the largest element of each bin, in a grid of bins that covers each image.

    `output_size` is the number of bins for both axes or for each. None keeps an axis as it is.
    With `return_mask`, return also each element's position in the flattened image.
    """
    return _adaptive_max_pool(2, x, output_size, return_mask)


@checked
def adaptive_max_pool3d(
    x: TensorLike, output_size: Any, return_mask: bool = False, name: str | None = None
) -> Any:
    """Take the largest element of each bin of a volume, as `adaptive_max_pool2d` does."""
    return _adaptive_max_pool(3, x, output_size, return_mask)
