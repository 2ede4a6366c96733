"""Matrix products with a sparse operand or result."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, promote
from framework.ops.checking import checked
from framework.ops.index_arrays import size_from
from framework.sparse.coordinates import ravel, sort_order
from framework.sparse.shaping import transpose
from framework.sparse.tensor import (
    SparseTensor,
    as_sparse,
    coalesced,
    coordinates_of,
    shape_of,
    summed,
    with_sparse_dim,
    with_values,
)
from prim.composites.sparse import sparse_matmul
from prim.dims import may_equal
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import broadcast, drop_axes, expand_dims, matrix_transpose, move_axis, reshaped
from prim.shapes import Shape, broadcast_shapes, element_count, same_shape
from prim.value import Value


def _check_inner_sizes(left: Shape, right: Shape) -> None:
    if len(left) < 2 or len(right) < 2:
        raise ShapeError("both operands need at least 2 dimensions")
    if not may_equal(left[-1], right[-2]):
        raise ShapeError(
            f"the first operand has {left[-1]} columns but the second has {right[-2]} rows"
        )


def _sparse_times_dense(x: SparseTensor, y: Value) -> Value:
    if y.ndim == 1:
        return drop_axes(_sparse_times_dense(x, expand_dims(y, 1)), -1)
    _check_inner_sizes(shape_of(x), y.shape)
    x = with_sparse_dim(x, x.ndim)
    *matrices, rows, cols = coordinates_of(x)
    *batch, height, inner = shape_of(x)
    values, y = promote(x.values(), y)
    if not same_shape(shape_of(x)[:-2], y.shape[:-2]) and batch and y.ndim > 2:
        if not same_shape(broadcast_shapes(shape_of(x)[:-2], y.shape[:-2]), shape_of(x)[:-2]):
            raise ShapeError(
                f"the dense operand's batch must broadcast to the sparse one's {batch}"
            )
        y = broadcast(y, (*batch, *y.shape[-2:]))
    if batch and y.ndim > 2:
        # The batch is one block-diagonal matrix.
        cols = ravel([*matrices, cols], (*batch, inner))
        y = reshaped(y, (element_count(y.shape[:-1]), y.shape[-1]))
    rows = ravel([*matrices, rows], (*batch, height))
    # The matrices of a dense batch that is left stand side by side.
    columns = move_axis(y, -2, 0)
    flat = reshaped(columns, (columns.shape[0], element_count(columns.shape[1:])))
    product = sparse_matmul(values, rows, cols, flat, size=element_count((*batch, height)))
    return move_axis(reshaped(product, (*batch, height, *columns.shape[1:])), len(batch), -2)


def _dense_times_sparse(x: Value, y: SparseTensor) -> Value:
    if x.ndim == 1:
        return drop_axes(_dense_times_sparse(expand_dims(x, 0), y), -2)
    _check_inner_sizes(x.shape, shape_of(y))
    # COO is transposed with no sorting.
    swapped = transpose(y.to_sparse_coo(), [*range(y.ndim - 2), -1, -2])
    return matrix_transpose(_sparse_times_dense(swapped, matrix_transpose(x)))


def _sparse_times_sparse(x: SparseTensor, y: SparseTensor) -> SparseTensor:
    _check_inner_sizes(shape_of(x), shape_of(y))
    if not same_shape(shape_of(x)[:-2], shape_of(y)[:-2]):
        raise ShapeError("two sparse operands must have the same batch sizes")
    x = with_sparse_dim(x, x.ndim)
    y = with_sparse_dim(y, y.ndim)
    *matrices, rows, inner = coordinates_of(x)
    *y_rows, cols = coordinates_of(y)
    # Each value of x meets a run of the values of y, once those are in the order of their rows.
    wanted = ravel([*matrices, inner], shape_of(y))
    order = sort_order(offered := ravel(y_rows, shape_of(y)))
    starts, stops = (
        prim.searchsorted(prim.gather(offered, order), wanted, right=right)
        for right in (False, True)
    )
    ends = prim.cumsum(stops - starts, axis=0)
    pairs = prim.iota(size=size_from(prim.reduce_sum(stops - starts, 0)), dtype=int64)
    from_x = prim.searchsorted(ends, pairs, right=True)
    from_y = prim.gather(order, pairs + prim.gather(stops - ends, from_x))
    x_values, y_values = promote(x.values(), y.values())
    terms = prim.multiply(prim.gather(x_values, from_x), prim.gather(y_values, from_y))
    coordinates = [prim.gather(index, from_x) for index in (*matrices, rows)]
    shape = (*shape_of(x)[:-1], shape_of(y)[-1])
    return summed(x, [*coordinates, prim.gather(cols, from_y)], terms, shape)


@checked
def matmul(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Multiply the matrices in the last two axes, where one operand or both are sparse.

    With a dense operand, which may be a vector, the result is dense. Either operand may then lack
    the other's batch axes. Two sparse operands give a sparse result, in the layout of `x`.
    """
    if not isinstance(y, SparseTensor):
        return wrap(_sparse_times_dense(as_sparse("matmul: x or y", x), as_value(y)))
    if isinstance(x, SparseTensor):
        return _sparse_times_sparse(x, y)
    return wrap(_dense_times_sparse(as_value(x), y))


@checked
def mv(x: SparseTensor, vec: TensorLike, name: str | None = None) -> Tensor:
    """Multiply a sparse matrix by a dense vector."""
    vector = as_value(vec)
    if as_sparse("mv: x", x).ndim != 2 or vector.ndim != 1:
        raise ShapeError("the operands must be a matrix and a vector")
    return wrap(_sparse_times_dense(x, vector))


@checked
def addmm(
    input: TensorLike,
    x: SparseTensor,
    y: TensorLike,
    beta: Any = 1.0,
    alpha: Any = 1.0,
    name: str | None = None,
) -> Tensor:
    """Compute `beta * input + alpha * matmul(x, y)`. `input` is sparse if the product is."""
    product = matmul(x, y)
    addend = input if isinstance(input, Tensor) else wrap(as_value(input))
    return addend * beta + product * alpha


@checked
def masked_matmul(
    x: TensorLike, y: TensorLike, mask: SparseTensor, name: str | None = None
) -> SparseTensor:
    """Compute only those elements of the dense product `x @ y` that `mask` stores.

    The result has the pattern and the layout of `mask`, whose values are not read.
    """
    mask = coalesced(with_sparse_dim(as_sparse("masked_matmul: mask", mask), mask.ndim))
    left, right = promote(as_value(x), as_value(y))
    _check_inner_sizes(left.shape, right.shape)
    shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    if not same_shape(shape, shape_of(mask)):
        raise ShapeError(f"the product has shape {list(shape)}, but the mask has {mask.shape}")
    *matrices, rows, cols = coordinates_of(mask)

    def rows_of(matrix: Value, index: Value) -> Value:
        return prim.gather(broadcast(matrix, (*shape[:-2], *matrix.shape[-2:])), *matrices, index)

    terms = prim.multiply(rows_of(left, rows), rows_of(matrix_transpose(right), cols))
    return with_values(mask, wrap(prim.reduce_sum(terms, 1)))
