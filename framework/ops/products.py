"""Products of vectors and matrices."""

from typing import Any

import prim
from framework.core.cuda_driver import DEVICES
from framework.core.tensor import Tensor, place_of_tensors, wrap
from framework.ops.arguments import TensorLike, as_factors, as_value
from framework.ops.checking import check_name, checked
from framework.ops.shaping import broadcast_tensors, flatten
from framework.ops.sizes import as_axes, as_shape, is_sequence
from prim.dims import may_equal
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError, user_line
from prim.layout import broadcast, drop_axes, expand_dims, matrix_transpose, reshaped
from prim.shapes import element_count, normalise_axis, same_shape, type_of, with_size

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "cross",
    "dot",
    "ger",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
    "vander",
]


def matmul(
    x: TensorLike,
    y: TensorLike,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiply the matrices in the last two axes of `x` and `y`. The other axes broadcast.

    A vector counts as a row on the left and as a column on the right, and the result lacks that
    axis. `transpose_x` and `transpose_y` swap an operand's last two axes first.
    """
    if name is not None:
        check_name(name)
    if DEVICES:
        place_of_tensors("matmul", (x, y))
    a, b = as_factors(x, y)
    if a.dtype.kind == "b":
        raise DTypeError(
            f"matmul({type_of(a)}, {type_of(b)}): needs numeric operands (at {user_line()})"
        )
    if transpose_x and a.ndim > 1:
        a = matrix_transpose(a)
    if transpose_y and b.ndim > 1:
        b = matrix_transpose(b)
    added_axes = []
    if a.ndim == 1:
        a = expand_dims(a, 0)
        added_axes.append(-2)
    if b.ndim == 1:
        b = expand_dims(b, 1)
        added_axes.append(-1)
    product = prim.matmul_rows(a, b) if a.ndim > 2 and b.ndim == 2 else prim.matmul(a, b)
    if added_axes:
        product = drop_axes(product, added_axes)
    return wrap(product)


@checked
def mm(input: TensorLike, mat2: TensorLike, name: str | None = None) -> Tensor:
    """Multiply two matrices, as `matmul` does."""
    return matmul(input, mat2)


@checked
def bmm(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Multiply two batches of matrices. Both operands must have 3 dimensions."""
    if not as_value(x).ndim == as_value(y).ndim == 3:
        raise ShapeError("both operands must have 3 dimensions")
    return matmul(x, y)


@checked
def mv(x: TensorLike, vec: TensorLike, name: str | None = None) -> Tensor:
    """Multiply a matrix by a vector."""
    if (as_value(x).ndim, as_value(vec).ndim) != (2, 1):
        raise ShapeError("the operands must be a matrix and a vector")
    return matmul(x, vec)


@checked
def addmm(
    input: TensorLike,
    x: TensorLike,
    y: TensorLike,
    beta: float = 1.0,
    alpha: float = 1.0,
    name: str | None = None,
) -> Tensor:
    """Compute `beta * input + alpha * (x @ y)`."""
    return wrap(as_value(input)) * beta + matmul(x, y) * alpha


@checked
def baddbmm(
    input: TensorLike,
    x: TensorLike,
    y: TensorLike,
    beta: float = 1.0,
    alpha: float = 1.0,
    name: str | None = None,
) -> Tensor:
    """Compute `beta * input + alpha * bmm(x, y)`."""
    return wrap(as_value(input)) * beta + bmm(x, y) * alpha


@checked
def dot(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the inner product of two vectors, or of two matrices row by row."""
    a, b = as_factors(x, y)
    if a.ndim not in (1, 2) or not same_shape(a.shape, b.shape):
        raise ShapeError(
            "the operands must be two vectors, or two matrices, of one shape; see also matmul"
        )
    product = wrap(a) * reshaped(b, a.shape)
    return product.sum(-1, product.dtype)


@checked
def outer(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the outer product of `x` and `y`, each flattened to a vector."""
    return flatten(x)[:, None] * flatten(y)


@checked
def inner(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Contract the last axis of `x` with the last axis of `y`. A 0-d operand just multiplies."""
    a = as_value(x)
    b = as_value(y)
    return tensordot(a, b, [[-1], [-1]]) if a.ndim and b.ndim else wrap(a) * b


@checked
def tensordot(x: TensorLike, y: TensorLike, axes: Any = 2, name: str | None = None) -> Tensor:
    """Contract some axes of `x` with axes of `y`. The result has the other axes of both.

    `axes` is a number `n`, for the last `n` axes of `x` and the first `n` of `y`; or one list of
    axes for both operands; or a list for each, of which the shorter goes on as the longer does.
    An axis of size 1 broadcasts.
    """
    a = as_value(x)
    b = as_value(y)
    if not is_sequence(axes):
        axes = [range(-int(axes), 0), range(int(axes))]
    elif not any(map(is_sequence, axes)):
        axes = [axes]
    a_axes = as_axes(axes[0])
    b_axes = as_axes(axes[-1])
    a_summed = [normalise_axis(k, a.ndim) for k in a_axes + b_axes[len(a_axes) :]]
    b_summed = [normalise_axis(k, b.ndim) for k in b_axes + a_axes[len(b_axes) :]]
    for i, j in zip(a_summed, b_summed, strict=True):
        if a.shape[i] == 1:
            a = broadcast(a, with_size(a.shape, i, b.shape[j]))
        elif b.shape[j] == 1:
            b = broadcast(b, with_size(b.shape, j, a.shape[i]))
    summed_sizes = [a.shape[k] for k in a_summed]
    b_sizes = [b.shape[k] for k in b_summed]
    if not all(map(may_equal, summed_sizes, b_sizes)):
        raise ShapeError(
            f"axes {a_summed} of the first operand do not match axes {b_summed} of the second"
        )
    a_free = [k for k in range(a.ndim) if k not in a_summed]
    b_free = [k for k in range(b.ndim) if k not in b_summed]
    row_sizes = [a.shape[k] for k in a_free]
    column_sizes = [b.shape[k] for k in b_free]
    depth = element_count(summed_sizes)
    a = prim.transpose(a, perm=(*a_free, *a_summed))
    a = reshaped(a, (element_count(row_sizes), depth))
    b = prim.transpose(b, perm=(*b_summed, *b_free))
    b = reshaped(b, (depth, element_count(column_sizes)))
    return wrap(reshaped(matmul(a, b).value, (*row_sizes, *column_sizes)))


@checked
def kron(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the Kronecker product: a copy of `y` for each element of `x`, scaled by it."""
    a = as_value(x)
    b = as_value(y)
    ndim = max(a.ndim, b.ndim)
    a = expand_dims(a, range(ndim - a.ndim))
    b = expand_dims(b, range(ndim - b.ndim))
    # Interleave the axes, so that each pair of them merges into one axis of the result.
    product = wrap(expand_dims(a, range(1, 2 * ndim, 2))) * expand_dims(b, range(0, 2 * ndim, 2))
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    return wrap(reshaped(product.value, shape))


@checked
def cross(x: TensorLike, y: TensorLike, axis: int | None = None, name: str | None = None) -> Tensor:
    """Compute the cross product along `axis`, by default the first axis of size 3."""
    a, b = broadcast_tensors([x, y])
    if axis is None or (axis == 9 and a.ndim <= 9):  # Paddle spells the default as 9.
        axis = next((k for k, size in enumerate(a.shape) if size == 3), -1)
    if a.shape[normalise_axis(axis, a.ndim)] != 3:
        raise ShapeError("the axis must have size 3")
    return (a * b.roll(-1, axis) - a.roll(-1, axis) * b).roll(-1, axis)


@checked
def vander(
    x: TensorLike, n: int | None = None, increasing: bool = False, name: str | None = None
) -> Tensor:
    """Make the Vandermonde matrix, whose `n` columns are the powers of a vector.

    They fall to the power 0, or rise from it if `increasing`. By default the matrix is square.
    """
    value = as_value(x)
    if value.ndim != 1:
        raise ShapeError("x must be a vector")
    (count,) = as_shape(value.shape[0] if n is None else n)
    factors = prim.where(prim.iota(size=count, dtype=int64) > 0, expand_dims(value, 1), 1)
    powers = wrap(prim.cumprod(factors, axis=1))
    return powers if increasing else powers.flip(1)


ger = outer
