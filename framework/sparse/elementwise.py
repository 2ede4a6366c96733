"""Elementwise functions of sparse tensors."""

from collections.abc import Callable
from typing import Any

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, promote
from framework.ops.checking import checked
from framework.sparse.coordinates import distinct, every_position, part
from framework.sparse.pattern import Layout, make_pattern
from framework.sparse.tensor import (
    SparseTensor,
    as_sparse,
    coalesced,
    coordinates_of,
    new_sparse,
    rearranged,
    shape_of,
    with_sparse_dim,
    with_values,
)
from prim.dims import may_equal
from prim.dtypes import as_dtype
from prim.errors import DTypeError, ShapeError
from prim.layout import broadcast, expand_dims, reshaped
from prim.shapes import element_count, same_shape
from prim.value import Value


def _on_values(
    dense: Callable[[Tensor], Tensor], linear: bool = False
) -> Callable[..., SparseTensor]:
    """Make the sparse form of a function that takes 0 to 0. Only a linear one allows duplicates."""

    def apply(x: SparseTensor, name: str | None = None) -> SparseTensor:
        x = as_sparse(f"{dense.__name__}: x", x)
        x = x if linear else coalesced(x)
        return with_values(x, dense(x.values()))

    apply.__name__ = apply.__qualname__ = dense.__name__
    apply.__doc__ = f"Apply `fw.{dense.__name__}` to the stored elements of a sparse tensor."
    return checked(apply)


abs = _on_values(ops.abs)
asin = _on_values(ops.asin)
asinh = _on_values(ops.asinh)
atan = _on_values(ops.atan)
atanh = _on_values(ops.atanh)
deg2rad = _on_values(ops.deg2rad, linear=True)
expm1 = _on_values(ops.expm1)
isnan = _on_values(ops.isnan)
log1p = _on_values(ops.log1p)
neg = _on_values(ops.neg, linear=True)
rad2deg = _on_values(ops.rad2deg, linear=True)
sin = _on_values(ops.sin)
sinh = _on_values(ops.sinh)
sqrt = _on_values(ops.sqrt)
square = _on_values(ops.square)
tan = _on_values(ops.tan)
tanh = _on_values(ops.tanh)


@checked
def pow(x: SparseTensor, factor: float, name: str | None = None) -> SparseTensor:
    """Raise the stored elements to a power. The others stay zero, whatever the power."""
    x = coalesced(as_sparse("pow: x", x))
    if getattr(factor, "ndim", 0) or isinstance(factor, list | tuple):
        raise ShapeError("the factor must be one number")
    return with_values(x, ops.pow(x.values(), factor))


@checked
def cast(
    x: SparseTensor, index_dtype: Any = None, value_dtype: Any = None, name: str | None = None
) -> SparseTensor:
    """Change the dtype of the indices, of the values, or of both."""
    x = as_sparse("cast: x", x)
    dtype = x.dtype if value_dtype is None else as_dtype(value_dtype)
    if dtype.kind != x.dtype.kind:
        x = coalesced(x)  # Duplicates add up before they are rounded.
    values = ops.cast(x.values(), dtype)
    if index_dtype is None:
        return with_values(x, values)
    wanted = as_dtype(index_dtype)
    if wanted.kind not in "iu":
        raise DTypeError(f"index_dtype must be an integer dtype, not {wanted}")
    layout: Layout = "csr" if x.is_sparse_csr() else "coo"
    pattern = make_pattern(
        coordinates_of(x), values.value, shape_of(x), layout, wanted, x.is_coalesced()
    )
    if pattern.index_dtype != wanted:
        raise DTypeError(f"{wanted} cannot hold the indices of a tensor this large")
    return new_sparse(pattern, values)


def elements_at(source: TensorLike, x: SparseTensor) -> Value:
    """Look up a dense tensor, which broadcasts to `x`, wherever that has a value."""
    value = as_value(source)
    extra = x.ndim - value.ndim
    sizes = zip(value.shape[::-1], shape_of(x)[::-1], strict=False)
    if extra < 0 or not all(own == 1 or may_equal(own, size) for own, size in sizes):
        raise ShapeError(f"the shape {list(value.shape)} does not broadcast to {x.shape}")
    value = expand_dims(value, range(extra))
    # Not a broadcast, whose gradient would be dense.
    indices = zip(coordinates_of(x), value.shape, strict=False)
    found = prim.gather(value, *(index * 0 if size == 1 else index for index, size in indices))
    return broadcast(found, x.values().value.shape)


@checked
def mask_as(x: TensorLike, mask: SparseTensor, name: str | None = None) -> SparseTensor:
    """Keep the elements of a dense tensor that `mask` stores, in its pattern and layout."""
    mask = coalesced(as_sparse("mask_as: mask", mask))
    return with_values(mask, wrap(elements_at(x, mask)))


def _check_same_shape(x: SparseTensor, y: SparseTensor) -> None:
    if not same_shape(shape_of(x), shape_of(y)):
        raise ShapeError("two sparse operands must have the same shape")


def _on_union(
    op: Callable[[Value, Value], Value], x: SparseTensor, y: SparseTensor
) -> SparseTensor:
    """Apply `op` wherever either tensor stores a value."""
    _check_same_shape(x, y)
    count = x.ndim - min(x.dense_dim(), y.dense_dim())
    x = with_sparse_dim(x, count)
    y = with_sparse_dim(y, count)
    pairs = zip(coordinates_of(x), coordinates_of(y), strict=True)
    kept, ranks = distinct([prim.concat(a, b, axis=0) for a, b in pairs], shape_of(x))
    left, right = promote(x.values(), y.values())
    shape = (*kept[0].shape, *shape_of(x)[count:])
    from_x = prim.scatter_add(left, part(ranks, 0, left.shape[0]), shape=shape)
    from_y = prim.scatter_add(right, part(ranks, left.shape[0], right.shape[0]), shape=shape)
    return rearranged(x, kept, op(from_x, from_y), shape_of(x), is_coalesced=True)


def _scaled(op: Callable[[Tensor, Any], Tensor], x: SparseTensor, y: TensorLike) -> SparseTensor:
    """Multiply or divide the stored values by a number, or by a dense tensor's elements."""
    is_number = not isinstance(y, list | tuple) and not getattr(y, "ndim", 0)
    return with_values(x, op(x.values(), y if is_number else wrap(elements_at(y, x))))


@checked
def add(x: SparseTensor, y: SparseTensor, name: str | None = None) -> SparseTensor:
    """Add two sparse tensors of one shape. The result has both patterns, and the layout of `x`."""
    return _on_union(prim.add, as_sparse("add: x", x), as_sparse("add: y", y))


@checked
def subtract(x: SparseTensor, y: SparseTensor, name: str | None = None) -> SparseTensor:
    """Subtract two sparse tensors, as `add` adds them."""
    return _on_union(prim.subtract, as_sparse("subtract: x", x), as_sparse("subtract: y", y))


@checked
def multiply(x: SparseTensor, y: TensorLike, name: str | None = None) -> SparseTensor:
    """Multiply by a number, a dense tensor that broadcasts, or a sparse one of the same shape."""
    x = as_sparse("multiply: x", x)
    if isinstance(y, SparseTensor):
        return _on_union(prim.multiply, x, y)
    return _scaled(ops.multiply, x, y)


@checked
def divide(x: SparseTensor, y: TensorLike, name: str | None = None) -> SparseTensor:
    """Divide the stored elements by a number, or by a dense tensor that broadcasts.

    A sparse divisor gives a result that stores every element, since 0 / 0 is NaN.
    """
    x = as_sparse("divide: x", x)
    if not isinstance(y, SparseTensor):
        return _scaled(ops.divide, coalesced(x), y)
    _check_same_shape(x, y)
    values = reshaped(ops.divide(x.to_dense(), y.to_dense()).value, [element_count(shape_of(x))])
    return rearranged(x, every_position(shape_of(x)), values, shape_of(x), is_coalesced=True)
