"""Functions that read or replace a regular part of a tensor: a block, a window or a diagonal."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, value_like
from framework.ops.checking import checked
from framework.ops.diagonals import diagonal_key
from framework.ops.gathering import strided_key, strided_slice
from framework.ops.indexing import with_items
from framework.ops.sizes import as_shape, as_single_size, as_sizes
from framework.ops.write_back import fills_its_memory
from prim.composites.lookups import coordinates
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import full
from prim.shapes import normalise_axis

__all__ = [
    "as_strided",
    "crop",
    "diagonal_scatter",
    "fill_diagonal_tensor",
    "narrow",
    "select_scatter",
    "slice_scatter",
    "unfold",
]


def _is_negative(size: Size) -> bool:
    return isinstance(size, int) and size < 0


def _check_range(start: Size, count: Size, length: Size) -> None:
    if any(map(_is_negative, (start, count, length - start - count))):
        raise ShapeError(f"an axis of size {length} has no {count} elements from position {start}")


@checked
def narrow(input: TensorLike, dim: int, start: Any, length: Any) -> Tensor:
    """Take `length` slices along the axis `dim`, from position `start` on."""
    value = as_value(input)
    size = value.shape[normalise_axis(dim, value.ndim)]
    start, length = map(as_single_size, (start, length))
    if _is_negative(start):
        start += size
    _check_range(start, length, size)
    return strided_slice(input, [dim], [start], [start + length], [1])


@checked
def crop(x: TensorLike, shape: Any = None, offsets: Any = None, name: str | None = None) -> Tensor:
    """Take the block of `shape` that starts at `offsets`. A size of -1 reaches to the end."""
    block = prim.identity(as_value(x))
    sizes = [-1] * block.ndim if shape is None else as_sizes(shape)
    starts = [0] * block.ndim if offsets is None else as_sizes(offsets)
    if not len(sizes) == len(starts) == block.ndim:
        raise ShapeError("shape and offsets need an entry for each axis")
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        count = block.shape[axis] - start if size == -1 else size
        _check_range(start, count, block.shape[axis])
        block = prim.slice_axis(block, axis=axis, start=start, size=count, step=1)
    return wrap(block)


@checked
def unfold(x: TensorLike, axis: int, size: int, step: int, name: str | None = None) -> Tensor:
    """Copy out windows of `size` elements along `axis`, each `step` after the one before.

    `axis` then counts the windows, and a new last axis runs through each.
    """
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    if step < 1:
        raise ValueError(f"unfold: step must be at least 1, not {step}.")
    _check_range(0, size, value.shape[axis])
    grid = as_shape([(value.shape[axis] - size) // step + 1, size])
    positions = coordinates(grid, 0) * int(step) + coordinates(grid, 1)
    windows = wrap(value)[*[slice(None)] * axis, positions]
    return windows.moveaxis(axis + 1, -1).clone()


@checked
def as_strided(
    x: TensorLike, shape: Any, stride: Any, offset: int = 0, name: str | None = None
) -> Tensor:
    """Copy out a tensor of `shape`, whose axes step through the flattened `x` by `stride`.

    As in Paddle, strides count elements, but `offset` counts bytes.
    """
    if isinstance(x, Tensor) and not fills_its_memory(x):
        raise ValueError(
            "as_strided: x is a part or a transpose, so Paddle would read the tensor that it was "
            "taken from. Pass that tensor, or x.clone()."
        )
    flat = wrap(as_value(x)).flatten()
    sizes = as_shape(shape)
    steps = as_sizes(stride)
    start, spare_bytes = divmod(offset, flat.dtype.itemsize)
    if len(steps) != len(sizes) or spare_bytes or any(map(_is_negative, (start, *steps))):
        raise ValueError(
            "as_strided needs a stride for each axis and an offset of whole elements, none of them "
            f"negative, but has shape {list(sizes)}, stride {list(steps)} and offset {offset}."
        )
    positions = wrap(full(sizes, start, int64))
    for axis, step in enumerate(steps):
        positions = positions + wrap(coordinates(sizes, axis)) * step
    return flat[positions]


@checked
def slice_scatter(
    x: TensorLike,
    value: TensorLike,
    axes: Any,
    starts: Any,
    ends: Any,
    strides: Any,
    name: str | None = None,
) -> Tensor:
    """Return `x` with `value` in place of the part that `strided_slice` takes."""
    base = as_value(x)
    key = strided_key(base.ndim, axes, starts, ends, strides)
    return wrap(with_items(base, tuple(key), value_like(value, base)))


@checked
def select_scatter(
    x: TensorLike, values: TensorLike, axis: int, index: int, name: str | None = None
) -> Tensor:
    """Return `x` with `values` in place of slice number `index` along `axis`."""
    base = as_value(x)
    key = *[slice(None)] * normalise_axis(axis, base.ndim), index
    return wrap(with_items(base, key, value_like(values, base)))


@checked
def diagonal_scatter(
    x: TensorLike,
    y: TensorLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    name: str | None = None,
) -> Tensor:
    """Return `x` with `y` in place of the elements that `diagonal` takes."""
    matrices = wrap(as_value(x)).moveaxis([axis1, axis2], [-2, -1]).value
    filled = with_items(matrices, diagonal_key(matrices, offset), value_like(y, matrices))
    return wrap(filled).moveaxis([-2, -1], [axis1, axis2]).clone()


@checked
def fill_diagonal_tensor(
    x: TensorLike,
    y: TensorLike,
    offset: int = 0,
    dim1: int = 0,
    dim2: int = 1,
    name: str | None = None,
) -> Tensor:
    """Return `x` with `y` on a diagonal, as `diagonal_scatter` does."""
    return diagonal_scatter(x, y, offset, dim1, dim2)
