"""Functions that rearrange elements or change their dtype."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.core.views import RESHAPE, TRANSPOSE, as_view
from framework.ops.arguments import TensorLike, as_value, wrap_distinct
from framework.ops.checking import check_name, checked
from framework.ops.sizes import Axis, as_axes, as_shape, as_sizes, is_sequence, reduced_axes
from prim import shapes
from prim.dims import max_size
from prim.dtypes import as_dtype
from prim.errors import ShapeError
from prim.layout import broadcast, drop_axes, expand_dims, reshaped
from prim.shapes import (
    Shape,
    check_rank,
    element_count,
    normalise_axes,
    normalise_axis,
    with_size,
)
from prim.value import Value

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_shape",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "cast",
    "clone",
    "expand",
    "expand_as",
    "flatten",
    "flip",
    "matrix_transpose",
    "meshgrid",
    "moveaxis",
    "permute",
    "ravel",
    "reshape",
    "reverse",
    "roll",
    "rot90",
    "squeeze",
    "swapaxes",
    "swapdims",
    "t",
    "tile",
    "transpose",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
]


def cast(x: TensorLike, dtype: Any) -> Tensor:
    """Convert `x` to `dtype`. Gradients flow through a cast between floating dtypes.

    A float is rounded toward zero to int32, or to int64 if that is `dtype`. NaN and floats out of
    that range give its lowest integer. A narrower dtype keeps the low bits: -1.5 is 255 in uint8.
    """
    return wrap(prim.cast(as_value(x), dtype=as_dtype(dtype)))


def clone(x: TensorLike, name: str | None = None) -> Tensor:
    """Return a copy of `x` through which gradients still flow."""
    check_name(name)
    return wrap(prim.identity(as_value(x)))


@checked
def reshape(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """Give `x` another shape with the same number of elements.

    One size may be -1, and is then inferred. A 0 keeps the size that `x` has at that position,
    unless `x` is known to be empty.
    """
    value = as_value(x)
    sizes = as_sizes(shape)
    check_rank(len(sizes))
    if not all(type(size) is int and size > 0 for size in sizes):
        sizes = _resolved_sizes(value.shape, sizes)
    return _reshaped_view(x, value, prim.reshape(value, shape=sizes))


def _resolved_sizes(old: Shape, given: Shape) -> Shape:
    """Replace each 0, and the -1, among the sizes that are given to `reshape`."""
    count = element_count(old)
    sizes = [old[k] if s == 0 and count != 0 and k < len(old) else s for k, s in enumerate(given)]
    if sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes):
        raise ShapeError(f"a shape may hold one -1 and no other negative size, but got {sizes}")
    if -1 in sizes:
        if 0 in sizes:
            # Any size would do. Paddle takes the one that fits when the empty axes are left out.
            count = element_count(size for size in old if size != 0)
        rest = element_count(size for size in sizes if size not in (-1, 0))
        if isinstance(count, int) and isinstance(rest, int) and count % rest:
            raise ShapeError(f"no size for -1 turns shape {list(old)} into {sizes}")
        sizes[sizes.index(-1)] = count // rest
    return tuple(sizes)


def _reshaped_view(x: TensorLike, value: Value, result: Value) -> Tensor:
    """Wrap `result`, which is the `value` of `x` in some shape, as a view of `x`."""
    view = wrap(prim.identity(result) if result is value else result)
    return as_view(view, x, value.shape, RESHAPE, result.shape)


@checked
def flatten(
    x: TensorLike, start_axis: int = 0, stop_axis: int = -1, name: str | None = None
) -> Tensor:
    """Merge the axes from `start_axis` to `stop_axis`, both included, into one."""
    value = as_value(x)
    shape = value.shape or (1,)
    start = normalise_axis(start_axis, len(shape))
    stop = normalise_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ShapeError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    merged = element_count(shape[start:stop])
    result = prim.reshape(value, shape=(*shape[:start], merged, *shape[stop:]))
    return _reshaped_view(x, value, result)


@checked
def transpose(x: TensorLike, perm: Sequence[int], name: str | None = None) -> Tensor:
    """Permute the axes of `x`: axis `k` of the result is axis `perm[k]` of `x`."""
    if isinstance(perm, int):
        raise TypeError(
            "transpose: perm lists every axis. "
            "To swap two, write x.transpose(a, b) or swapaxes(x, a, b)."
        )
    value = as_value(x)
    perm = tuple(map(normalise_axis, perm, itertools.repeat(value.ndim)))
    return as_view(wrap(prim.transpose(value, perm=perm)), x, value.shape, TRANSPOSE, perm)


@checked
def squeeze(x: TensorLike, axis: Axis = None, name: str | None = None) -> Tensor:
    """Remove axes of size 1: those among `axis`, or all of them by default.

    A listed axis of another size stays.
    """
    value = as_value(x)
    axes = normalise_axes(reduced_axes(axis, value.ndim), value.ndim)
    return _reshaped_view(x, value, drop_axes(value, [k for k in axes if value.shape[k] == 1]))


@checked
def unsqueeze(x: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """Insert an axis of size 1 at `axis`. Several are inserted one after another."""
    value = result = as_value(x)
    for position in as_axes(axis):
        result = expand_dims(result, position)
    return _reshaped_view(x, value, result)


@checked
def broadcast_to(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """Broadcast `x` to `shape`, in which -1 keeps the size of an existing axis."""
    value = as_value(x)
    sizes = as_sizes(shape)
    check_rank(len(sizes))
    if len(sizes) < value.ndim:
        raise ShapeError(f"shape {list(sizes)} has too few dimensions")
    aligned = (-1,) * (len(sizes) - value.ndim) + tuple(value.shape)
    filled = tuple(aligned[k] if size == -1 else size for k, size in enumerate(sizes))
    if any(isinstance(size, int) and size < 0 for size in filled):
        raise ShapeError(f"{list(sizes)} gives a new axis no size, for shape {list(value.shape)}")
    return wrap(prim.broadcast_to(value, shape=filled))


@checked
def broadcast_tensors(input: Sequence[TensorLike], name: str | None = None) -> list[Tensor]:
    """Broadcast a list of tensors to their common shape."""
    values = [as_value(x) for x in input]
    shape = shapes.broadcast_shapes(*(value.shape for value in values))
    return [wrap(prim.broadcast_to(value, shape=shape)) for value in values]


@checked
def expand_as(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Broadcast `x` to the shape of `y`."""
    return broadcast_to(x, as_value(y).shape)


def broadcast_shape(x_shape: Any, y_shape: Any) -> list[Any]:
    """Return the shape that two shapes broadcast to, as a list."""
    return list(shapes.broadcast_shapes(as_sizes(x_shape), as_sizes(y_shape)))


def broadcast_shapes(*operands: Any) -> list[Any]:
    """Return the shape that any number of shapes broadcast to, as a list."""
    return functools.reduce(broadcast_shape, operands, [])


@checked
def unflatten(x: TensorLike, axis: int, shape: Any, name: str | None = None) -> Tensor:
    """Split one axis into several, of the sizes in `shape`. One size may be -1."""
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    return reshape(x, (*value.shape[:axis], *as_sizes(shape), *value.shape[axis + 1 :]))


@checked
def t(input: TensorLike, name: str | None = None) -> Tensor:
    """Transpose a matrix. A vector or a 0-d tensor stays as it is."""
    value = as_value(input)
    if value.ndim > 2:
        raise ShapeError("at most 2 dimensions are allowed; use transpose")
    return transpose(input, range(value.ndim)[::-1])


@checked
def swapaxes(x: TensorLike, axis0: Any, axis1: Any = None, name: str | None = None) -> Tensor:
    """Exchange two axes of `x`. Given one list of all axes, permute them as `transpose` does."""
    if isinstance(axis0, Sequence):
        return transpose(x, axis0, axis1)
    value = as_value(x)
    first = normalise_axis(axis0, value.ndim)
    second = normalise_axis(axis1, value.ndim)
    perm = list(range(value.ndim))
    perm[first] = second
    perm[second] = first
    return transpose(x, perm)


@checked
def matrix_transpose(x: TensorLike, name: str | None = None) -> Tensor:
    """Exchange the last two axes of `x`."""
    return swapaxes(x, -2, -1)


def permute(input: TensorLike, *perm: Any, dims: Any = None) -> Tensor:
    """Permute the axes as `transpose` does, given as one list or one by one."""
    if dims is None:
        dims = perm[0] if len(perm) == 1 and is_sequence(perm[0]) else perm
    return transpose(input, dims)


@checked
def view(x: TensorLike, shape_or_dtype: Any, name: str | None = None) -> Tensor:
    """Apply `reshape`. Paddle's other use, which reads the bytes as another dtype, is refused."""
    if isinstance(shape_or_dtype, str | type | np.dtype):
        raise TypeError(
            "view cannot read a tensor's bytes as another dtype. "
            "To convert the values, write astype; for the bytes, x.numpy().view(dtype)."
        )
    return reshape(x, shape_or_dtype)


@checked
def view_as(x: TensorLike, other: TensorLike, name: str | None = None) -> Tensor:
    """Reshape `x` to the shape of `other`."""
    return reshape(x, as_value(other).shape)


def ravel(input: TensorLike) -> Tensor:
    """Flatten `input` to a vector."""
    return flatten(input)


@checked
def moveaxis(x: TensorLike, source: Axis, destination: Axis, name: str | None = None) -> Tensor:
    """Move the `source` axes to the positions `destination`. The others keep their order."""
    value = as_value(x)
    sources = [normalise_axis(axis, value.ndim) for axis in as_axes(source)]
    targets = [normalise_axis(axis, value.ndim) for axis in as_axes(destination)]
    if not len(set(sources)) == len(sources) == len(targets) == len(set(targets)):
        raise ShapeError(f"{source} and {destination} must name equally many distinct axes")
    moved = dict(zip(targets, sources, strict=True))
    others = (axis for axis in range(value.ndim) if axis not in sources)
    perm = [moved[axis] if axis in moved else next(others) for axis in range(value.ndim)]
    return transpose(x, perm)


@checked
def flip(x: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """Reverse the order of the elements along one axis or several."""
    value = result = as_value(x)
    for a in normalise_axes(as_axes(axis), value.ndim):
        length = value.shape[a]
        result = prim.slice_axis(result, axis=a, start=length - 1, size=length, step=-1)
    return wrap_distinct(result, value)


@checked
def rot90(
    x: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1), name: str | None = None
) -> Tensor:
    """Rotate `x` by `k` quarter turns, from the first of `axes` towards the second."""
    result = clone(x)
    for _ in range(k % 4):
        result = swapaxes(flip(result, axes[1]), axes[0], axes[1])
    return result


@checked
def roll(x: TensorLike, shifts: Any, axis: Axis = None, name: str | None = None) -> Tensor:
    """Shift the elements along `axis`, so that those that leave one end enter at the other.

    `shifts` has one amount for each axis. Without `axis`, `x` is shifted as if it were flattened.
    """
    value = as_value(x)
    result = reshaped(value, [element_count(value.shape)]) if axis is None else value
    amounts = as_sizes(shifts)
    axes = as_axes(0 if axis is None else axis)
    if len(amounts) != len(axes):
        raise ShapeError(f"shifts {list(amounts)} need an axis each, but axis is {axis}")
    for amount, a in zip(amounts, (normalise_axis(a, result.ndim) for a in axes), strict=True):
        length = result.shape[a]
        period = max_size(length, 1)
        shift = amount - amount // period * period
        head = prim.slice_axis(result, axis=a, start=length - shift, size=shift, step=1)
        tail = prim.slice_axis(result, axis=a, start=0, size=length - shift, step=1)
        result = prim.concat(head, tail, axis=a)
    return wrap_distinct(reshaped(result, value.shape), value)


@checked
def tile(x: TensorLike, repeat_times: Any, name: str | None = None) -> Tensor:
    """Repeat the whole of `x`, `repeat_times[k]` times along axis `k`.

    Fewer counts than axes apply to the last axes, and more add leading axes.
    """
    value = as_value(x)
    counts = as_shape(repeat_times)
    result = expand_dims(value, range(len(counts) - value.ndim))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1:
            shape = (*result.shape[:axis], count, *result.shape[axis:])
            copies = broadcast(expand_dims(result, axis), shape)
            result = reshaped(copies, with_size(result.shape, axis, count * result.shape[axis]))
    return wrap_distinct(result, value)


@checked
def meshgrid(*args: Any, indexing: str = "ij", name: str | None = None) -> list[Tensor]:
    """Make a coordinate grid from vectors, given one by one or as a list.

    Result `k` has the values of vector `k` along axis `k`, repeated along the other axes.
    `indexing="xy"` exchanges the first two axes.
    """
    vectors = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    values = [as_value(vector) for vector in vectors]
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}.")
    if any(value.ndim > 1 for value in values):
        raise ShapeError("each operand must be a vector")
    axes = list(range(len(values)))
    if indexing == "xy" and len(values) >= 2:
        axes[:2] = [1, 0]
    ones = (1,) * len(values)
    aligned = [
        reshaped(value, with_size(ones, axis, element_count(value.shape)))
        for value, axis in zip(values, axes, strict=True)
    ]
    return broadcast_tensors(aligned)


def _at_least(ndim: int, inputs: Sequence[TensorLike]) -> Any:
    results = [
        _reshaped_view(x, value, expand_dims(value, range(ndim - value.ndim)))
        for x, value in zip(inputs, map(as_value, inputs), strict=True)
    ]
    return results[0] if len(results) == 1 else results


def atleast_1d(*inputs: TensorLike, name: str | None = None) -> Any:
    """Give each tensor at least one dimension. Several tensors are returned as a list."""
    return _at_least(1, inputs)


def atleast_2d(*inputs: TensorLike, name: str | None = None) -> Any:
    """Give each tensor at least two dimensions, so that a vector becomes a row.

    Several tensors are returned as a list.
    """
    return _at_least(2, inputs)


def atleast_3d(*inputs: TensorLike, name: str | None = None) -> Any:
    """Give each tensor at least three dimensions: a vector becomes a row, and a last axis is added.

    Several tensors are returned as a list.
    """
    results = [unsqueeze(x, -1) if x.ndim == 2 else x for x in map(atleast_2d, inputs)]
    return results[0] if len(results) == 1 else results


expand = broadcast_to
reverse = flip
swapdims = swapaxes
