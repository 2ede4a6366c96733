"""`x[key]` and `x[key] = value`, with NumPy's meaning."""

import operator
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, derived, one_size
from framework.ops.checking import checked
from prim.dims import Dim, Size, as_size, max_size, may_equal, min_size
from prim.dtypes import bool_, int64
from prim.layout import broadcast, drop_axes, expand_dims, full, reshaped
from prim.shapes import Shape, check_rank, element_count
from prim.value import Value

__all__: list[str] = []

_SYMBOLIC = (Dim, Tensor)


@checked
def getitem(x: TensorLike, key: Any) -> Tensor:
    """Index by ints, slices, None, an ellipsis, integer arrays and boolean masks."""
    value, items = as_value(x), _items(key)
    if _is_leading_mask(items, value):
        # So that an element left out adds exactly zero to a gradient, as with any `where`.
        chosen = prim.where(
            expand_dims(items[0], range(items[0].ndim, value.ndim)),
            value,
            np.zeros((), value.dtype),
        )
        return wrap(_indexed(chosen, items))
    part = derived(_indexed(value, items), value)
    if isinstance(x, Tensor):
        for item in items:
            if type(item) is not slice and _is_array(item) and (item.ndim or _is_mask(item)):
                return part
        part._origin = x, tuple(items), value.shape, part._held
    return part


def with_items(x: Value, key: Any, new: Value) -> Value:
    """`x` with `new` at `key`. Where an index repeats, the last value wins."""
    items = _items(key)
    if _is_leading_mask(items, x) and new.ndim <= x.ndim - items[0].ndim:
        return prim.where(
            expand_dims(items[0], range(items[0].ndim, x.ndim)), broadcast(new, x.shape), x
        )
    if any(map(_is_array, items)):
        count = element_count(x.shape)
        positions = _indexed(reshaped(prim.iota(size=count, dtype=int64), x.shape), items)
        flat = [element_count(positions.shape)]
        updates = reshaped(_fitted(new, positions.shape), flat)
        return reshaped(
            prim.scatter_set(reshaped(x, [count]), reshaped(positions, flat), updates), x.shape
        )
    windows, shape = _windows(x.shape, items)
    box = list(x.shape)
    for axis, window in windows.items():
        box[axis] = window["size"]
    placed = reshaped(_fitted(new, shape), box)
    written = full([size if axis in windows else 1 for axis, size in enumerate(box)], True, bool_)
    for axis, window in windows.items():
        place = {
            "axis": axis,
            "start": window["start"],
            "step": window["step"],
            "length": x.shape[axis],
        }
        placed, written = prim.unslice(placed, **place), prim.unslice(written, **place)
    return prim.where(written, placed, x)


def _fitted(new: Value, shape: Shape) -> Value:
    spare = [axis for axis in range(new.ndim - len(shape)) if new.shape[axis] == 1]
    return broadcast(drop_axes(new, spare), shape)


def _items(key: Any) -> list[Any]:
    return [_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _index_item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, Dim | np.integer):
        return as_size(item)
    if isinstance(item, str):
        raise IndexError(f"{item!r} is not an index")
    index = as_value(
        np.asarray(item, np.int64) if isinstance(item, list | tuple | range) and not item else item
    )
    if index.dtype.kind == "f":
        raise IndexError(f"an index must hold integers or bools, not {index.dtype}")
    return index


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape")


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == bool_


def _is_leading_mask(items: list[Any], x: Value) -> bool:
    if len(items) != 1 or not _is_mask(items[0]):
        return False
    _check_mask(items[0], x.shape[: items[0].ndim])
    return True


def _check_mask(mask: Value, shape: Shape) -> None:
    if mask.ndim != len(shape) or not all(map(may_equal, mask.shape, shape)):
        raise IndexError(
            f"a mask of shape {list(mask.shape)} does not match the axes it indexes, {list(shape)}"
        )


def _indexed(x: Value, items: list[Any]) -> Value:
    if not any(map(_is_array, items)):
        windows, shape = _windows(x.shape, items)
        for axis, window in windows.items():
            x = prim.slice_axis(x, axis=axis, **window)
        return reshaped(x, shape)
    axis, arrays = 0, {}
    for item in _without_ellipsis(items, x.ndim):
        if _is_mask(item):
            if not item.ndim:
                x, item = expand_dims(x, axis), expand_dims(item, 0)
            covered = x.shape[axis : axis + item.ndim]
            _check_mask(item, covered)
            # The reshape checks, at run time, sizes that are not known yet.
            found = prim.nonzero(reshaped(item, covered))
            for column in range(item.ndim):
                arrays[axis + column] = drop_axes(
                    prim.slice_axis(found, axis=1, start=column, size=1, step=1), 1
                )
            axis += item.ndim - 1
        elif item is None:
            x = expand_dims(x, axis)
        elif not isinstance(item, slice):
            arrays[axis] = as_value(item)
        elif item != slice(None):
            x = prim.slice_axis(x, axis=axis, **_window(x.shape[axis], item))
        axis += 1
    positions = [
        k
        for k, item in enumerate(items)
        if not (item is None or item is ... or isinstance(item, slice))
    ]
    return _gathered(x, arrays, adjacent=positions[-1] - positions[0] < len(positions))


def _windows(shape: Shape, items: list[Any]) -> tuple[dict[int, dict[str, Any]], Shape]:
    """For a key without arrays: how `slice_axis` cuts each axis that is cut, and the result's shape."""
    axis, windows = 0, {}
    sizes: list[Size] = []
    for item in _without_ellipsis(items, len(shape)):
        if item is None:
            sizes.append(1)
            continue
        if not isinstance(item, slice):
            windows[axis] = {"start": _position(item, shape[axis], axis), "size": 1, "step": 1}
        elif item.start is item.stop is item.step is None:
            sizes.append(shape[axis])
        else:
            windows[axis] = _window(shape[axis], item)
            sizes.append(windows[axis]["size"])
        axis += 1
    check_rank(len(sizes) + len(shape) - axis)
    return windows, (*sizes, *shape[axis:])


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    ellipses = [k for k, item in enumerate(items) if item is ...]
    spare = ndim - sum(
        item.ndim if _is_mask(item) else item is not None and item is not ... for item in items
    )
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {ndim} dimensions")
    return (
        [*items[: ellipses[0]], *[slice(None)] * spare, *items[ellipses[0] + 1 :]]
        if ellipses
        else items
    )


def _position(index: Size, length: Size, axis: int) -> Size:
    if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
        raise IndexError(f"index {index} is out of range for axis {axis}, of size {length}")
    return index + length if isinstance(index, int) and index < 0 else index


def _window(length: Size, window: slice) -> dict[str, Any]:
    if isinstance(length, int) and not (
        isinstance(window.start, _SYMBOLIC) or isinstance(window.stop, _SYMBOLIC)
    ):
        chosen = range(*window.indices(length))
        return {"start": chosen.start, "size": len(chosen), "step": chosen.step}
    step = 1 if window.step is None else operator.index(window.step)
    if step == 0:
        raise ValueError("A slice's step must not be 0.")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        bound = one_size(bound)
        if isinstance(bound, Dim):
            return min_size(max_size(bound + length * max_size(0, min_size(1, -bound)), low), high)
        return (
            max_size(bound + length, low)
            if bound < 0
            else 0
            if bound == 0 < step
            else min_size(bound, high)
        )

    start, stop = (
        clamped(window.start, low if step > 0 else high),
        clamped(window.stop, high if step > 0 else low),
    )
    span = stop - start if step > 0 else start - stop
    size = (span if span == length else max_size(span, 0)) + abs(step) - 1
    return {"start": start, "size": size // abs(step), "step": step}


def _gathered(x: Value, arrays: dict[int, Value], adjacent: bool) -> Value:
    """The indexed axes give way to the indices' shape: in place if adjacent, else at the front."""
    axes = list(arrays)
    perm = (*axes, *(axis for axis in range(x.ndim) if axis not in arrays))
    result = prim.gather(
        x if perm == tuple(range(x.ndim)) else prim.transpose(x, perm=perm), *arrays.values()
    )
    check_rank(result.ndim)
    if adjacent and axes[0]:
        new = result.ndim - (x.ndim - len(axes))
        order = (*range(new, new + axes[0]), *range(new), *range(new + axes[0], result.ndim))
        result = prim.transpose(result, perm=order)
    return result
