"""Pooling: the mean, the norm or the largest element of each window."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import as_padding, channels_last, per_axis
from framework.ops.arguments import TensorLike, as_option
from framework.ops.checking import checked
from framework.ops.linalg import vector_norm
from prim.composites.convolution import Padding, windows_of
from prim.dtypes import int32
from prim.layout import expand_dims, move_axis, reshaped
from prim.shapes import element_count
from prim.value import Value

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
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


def flat_positions(x: Value) -> Value:
    """Number the elements of one channel of a channels-last `x`, as [*sizes, 1]."""
    sizes = x.shape[1:-1]
    return reshaped(prim.iota(size=element_count(sizes), dtype=int32), (*sizes, 1))


def first_position(windows: Value, largest: Value, positions: Value, axes: Sequence[int]) -> Value:
    """Find the first of `positions` along `axes` that holds `largest` or a NaN. -1 is padding."""
    is_nan = prim.not_equal(windows, windows)
    hits = (prim.equal(windows, largest) | is_nan) & (positions >= 0)
    return prim.reduce_min(prim.select(hits, positions, np.iinfo(np.int32).max), axes)


def _max_positions(x: Value, largest: Value, geometry: dict[str, Any]) -> Value:
    window_axes = range(x.ndim - 1, 2 * x.ndim - 3)
    positions = windows_of(flat_positions(x) + 1, **geometry) - 1
    windows = windows_of(prim.stop_gradient(x), **geometry)
    return first_position(windows, expand_dims(largest, window_axes), positions, window_axes)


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


def _lp_pool(
    axes: int,
    x: TensorLike,
    norm_type: float,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    data_format: str,
) -> Tensor:
    what = f"lp_pool{axes}d"
    if not norm_type > 0:
        raise ValueError(f"{what}: norm_type must be positive, but is {norm_type}.")
    value, axis = channels_last(what, x, axes, data_format)
    geometry, _ = _geometry(what, value, axis, kernel_size, stride, padding, ceil_mode)
    if norm_type == math.inf:
        return wrap(move_axis(prim.max_pool(value, **geometry), -1, axis))
    windows = wrap(windows_of(value, **geometry))
    window_axes = list(range(axes + 1, 2 * axes + 1))
    if norm_type % 2 == 0:
        result = vector_norm(windows, norm_type, window_axes).value
    else:
        result = ((windows**norm_type).sum(window_axes) ** (1 / norm_type)).value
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
def max_pool3d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Any:
    """Take the largest element of each window of a batch of volumes, as `max_pool2d` does."""
    return _max_pool(3, x, kernel_size, stride, padding, return_mask, ceil_mode, data_format)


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


@checked
def avg_pool3d(
    x: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Tensor:
    """Average each window of a batch of volumes, as `avg_pool2d` does."""
    return _avg_pool(
        3, x, kernel_size, stride, padding, ceil_mode, exclusive, divisor_override, data_format
    )


@checked
def lp_pool1d(
    x: TensorLike,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    data_format: str = "NCL",
    name: str | None = None,
) -> Tensor:
    """Apply `lp_pool2d` to [batch, channels, length]."""
    return _lp_pool(1, x, norm_type, kernel_size, stride, padding, ceil_mode, data_format)


@checked
def lp_pool2d(
    x: TensorLike,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Compute `sum(x ** norm_type) ** (1 / norm_type)` over each window of a batch of images.

    As in Paddle, no absolute value is taken: a `norm_type` of 1 gives the sum, and infinity the
    largest element. The other arguments are those of `max_pool2d`.
    """
    return _lp_pool(2, x, norm_type, kernel_size, stride, padding, ceil_mode, data_format)
