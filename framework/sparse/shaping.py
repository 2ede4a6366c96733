"""Functions that move, select or sum the stored values."""

import builtins
from collections.abc import Sequence
from typing import Any

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_accumulator
from framework.ops.checking import checked
from framework.ops.sizes import Axis, as_axes, reduced_axes
from framework.sparse.coordinates import ravel, true_positions, unravel
from framework.sparse.tensor import (
    SparseTensor,
    as_sparse,
    coalesced,
    coordinates_of,
    rearranged,
    shape_of,
    summed,
    with_sparse_dim,
)
from prim.dtypes import bool_
from prim.errors import ShapeError
from prim.layout import full
from prim.shapes import normalise_axes, normalise_axis


def _stand_in(x: SparseTensor) -> Tensor:
    """Make a dense tensor of the same shape, which takes no memory, to learn a result's shape."""
    return wrap(full(shape_of(x), 0, bool_))


@checked
def coalesce(x: SparseTensor, name: str | None = None) -> SparseTensor:
    """Sort the indices, and add up the values of duplicates."""
    return coalesced(as_sparse("coalesce: x", x))


def is_same_shape(x: Tensor, y: Tensor) -> bool:
    """Tell whether two tensors, sparse or dense, have the same shape."""
    return list(x.shape) == list(y.shape)


@checked
def transpose(x: SparseTensor, perm: Sequence[int], name: str | None = None) -> SparseTensor:
    """Permute the axes: axis `k` of the result is axis `perm[k]` of `x`."""
    x = as_sparse("transpose: x", x)
    axes = [normalise_axis(axis, x.ndim) for axis in as_axes(perm)]
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"perm must list each of the {x.ndim} axes once, but is {axes}")
    x = with_sparse_dim(x, x.ndim)
    old = coordinates_of(x)
    shape = tuple(shape_of(x)[axis] for axis in axes)
    return rearranged(x, [old[axis] for axis in axes], x.values().value, shape)


@checked
def reshape(x: SparseTensor, shape: Any, name: str | None = None) -> SparseTensor:
    """Give `x` another shape. One size may be -1, and a 0 keeps the size at that position."""
    x = with_sparse_dim(as_sparse("reshape: x", x), x.ndim)
    sizes = ops.reshape(_stand_in(x), shape).value.shape
    if not sizes:
        raise ShapeError("a sparse tensor needs at least one dimension")
    coordinates = unravel(ravel(coordinates_of(x), shape_of(x)), sizes)
    return rearranged(x, coordinates, x.values().value, sizes, is_coalesced=x.is_coalesced())


@checked
def slice(
    x: SparseTensor, axes: Sequence[int], starts: Any, ends: Any, name: str | None = None
) -> SparseTensor:
    """Keep the range from `starts[k]` up to `ends[k]` along `axes[k]`, as Python's slices do."""
    x = with_sparse_dim(as_sparse("slice: x", x), x.ndim)
    chosen = [normalise_axis(axis, x.ndim) for axis in as_axes(axes)]
    if not len(set(chosen)) == len(chosen) == len(as_axes(starts)) == len(as_axes(ends)):
        raise ShapeError("there must be one start and one end for each of some distinct axes")
    coordinates = coordinates_of(x)
    shape = list(shape_of(x))
    is_kept = full(coordinates[0].shape, 1, bool_)
    for axis, start, end in zip(chosen, as_axes(starts), as_axes(ends), strict=True):
        kept = range(shape[axis])[builtins.slice(start, end)]
        coordinates[axis] = coordinates[axis] - kept.start
        shape[axis] = len(kept)
        is_kept = is_kept & (coordinates[axis] >= 0) & (coordinates[axis] < len(kept))
    positions = true_positions(is_kept)
    coordinates = [prim.gather(index, positions) for index in coordinates]
    values = prim.gather(x.values().value, positions)
    return rearranged(x, coordinates, values, tuple(shape), is_coalesced=x.is_coalesced())


@checked
def sum(
    x: SparseTensor,
    axis: Axis = None,
    dtype: Any = None,
    keepdim: bool = False,
    name: str | None = None,
) -> SparseTensor:
    """Sum over `axis`, or over all axes, into a sparse tensor of the same layout.

    A COO result keeps one sparse axis and a CSR result two, if need be of size 1.
    """
    x = as_sparse("sum: x", x)
    if dtype is not None or x.dtype == bool_:
        x = coalesced(x)  # Duplicates add up before they are cast.
    axes = normalise_axes(reduced_axes(axis, x.ndim), x.ndim)
    old = coordinates_of(x)
    value_axes = tuple(k - len(old) + 1 for k in axes if k >= len(old))
    values = as_accumulator(x.values(), dtype)
    if value_axes:
        values = prim.reduce_sum(values, value_axes, keepdim)
    kept = [k for k in range(len(old)) if keepdim or k not in axes]
    fewest = 2 if x.is_sparse_csr() else 1
    spare = [k for k in reversed(range(len(old))) if k not in kept]
    kept = sorted(kept + spare[: max(fewest - len(kept), 0)])
    coordinates = [old[k] * 0 if k in axes else old[k] for k in kept]
    sizes = [1 if k in axes else shape_of(x)[k] for k in kept]
    return summed(x, coordinates, values, (*sizes, *values.shape[1:]))
