"""Small rearrangements that rules share. Each emits no op when there is nothing to do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from prim.dims import Dim, Size
from prim.dtypes import DType, float16, float32
from prim.op import LARGE, Flags, late
from prim.operand import LITERALS
from prim.shapes import Axes, Shape, check_rank, normalise_axes, normalise_axis
from prim.value import HasType, Value

_add, _multiply = late("add"), late("multiply")
_broadcast_to, _cast, _reshape = late("broadcast_to"), late("cast"), late("reshape")
_reduce_sum, _sum_to, _transpose = late("reduce_sum"), late("sum_to"), late("transpose")


def shape_of(x: Value) -> Shape:
    """The shape of any value, a Python number included."""
    return () if type(x) in LITERALS else x.shape


def full(shape: Sequence[Size], fill: float, dtype: DType) -> Value:
    """One number repeated. It takes no memory."""
    return _broadcast_to(np.asarray(fill, dtype), shape=tuple(shape))


def zeros_like(x: HasType) -> Value:
    """Zeros of the type of `x`, which may itself be a `Type`."""
    return full(x.shape, 0, x.dtype)


def ones_like(x: HasType) -> Value:
    """Ones of the type of `x`, which may itself be a `Type`."""
    return full(x.shape, 1, x.dtype)


def astype(x: Value, dtype: DType) -> Value:
    """`x` in `dtype`."""
    return x if x.dtype == dtype else _cast(x, dtype=dtype)


def widened(x: Value) -> Value:
    """`x` in a dtype that can hold its square, a long total or a count: float16 becomes float32."""
    return astype(x, float32) if x.dtype == float16 else x


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """`x` in `shape`."""
    return x if x.shape == tuple(shape) else _reshape(x, shape=tuple(shape))


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    """`x` repeated to fill `shape`."""
    return x if x.shape == tuple(shape) else _broadcast_to(x, shape=tuple(shape))


def unbroadcast(x: Value, shape: Shape) -> Value:
    """The transpose of broadcasting: `x` summed down to `shape`."""
    if x.shape == shape:
        return x
    lead = x.ndim - len(shape)
    differing = [axis for axis, size in enumerate(shape) if size != x.shape[lead + axis]]
    if any(isinstance(shape[axis], Dim) for axis in differing):
        # Whether that axis was 1, and so was broadcast, is known only at run time.
        return _sum_to(x, shape=shape)
    axes = (*range(lead), *(lead + axis for axis in differing if shape[axis] == 1))
    return reshaped(_reduce_sum(x, axis=axes, keepdims=bool(differing)), shape)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    """`x` with new axes of size 1, at the given positions of the result."""
    ndim = x.ndim + (len(axes) if isinstance(axes, Sequence) else 1)
    check_rank(ndim)
    new, sizes = normalise_axes(axes, ndim), iter(x.shape)
    return reshaped(x, [1 if axis in new else next(sizes) for axis in range(ndim)])


def drop_axes(x: Value, axes: Axes) -> Value:
    """`x` without the given axes, each of size 1."""
    dropped = normalise_axes(axes, x.ndim)
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def move_axis(x: Value, source: int, destination: int) -> Value:
    """`x` with one axis moved, the others keeping their order."""
    source, destination = normalise_axis(source, x.ndim), normalise_axis(destination, x.ndim)
    perm = [axis for axis in range(x.ndim) if axis != source]
    perm.insert(destination, source)
    return x if source == destination else _transpose(x, perm=tuple(perm))


def matrix_transpose(x: Value) -> Value:
    """`x` with its last two axes swapped."""
    return _transpose(x, perm=(1, 0)) if len(x.shape) == 2 else move_axis(x, -1, -2)


def batch_size(operands: Sequence[Value], batched: Flags) -> Size:
    """The size of the batch in a batching rule."""
    return operands[batched.index(True)].shape[0]


def align_batch(operands: Sequence[Value], batched: Flags) -> list[Value]:
    """Pad the batched operands with axes of size 1, so that each example broadcasts as it did alone."""
    ndim = max(len(shape_of(x)) - has_batch for x, has_batch in zip(operands, batched, strict=True))
    return [
        expand_dims(x, range(1, ndim - x.ndim + 2)) if has_batch else x
        for x, has_batch in zip(operands, batched, strict=True)
    ]


def batch_all(operands: Sequence[Value], batched: Flags) -> list[Value]:
    """Repeat the operands that lack the batch axis along one."""
    size = batch_size(operands, batched)
    return [
        x if has_batch else broadcast(x, (size, *x.shape))
        for x, has_batch in zip(operands, batched, strict=True)
    ]


def times(x: Value, y: Value) -> Value:
    """`x * y`. On arrays the operator is NumPy's own, which is the quicker way only for small ones."""
    return _multiply(x, y) if type(x) is ndarray and x.size >= LARGE else x * y


def plus(x: Value, y: Value) -> Value:
    """`x + y`, likewise."""
    return _add(x, y) if type(x) is ndarray and x.size >= LARGE else x + y


def add_up(terms: Sequence[Value | None]) -> Any:
    """The sum of the terms that are not None, or None."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else plus(total, term)
    return total
