"""Sorting, and finding positions.

A NaN sorts as the largest element, and equal elements keep their order.
"""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, promote, resolve_axis
from framework.ops.checking import checked
from prim.dims import Size, as_size
from prim.dtypes import as_dtype, int32, int64
from prim.errors import ShapeError
from prim.layout import astype, drop_axes, expand_dims, reshaped
from prim.shapes import element_count
from prim.value import Value

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "bucketize",
    "cummax",
    "cummin",
    "isin",
    "kthvalue",
    "msort",
    "nonzero",
    "searchsorted",
    "sort",
    "topk",
]


@checked
def argmax(
    x: TensorLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Tensor:
    """Find the position of the first largest element along `axis`, or of the first NaN.

    Without `axis`, the position is in the flattened tensor.
    """
    value = as_value(x)
    operand, resolved_axis = resolve_axis(value, axis)
    indices = prim.argmax(operand, axis=resolved_axis)
    if keepdim and value.ndim:
        indices = expand_dims(indices, range(value.ndim) if axis is None else resolved_axis)
    return wrap(astype(indices, as_dtype(dtype)))


@checked
def argmin(
    x: TensorLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Tensor:
    """Find the position of the first smallest element along `axis`, or of the first NaN.

    Without `axis`, the position is in the flattened tensor.
    """
    return argmax(reversed_order(as_value(x)), axis, keepdim, dtype)


def reversed_order(x: Value) -> Value:
    """Map the elements to ones that sort the other way round. A NaN still sorts last."""
    # Negating would overflow for the lowest integer; the complement reverses the order too.
    return -x if x.dtype.kind == "f" else ~x


@checked
def argsort(
    x: TensorLike,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the positions that sort `x` along `axis`.

    Equal elements keep their order whatever `stable` is, and a NaN counts as the largest.
    """
    value = as_value(x)
    operand, axis = resolve_axis(value, axis)
    order = prim.argsort(operand, axis=axis, descending=bool(descending))
    return wrap(reshaped(order, value.shape))


@checked
def sort(
    x: TensorLike,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Sort the elements along `axis`, in the order that `argsort` gives."""
    value = as_value(x)
    operand, axis = resolve_axis(value, axis)
    order = argsort(operand, axis, descending).value
    return wrap(reshaped(prim.take_along_axis(operand, order, axis=axis), value.shape))


def msort(input: TensorLike) -> Tensor:
    """Sort the elements along the first axis."""
    return sort(input, 0)


def _take_ranks(
    x: TensorLike, axis: int | None, start: Size, count: Size, descending: bool, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """Return the `count` elements from rank `start` on, in sorted order, and their positions."""
    value = as_value(x)
    operand, axis = resolve_axis(value, -1 if axis is None else axis)
    if isinstance(count, int) and count < 0:
        raise ShapeError(f"k must be at least 0, not {count}")
    order = prim.argsort(operand, axis=axis, descending=descending)
    indices = prim.slice_axis(order, axis=axis, start=start, size=count, step=1)
    elements = prim.take_along_axis(operand, indices, axis=axis)
    if keepdim and value.ndim:
        return wrap(elements), wrap(indices)
    return wrap(drop_axes(elements, axis)), wrap(drop_axes(indices, axis))


@checked
def topk(
    x: TensorLike,
    k: Any,
    axis: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest elements along `axis`, the last by default, and their positions.

    With `largest=False`, return the smallest. The most extreme comes first, whatever `sorted` is.
    """
    return _take_ranks(x, axis, start=0, count=as_size(k), descending=bool(largest), keepdim=True)


@checked
def kthvalue(
    x: TensorLike, k: int, axis: int | None = None, keepdim: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `k`-th smallest element along `axis`, the last by default, and its position.

    `k` counts from 1.
    """
    return _take_ranks(x, axis, start=as_size(k) - 1, count=1, descending=False, keepdim=keepdim)


@checked
def searchsorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
    *,
    side: str | None = None,
    sorter: TensorLike = None,
) -> Tensor:
    """Find where each of `values` would be inserted to keep `sorted_sequence` in order.

    A sequence with several dimensions is searched row by row. A value goes before the elements that
    equal it, or after them if `right`. The result is int64 unless `out_int32`. `side="right"` means
    `right=True`. For a sequence that is not sorted, give its `argsort` as `sorter`.
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(f"searchsorted: side={side!r} does not go with right={right}.")
    if sorter is not None:
        sorted_sequence = wrap(as_value(sorted_sequence)).take_along_axis(sorter, -1)
    edges, queries = prim.searchsorted.typed(promote(as_value(sorted_sequence), values))
    rows = reshaped(queries, [element_count(queries.shape)]) if edges.ndim == 1 else queries
    indices = prim.searchsorted(edges, rows, right=bool(right) or side == "right")
    return wrap(astype(reshaped(indices, queries.shape), int32 if out_int32 else int64))


@checked
def bucketize(
    x: TensorLike,
    sorted_sequence: TensorLike,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
) -> Tensor:
    """Find the bucket of each element of `x`: `searchsorted` with its operands swapped."""
    return searchsorted(sorted_sequence, x, out_int32, right)


@checked
def isin(
    x: TensorLike,
    test_x: TensorLike,
    assume_unique: bool = False,
    invert: bool = False,
    name: str | None = None,
) -> Tensor:
    """Test whether each element of `x` occurs in `test_x`. A NaN never does.

    `invert` negates the result, and `assume_unique` has no effect.
    """
    elements, candidates = promote(as_value(x), as_value(test_x))
    flat, _ = resolve_axis(candidates, None)
    ordered = sort(flat)
    found = searchsorted(ordered, elements, right=True) > searchsorted(ordered, elements)
    # The search matches a NaN with a NaN.
    found = found & prim.equal(elements, elements)
    return ~found if invert else found


def _cumulative_extreme(
    x: TensorLike, axis: int | None, dtype: Any, largest: bool
) -> tuple[Tensor, Tensor]:
    value = as_value(x)
    operand, resolved_axis = resolve_axis(value, axis)
    keys = operand if largest else reversed_order(operand)
    indices = prim.running_argmax(keys, axis=resolved_axis)
    extremes = prim.take_along_axis(operand, indices, axis=resolved_axis)
    shape = operand.shape if axis is None else value.shape
    return wrap(reshaped(extremes, shape)), wrap(astype(reshaped(indices, shape), as_dtype(dtype)))


@checked
def cummax(
    x: TensorLike, axis: int | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the largest element so far along `axis`, and its position in `dtype`.

    A tie gives the latest position. Without `axis`, `x` is flattened.
    """
    return _cumulative_extreme(x, axis, dtype, largest=True)


@checked
def cummin(
    x: TensorLike, axis: int | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the smallest element so far along `axis`, and its position in `dtype`.

    A tie gives the latest position. Without `axis`, `x` is flattened.
    """
    return _cumulative_extreme(x, axis, dtype, largest=False)


def nonzero(x: TensorLike, as_tuple: bool = False) -> Any:
    """Return the coordinates of the elements that are not zero, one row for each.

    With `as_tuple`, return a vector of coordinates for each axis instead.
    """
    coordinates = wrap(prim.nonzero(as_value(x)))
    if as_tuple:
        return tuple(coordinates[:, axis] for axis in range(coordinates.shape[1]))
    return coordinates


def argwhere(input: TensorLike) -> Tensor:
    """Return the coordinates of the elements that are not zero, as `nonzero` does."""
    return nonzero(input)
