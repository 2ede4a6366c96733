"""Reading and writing at indices. An index out of range is an error, and a negative one counts from the end."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, along, as_shape, as_sizes, as_value, value_like
from framework.ops.checking import checked
from framework.ops.indexing import getitem, with_items
from prim import layout
from prim.composites.lookups import indices_along
from prim.dims import Dim, as_size
from prim.dtypes import bool_, int64
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, expand_dims, reshaped
from prim.shapes import broadcast_shapes, element_count, normalise_axis, with_size
from prim.value import Value

__all__ = [
    "gather",
    "gather_nd",
    "index_add",
    "index_fill",
    "index_put",
    "index_sample",
    "index_select",
    "masked_scatter",
    "masked_select",
    "put_along_axis",
    "repeat_interleave",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "slice",
    "strided_slice",
    "take",
    "take_along_axis",
]


def _index(index: TensorLike) -> Value:
    value = as_value(index)
    if value.dtype.kind not in "iu" and element_count(value.shape) != 0:
        raise DTypeError(f"indices must be integers, not {value.dtype}")
    return astype(value, int64)


def _vector_index(index: TensorLike) -> Value:
    value = _index(index)
    return layout.drop_axes(value, 1) if value.shape[1:] == (1,) else value


def _at_axis(x: Value, axis: int, item: Any) -> tuple[Any, ...]:
    return (*[builtins.slice(None)] * normalise_axis(axis, x.ndim), item)


def _columns(index: TensorLike) -> tuple[Value, ...]:
    """The coordinates along the last axis of `index`, one by one."""
    return tuple(column.value for column in wrap(_index(index)).unbind(-1))


@checked
def gather(
    x: TensorLike, index: TensorLike, axis: int | None = None, name: str | None = None
) -> Tensor:
    """The slices of `x` at `index` along an axis, the first by default."""
    if isinstance(axis, Tensor) and axis.size != 1:
        raise TypeError(
            "gather takes (x, index, axis). For torch's gather, write take_along_axis(x, indices, axis)."
        )
    value = as_value(x)
    return getitem(value, _at_axis(value, 0 if axis is None else int(axis), _vector_index(index)))


@checked
def index_select(
    x: TensorLike, index: TensorLike, axis: int = 0, name: str | None = None
) -> Tensor:
    """The slices of `x` at `index` along an axis."""
    if isinstance(index, int) and isinstance(axis, Tensor):
        raise TypeError("index_select takes (x, index, axis): the index comes before the axis.")
    return gather(x, index, axis)


@checked
def gather_nd(x: TensorLike, index: TensorLike, name: str | None = None) -> Tensor:
    """The elements or slices of `x` at the coordinates along the last axis of `index`."""
    value, columns = as_value(x), _columns(index)
    if not columns:
        return wrap(prim.broadcast_to(value, shape=(*_index(index).shape[:-1], *value.shape)))
    return getitem(value, columns)


@checked
def take(x: TensorLike, index: TensorLike, mode: str = "raise", name: str | None = None) -> Tensor:
    """The elements at positions in the flattened tensor. Those out of range "raise", "wrap" or "clip"."""
    flat, positions = along(as_value(x), None)[0], wrap(_index(index))
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        positions = (
            positions % flat.shape[0] if mode == "wrap" else positions.clip(0, flat.shape[0] - 1)
        )
    return getitem(flat, positions)


def _along_axis(x: Value, indices: TensorLike, axis: int, broadcast: bool) -> list[Value]:
    index, axis = _index(indices), normalise_axis(axis, x.ndim)
    if index.ndim != x.ndim:
        raise ShapeError("the indices must have as many dimensions as the tensor")
    key = indices_along(x.shape if broadcast else index.shape, index, axis)
    broadcast_shapes(*(part.shape for part in key))
    return key


@checked
def take_along_axis(
    arr: TensorLike, indices: TensorLike, axis: int, broadcast: bool = True
) -> Tensor:
    """For each place in `indices`, the element at that position along `axis`."""
    value = as_value(arr)
    return wrap(prim.gather(value, *_along_axis(value, indices, axis, broadcast)))


@checked
def index_sample(x: TensorLike, index: TensorLike) -> Tensor:
    """From each row of a matrix, the elements that the same row of `index` names."""
    return take_along_axis(x, index, 1)


@checked
def masked_select(x: TensorLike, mask: TensorLike, name: str | None = None) -> Tensor:
    """A vector of the elements where the mask holds."""
    value, chosen = as_value(x), astype(as_value(mask), bool_)
    shape = broadcast_shapes(value.shape, chosen.shape)
    return getitem(layout.broadcast(value, shape), layout.broadcast(chosen, shape))


@checked
def masked_scatter(
    x: TensorLike, mask: TensorLike, value: TensorLike, name: str | None = None
) -> Tensor:
    """`x` with the elements of `value`, in order, at the places where the mask holds."""
    base = as_value(x)
    chosen = layout.broadcast(astype(as_value(mask), bool_), base.shape)
    ranks = reshaped((wrap(chosen).cumsum() - 1).value, base.shape)
    # Places that the mask leaves out look up position 0, which must exist even if `value` is empty.
    source = prim.concat(
        layout.full((1,), 0, base.dtype), along(value_like(value, base), None)[0], axis=0
    )
    return wrap(prim.where(chosen, prim.gather(source, prim.select(chosen, ranks + 1, 0)), base))


def _added(x: Value, key: Sequence[Value], updates: Value) -> Value:
    shape = (*broadcast_shapes(*(part.shape for part in key)), *x.shape[len(key) :])
    return prim.add(x, prim.scatter_add(layout.broadcast(updates, shape), *key, shape=x.shape))


@checked
def put_along_axis(
    arr: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Tensor:
    """`arr` with `values` combined into the places that `take_along_axis` reads.

    `reduce` is "assign" (the last duplicate wins), "add", "mean", "mul", "amax" or "amin".
    """
    value = as_value(arr)
    key, updates = _along_axis(value, indices, axis, broadcast), value_like(values, value)
    if not broadcast and updates.ndim:
        updates = getitem(updates, tuple(map(builtins.slice, _index(indices).shape))).value
    if reduce == "assign":
        return wrap(with_items(value, tuple(key), updates))
    counts = _added(layout.full(value.shape, 0, int64), key, layout.full((), 1, int64))
    own = layout.full((), True, bool_) if include_self else prim.equal(counts, 0)
    if reduce in ("add", "mean"):
        total = wrap(_added(value if include_self else prim.where(own, value, 0), key, updates))
        if reduce == "add":
            return total
        counts = astype(counts + astype(own, int64), value.dtype)
        return total / counts if value.dtype.kind == "f" else total // counts
    if reduce not in ("mul", "multiply", "amax", "amin"):
        raise ValueError(
            f"put_along_axis: reduce must be assign, add, mean, mul, amax or amin, not {reduce!r}."
        )
    return _folded_into(value, own, key, updates, normalise_axis(axis, value.ndim), reduce)


def _folded_into(
    x: Value, own: Value, key: list[Value], updates: Value, axis: int, reduce: str
) -> Tensor:
    """Each place of `x` faces every update along `axis`; those meant for other places are made neutral."""
    # Looking the positions up checks their range and resolves negative ones.
    index = prim.gather(prim.iota(size=x.shape[axis], dtype=int64), key[axis])
    shape = with_size(x.shape, axis, index.shape[axis])
    index, updates = (expand_dims(layout.broadcast(part, shape), axis) for part in (index, updates))
    places = expand_dims(prim.iota(size=x.shape[axis], dtype=int64), range(1, x.ndim - axis + 1))
    lowest, highest = (
        (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    neutral = {"amax": lowest, "amin": highest}.get(reduce, 1)
    rivals = prim.concat(
        expand_dims(prim.where(own, x, neutral), axis + 1),
        prim.where(prim.equal(index, places), updates, neutral),
        axis=axis + 1,
    )
    fold = {"amax": prim.reduce_max, "amin": prim.reduce_min}.get(reduce)
    return wrap(fold(rivals, axis + 1) if fold else prim.prod(rivals, axis=(axis + 1,)))


@checked
def scatter(
    x: TensorLike,
    index: TensorLike,
    updates: TensorLike,
    overwrite: bool = True,
    name: str | None = None,
) -> Tensor:
    """`x` with the rows at `index` replaced: by the last update to each, or without `overwrite` by their sum."""
    if isinstance(index, int) and isinstance(overwrite, Tensor):
        raise TypeError("For torch's scatter, write put_along_axis(x, indices, values, axis).")
    value, rows = as_value(x), _vector_index(index)
    if rows.ndim > 1 or not value.ndim:
        raise ShapeError("the index must be a vector of rows")
    rows = expand_dims(rows, range(1 - rows.ndim))
    new = layout.broadcast(value_like(updates, value), (*rows.shape, *value.shape[1:]))
    if overwrite:
        return wrap(prim.scatter_set(value, rows, new))
    return wrap(_added(prim.scatter_set(value, rows, layout.zeros_like(new)), [rows], new))


@checked
def scatter_nd_add(
    x: TensorLike, index: TensorLike, updates: TensorLike, name: str | None = None
) -> Tensor:
    """`x` with `updates` added at the places that `gather_nd` reads."""
    value = as_value(x)
    return wrap(_added(value, _columns(index), value_like(updates, value)))


@checked
def scatter_nd(
    index: TensorLike, updates: TensorLike, shape: Any, name: str | None = None
) -> Tensor:
    """`scatter_nd_add` into zeros."""
    return scatter_nd_add(layout.full(as_shape(shape), 0, as_value(updates).dtype), index, updates)


@checked
def index_add(
    x: TensorLike, index: TensorLike, axis: int, value: TensorLike, name: str | None = None
) -> Tensor:
    """`x` with `value` added to the slices at `index` along an axis."""
    base = as_value(x)
    rows, updates = (layout.move_axis(part, axis, 0) for part in (base, value_like(value, base)))
    return wrap(layout.move_axis(_added(rows, [_index(index)], updates), 0, axis))


@checked
def index_fill(
    x: TensorLike, index: TensorLike, axis: int, value: TensorLike, name: str | None = None
) -> Tensor:
    """`x` with `value` in the slices at `index` along an axis."""
    base = as_value(x)
    return wrap(with_items(base, _at_axis(base, axis, _index(index)), value_like(value, base)))


@checked
def index_put(
    x: TensorLike,
    indices: Sequence[TensorLike],
    value: TensorLike,
    accumulate: bool = False,
    name: str | None = None,
) -> Tensor:
    """`x` with `value` at, or added at, `x[indices]`."""
    base = as_value(x)
    if not accumulate:
        return wrap(with_items(base, tuple(indices), value_like(value, base)))
    flat = along(base, None)[0]
    positions = getitem(
        reshaped(prim.iota(size=flat.shape[0], dtype=int64), base.shape), tuple(indices)
    )
    return wrap(reshaped(_added(flat, [positions.value], value_like(value, base)), base.shape))


@checked
def repeat_interleave(
    x: TensorLike, repeats: TensorLike, axis: int | None = None, name: str | None = None
) -> Tensor:
    """Each slice along an axis, or each element, repeated in place: all equally, or each by its own count."""
    value, axis = along(as_value(x), axis)
    length = value.shape[axis]
    if isinstance(repeats, Dim) or not as_value(repeats).ndim:
        (count,) = as_shape(as_size(repeats))
        spread = expand_dims(value, axis + 1)
        spread = layout.broadcast(spread, with_size(spread.shape, axis + 1, count))
        return wrap(prim.reshape(spread, shape=with_size(value.shape, axis, length * count)))
    return gather(value, np.repeat(np.arange(length), list(map(int, as_shape(repeats)))), axis)


@checked
def strided_slice(
    x: TensorLike, axes: Any, starts: Any, ends: Any, strides: Any, name: str | None = None
) -> Tensor:
    """`x[start:end:stride]` along each of the given axes."""
    value = as_value(x)
    key = [builtins.slice(None)] * value.ndim
    for axis, *bounds in zip(*map(as_sizes, (axes, starts, ends, strides)), strict=True):
        key[normalise_axis(int(axis), value.ndim)] = builtins.slice(*bounds)
    return getitem(value, tuple(key))


@checked
def slice(input: TensorLike, axes: Any, starts: Any, ends: Any) -> Tensor:
    """`input[start:end]` along each of the given axes."""
    return strided_slice(input, axes, starts, ends, [1] * len(axes))
