"""Reading and writing at indices.

An index out of range is an error, and a negative one counts from the end. The functions that write
return a new tensor.
"""

import builtins
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.core.views import as_view
from framework.ops.arguments import TensorLike, as_value, resolve_axis, value_like
from framework.ops.checking import checked, took_names_place
from framework.ops.indexing import SLICE, getitem, with_items
from framework.ops.joining import stack
from framework.ops.searching import reversed_order
from framework.ops.shaping import meshgrid
from framework.ops.sizes import as_shape, as_sizes
from prim import layout
from prim.composites.lookups import indices_along
from prim.dims import Dim, as_size
from prim.dtypes import bool_, int64, is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, expand_dims, reshaped
from prim.shapes import broadcast_shapes, element_count, normalise_axis, with_size
from prim.value import Value

__all__ = [
    "cartesian_prod",
    "combinations",
    "gather",
    "gather_nd",
    "index_add",
    "index_fill",
    "index_put",
    "index_sample",
    "index_select",
    "masked_scatter",
    "masked_select",
    "multiplex",
    "put_along_axis",
    "repeat_interleave",
    "scatter",
    "scatter_add",
    "scatter_nd",
    "scatter_nd_add",
    "scatter_reduce",
    "slice",
    "strided_slice",
    "take",
    "take_along_axis",
    "take_along_dim",
]


def _as_index(index: TensorLike) -> Value:
    value = as_value(index)
    if value.dtype.kind not in "iu" and element_count(value.shape) != 0:
        raise DTypeError(f"indices must be integers, not {value.dtype}")
    return astype(value, int64)


def _as_index_vector(index: TensorLike) -> Value:
    """Convert indices, taking a single column of them for a vector."""
    value = _as_index(index)
    return layout.drop_axes(value, 1) if value.shape[1:] == (1,) else value


def _key_for_axis(x: Value, axis: int, item: Any) -> tuple[Any, ...]:
    return (*[builtins.slice(None)] * normalise_axis(axis, x.ndim), item)


def _axis_comes_first(second: Any, third: Any) -> bool:
    """Recognise torch's order `(x, axis, index)`, which Paddle takes beside its own."""
    return isinstance(second, int) and isinstance(third, Tensor) and third.ndim > 0


def _columns(index: TensorLike) -> tuple[Value, ...]:
    """Split `index` along its last axis, into one array for each coordinate."""
    return tuple(column.value for column in wrap(_as_index(index)).unbind(-1))


@checked
def gather(
    x: TensorLike, index: TensorLike, axis: int | None = None, name: str | None = None
) -> Tensor:
    """Select the slices of `x` at `index` along `axis`, the first by default.

    This is not torch's `gather`, which is `take_along_axis`. Only torch's order of arguments, with
    an int before a tensor, has torch's meaning.
    """
    if _axis_comes_first(index, axis):
        return take_along_axis(x, axis, index, broadcast=False)
    value = as_value(x)
    axis = 0 if axis is None else int(axis)
    return getitem(value, _key_for_axis(value, axis, _as_index_vector(index)))


@checked
def index_select(
    x: TensorLike, index: TensorLike, axis: int = 0, name: str | None = None
) -> Tensor:
    """Select the slices of `x` at `index` along `axis`, as `gather` does."""
    if _axis_comes_first(index, axis):
        return gather(x, axis, index)
    return gather(x, index, axis)


@checked
def gather_nd(x: TensorLike, index: TensorLike, name: str | None = None) -> Tensor:
    """Select elements or slices of `x` by coordinates, which lie along the last axis of `index`.

    With `k` coordinates, the result has shape `index.shape[:-1] + x.shape[k:]`.
    """
    value = as_value(x)
    columns = _columns(index)
    if not columns:
        return wrap(prim.broadcast_to(value, shape=(*_as_index(index).shape[:-1], *value.shape)))
    return getitem(value, columns)


@checked
def take(x: TensorLike, index: TensorLike, mode: str = "raise", name: str | None = None) -> Tensor:
    """Select elements by their positions in the flattened `x`. The result is shaped like `index`.

    `mode` says what an index out of range does: "raise" an error, "wrap" around, or "clip" to the
    nearest end. Under "clip", every negative index is 0.
    """
    flat = resolve_axis(as_value(x), None)[0]
    positions = wrap(_as_index(index))
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode == "wrap":
        positions = positions % flat.shape[0]
    elif mode == "clip":
        positions = positions.clip(0, flat.shape[0] - 1)
    return getitem(flat, positions)


def _key_along_axis(x: Value, indices: TensorLike, axis: int, broadcast: bool) -> list[Value]:
    """Make the key that has `indices` along `axis`, and every position along the others."""
    index = _as_index(indices)
    axis = normalise_axis(axis, x.ndim)
    if index.ndim != x.ndim:
        raise ShapeError("the indices must have as many dimensions as the tensor")
    key = indices_along(x.shape if broadcast else index.shape, index, axis)
    broadcast_shapes(*(part.shape for part in key))  # Raises if they do not fit together.
    return key


@checked
def take_along_axis(
    arr: TensorLike, indices: TensorLike, axis: int, broadcast: bool = True
) -> Tensor:
    """Select one element along `axis` for each element of `indices`.

    For `axis=1`, `out[i, j] = arr[i, indices[i, j]]`. Both have the same number of dimensions.
    Along the other axes `indices` broadcasts against `arr`, unless `broadcast` is false.
    """
    value = as_value(arr)
    return wrap(prim.gather(value, *_key_along_axis(value, indices, axis, broadcast)))


@checked
def index_sample(x: TensorLike, index: TensorLike) -> Tensor:
    """Select from each row of a matrix: `out[i, j] = x[i, index[i, j]]`."""
    return take_along_axis(x, index, 1)


@checked
def multiplex(inputs: Sequence[TensorLike], index: TensorLike, name: str | None = None) -> Tensor:
    """Select each row from one of several tensors: `out[i] = inputs[index[i]][i]`."""
    choices = stack(inputs)
    return choices[_as_index_vector(index), prim.iota(size=choices.value.shape[1], dtype=int64)]


@checked
def cartesian_prod(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """List, as rows, every way to take one element from each vector. A lone vector stays one."""
    columns = [grid.flatten() for grid in meshgrid(list(x))]
    return columns[0] if len(columns) == 1 else stack(columns, 1)


@checked
def combinations(
    x: TensorLike, r: int = 2, with_replacement: bool = False, name: str | None = None
) -> Tensor:
    """List, as rows, the ways to choose `r` elements of a vector. None gives an empty vector."""
    vector = wrap(as_value(x))
    if vector.ndim != 1:
        raise ShapeError("x must be a vector")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    choices = list(choose(range(len(vector)), r)) if r else []
    return vector[np.array(choices, int64)]


@checked
def masked_select(x: TensorLike, mask: TensorLike, name: str | None = None) -> Tensor:
    """Return a vector of the elements of `x` where `mask` holds. The two broadcast."""
    value = as_value(x)
    chosen = astype(as_value(mask), bool_)
    shape = broadcast_shapes(value.shape, chosen.shape)
    return getitem(layout.broadcast(value, shape), layout.broadcast(chosen, shape))


@checked
def masked_scatter(
    x: TensorLike, mask: TensorLike, value: TensorLike, name: str | None = None
) -> Tensor:
    """Return `x` with the elements of `value`, in order, wherever `mask` holds."""
    base = as_value(x)
    chosen = layout.broadcast(astype(as_value(mask), bool_), base.shape)
    ranks = reshaped((wrap(chosen).cumsum() - 1).value, base.shape)
    # Elements outside the mask look up position 0, which must exist even if `value` is empty.
    placeholder = layout.full((1,), 0, base.dtype)
    flat, _ = resolve_axis(value_like(value, base), None)
    source = prim.concat(placeholder, flat, axis=0)
    updates = prim.gather(source, prim.select(chosen, ranks + 1, 0))
    return wrap(prim.where(chosen, updates, base))


def _add_at(x: Value, key: Sequence[Value], updates: Value) -> Value:
    """Return `x` with `updates` added at `key`. Repeated indices accumulate."""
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
    """Return `arr` with `values` written to the positions that `take_along_axis` reads.

    `reduce` combines the values that meet at one position: "assign" (the last wins), "add", "mean",
    "mul", "amax" or "amin". The element of `arr` takes part too, unless `include_self` is false.
    """
    value = as_value(arr)
    key = _key_along_axis(value, indices, axis, broadcast)
    updates = value_like(values, value)
    if not broadcast and updates.ndim:
        updates = getitem(updates, tuple(map(builtins.slice, _as_index(indices).shape))).value
    if reduce == "assign":
        return wrap(with_items(value, tuple(key), updates))
    counts = _add_at(layout.full(value.shape, 0, int64), key, layout.full((), 1, int64))
    keeps_self = layout.full((), True, bool_) if include_self else prim.equal(counts, 0)
    if reduce in ("add", "mean"):
        initial = value if include_self else prim.where(keeps_self, value, 0)
        total = wrap(_add_at(initial, key, updates))
        if reduce == "add":
            return total
        counts = astype(counts + astype(keeps_self, int64), value.dtype)
        return total / counts if is_inexact(value.dtype) else total // counts
    if reduce not in ("mul", "multiply", "amax", "amin"):
        raise ValueError(
            f"put_along_axis: reduce must be assign, add, mean, mul, amax or amin, not {reduce!r}."
        )
    axis = normalise_axis(axis, value.ndim)
    if reduce in ("amax", "amin"):
        return wrap(_extreme_into(value, keeps_self, key, updates, axis, reduce == "amax"))
    if broadcast:
        return wrap(_multiply_into(value, keeps_self, key, updates, axis))
    # The indices reach only a corner of the other axes.
    corner = tuple(map(builtins.slice, with_size(key[axis].shape, axis, value.shape[axis])))
    part, keeps_self = (
        getitem(layout.broadcast(whole, value.shape), corner).value for whole in (value, keeps_self)
    )
    return wrap(with_items(value, corner, _multiply_into(part, keeps_self, key, updates, axis)))


def _extreme_into(
    x: Value, keeps_self: Value, key: list[Value], updates: Value, axis: int, largest: bool
) -> Value:
    """Combine `updates` into `x` by a maximum or a minimum. Ties share the gradient equally."""
    shape = broadcast_shapes(*(part.shape for part in key))
    updates = layout.broadcast(updates, shape)
    # Written in sorted order, the extreme or a NaN comes last, and so wins.
    order = prim.argsort(
        updates if largest else reversed_order(updates), axis=axis, descending=False
    )
    sorted_key = list(key)
    sorted_key[axis] = prim.take_along_axis(layout.broadcast(key[axis], shape), order, axis=axis)
    written = with_items(x, tuple(sorted_key), prim.take_along_axis(updates, order, axis=axis))
    best = prim.where(keeps_self, (prim.maximum if largest else prim.minimum)(x, written), written)
    if not is_inexact(x.dtype):
        return best
    # The mean gap between an extreme and its ties is zero, but spreads the gradient over them.
    reached = prim.gather(best, *key)
    self_ties = keeps_self & prim.equal(x, best) & (abs(x) < np.inf)
    ties = prim.equal(updates, reached) & (abs(updates) < np.inf)
    self_gaps = prim.where(self_ties, prim.subtract(x, best), 0)
    gaps = _add_at(self_gaps, key, prim.where(ties, prim.subtract(updates, reached), 0))
    counts = _add_at(astype(self_ties, x.dtype), key, astype(ties, x.dtype))
    return prim.add(best, prim.divide(gaps, prim.maximum(counts, 1)))


def _multiply_into(
    x: Value, keeps_self: Value, key: list[Value], updates: Value, axis: int
) -> Value:
    """Multiply each element of `x` by all updates along `axis`, with 1 for those of others."""
    length = x.shape[axis]
    # Looking the indices up checks their range and resolves negative ones.
    index = prim.gather(prim.iota(size=length, dtype=int64), key[axis])
    shape = with_size(x.shape, axis, index.shape[axis])
    index = expand_dims(layout.broadcast(index, shape), axis)
    updates = expand_dims(layout.broadcast(updates, shape), axis)
    positions = expand_dims(prim.iota(size=length, dtype=int64), range(1, x.ndim - axis + 1))
    factors = prim.concat(
        expand_dims(prim.where(keeps_self, x, 1), axis + 1),
        prim.where(prim.equal(index, positions), updates, 1),
        axis=axis + 1,
    )
    return prim.prod(factors, axis=(axis + 1,))


@checked
def scatter_add(input: TensorLike, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
    """Return `input` with the elements of `src` added at `index` along the axis `dim`."""
    return put_along_axis(input, index, src, dim, "add", broadcast=False)


@checked
def scatter_reduce(
    input: TensorLike,
    dim: int,
    index: TensorLike,
    src: TensorLike,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Combine the elements of `src` into `input`, at `index` along the axis `dim`.

    `reduce` is "sum", "prod", "mean", "amax" or "amin". See `put_along_axis` for `include_self`.
    """
    reductions = {"sum": "add", "prod": "mul", "mean": "mean", "amax": "amax", "amin": "amin"}
    if reduce not in reductions:
        raise ValueError(
            f"scatter_reduce: reduce must be one of {list(reductions)}, not {reduce!r}."
        )
    return put_along_axis(input, index, src, dim, reductions[reduce], include_self, False)


@checked
def scatter(
    x: TensorLike,
    index: TensorLike,
    updates: TensorLike,
    overwrite: bool = True,
    name: str | None = None,
) -> Tensor:
    """Return `x` with the rows at `index` replaced by the rows of `updates`.

    If an index repeats, the last update wins. With `overwrite=False` the row becomes the sum of its
    updates instead, without its old value.
    """
    if _axis_comes_first(index, updates) and not isinstance(overwrite, bool | np.bool_):
        return put_along_axis(x, updates, overwrite, index, broadcast=False)
    value = as_value(x)
    rows = _as_index_vector(index)
    if rows.ndim > 1 or not value.ndim:
        raise ShapeError("the index must be a vector of rows")
    rows = expand_dims(rows, range(1 - rows.ndim))
    new = layout.broadcast(value_like(updates, value), (*rows.shape, *value.shape[1:]))
    if overwrite:
        return wrap(prim.scatter_set(value, rows, new))
    cleared = prim.scatter_set(value, rows, layout.zeros_like(new))
    return wrap(_add_at(cleared, [rows], new))


@checked
def scatter_nd_add(
    x: TensorLike, index: TensorLike, updates: TensorLike, name: str | None = None
) -> Tensor:
    """Return `x` with `updates` added at the positions that `gather_nd` reads.

    Repeated indices accumulate.
    """
    value = as_value(x)
    return wrap(_add_at(value, _columns(index), value_like(updates, value)))


@checked
def scatter_nd(
    index: TensorLike, updates: TensorLike, shape: Any, name: str | None = None
) -> Tensor:
    """Add `updates` to zeros of `shape`, at the positions that `gather_nd` reads."""
    return scatter_nd_add(layout.full(as_shape(shape), 0, as_value(updates).dtype), index, updates)


@checked
@took_names_place("alpha")
def index_add(
    x: TensorLike,
    index: TensorLike,
    axis: int,
    value: TensorLike,
    alpha: TensorLike = 1,
    name: str | None = None,
) -> Tensor:
    """Return `x` with `alpha` times the slices of `value` added to those at `index` along `axis`.

    Repeated indices accumulate.
    """
    if _axis_comes_first(index, axis):
        return index_add(x, axis, index, value, alpha)
    base = as_value(x)
    if isinstance(alpha, Tensor) or alpha != 1:
        value = wrap(value_like(value, base)) * alpha
    rows, updates = (layout.move_axis(part, axis, 0) for part in (base, value_like(value, base)))
    return wrap(layout.move_axis(_add_at(rows, [_as_index(index)], updates), 0, axis))


@checked
def index_fill(
    x: TensorLike, index: TensorLike, axis: int, value: TensorLike, name: str | None = None
) -> Tensor:
    """Return `x` with the slices at `index` along `axis` filled with `value`."""
    base = as_value(x)
    return wrap(
        with_items(base, _key_for_axis(base, axis, _as_index(index)), value_like(value, base))
    )


@checked
def index_put(
    x: TensorLike,
    indices: Sequence[TensorLike],
    value: TensorLike,
    accumulate: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return `x` with `value` written at `x[indices]`, or added there if `accumulate`.

    `indices` holds one tensor of integers for each leading axis, or a boolean mask.
    """
    base = as_value(x)
    if not accumulate:
        return wrap(with_items(base, tuple(indices), value_like(value, base)))
    flat = resolve_axis(base, None)[0]
    all_positions = reshaped(prim.iota(size=flat.shape[0], dtype=int64), base.shape)
    positions = getitem(all_positions, tuple(indices))
    result = _add_at(flat, [positions.value], value_like(value, base))
    return wrap(reshaped(result, base.shape))


@checked
def repeat_interleave(
    x: TensorLike,
    repeats: TensorLike,
    axis: int | None = None,
    name: str | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each slice along `axis`, keeping its copies next to each other.

    `repeats` is one count for all slices, or a count for each. Without `axis`, `x` is flattened.
    If `output_size` is given, the axis must come out with that size.
    """
    value, axis = resolve_axis(as_value(x), axis)
    if output_size is not None:
        result = repeat_interleave(value, repeats, axis).value
        return wrap(prim.reshape(result, shape=with_size(result.shape, axis, as_size(output_size))))
    length = value.shape[axis]
    if isinstance(repeats, Dim) or not as_value(repeats).ndim:
        (count,) = as_shape(as_size(repeats))
        copies = expand_dims(value, axis + 1)
        copies = layout.broadcast(copies, with_size(copies.shape, axis + 1, count))
        return wrap(prim.reshape(copies, shape=with_size(value.shape, axis, length * count)))
    counts = [int(count) for count in as_shape(repeats)]
    return gather(value, np.repeat(np.arange(length), counts), axis)


def strided_key(ndim: int, axes: Any, starts: Any, ends: Any, strides: Any) -> list[Any]:
    """Make the key that slices each of `axes`, with one entry from each list."""
    key = [builtins.slice(None)] * ndim
    for axis, *bounds in zip(*map(as_sizes, (axes, starts, ends, strides)), strict=True):
        key[normalise_axis(int(axis), ndim)] = builtins.slice(*bounds)
    return key


@checked
def strided_slice(
    x: TensorLike, axes: Any, starts: Any, ends: Any, strides: Any, name: str | None = None
) -> Tensor:
    """Slice each of `axes` as `start:end:stride`, with one entry from each list."""
    value = as_value(x)
    key = strided_key(value.ndim, axes, starts, ends, strides)
    return as_view(getitem(value, tuple(key)), x, value.shape, SLICE, key)


@checked
def slice(input: TensorLike, axes: Any, starts: Any, ends: Any) -> Tensor:
    """Slice each of `axes` as `start:end`, with one entry from each list."""
    return strided_slice(input, axes, starts, ends, [1] * len(axes))


take_along_dim = take_along_axis
