"""Functions that join tensors, or cut one into pieces."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import prim
from framework.core.deferred_whole import DeferredWhole
from framework.core.tensor import Tensor, wrap
from framework.core.views import as_view
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from framework.ops.indexing import SLICE
from framework.ops.shaping import atleast_3d
from framework.ops.sizes import as_sizes, is_sequence
from prim.dims import may_equal, min_size
from prim.errors import ShapeError
from prim.layout import drop_axes, expand_dims
from prim.shapes import normalise_axis, with_size
from prim.value import Value

__all__ = [
    "cat",
    "chunk",
    "column_stack",
    "concat",
    "concatenate",
    "dsplit",
    "dstack",
    "hsplit",
    "hstack",
    "row_stack",
    "split",
    "stack",
    "tensor_split",
    "unbind",
    "unstack",
    "vsplit",
    "vstack",
]


@checked
def concat(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one dtype along an existing axis. Their other sizes must agree."""
    values = [as_value(item) for item in x]
    if not values:
        raise ValueError("concat: there is nothing to join.")
    return wrap(prim.concat(*values, axis=normalise_axis(axis, values[0].ndim)))


@checked
def stack(x: Sequence[TensorLike], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one shape and dtype along a new axis."""
    values = list(map(as_value, x))
    if not values:
        return concat(x)  # For its error.
    return wrap(_stack(*values, axis=operator.index(axis)))


@DeferredWhole
def _stack(*values: Value, axis: int) -> Value:
    pieces = [expand_dims(x, axis) for x in values]
    return prim.concat(*pieces, axis=normalise_axis(axis, pieces[0].ndim))


@checked
def split(
    x: TensorLike, num_or_sections: Any, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """Cut `x` into pieces along `axis`.

    `num_or_sections` is a number of equal pieces, which must divide the axis, or a list of their
    sizes, of which one may be -1.
    """
    value = as_value(x)
    axis = normalise_axis(axis, value.ndim)
    length = value.shape[axis]
    if is_sequence(num_or_sections):
        sizes = list(as_sizes(num_or_sections))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = length - sum(size for size in sizes if size != -1)
    else:
        count = int(num_or_sections)
        sizes = [length // count] * count if count > 0 else [-1]
    total = sum(sizes)
    if not may_equal(total, length) or any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"an axis of size {length} cannot be cut into {num_or_sections}")
    if total != length:
        # The length is known only at run time. This reshape fails then if the sizes do not add up.
        value = prim.reshape(value, shape=with_size(value.shape, axis, total))
    return [
        wrap(prim.slice_axis(value, axis=axis, start=sum(sizes[:k]), size=size, step=1))
        for k, size in enumerate(sizes)
    ]


@checked
def chunk(x: TensorLike, chunks: int, axis: int = 0, name: str | None = None) -> list[Tensor]:
    """Cut `x` into `chunks` equal pieces along `axis`, whose size `chunks` must divide."""
    return split(x, int(chunks), axis)


@checked
def tensor_split(
    x: TensorLike, num_or_indices: Any, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """Cut `x` along `axis` into pieces that need not be equal.

    `num_or_indices` is a list of the positions at which to cut, or a number of pieces. If that does
    not divide the axis, the earlier pieces are longer by one.
    """
    tensor = wrap(as_value(x))
    axis = normalise_axis(axis, tensor.ndim)
    if is_sequence(num_or_indices):
        cuts = as_sizes(num_or_indices)
    elif num_or_indices < 1:
        raise ShapeError(f"an axis cannot be cut into {num_or_indices} pieces")
    else:
        length = tensor.value.shape[axis]
        count = int(num_or_indices)
        cuts = tuple(k * (length // count) + min_size(k, length % count) for k in range(1, count))
    return [
        tensor[*[slice(None)] * axis, start:stop]
        for start, stop in itertools.pairwise([None, *cuts, None])
    ]


@checked
def unbind(input: TensorLike, axis: int = 0) -> list[Tensor]:
    """Return the slices of `input` along `axis` as a list, each without that axis."""
    value = as_value(input)
    axis = normalise_axis(axis, value.ndim)
    slices = (
        prim.slice_axis(value, axis=axis, start=k, size=1, step=1) for k in range(value.shape[axis])
    )
    leading = [slice(None)] * axis
    return [
        as_view(wrap(drop_axes(piece, axis)), input, value.shape, SLICE, [*leading, k])
        for k, piece in enumerate(slices)
    ]


@checked
def unstack(x: TensorLike, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """Return the slices of `x` along `axis` as a list, each without that axis.

    Give their number as `num` if the size of the axis is not known until run time.
    """
    if num is None:
        return unbind(as_value(x), axis)  # Copies, as in Paddle.
    return [piece for part in split(x, [1] * num, axis) for piece in unbind(part, axis)]


@checked
def hstack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Join tensors along axis 1, or end to end if they are vectors."""
    values = [expand_dims(value, range(1 - value.ndim)) for value in map(as_value, x)]
    axis = 1 if any(value.ndim > 1 for value in values) else 0
    return concat(values, axis)


@checked
def vstack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Join tensors along axis 0. A vector counts as a row."""
    return concat([expand_dims(value, range(2 - value.ndim)) for value in map(as_value, x)])


@checked
def column_stack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Join tensors along axis 1. A vector counts as a column."""
    return concat([expand_dims(value, range(value.ndim, 2)) for value in map(as_value, x)], 1)


@checked
def dstack(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Join tensors along axis 2, after `atleast_3d`."""
    return concat([atleast_3d(item) for item in x], 2)


@checked
def hsplit(x: TensorLike, num_or_indices: Any, name: str | None = None) -> list[Tensor]:
    """Cut `x` as `tensor_split` does, along axis 1 or along a vector."""
    return tensor_split(x, num_or_indices, 1 if as_value(x).ndim > 1 else 0)


@checked
def vsplit(x: TensorLike, num_or_indices: Any, name: str | None = None) -> list[Tensor]:
    """Cut `x` as `tensor_split` does, along axis 0."""
    return tensor_split(x, num_or_indices, 0)


@checked
def dsplit(x: TensorLike, num_or_indices: Any, name: str | None = None) -> list[Tensor]:
    """Cut `x` as `tensor_split` does, along axis 2."""
    return tensor_split(x, num_or_indices, 2)


cat = concatenate = concat
row_stack = vstack
