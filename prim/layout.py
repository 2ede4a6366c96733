"""Small rearrangements that rules share. Each emits no op when there is nothing to do."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from prim.dims import Dim, Size, min_size
from prim.dtypes import DType, float16, float32
from prim.kernel_tables import LARGE
from prim.observed_arrays import NUMPY_ARRAYS
from prim.observers import OBSERVERS
from prim.op import Flags, late
from prim.operand import LITERALS, RECORDER
from prim.shapes import Axes, Shape, check_rank, normalise_axes, normalise_axis
from prim.value import HasType, Scalar, Value

_add = late("add")
_broadcast_to = late("broadcast_to")
_cast = late("cast")
_multiply = late("multiply")
_reduce_sum = late("reduce_sum")
_reshape = late("reshape")
_slice_axis = late("slice_axis")
_sum_to = late("sum_to")
_transpose = late("transpose")
_unslice = late("unslice")


def shape_of(x: Any) -> Shape:
    """Return the shape of any value, a Python number included."""
    return () if type(x) in LITERALS else x.shape


def full(shape: Sequence[Size], fill: complex, dtype: DType) -> Value:
    """Repeat one number to fill `shape`. The result takes no memory."""
    if type(fill) is int and RECORDER.get() is None and not OBSERVERS:
        return _shared_full(tuple(shape), fill, dtype)
    return _full(tuple(shape), fill, dtype)


def _full(shape: Shape, fill: complex, dtype: DType) -> Value:
    return _broadcast_to(np.asarray(fill, dtype), shape=shape)


# Every step asks for the same zeros and ones, and nothing can write to them.
_shared_full = lru_cache(maxsize=256)(_full)


def zeros_like(x: HasType) -> Value:
    """Make zeros of the type of `x`, which may itself be a `Type`."""
    return full(x.shape, 0, x.dtype)


def ones_like(x: HasType) -> Value:
    """Make ones of the type of `x`, which may itself be a `Type`."""
    return full(x.shape, 1, x.dtype)


def astype(x: Value, dtype: DType) -> Value:
    """Cast `x` to `dtype`."""
    return x if x.dtype == dtype else _cast(x, dtype=dtype)


def widened(x: Value) -> Value:
    """Cast float16 to float32, which can hold its square, a long total or a count."""
    return astype(x, float32) if x.dtype == float16 else x


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """Reshape `x` to `shape`."""
    return x if x.shape == tuple(shape) else _reshape(x, shape=tuple(shape))


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    """Repeat `x` to fill `shape`."""
    return x if x.shape == tuple(shape) else _broadcast_to(x, shape=tuple(shape))


def unbroadcast(x: Value, shape: Shape) -> Value:
    """Sum `x` down to `shape`, which is the transpose of broadcasting."""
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
    """Insert axes of size 1, at the given positions of the result."""
    ndim = x.ndim + (len(axes) if isinstance(axes, Sequence) else 1)
    check_rank(ndim)
    new = normalise_axes(axes, ndim)
    sizes = iter(x.shape)
    return reshaped(x, [1 if axis in new else next(sizes) for axis in range(ndim)])


def drop_axes(x: Value, axes: Axes) -> Value:
    """Remove the given axes, each of size 1."""
    dropped = normalise_axes(axes, x.ndim)
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def resized(x: Value, axis: int, size: Size) -> Value:
    """Cut an axis to `size`, or fill it up with zeros."""
    axis = normalise_axis(axis, x.ndim)
    kept = min_size(size, x.shape[axis])
    if kept != x.shape[axis]:
        x = _slice_axis(x, axis=axis, start=0, size=kept, step=1)
    return x if kept == size else _unslice(x, axis=axis, start=0, length=size, step=1)


def move_axis(x: Value, source: int, destination: int) -> Value:
    """Move one axis, and keep the others in order."""
    source = normalise_axis(source, x.ndim)
    destination = normalise_axis(destination, x.ndim)
    perm = [axis for axis in range(x.ndim) if axis != source]
    perm.insert(destination, source)
    return x if source == destination else _transpose(x, perm=tuple(perm))


def matrix_transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return _transpose(x, perm=(1, 0)) if len(x.shape) == 2 else move_axis(x, -1, -2)


def batch_size(operands: Sequence[Value], batched: Flags) -> Size:
    """Return the size of the batch in a batching rule."""
    return operands[batched.index(True)].shape[0]


def align_batch(operands: Sequence[Value], batched: Flags) -> list[Value]:
    """Give the batched operands axes of size 1, so that each example broadcasts as if alone."""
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


def times(x: Any, y: Value | Scalar) -> Value:
    """Multiply. Small arrays take NumPy's operator, and large ones their place's kernel."""
    return _multiply(x, y) if type(x) in NUMPY_ARRAYS and x.size >= LARGE else x * y


def plus(x: Any, y: Value | Scalar) -> Value:
    """Add. Small arrays take NumPy's operator, and large ones their place's kernel."""
    return _add(x, y) if type(x) in NUMPY_ARRAYS and x.size >= LARGE else x + y


def add_up(terms: Sequence[Value | None]) -> Any:
    """Sum the terms that are not None. Return None if there are none."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else plus(total, term)
    return total
