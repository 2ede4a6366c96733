"""Functions that rearrange elements or change their dtype."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    Axis,
    TensorLike,
    as_axes,
    as_shape,
    as_sizes,
    as_value,
    derived,
    reduced_axes,
)
from framework.ops.checking import checked
from prim.dims import max_size, may_equal
from prim.dtypes import as_dtype
from prim.errors import ShapeError
from prim.layout import broadcast, drop_axes, expand_dims, reshaped
from prim.shapes import (
    broadcast_shapes,
    check_rank,
    element_count,
    normalise_axes,
    normalise_axis,
    with_size,
)

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "broadcast_shape",
    "broadcast_tensors",
    "broadcast_to",
    "cast",
    "clone",
    "expand",
    "expand_as",
    "flatten",
    "flip",
    "meshgrid",
    "moveaxis",
    "reshape",
    "roll",
    "rot90",
    "squeeze",
    "swapaxes",
    "t",
    "tile",
    "transpose",
    "unflatten",
    "unsqueeze",
]


def cast(x: TensorLike, dtype: Any) -> Tensor:
    """`x` converted to another dtype."""
    return wrap(prim.cast(as_value(x), dtype=as_dtype(dtype)))


def clone(x: TensorLike, name: str | None = None) -> Tensor:
    """A tensor with the same elements, through which gradients still flow."""
    return wrap(prim.identity(as_value(x)))


@checked
def reshape(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """`x` in another shape. One -1 is inferred. A 0 keeps the size at its position, unless `x` is known to be empty."""
    value = as_value(x)
    count = element_count(value.shape)
    sizes = [
        value.shape[k] if s == 0 and count != 0 and k < value.ndim else s
        for k, s in enumerate(as_sizes(shape))
    ]
    check_rank(len(sizes))
    if sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes):
        raise ShapeError(f"a shape may hold one -1 and no other negative size, but got {sizes}")
    if -1 in sizes:
        if 0 in sizes:
            # Any size would do. Paddle takes the one that fits if empty axes are left out on both sides.
            count = element_count(size for size in value.shape if size != 0)
        rest = element_count(size for size in sizes if size not in (-1, 0))
        if not may_equal(
            count % rest if isinstance(count, int) and isinstance(rest, int) else 0, 0
        ):
            raise ShapeError(f"no size for -1 turns shape {list(value.shape)} into {sizes}")
        sizes[sizes.index(-1)] = count // rest
    return wrap(prim.reshape(value, shape=tuple(sizes)))


@checked
def flatten(
    x: TensorLike, start_axis: int = 0, stop_axis: int = -1, name: str | None = None
) -> Tensor:
    """`x` with the axes from `start_axis` to `stop_axis` merged into one."""
    value = as_value(x)
    shape = value.shape or (1,)
    start, stop = normalise_axis(start_axis, len(shape)), normalise_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ShapeError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return wrap(
        prim.reshape(value, shape=(*shape[:start], element_count(shape[start:stop]), *shape[stop:]))
    )


@checked
def transpose(x: TensorLike, perm: Sequence[int], name: str | None = None) -> Tensor:
    """`x` with its axes in the order `perm`."""
    if isinstance(perm, int):
        raise TypeError(
            "transpose: perm lists every axis. To swap two, write x.transpose(a, b) or swapaxes(x, a, b)."
        )
    value = as_value(x)
    return wrap(
        prim.transpose(value, perm=tuple(normalise_axis(axis, value.ndim) for axis in perm))
    )


@checked
def squeeze(x: TensorLike, axis: Axis = None, name: str | None = None) -> Tensor:
    """`x` without those of the given axes, or of all, that have size 1."""
    value = as_value(x)
    axes = normalise_axes(reduced_axes(axis, value.ndim), value.ndim)
    return derived(drop_axes(value, [k for k in axes if value.shape[k] == 1]), value)


@checked
def unsqueeze(x: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """`x` with new axes of size 1, inserted one after another."""
    value = result = as_value(x)
    for position in as_axes(axis):
        result = expand_dims(result, position)
    return derived(result, value)


@checked
def broadcast_to(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """`x` repeated to fill `shape`, in which -1 keeps a size."""
    value, sizes = as_value(x), as_sizes(shape)
    check_rank(len(sizes))
    if len(sizes) < value.ndim:
        raise ShapeError(f"shape {list(sizes)} has too few dimensions")
    own = (*[-1] * (len(sizes) - value.ndim), *value.shape)
    filled = tuple(own[k] if size == -1 else size for k, size in enumerate(sizes))
    if any(isinstance(size, int) and size < 0 for size in filled):
        raise ShapeError(f"{list(sizes)} gives a new axis no size, for shape {list(value.shape)}")
    return wrap(prim.broadcast_to(value, shape=filled))


@checked
def broadcast_tensors(input: Sequence[TensorLike], name: str | None = None) -> list[Tensor]:
    """The tensors, each repeated to the shape that they broadcast to."""
    values = [as_value(x) for x in input]
    shape = broadcast_shapes(*(value.shape for value in values))
    return [wrap(prim.broadcast_to(value, shape=shape)) for value in values]


@checked
def expand_as(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x` repeated to fill the shape of `y`."""
    return broadcast_to(x, as_value(y).shape)


def broadcast_shape(x_shape: Any, y_shape: Any) -> list[Any]:
    """The shape that two shapes broadcast to."""
    return list(broadcast_shapes(as_sizes(x_shape), as_sizes(y_shape)))


@checked
def unflatten(x: TensorLike, axis: int, shape: Any, name: str | None = None) -> Tensor:
    """`x` with one axis opened into several."""
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    return reshape(value, (*value.shape[:axis], *as_sizes(shape), *value.shape[axis + 1 :]))


@checked
def t(input: TensorLike, name: str | None = None) -> Tensor:
    """The transpose of a matrix. Fewer dimensions are left as they are."""
    value = as_value(input)
    if value.ndim > 2:
        raise ShapeError("at most 2 dimensions are allowed; use transpose")
    return transpose(value, range(value.ndim)[::-1])


@checked
def swapaxes(x: TensorLike, axis0: int, axis1: int, name: str | None = None) -> Tensor:
    """`x` with two axes exchanged."""
    value = as_value(x)
    a, b = normalise_axis(axis0, value.ndim), normalise_axis(axis1, value.ndim)
    return transpose(value, [{a: b, b: a}.get(axis, axis) for axis in range(value.ndim)])


@checked
def moveaxis(x: TensorLike, source: Axis, destination: Axis, name: str | None = None) -> Tensor:
    """`x` with the `source` axes at `destination`, the others keeping their order."""
    value = as_value(x)
    sources, places = (
        [normalise_axis(a, value.ndim) for a in as_axes(axes)] for axes in (source, destination)
    )
    if not len(set(sources)) == len(sources) == len(places) == len(set(places)):
        raise ShapeError(f"{source} and {destination} must name equally many distinct axes")
    moved, rest = (
        dict(zip(places, sources, strict=True)),
        (a for a in range(value.ndim) if a not in sources),
    )
    return transpose(
        value, [moved[place] if place in moved else next(rest) for place in range(value.ndim)]
    )


@checked
def flip(x: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """`x` reversed along the given axes."""
    value = result = as_value(x)
    for a in normalise_axes(as_axes(axis), value.ndim):
        result = prim.slice_axis(
            result, axis=a, start=value.shape[a] - 1, size=value.shape[a], step=-1
        )
    return derived(result, value)


@checked
def rot90(
    x: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1), name: str | None = None
) -> Tensor:
    """`x` turned `k` quarter turns, from the first of two axes towards the second."""
    result = clone(x)
    for _ in range(k % 4):
        result = swapaxes(flip(result, axes[1]), axes[0], axes[1])
    return result


@checked
def roll(x: TensorLike, shifts: Any, axis: Axis = None, name: str | None = None) -> Tensor:
    """`x` shifted along axes, what leaves one end entering at the other. With no axis, as if flattened."""
    value = as_value(x)
    result = reshaped(value, [element_count(value.shape)]) if axis is None else value
    amounts, axes = as_sizes(shifts), as_axes(0 if axis is None else axis)
    if len(amounts) != len(axes):
        raise ShapeError(f"shifts {list(amounts)} need an axis each, but axis is {axis}")
    for amount, a in zip(amounts, (normalise_axis(a, result.ndim) for a in axes), strict=True):
        length = result.shape[a]
        cycle = max_size(length, 1)
        wrapped = amount - amount // cycle * cycle
        head = prim.slice_axis(result, axis=a, start=length - wrapped, size=wrapped, step=1)
        result = prim.concat(
            head, prim.slice_axis(result, axis=a, start=0, size=length - wrapped, step=1), axis=a
        )
    return derived(reshaped(result, value.shape), value)


@checked
def tile(x: TensorLike, repeat_times: Any, name: str | None = None) -> Tensor:
    """`x` repeated whole along each axis. Fewer counts than axes apply to the last axes."""
    value, counts = as_value(x), as_shape(repeat_times)
    result = expand_dims(value, range(len(counts) - value.ndim))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1:
            copies = broadcast(
                expand_dims(result, axis), (*result.shape[:axis], count, *result.shape[axis:])
            )
            result = reshaped(copies, with_size(result.shape, axis, count * result.shape[axis]))
    return derived(result, value)


@checked
def meshgrid(*args: Any, indexing: str = "ij", name: str | None = None) -> list[Tensor]:
    """For each vector, its values along its own axis of a common grid. "xy" exchanges the first two axes."""
    values = [
        as_value(x)
        for x in (args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    ]
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}.")
    if any(value.ndim > 1 for value in values):
        raise ShapeError("each operand must be a vector")
    axes = [1 - k if indexing == "xy" and k < 2 <= len(values) else k for k in range(len(values))]
    return broadcast_tensors(
        [
            reshaped(value, with_size((1,) * len(values), axis, element_count(value.shape)))
            for value, axis in zip(values, axes, strict=True)
        ]
    )


def _at_least(ndim: int, inputs: Sequence[TensorLike]) -> Any:
    results = [
        derived(expand_dims(value, range(ndim - value.ndim)), value)
        for value in map(as_value, inputs)
    ]
    return results[0] if len(results) == 1 else results


def atleast_1d(*inputs: TensorLike, name: str | None = None) -> Any:
    """Each tensor, a 0-d one becoming a vector."""
    return _at_least(1, inputs)


def atleast_2d(*inputs: TensorLike, name: str | None = None) -> Any:
    """Each tensor, one of fewer dimensions becoming a row."""
    return _at_least(2, inputs)


expand = broadcast_to
