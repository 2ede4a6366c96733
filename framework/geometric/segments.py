"""Reductions over the rows that share an id. A segment with no rows gives zeros."""

from collections.abc import Callable
from functools import partial

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from framework.ops.gathering import put_along_axis
from framework.ops.index_arrays import as_index_array, in_range, size_to_hold
from prim.dims import Size, may_equal
from prim.dtypes import int64, is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, drop_axes, expand_dims, full, widened
from prim.value import Value


def as_rows(what: str, x: TensorLike) -> Value:
    """Convert an operand that has a row for each node, edge or id."""
    value = as_value(x)
    if not value.ndim:
        raise ShapeError(f"{what} needs at least one dimension")
    if value.dtype.kind == "b":
        raise DTypeError(f"{what} must hold numbers, not bools")
    return value


def as_ids(what: str, ids: TensorLike) -> Value:
    """Convert a vector of integers, or a single column of them."""
    value = as_index_array(what, ids)
    if value.shape[1:] == (1,):
        return drop_axes(value, 1)
    if value.ndim != 1:
        raise ShapeError(f"{what} must be a vector, but has shape {list(value.shape)}")
    return value


def quotient(x: Value, y: Value) -> Value:
    """Divide. Integers stay integers, and are rounded towards zero."""
    if is_inexact(x.dtype):
        return prim.divide(x, y)
    return prim.floor_divide(abs(x), abs(y)) * prim.sign(x) * prim.sign(y)


def _sum(data: Value, ids: Value, count: Size) -> Value:
    return prim.scatter_add(data, ids, shape=(count, *data.shape[1:]))


def _mean(data: Value, ids: Value, count: Size) -> Value:
    wide = widened(data) if is_inexact(data.dtype) else astype(data, int64)
    lengths = prim.maximum(_sum(full(ids.shape, 1, int64), ids, count), 1)
    divisors = expand_dims(astype(lengths, wide.dtype), range(1, data.ndim))
    return astype(quotient(_sum(wide, ids, count), divisors), data.dtype)


def _extreme(data: Value, ids: Value, count: Size, *, reduce: str) -> Value:
    zeros = full((count, *data.shape[1:]), 0, data.dtype)
    rows = expand_dims(ids, range(1, data.ndim))
    return put_along_axis(zeros, rows, data, 0, reduce, include_self=False).value


# Each takes the rows, an id in range for each, and the number of segments.
REDUCTIONS: dict[str, Callable[[Value, Value, Size], Value]] = {
    "sum": _sum,
    "mean": _mean,
    "max": partial(_extreme, reduce="amax"),
    "min": partial(_extreme, reduce="amin"),
}


def _reduce_segments(reduction: str, data: TensorLike, segment_ids: TensorLike) -> Tensor:
    rows = as_rows("data", data)
    ids = as_ids("segment_ids", segment_ids)
    if not may_equal(ids.shape[0], rows.shape[0]):
        raise ShapeError(f"there are {ids.shape[0]} segment ids for {rows.shape[0]} rows")
    count = size_to_hold(ids)
    return wrap(REDUCTIONS[reduction](rows, in_range("segment_ids", ids, count), count))


@checked
def segment_sum(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
    """Sum the rows of `data` that have the same id, into row `id` of the result.

    The result has `max(segment_ids) + 1` rows. The ids need not be sorted.
    """
    return _reduce_segments("sum", data, segment_ids)


@checked
def segment_mean(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
    """Average the segments that `segment_sum` would sum. Integers are rounded towards zero."""
    return _reduce_segments("mean", data, segment_ids)


@checked
def segment_max(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
    """Take the largest elements of each segment. Ties share the gradient equally."""
    return _reduce_segments("max", data, segment_ids)


@checked
def segment_min(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
    """Take the smallest elements of each segment. Ties share the gradient equally."""
    return _reduce_segments("min", data, segment_ids)
