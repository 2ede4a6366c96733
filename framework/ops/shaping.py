"""Functions that rearrange elements or change their dtype."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import Axis, TensorLike, as_sizes, as_value, derived
from prim.dims import may_equal
from prim.dtypes import as_dtype
from prim.errors import ShapeError
from prim.layout import drop_axes, expand_dims
from prim.shapes import broadcast_shapes, element_count, normalise_axes, normalise_axis

__all__ = [
    "broadcast_tensors",
    "broadcast_to",
    "cast",
    "clone",
    "concat",
    "flatten",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unsqueeze",
]


def cast(x: TensorLike, dtype: Any) -> Tensor:
    """`x` converted to another dtype."""
    return wrap(prim.cast(as_value(x), dtype=as_dtype(dtype)))


def clone(x: TensorLike, name: str | None = None) -> Tensor:
    """A tensor with the same elements, through which gradients still flow."""
    return wrap(prim.identity(as_value(x)))


def reshape(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """`x` in another shape. A 0 keeps the size at that position, and one -1 is inferred."""
    value = as_value(x)
    count = element_count(value.shape)
    sizes = [value.shape[k] if s == 0 and count != 0 and k < value.ndim else s for k, s in enumerate(as_sizes(shape))]
    if sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes):
        raise ShapeError(f"reshape: a shape may hold one -1 and no other negative size, but got {sizes}.")
    if -1 in sizes:
        rest = element_count(size for size in sizes if size != -1)
        if rest == 0 or not may_equal(count % rest if isinstance(count, int) and isinstance(rest, int) else 0, 0):
            raise ShapeError(f"reshape: no size for -1 turns shape {list(value.shape)} into {sizes}.")
        sizes[sizes.index(-1)] = count // rest
    return wrap(prim.reshape(value, shape=tuple(sizes)))


def flatten(x: TensorLike, start_axis: int = 0, stop_axis: int = -1, name: str | None = None) -> Tensor:
    """`x` with the axes from `start_axis` to `stop_axis` merged into one."""
    value = as_value(x)
    shape = value.shape or (1,)
    start, stop = normalise_axis(start_axis, len(shape)), normalise_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ShapeError(f"flatten: start_axis {start_axis} comes after stop_axis {stop_axis}.")
    return wrap(prim.reshape(value, shape=(*shape[:start], element_count(shape[start:stop]), *shape[stop:])))


def transpose(x: TensorLike, perm: Sequence[int], name: str | None = None) -> Tensor:
    """`x` with its axes in the order `perm`."""
    value = as_value(x)
    return wrap(prim.transpose(value, perm=tuple(normalise_axis(axis, value.ndim) for axis in perm)))


def squeeze(x: TensorLike, axis: Axis = None, name: str | None = None) -> Tensor:
    """`x` without those of the given axes, or of all, that have size 1."""
    value = as_value(x)
    axes = normalise_axes(None if axis == [] or not value.ndim else axis, value.ndim)
    return derived(drop_axes(value, [k for k in axes if value.shape[k] == 1]), value)


def unsqueeze(x: TensorLike, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """`x` with new axes of size 1, inserted one after another."""
    value = result = as_value(x)
    for position in as_sizes(axis):
        result = expand_dims(result, int(position))
    return derived(result, value)


def broadcast_to(x: TensorLike, shape: Any, name: str | None = None) -> Tensor:
    """`x` repeated to fill `shape`, in which -1 keeps a size."""
    value, sizes = as_value(x), as_sizes(shape)
    own = (*[-1] * (len(sizes) - value.ndim), *value.shape)
    filled = tuple(own[k] if size == -1 else size for k, size in enumerate(sizes))
    if any(isinstance(size, int) and size < 0 for size in filled):
        raise ShapeError(f"broadcast_to: {list(sizes)} gives a new axis no size, for shape {list(value.shape)}.")
    return wrap(prim.broadcast_to(value, shape=filled))


def broadcast_tensors(input: Sequence[TensorLike], name: str | None = None) -> list[Tensor]:
    """The tensors, each repeated to the shape that they broadcast to."""
    values = [as_value(x) for x in input]
    shape = broadcast_shapes(*(value.shape for value in values))
    return [wrap(prim.broadcast_to(value, shape=shape)) for value in values]


def concat(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """The tensors joined along an existing axis."""
    values = [as_value(item) for item in x]
    if not values:
        raise ValueError("concat: there is nothing to join.")
    return wrap(prim.concat(*values, axis=normalise_axis(axis, values[0].ndim)))


def stack(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """The tensors joined along a new axis."""
    return concat([expand_dims(as_value(item), axis) for item in x], axis) if len(x) else concat(x)


def split(x: TensorLike, num_or_sections: int | Sequence[int], axis: int = 0, name: str | None = None) -> list[Tensor]:
    """`x` cut into that many equal pieces, or into pieces of the listed sizes, of which one may be -1."""
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    length = value.shape[axis]
    if isinstance(num_or_sections, Sequence):
        sizes = list(as_sizes(num_or_sections))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = length - sum(size for size in sizes if size != -1)
    else:
        sizes = [length // int(num_or_sections)] * int(num_or_sections) if int(num_or_sections) > 0 else [-1]
    if not may_equal(sum(sizes), length) or any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"split: an axis of size {length} cannot be cut into {num_or_sections}.")
    # A length known only at run time is checked then, by a reshape that fails if it does not add up.
    whole = (
        value
        if sum(sizes) == length
        else prim.reshape(value, shape=(*value.shape[:axis], sum(sizes), *value.shape[axis + 1 :]))
    )
    return [
        wrap(prim.slice_axis(whole, axis=axis, start=sum(sizes[:k]), size=size, step=1)) for k, size in enumerate(sizes)
    ]
