"""`x[key]` and `x[key] = value`, with NumPy's meaning."""

import operator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.core.deferred_whole import DeferredWhole
from framework.core.lazy import DEFERRER
from framework.core.shortcut import apply_to
from framework.core.strides import Strides
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from framework.core.views import ViewKind, as_view, link_of
from framework.ops.arguments import TensorLike, as_value, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import as_single_size
from prim.dims import Dim, Size, as_size, max_size, min_size
from prim.dtypes import bool_, int64, is_inexact
from prim.layout import broadcast, drop_axes, expand_dims, full, reshaped
from prim.op import Op
from prim.operand import RECORDER, Attrs
from prim.shapes import Shape, check_rank, element_count, same_shape
from prim.value import Value

__all__: list[str] = []

_Steps: TypeAlias = list[tuple[Op, Attrs]]

# In place of a slice's step, for an item that is no slice.
_ALONE = NotImplemented
_PLAIN = frozenset({int, type(None)})
_PLAIN_BOUNDS = _PLAIN | {np.int64, type(...), type(_ALONE)}
# The commonest items of a key, which each index one axis.
_ONE_AXIS = frozenset({int, slice})


@checked
def getitem(x: TensorLike, key: Any) -> Tensor:
    """Return `x[key]`, with NumPy's meaning.

    A key is made of ints, slices, None, an ellipsis, integer arrays and boolean masks.
    """
    value = as_value(x)
    if RECORDER.get() is None and (bounds := _plain_bounds(key)) is not None:
        shape = value.shape
        items, steps = _known_reading(shape, bounds)
        if len(steps) == 1:
            ((op, attrs),) = steps
            value = apply_to(op, value, attrs)
        elif type(value) is Taped and DEFERRER.get() is not None:
            value = apply_to(_getitem, value, {"bounds": bounds})
        else:
            value = _read(value, steps)
        return as_view(wrap(value), x, shape, ITEMS, items)
    items = _key_items(key)
    if not any(map(_is_array, items)):
        part = wrap(_read(value, _reading(value.shape, items)))
        return as_view(part, x, value.shape, ITEMS, items)
    selected = wrap_distinct(_select(value, items), value)
    if not any(map(_selects, items)):
        return as_view(selected, x, value.shape, ITEMS, items)
    if isinstance(x, Tensor) and link_of(x) is not None:
        return as_view(selected, x, value.shape, SELECTION, items)
    return selected


def _plain_bounds(key: Any) -> tuple[Any, ...] | None:
    """Restate a key of numbers and slices, such as `[:, 1:2]`, as three hashable values an item."""
    bounds: tuple[Any, ...] = ()
    for item in key if type(key) is tuple else (key,):
        bounds += (item.start, item.stop, item.step) if type(item) is slice else (item, 0, _ALONE)
    return bounds if _PLAIN_BOUNDS.issuperset(map(type, bounds)) else None


@lru_cache(maxsize=4096)
def _known_reading(shape: Shape, bounds: tuple[Any, ...]) -> tuple[list[Any], _Steps]:
    """Give the items that `_plain_bounds` restated, and their `_reading`."""
    triples = zip(bounds[::3], bounds[1::3], bounds[2::3], strict=True)
    items = [_index_item(x[0] if x[2] is _ALONE else slice(*x)) for x in triples]
    return items, _reading(shape, items)


def _reading(shape: Shape, items: list[Any]) -> _Steps:
    """List the ops that read a key without arrays. There is one even if the key takes all."""
    windows, part_shape = _windows(shape, items)
    steps: _Steps = [(prim.slice_axis, {"axis": axis, **x}) for axis, x in windows.items()]
    if part_shape != _region(shape, windows):
        steps.append((prim.reshape, {"shape": part_shape}))
    return steps or [(prim.identity, {})]


def _read(x: Value, steps: _Steps) -> Value:
    for op, attrs in steps:
        x = apply_to(op, x, attrs)
    return x


@DeferredWhole
def _getitem(x: Value, *, bounds: tuple[Any, ...]) -> Value:
    return _read(x, _known_reading(x.shape, bounds)[1])


def _region(shape: Shape, windows: dict[int, dict[str, Any]]) -> Shape:
    """Give the shape that is left after slicing."""
    return tuple(windows[k]["size"] if k in windows else size for k, size in enumerate(shape))


def _select(x: Value, items: list[Any]) -> Value:
    if _is_leading_mask(items, x):
        # Through `where`, so that an element left out adds exactly zero to a gradient.
        mask = expand_dims(items[0], range(items[0].ndim, x.ndim))
        x = prim.where(mask, x, np.zeros((), x.dtype))
    return _read_advanced(x, items)


def with_items(x: Value, key: Any, new: Value) -> Value:
    """Return `x` with `new` written at `key`. Where an index repeats, the last value wins."""
    items = _key_items(key)
    if _is_leading_mask(items, x) and new.ndim <= x.ndim - items[0].ndim:
        mask = expand_dims(items[0], range(items[0].ndim, x.ndim))
        return prim.where(mask, broadcast(new, x.shape), x)
    if any(map(_is_array, items)):
        return _write_advanced(x, items, new)
    return _write_basic(x, items, new)


def _write_advanced(x: Value, items: list[Any], new: Value) -> Value:
    """Scatter `new` to the flat positions that a key with arrays selects."""
    count = element_count(x.shape)
    positions = _read_advanced(reshaped(prim.iota(size=count, dtype=int64), x.shape), items)
    flat_shape = [element_count(positions.shape)]
    updates = reshaped(_broadcast_update(new, positions.shape), flat_shape)
    result = prim.scatter_set(reshaped(x, [count]), reshaped(positions, flat_shape), updates)
    return reshaped(result, x.shape)


def _write_basic(x: Value, items: list[Any], new: Value) -> Value:
    """Pad `new` to the shape of `x`, and select it where a key without arrays points."""
    windows, shape = _windows(x.shape, items)
    region = _region(x.shape, windows)
    updates = reshaped(_broadcast_update(new, shape), region)
    mask = full([size if axis in windows else 1 for axis, size in enumerate(region)], True, bool_)
    for axis, window in windows.items():
        attrs = {
            "axis": axis,
            "start": window["start"],
            "step": window["step"],
            "length": x.shape[axis],
        }
        updates = prim.unslice(updates, **attrs)
        mask = prim.unslice(mask, **attrs)
    return prim.where(mask, updates, x)


def _broadcast_update(new: Value, shape: Shape) -> Value:
    """Broadcast `new` to `shape`, dropping extra leading axes of size 1 as NumPy does."""
    extra = [axis for axis in range(new.ndim - len(shape)) if new.shape[axis] == 1]
    return broadcast(drop_axes(new, extra), shape)


def _key_items(key: Any) -> list[Any]:
    return [_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _index_item(item: Any) -> Any:
    if type(item) is slice:
        if type(item.start) in _PLAIN and type(item.stop) in _PLAIN and type(item.step) in _PLAIN:
            return item
        # A part keeps its key, so a bound must not be a tensor or an array that can change.
        bounds = item.start, item.stop, item.step
        return slice(*(None if bound is None else as_single_size(bound) for bound in bounds))
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, Dim | np.integer):
        return as_size(item)
    if isinstance(item, str):
        raise IndexError(f"{item!r} is not an index")
    if isinstance(item, list | tuple | range) and not item:
        item = np.asarray(item, np.int64)
    index = as_value(item)
    if is_inexact(index.dtype):
        raise IndexError(f"an index must hold integers or bools, not {index.dtype}")
    return index


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape")


def _selects(item: Any) -> bool:
    """Tell whether an item of a key makes the result a copy. A 0-d index acts as an int."""
    return _is_array(item) and (item.ndim > 0 or item.dtype == bool_)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == bool_


def _is_leading_mask(items: list[Any], x: Value) -> bool:
    """Tell whether the key is a single boolean mask. Raise if its shape does not fit `x`."""
    if len(items) != 1 or not _is_mask(items[0]):
        return False
    _check_mask(items[0], x.shape[: items[0].ndim])
    return True


def _check_mask(mask: Value, shape: Shape) -> None:
    if not same_shape(mask.shape, shape):
        raise IndexError(
            f"a mask of shape {list(mask.shape)} does not match the axes it indexes, {list(shape)}"
        )


def _read_advanced(x: Value, items: list[Any]) -> Value:
    """Apply the slices and new axes of a key with arrays, then gather at all its indices."""
    axis = 0
    indices = {}
    for item in _without_ellipsis(items, x.ndim):
        if _is_mask(item):
            if not item.ndim:
                x = expand_dims(x, axis)
                item = expand_dims(item, 0)
            covered = x.shape[axis : axis + item.ndim]
            _check_mask(item, covered)
            # The reshape checks, at run time, sizes that are not known yet.
            coordinates = prim.nonzero(reshaped(item, covered))
            for k in range(item.ndim):
                column = prim.slice_axis(coordinates, axis=1, start=k, size=1, step=1)
                indices[axis + k] = drop_axes(column, 1)
            axis += item.ndim - 1
        elif item is None:
            x = expand_dims(x, axis)
        elif not isinstance(item, slice):
            indices[axis] = as_value(item)
        elif item != slice(None):
            x = prim.slice_axis(x, axis=axis, **_window(x.shape[axis], item))
        axis += 1
    positions = [
        k
        for k, item in enumerate(items)
        if not (item is None or item is ... or isinstance(item, slice))
    ]
    adjacent = positions[-1] - positions[0] < len(positions)
    return _gather(x, indices, adjacent)


def _windows(shape: Shape, items: list[Any]) -> tuple[dict[int, dict[str, Any]], Shape]:
    """Resolve a key without arrays to `slice_axis` attributes by axis, and the result's shape."""
    axis = 0
    windows = {}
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
    if len(items) <= ndim and _ONE_AXIS.issuperset(map(type, items)):
        return items
    ellipses = [k for k, item in enumerate(items) if item is ...]
    indexed_axes = sum(
        item.ndim if _is_mask(item) else item is not None and item is not ... for item in items
    )
    if indexed_axes > ndim or len(ellipses) > 1:
        raise IndexError(f"too many indices for {ndim} dimensions")
    if not ellipses:
        return items
    (position,) = ellipses
    return items[:position] + [slice(None)] * (ndim - indexed_axes) + items[position + 1 :]


def _position(index: Size, length: Size, axis: int) -> Size:
    if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
        raise IndexError(f"index {index} is out of range for axis {axis}, of size {length}")
    return index + length if isinstance(index, int) and index < 0 else index


def _window(length: Size, window: slice) -> dict[str, Any]:
    """Resolve a slice of an axis to the `start`, `size` and `step` of `slice_axis`."""
    if isinstance(length, int) and not (
        isinstance(window.start, Dim) or isinstance(window.stop, Dim)
    ):
        chosen = range(*window.indices(length))
        return {"start": chosen.start, "size": len(chosen), "step": chosen.step}
    step = 1 if window.step is None else operator.index(window.step)
    if step == 0:
        raise ValueError("A slice's step must not be 0.")
    low = 0 if step > 0 else -1
    high = length if step > 0 else length - 1

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, Dim):
            is_negative = max_size(0, min_size(1, -bound))  # 1 or 0, once the size is known.
            return min_size(max_size(bound + length * is_negative, low), high)
        if bound < 0:
            return max_size(bound + length, low)
        if bound == 0 and step > 0:
            return 0
        return min_size(bound, high)

    start = clamped(window.start, low if step > 0 else high)
    stop = clamped(window.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    if span != length:
        span = max_size(span, 0)
    size = (span + abs(step) - 1) // abs(step)
    return {"start": start, "size": size, "step": step}


def _gather(x: Value, indices: dict[int, Value], adjacent: bool) -> Value:
    """Gather from `x` with an array of indices for each of some axes.

    As in NumPy, the indices' shape replaces those axes if they were `adjacent` in the key, and
    otherwise comes first.
    """
    axes = list(indices)
    perm = (*axes, *(axis for axis in range(x.ndim) if axis not in indices))
    if perm != tuple(range(x.ndim)):
        x = prim.transpose(x, perm=perm)
    result = prim.gather(x, *indices.values())
    check_rank(result.ndim)
    if adjacent and axes[0]:
        index_ndim = result.ndim - (x.ndim - len(axes))
        split = index_ndim + axes[0]
        order = (*range(index_ndim, split), *range(index_ndim), *range(split, result.ndim))
        result = prim.transpose(result, perm=order)
    return result


def _part_strides(shape: Shape, strides: Strides, items: list[Any]) -> Strides:
    remaining = iter(strides)
    kept: list[Size] = []
    for item in _without_ellipsis(items, len(shape)):
        stride = 0 if item is None else next(remaining)
        if item is None or isinstance(item, slice):
            kept.append(stride * (getattr(item, "step", None) or 1))
    return (*kept, *remaining)


ITEMS = ViewKind(
    take=lambda x, items: getitem(x, tuple(items)).value,
    put=lambda x, items, new: with_items(x, tuple(items), new),
    strides=_part_strides,
    always_writes=True,
)
# The same elements, taken by a function such as `unbind`.
SLICE = ITEMS._replace(always_writes=False)
# What arrays select is a copy. It is linked to a view only for the sake of `view[key] += y`.
SELECTION = ITEMS._replace(put=None, always_writes=False)
