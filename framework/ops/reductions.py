"""Reductions over axes. `axis=None` or `[]` reduces everything."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import Axis, TensorLike, as_floating, as_value, reduced_axes
from prim.dtypes import as_dtype, int64
from prim.layout import astype

__all__ = ["max", "mean", "min", "sum"]


def sum(x: TensorLike, axis: Axis = None, dtype: Any = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Sum over axes. Integers and bools sum as int64."""
    value = as_value(x)
    if dtype is not None or value.dtype.kind != "f":
        value = astype(value, int64 if dtype is None else as_dtype(dtype))
    return wrap(prim.reduce_sum(value, reduced_axes(axis, value.ndim), keepdim))


def mean(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Arithmetic mean over axes."""
    value = as_floating(x)
    return wrap(prim.mean(value, axis=reduced_axes(axis, value.ndim), keepdims=keepdim))


def max(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Largest element over axes. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_max(value, reduced_axes(axis, value.ndim), keepdim))


def min(x: TensorLike, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """Smallest element over axes. Ties share the gradient equally."""
    value = as_value(x)
    return wrap(prim.reduce_min(value, reduced_axes(axis, value.ndim), keepdim))
