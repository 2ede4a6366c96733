"""Max unpooling, which puts the results of max pooling back where they came from."""

from typing import Any

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import channels_last, per_axis
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from framework.ops.sizes import as_sizes
from prim.errors import ShapeError
from prim.layout import move_axis, reshaped, zeros_like
from prim.shapes import Shape, Type, element_count, same_shape

__all__ = ["max_unpool1d", "max_unpool2d", "max_unpool3d"]


def _unpooled_sizes(
    what: str, counts: Shape, kernel_size: Any, stride: Any, padding: Any, output_size: Any
) -> Shape:
    axes = len(counts)
    window = per_axis(f"{what}: kernel_size", kernel_size, axes)
    stride = window if stride is None else per_axis(f"{what}: stride", stride, axes)
    padding = per_axis(f"{what}: padding", padding, axes, minimum=0)
    geometry = zip(counts, window, stride, padding, strict=True)
    usual = tuple((count - 1) * step + span - 2 * edge for count, span, step, edge in geometry)
    if output_size is None:
        return usual
    sizes = as_sizes(output_size)
    if len(sizes) == axes + 2:
        sizes = sizes[2:]
    gaps = zip((size - low for size, low in zip(sizes, usual, strict=False)), stride, strict=False)
    if len(sizes) != axes or any(isinstance(gap, int) and abs(gap) >= step for gap, step in gaps):
        raise ShapeError(
            f"{what}: output_size must differ from {list(usual)} by less than the stride, "
            f"but is {list(sizes)}."
        )
    return sizes


def _max_unpool(
    axes: int,
    x: TensorLike,
    indices: TensorLike,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    data_format: str,
    output_size: Any,
) -> Tensor:
    what = f"max_unpool{axes}d"
    value, axis = channels_last(what, x, axes, data_format)
    positions = as_value(indices)
    if positions.ndim == value.ndim:
        positions = move_axis(positions, axis, -1)
    if not same_shape(positions.shape, value.shape):
        raise ShapeError(f"{what}: the indices must have the input's shape.")
    batch, *counts, channels = value.shape
    sizes = _unpooled_sizes(what, tuple(counts), kernel_size, stride, padding, output_size)
    flat = (batch, element_count(counts), channels)
    blank = zeros_like(Type((batch, element_count(sizes), channels), value.dtype))
    positions = prim.label_index(reshaped(positions, flat), count=element_count(sizes))
    filled = ops.put_along_axis(blank, positions, reshaped(value, flat), 1).value
    return wrap(move_axis(reshaped(filled, (batch, *sizes, channels)), -1, axis))


@checked
def max_unpool1d(
    x: TensorLike,
    indices: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    data_format: str = "NCL",
    output_size: Any = None,
    name: str | None = None,
) -> Tensor:
    """Undo `max_pool1d`, as `max_unpool2d` undoes `max_pool2d`."""
    return _max_unpool(1, x, indices, kernel_size, stride, padding, data_format, output_size)


@checked
def max_unpool2d(
    x: TensorLike,
    indices: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    data_format: str = "NCHW",
    output_size: Any = None,
    name: str | None = None,
) -> Tensor:
    """Put each element of `x` at its index in an image of zeros.

    `x` and `indices` are the results of `max_pool2d(..., return_mask=True)`, and the window's
    settings are that call's. They leave the images' size open by a stride: `output_size` names it.
    """
    return _max_unpool(2, x, indices, kernel_size, stride, padding, data_format, output_size)


@checked
def max_unpool3d(
    x: TensorLike,
    indices: TensorLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    data_format: str = "NCDHW",
    output_size: Any = None,
    name: str | None = None,
) -> Tensor:
    """Undo `max_pool3d`, as `max_unpool2d` undoes `max_pool2d`."""
    return _max_unpool(3, x, indices, kernel_size, stride, padding, data_format, output_size)
