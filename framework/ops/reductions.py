"""Reductions over axes. `axis=None` or `[]` reduces everything."""

import operator
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    Axis,
    TensorLike,
    accumulator,
    as_floating,
    as_value,
    reduced_axes,
)
from framework.ops.checking import checked
from prim.composites.maths import root_of_sum
from prim.dtypes import bool_
from prim.layout import astype

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "count_nonzero",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmean",
    "nansum",
    "prod",
    "std",
    "sum",
    "var",
]


@checked
def sum(
    x: TensorLike,
    axis: Axis = None,
    dtype: Any = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Sum over axes. Integers and bools sum as int64."""
    if isinstance(dtype, bool):  # torch's order, sum(x, axis, keepdim), which Paddle takes too.
        dtype, keepdim = None, dtype
    value = accumulator(x, dtype)
    return wrap(prim.reduce_sum(value, reduced_axes(axis, value.ndim), keepdim))


@checked
def mean(
    x: TensorLike,
    axis: Axis = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """Arithmetic mean over axes."""
    value = as_floating(x if dtype is None else accumulator(x, dtype))
    return wrap(prim.mean(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim))


@checked
def max(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Largest element over axes. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_max(value, reduced_axes(axis, value.ndim), keepdim))


@checked
def min(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Smallest element over axes. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_min(value, reduced_axes(axis, value.ndim), keepdim))


@checked
def prod(
    x: TensorLike,
    axis: Axis = None,
    keepdim: bool = False,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """Product over axes. Integers and bools multiply as int64."""
    value = accumulator(x, dtype)
    return wrap(prim.prod(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim))


@checked
def logsumexp(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """log(sum(exp(x))) over axes, without overflow."""
    value = as_floating(x)
    return wrap(prim.logsumexp(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim))


@checked
def var(
    x: TensorLike,
    axis: Axis = None,
    unbiased: bool = True,
    keepdim: bool = False,
    name: str | None = None,
    *,
    correction: int | None = None,
) -> Tensor:
    """Variance over axes, divided by the count less `correction`, which defaults to 1 if `unbiased`, else 0."""
    value, lost = (
        as_floating(x),
        int(unbiased) if correction is None else operator.index(correction),
    )
    return wrap(
        prim.variance(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim, correction=lost)
    )


@checked
def std(
    x: TensorLike,
    axis: Axis = None,
    unbiased: bool = True,
    keepdim: bool = False,
    name: str | None = None,
    *,
    correction: int | None = None,
) -> Tensor:
    """Square root of `var`, with slope 0 where that is 0."""
    return wrap(root_of_sum(var(x, axis, unbiased, keepdim, correction=correction).value))


@checked
def count_nonzero(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """The number of elements that are not zero, over axes."""
    return sum(astype(as_value(x), bool_), axis, None, keepdim)


@checked
def any(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Whether some element is not zero, over axes."""
    return count_nonzero(x, axis, keepdim) > 0


@checked
def all(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Whether no element is zero, over axes."""
    return count_nonzero(prim.bitwise_not(astype(as_value(x), bool_)), axis, keepdim) <= 0


@checked
def nansum(
    x: TensorLike,
    axis: Axis = None,
    dtype: Any = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """`sum` of the elements that are not NaN."""
    value = accumulator(x, dtype)
    return sum(prim.where(prim.equal(value, value), value, 0), axis, dtype, keepdim)


@checked
def nanmean(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """`mean` of the elements that are not NaN."""
    value = as_floating(x)
    known = prim.equal(value, value)
    return mean(prim.where(known, value, 0), axis, keepdim) / mean(
        astype(known, value.dtype), axis, keepdim
    )


@checked
def amax(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """`max`."""
    return max(x, axis, keepdim)


@checked
def amin(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """`min`."""
    return min(x, axis, keepdim)
