"""`x[key]`, with NumPy's meaning."""

import operator
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor
from framework.ops.arguments import TensorLike, as_value, derived
from prim.dims import Dim, Size, as_size, max_size, min_size
from prim.layout import drop_axes, expand_dims
from prim.operand import Value

__all__: list[str] = []


def getitem(x: TensorLike, key: Any) -> Tensor:
    """Index by ints, slices, None, an ellipsis and integer arrays."""
    value = result = as_value(x)
    items = [_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    has_arrays = any(hasattr(item, "shape") for item in items)
    axis, arrays = 0, {}
    for item in _without_ellipsis(items, value.ndim):
        if item is None:
            result = expand_dims(result, axis)
        elif isinstance(item, slice):
            result = _sliced(result, axis, item)
        elif has_arrays:
            arrays[axis] = as_value(item)
        else:
            start = _position(item, result.shape[axis], axis)
            result = drop_axes(prim.slice_axis(result, axis=axis, start=start, size=1, step=1), axis)
            continue
        axis += 1
    if arrays:
        positions = [k for k, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
        result = _gathered(result, arrays, adjacent=positions[-1] - positions[0] < len(positions))
    return derived(result, value)


def _index_item(item: Any) -> Any:
    if isinstance(item, Tensor | np.ndarray | list | tuple | range):
        index = as_value(np.asarray(item, np.int64) if isinstance(item, list | tuple) and not item else item)
        if index.dtype.kind not in "iu":
            raise IndexError(f"An index array must hold integers, not {index.dtype}.")
        return index
    return item if item is None or item is ... or isinstance(item, slice) else as_size(item)


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    ellipses = [k for k, item in enumerate(items) if item is ...]
    spare = ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a tensor of {ndim} dimensions.")
    return [*items[: ellipses[0]], *[slice(None)] * spare, *items[ellipses[0] + 1 :]] if ellipses else items


def _position(index: Size, length: Size, axis: int) -> Size:
    if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
        raise IndexError(f"Index {index} is out of range for axis {axis}, of size {length}.")
    return index + length if isinstance(index, int) and index < 0 else index


def _sliced(x: Value, axis: int, window: slice) -> Value:
    if window == slice(None):
        return x
    length, step = x.shape[axis], 1 if window.step is None else operator.index(window.step)
    if step == 0:
        raise ValueError("A slice's step must not be 0.")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_size(bound)
        if isinstance(bound, Dim):
            return min_size(max_size(bound + length * max_size(0, min_size(1, -bound)), low), high)
        return max_size(bound + length, low) if bound < 0 else 0 if bound == 0 < step else min_size(bound, high)

    start, stop = clamped(window.start, low if step > 0 else high), clamped(window.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    size = (span if span == length else max_size(span, 0)) + abs(step) - 1
    return prim.slice_axis(x, axis=axis, start=start, size=size // abs(step), step=step)


def _gathered(x: Value, arrays: dict[int, Value], adjacent: bool) -> Value:
    """The indexed axes give way to the indices' shape: in place if adjacent, else at the front."""
    axes = list(arrays)
    perm = (*axes, *(axis for axis in range(x.ndim) if axis not in arrays))
    result = prim.gather(x if perm == tuple(range(x.ndim)) else prim.transpose(x, perm=perm), *arrays.values())
    if adjacent and axes[0]:
        new = result.ndim - (x.ndim - len(axes))
        order = (*range(new, new + axes[0]), *range(new), *range(new + axes[0], result.ndim))
        result = prim.transpose(result, perm=order)
    return result
