"""Look-ups by integer arrays, and their transpose."""

import math
from collections.abc import Sequence

import numpy as np

from prim.axis_maps import AxisMap, broadcast_axes
from prim.dims import Size
from prim.dtypes import float64, int64, is_inexact
from prim.errors import DTypeError, ShapeError
from prim.families import LinearOp, linear
from prim.layout import align_batch, batch_all, batch_size, move_axis, unbroadcast
from prim.op import Flags
from prim.primitives.creation import iota
from prim.samples import Sample
from prim.shapes import Shape, Type, broadcast_shapes
from prim.value import Value

__all__ = ["gather", "scatter_add"]


def _gathered_shape(shape: Shape, indices: Sequence[Type]) -> Shape:
    if any(index.dtype.kind not in "iu" for index in indices):
        raise DTypeError("indices must be integers")
    if len(indices) > len(shape):
        raise ShapeError(f"{len(indices)} indices are too many for {len(shape)} dimensions")
    return (*broadcast_shapes(*(index.shape for index in indices)), *shape[len(indices) :])


def _gather_axes(x: Type, *indices: Type) -> AxisMap:
    index_axes = broadcast_axes([index.shape for index in indices])
    looked_up = [(None, *followed) for followed in index_axes]
    within_slices = [(axis, *[None] * len(indices)) for axis in range(len(indices), x.ndim)]
    return (*looked_up, *within_slices)


def _scatter_add_axes(updates: Type, *indices: Type, shape: Shape) -> AxisMap:
    indexed: AxisMap = ((None,),) * len(indices)
    within_slices = broadcast_axes([updates.shape], shape[len(indices) :])
    return tuple((*followed, *[None] * len(indices)) for followed in indexed + within_slices)


def _with_example_index(indices: Sequence[Value], batched: Flags, size: Size) -> list[Value]:
    """Put an index that picks each example's own slice before the indices of a batch."""
    return align_batch([iota(size=size, dtype=int64), *indices], (True, *batched))


def _gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    return x.take(indices[0], axis=0) if len(indices) == 1 else x[indices]


def _batch_gather(batched: Flags, x: Value, *indices: Value) -> Value:
    if not batched[0]:
        return gather(x, *align_batch(indices, batched[1:]))
    if not any(batched[1:]):
        return move_axis(gather(move_axis(x, 0, -1), *indices), -1, 0)
    return gather(x, *_with_example_index(indices, batched[1:], x.shape[0]))


gather = linear(
    "gather",
    doc="Look up `x[i, j, ...]`, for integer arrays that broadcast together and index the "
    "leading axes.",
    numpy=_gather,
    infer=lambda x, *indices: Type(_gathered_shape(x.shape, indices), x.dtype),
    axis_map=_gather_axes,
    transpose=lambda g, x, *indices: scatter_add(g, *indices, shape=x.shape),
    batch=_batch_gather,
    samples=[
        Sample((3, 2), np.array([2, 0, 2, -1])),
        Sample((2, 3), np.array([[0], [1]]), np.array([1, 1, 2])),
    ],
)


def _scatter_add(updates: np.ndarray, *indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    # Many updates to one element would drift in a narrow float. A wide table costs little beside
    # them.
    is_crowded = is_inexact(updates.dtype) and updates.size > max(256, math.prod(shape) // 4)
    out = np.zeros(shape, np.promote_types(updates.dtype, float64) if is_crowded else updates.dtype)
    np.add.at(out, indices, updates.astype(out.dtype, copy=False))
    return out.astype(updates.dtype, copy=False)


def _infer_scatter_add(updates: Type, *indices: Type, shape: Shape) -> Type:
    broadcast_shapes(updates.shape, _gathered_shape(shape, indices))
    return Type(shape, updates.dtype)


def _batch_scatter_add(batched: Flags, *operands: Value, shape: Shape) -> Value:
    size = batch_size(operands, batched)
    if not any(batched[1:]):
        # With the batch as part of each slice, the axis map shows that the examples stay apart.
        updates = move_axis(operands[0], 0, -1)
        return move_axis(scatter_add(updates, *operands[1:], shape=(*shape, size)), -1, 0)
    indices = _with_example_index(operands[1:], batched[1:], size)
    updates = batch_all(operands, batched)[0]
    return scatter_add(updates, *indices, shape=(size, *shape))


scatter_add: LinearOp = linear(
    "scatter_add",
    doc="Add the updates into zeros of a given shape, at the indices: the transpose of `gather`.",
    numpy=_scatter_add,
    fills_zeros=True,
    infer=_infer_scatter_add,
    axis_map=_scatter_add_axes,
    transpose=lambda g, updates, *indices, shape: unbroadcast(gather(g, *indices), updates.shape),
    batch=_batch_scatter_add,
    samples=[Sample((4, 2), np.array([2, 0, 2, -1]), shape=(3, 2))],
)
