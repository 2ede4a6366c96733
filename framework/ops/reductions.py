"""Reductions over one axis or several.

`axis=None` or `[]` reduces over all axes. With `keepdim`, each reduced axis stays, with size 1.
"""

import operator
from typing import Any

import prim
from framework.core.shortcut import apply_to
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_accumulator, as_floating, as_inexact, as_value
from framework.ops.checking import checked, took_names_place
from framework.ops.creation import delivered
from framework.ops.sizes import Axis, reduced_axes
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
    "reduce_as",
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
    """Sum the elements over `axis`, or over all axes by default.

    `x` is first cast to `dtype`. Without one, integers and bools are summed as int64.
    """
    if isinstance(dtype, bool):  # torch's order, sum(x, axis, keepdim), which Paddle takes too.
        keepdim = dtype
        dtype = None
    value = as_accumulator(x, dtype)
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
    """Average the elements over `axis`, or over all axes by default.

    `x` is first cast to `dtype`, if that is given. Integers give the default floating dtype.
    """
    value = as_inexact(x if dtype is None else as_accumulator(x, dtype))
    axes = None if axis is None else reduced_axes(axis, value.ndim)
    return wrap(apply_to(prim.mean, value, {"axis": axes, "keepdims": keepdim}))


@checked
def max(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Return the largest element over `axis`. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_max(value, reduced_axes(axis, value.ndim), keepdim))


@checked
def min(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Return the smallest element over `axis`. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_min(value, reduced_axes(axis, value.ndim), keepdim))


@checked
@took_names_place("out")
def prod(
    x: TensorLike,
    axis: Axis = None,
    keepdim: bool = False,
    dtype: Any = None,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Multiply the elements over `axis`, or over all axes by default.

    `x` is first cast to `dtype`. Without one, integers and bools are multiplied as int64.
    """
    value = as_accumulator(x, dtype)
    product = prim.prod(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim)
    return delivered(wrap(product), out)


@checked
def reduce_as(x: TensorLike, target: TensorLike, name: str | None = None) -> Tensor:
    """Sum `x` down to the shape of `target`, which must broadcast to that of `x`."""
    return wrap(prim.sum_to(as_accumulator(x, None), shape=as_value(target).shape))


@checked
def logsumexp(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Compute `log(sum(exp(x)))` over `axis`, without overflow."""
    value = as_floating(x)
    return wrap(prim.logsumexp(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim))


def _correction(unbiased: bool | None, correction: int | None) -> int:
    return int(unbiased is None or unbiased) if correction is None else operator.index(correction)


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
    """Compute the variance over `axis`.

    The squared deviations are divided by their count less `correction`, which defaults to 1 if
    `unbiased` and to 0 otherwise.
    """
    value = as_floating(x)
    correction = _correction(unbiased, correction)
    axes = reduced_axes(axis, value.ndim)
    return wrap(prim.variance(value, axis=axes, keepdims=keepdim, correction=correction))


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
    """Compute the standard deviation over `axis`: the square root of `var`.

    Where the variance is 0, the derivative is 0.
    """
    value = as_floating(x)
    correction = _correction(unbiased, correction)
    axes = reduced_axes(axis, value.ndim)
    return wrap(prim.standard_deviation(value, axis=axes, keepdims=keepdim, correction=correction))


@checked
def count_nonzero(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Count the elements that are not zero, over `axis`."""
    return sum(astype(as_value(x), bool_), axis, None, keepdim)


@checked
def any(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Test whether at least one element over `axis` is non-zero."""
    return count_nonzero(x, axis, keepdim) > 0


@checked
def all(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Test whether every element over `axis` is non-zero."""
    return count_nonzero(prim.bitwise_not(astype(as_value(x), bool_)), axis, keepdim) <= 0


@checked
def nansum(
    x: TensorLike,
    axis: Axis = None,
    dtype: Any = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Sum the elements over `axis` as `sum` does, counting each NaN as 0."""
    value = as_accumulator(x, dtype)
    return sum(prim.where(prim.equal(value, value), value, 0), axis, dtype, keepdim)


@checked
def nanmean(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Average the elements over `axis` that are not NaN. If there are none, the result is NaN."""
    value = as_inexact(x)
    is_number = prim.equal(value, value)
    mean_with_zeros = mean(prim.where(is_number, value, 0), axis, keepdim)
    fraction_of_numbers = mean(astype(is_number, value.dtype), axis, keepdim)
    return mean_with_zeros / fraction_of_numbers


@checked
def amax(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Return the largest element over `axis`, exactly as `max` does."""
    return max(x, axis, keepdim)


@checked
def amin(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Return the smallest element over `axis`, exactly as `min` does."""
    return min(x, axis, keepdim)
