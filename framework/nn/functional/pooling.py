"""Pooling: the mean or the largest element of each window."""

import math
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import as_padding, channels_last, per_axis
from framework.ops.arguments import TensorLike, as_option
from framework.ops.checking import checked
from prim.composites.convolution import Padding, windows_of
from prim.dtypes import int64
from prim.layout import expand_dims, move_axis, reshaped
from prim.shapes import element_count
from prim.value import Value

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "max_pool1d",
    "max_pool2d",
]


def _geometry(
    what: str, x: Value, axis: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool
) -> tuple[dict[str, Any], Padding]:
    """Return the pooling op's attributes, and the padding before `ceil_mode` adds to it."""
    sizes = x.shape[1:-1]
    window = per_axis(f"{what}: kernel_size", kernel_size, len(sizes))
    stride = window if stride is None else per_axis(f"{what}: stride", stride, len(sizes))
    requested = padding = as_padding(what, padding, sizes, window, stride, axis)
    if any(max(pair) >= span for pair, span in zip(requested, window, strict=True)):
        raise ValueError(
            f"{what}: padding {requested} would leave a window of {list(window)} with nothing but "
            "padding."
        )
    if ceil_mode:
        # One more window covers what is left over, so long as it starts before the padding does.
        geometry = zip(sizes, window, stride, requested, strict=True)
        padding = tuple(
            (before, min(after + step - 1, span - 1)) for _, span, step, (before, after) in geometry
        )
    return {"window": window, "stride": stride, "padding": padding}, requested


def _max_pool(
    axes: int,
    x: TensorLike,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    return_mask: bool,
    ceil_mode: bool,
    data_format: str,
) -> Any:
    what = f"max_pool{axes}d"
    value, axis = channels_last(what, x, axes, data_format)
    geometry, _ = _geometry(what, value, axis, kernel_size, stride, padding, ceil_mode)
    largest = prim.max_pool(value, **geometry)
    result = wrap(move_axis(largest, -1, axis))
    if not return_mask:
        return result
    return result, wrap(move_axis(_max_positions(value, largest, geometry), -1, axis))


def _max_positions(x: Value, largest: Value, geometry: dict[str, Any]) -> Value:
    """Find the flat position in `x` of each window's first largest element, or first NaN."""
    sizes = x.shape[1:-1]
    window_axes = range(len(sizes) + 1, 2 * len(sizes) + 1)
    # Counted from 1, so that 0 marks the padding.
    numbers = prim.iota(size=element_count(sizes), dtype=int64) + 1
    positions = windows_of(reshaped(numbers, (*sizes, 1)), **geometry)
    windows = windows_of(prim.stop_gradient(x), **geometry)
    is_largest = prim.equal(windows, expand_dims(largest, window_axes))
    is_nan = prim.not_equal(windows, windows)
    hits = (is_largest | is_nan) & (positions > 0)
    return prim.reduce_min(prim.select(hits, positions - 1, np.iinfo(np.int64).max), window_axes)


def _avg_pool(
    axes: int,
    x: TensorLike,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    divisor: float | None,
    data_format: str,
) -> Tensor:
    what = f"avg_pool{axes}d"
    value, axis = channels_last(what, x, axes, data_format)
    geometry, requested = _geometry(what, value, axis, kernel_size, stride, padding, ceil_mode)
    if divisor is not None:
        divisor = as_option("divisor_override", divisor)
        if divisor <= 0:
            raise ValueError(f"{what}: divisor_override must be positive, but is {divisor}.")
        scale = math.prod(geometry["window"]) / divisor
        result = prim.avg_pool(value, **geometry, exclusive=False) * scale
    elif ceil_mode and not exclusive:
        # The padding that was requested counts, but not what ceil_mode adds.
        for spatial_axis, (before, after) in enumerate(requested, 1):
            length = before + value.shape[spatial_axis] + after
            value = prim.unslice(value, axis=spatial_axis, start=before, length=length, step=1)
        geometry["padding"] = tuple(
            (0, more - after)
            for (_, more), (_, after) in zip(geometry["padding"], requested, strict=True)
        )
        result = prim.avg_pool(value, **geometry, exclusive=True)
    else:
        result = prim.avg_pool(value, **geometry, exclusive=bool(exclusive))
    return wrap(move_axis(result, -1, axis))


@checked
def max_pool1d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Any:
    """Take the largest element of each window of [batch, channels, length].

    The arguments are those of `max_pool2d`.
    """
    return _max_pool(1, x, kernel_size, stride, padding, return_mask, ceil_mode, "NCL")


@checked
def max_pool2d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Any:
    """Take the largest element of each window of a batch of images.

    Args:
        kernel_size: The size of a window: one number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Spelt as for `conv2d`. Padding is never the largest element.
        return_mask: Whether to return also each element's position in the flattened image.
        ceil_mode: Whether a last, partial window covers the elements that are left over.
    """
    return _max_pool(2, x, kernel_size, stride, padding, return_mask, ceil_mode, data_format)


@checked
def avg_pool1d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Tensor:
    """Average each window of [batch, channels, length].

    The arguments are those of `avg_pool2d`, but `exclusive` comes before `ceil_mode`.
    """
    return _avg_pool(1, x, kernel_size, stride, padding, ceil_mode, exclusive, None, "NCL")


@checked
def avg_pool2d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Average each window of a batch of images.

    Args:
        kernel_size: The size of a window: one number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Spelt as for `conv2d`.
        ceil_mode: Whether a last, partial window covers the elements that are left over.
        exclusive: Whether padding is left out of the mean. Otherwise it counts as zeros.
        divisor_override: What to divide each window's sum by, in place of its count.
    """
    return _avg_pool(
        2, x, kernel_size, stride, padding, ceil_mode, exclusive, divisor_override, data_format
    )


def _pool_axis(x: Value, axis: int, count: int, largest: bool) -> Value:
    """Pool one axis into `count` bins.

    Bin `i` runs from `floor(i * size / count)` up to `ceil((i + 1) * size / count)`.
    """
    size = x.shape[axis]
    if count == 1 or size % count == 0:
        bins = reshaped(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
        return prim.reduce_max(bins, axis + 1) if largest else prim.mean(bins, axis=(axis + 1,))
    starts = np.arange(count) * int(size) // count
    ends = -(-np.arange(1, count + 1) * int(size) // count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    inside: np.ndarray = positions < ends[:, None]
    inside = inside.reshape(*positions.shape, *[1] * (x.ndim - 1))
    bins = prim.gather(move_axis(x, axis, 0), np.minimum(positions, size - 1))
    if largest:
        pooled = prim.reduce_max(prim.select(inside, bins, -math.inf), 1)
    else:
        pooled = prim.reduce_sum(prim.select(inside, bins, 0), 1) / inside.sum(1).astype(x.dtype)
    return move_axis(pooled, 0, axis)


def _adaptive_pool(
    what: str, axes: int, x: TensorLike, output_size: Any, data_format: str, largest: bool
) -> Tensor:
    value, axis = channels_last(what, x, axes, data_format)
    counts = list(output_size) if isinstance(output_size, list | tuple) else [output_size] * axes
    per_axis(f"{what}: output_size", [1 if count is None else count for count in counts], axes)
    for spatial_axis, count in enumerate(counts * (axes // len(counts)), 1):
        if count is not None:
            value = _pool_axis(value, spatial_axis, int(count), largest)
    return wrap(move_axis(value, -1, axis))


@checked
def adaptive_avg_pool1d(x: TensorLike, output_size: Any, name: str | None = None) -> Tensor:
    """Average [batch, channels, length] over `output_size` bins that cover the length."""
    return _adaptive_pool("adaptive_avg_pool1d", 1, x, output_size, "NCL", largest=False)


@checked
def adaptive_avg_pool2d(
    x: TensorLike, output_size: Any, data_format: str = "NCHW", name: str | None = None
) -> Tensor:
    """Average each image over a grid of bins that covers it.

    `output_size` is the number of bins for both axes or for each. None keeps an axis as it is.
    """
    return _adaptive_pool("adaptive_avg_pool2d", 2, x, output_size, data_format, largest=False)


@checked
def adaptive_max_pool1d(x: TensorLike, output_size: Any, *, name: str | None = None) -> Tensor:
    """Take the largest element of each of `output_size` bins that cover the length."""
    return _adaptive_pool("adaptive_max_pool1d", 1, x, output_size, "NCL", largest=True)


@checked
def adaptive_max_pool2d(x: TensorLike, output_size: Any, *, name: str | None = None) -> Tensor:
    """Take the largest element of each bin, in a grid of bins that covers each image.

    `output_size` is the number of bins for both axes or for each. None keeps an axis as it is.
    """
    return _adaptive_pool("adaptive_max_pool2d", 2, x, output_size, "NCHW", largest=True)
