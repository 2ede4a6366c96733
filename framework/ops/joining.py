"""Functions that join tensors, or cut one into pieces."""

import itertools
from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_sizes, as_value, is_listed
from framework.ops.checking import checked
from prim.dims import may_equal, min_size
from prim.errors import ShapeError
from prim.layout import drop_axes, expand_dims
from prim.shapes import normalise_axis

__all__ = [
    "cat",
    "chunk",
    "column_stack",
    "concat",
    "hstack",
    "split",
    "stack",
    "tensor_split",
    "unbind",
    "unstack",
    "vstack",
]


@checked
def concat(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """The tensors joined along an existing axis."""
    values = [as_value(item) for item in x]
    if not values:
        raise ValueError("concat: there is nothing to join.")
    return wrap(prim.concat(*values, axis=normalise_axis(axis, values[0].ndim)))


@checked
def stack(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """The tensors joined along a new axis."""
    return concat([expand_dims(as_value(item), axis) for item in x], axis) if len(x) else concat(x)


@checked
def split(
    x: TensorLike, num_or_sections: Any, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """`x` cut into that many equal pieces, or into pieces of the listed sizes, of which one may be -1."""
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    length = value.shape[axis]
    if is_listed(num_or_sections):
        sizes = list(as_sizes(num_or_sections))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = length - sum(size for size in sizes if size != -1)
    else:
        sizes = (
            [length // int(num_or_sections)] * int(num_or_sections)
            if int(num_or_sections) > 0
            else [-1]
        )
    if not may_equal(sum(sizes), length) or any(
        isinstance(size, int) and size < 0 for size in sizes
    ):
        raise ShapeError(f"an axis of size {length} cannot be cut into {num_or_sections}")
    # A length known only at run time is checked then, by a reshape that fails if it does not add up.
    whole = (
        value
        if sum(sizes) == length
        else prim.reshape(value, shape=(*value.shape[:axis], sum(sizes), *value.shape[axis + 1 :]))
    )
    return [
        wrap(prim.slice_axis(whole, axis=axis, start=sum(sizes[:k]), size=size, step=1))
        for k, size in enumerate(sizes)
    ]


@checked
def chunk(x: TensorLike, chunks: int, axis: int = 0, name: str | None = None) -> list[Tensor]:
    """`x` cut into that many equal pieces."""
    return split(x, int(chunks), axis)


@checked
def tensor_split(
    x: TensorLike, num_or_indices: Any, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """`x` cut at the given positions, or into that many pieces, the earlier ones longer if they cannot be equal."""
    tensor = wrap(as_value(x))
    axis = normalise_axis(axis, tensor.ndim)
    if is_listed(num_or_indices):
        cuts = as_sizes(num_or_indices)
    elif num_or_indices < 1:
        raise ShapeError(f"an axis cannot be cut into {num_or_indices} pieces")
    else:
        length, count = tensor.value.shape[axis], int(num_or_indices)
        cuts = tuple(k * (length // count) + min_size(k, length % count) for k in range(1, count))
    return [
        tensor[*[slice(None)] * axis, start:stop]
        for start, stop in itertools.pairwise([None, *cuts, None])
    ]


@checked
def unbind(input: TensorLike, axis: int = 0) -> list[Tensor]:
    """The slices of `input` along an axis, each without that axis."""
    value = as_value(input)
    axis = normalise_axis(axis, value.ndim)
    slices = (
        prim.slice_axis(value, axis=axis, start=k, size=1, step=1) for k in range(value.shape[axis])
    )
    return [wrap(drop_axes(piece, axis)) for piece in slices]


@checked
def unstack(x: TensorLike, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """`unbind`, for which `num` may give a size that is not known until run time."""
    return (
        unbind(x, axis)
        if num is None
        else [piece for part in split(x, [1] * num, axis) for piece in unbind(part, axis)]
    )


@checked
def hstack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The tensors joined along axis 1, or end to end if they are vectors."""
    values = [expand_dims(value, range(1 - value.ndim)) for value in map(as_value, x)]
    return concat(values, int(any(value.ndim > 1 for value in values)))


@checked
def vstack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The tensors joined along axis 0, a vector counting as a row."""
    return concat([expand_dims(value, range(2 - value.ndim)) for value in map(as_value, x)])


@checked
def column_stack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The tensors joined along axis 1, a vector counting as a column."""
    return concat([expand_dims(value, range(value.ndim, 2)) for value in map(as_value, x)], 1)


cat = concat
