"""Products of vectors and matrices."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_axes, as_value, is_listed
from framework.ops.checking import checked
from framework.ops.shaping import broadcast_tensors, flatten
from prim.dims import may_equal
from prim.errors import DTypeError, ShapeError, user_line
from prim.layout import drop_axes, expand_dims, matrix_transpose, reshaped
from prim.shapes import element_count, normalise_axis, type_of

__all__ = [
    "addmm",
    "bmm",
    "cross",
    "dot",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
]


def matmul(
    x: TensorLike,
    y: TensorLike,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: str | None = None,
) -> Tensor:
    """Matrix product over the last two axes; the others broadcast, and a vector loses its axis."""
    a, b = as_value(x), as_value(y)
    if a.dtype.kind == "b":
        raise DTypeError(
            f"matmul({type_of(a)}, {type_of(b)}): needs numeric operands (at {user_line()})"
        )
    a = matrix_transpose(a) if transpose_x and a.ndim > 1 else a
    b = matrix_transpose(b) if transpose_y and b.ndim > 1 else b
    left, right = expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b
    product = (
        prim.matmul_rows(left, right) if left.ndim > 2 == right.ndim else prim.matmul(left, right)
    )
    if a.ndim == 1 or b.ndim == 1:
        product = drop_axes(
            product, [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
        )
    return wrap(product)


@checked
def mm(input: TensorLike, mat2: TensorLike, name: str | None = None) -> Tensor:
    """`matmul`."""
    return matmul(input, mat2)


@checked
def bmm(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`matmul` of two batches of matrices."""
    if not as_value(x).ndim == as_value(y).ndim == 3:
        raise ShapeError("both operands must have 3 dimensions")
    return matmul(x, y)


@checked
def mv(x: TensorLike, vec: TensorLike, name: str | None = None) -> Tensor:
    """A matrix times a vector."""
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
    """beta * input + alpha * (x @ y)."""
    return wrap(as_value(input)) * beta + matmul(x, y) * alpha


@checked
def dot(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The inner product of two vectors, or of two matrices row by row."""
    a, b = as_value(x), as_value(y)
    if a.ndim != b.ndim or a.ndim not in (1, 2) or not all(map(may_equal, a.shape, b.shape)):
        raise ShapeError(
            "the operands must be two vectors, or two matrices, of one shape; see also matmul"
        )
    product = wrap(a) * reshaped(b, a.shape)
    return product.sum(-1, product.dtype)


@checked
def outer(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The matrix of every element of `x` times every element of `y`."""
    return flatten(x)[:, None] * flatten(y)


@checked
def inner(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The sum of products over the last axis of both."""
    a, b = as_value(x), as_value(y)
    return tensordot(a, b, [[-1], [-1]]) if a.ndim and b.ndim else wrap(a) * b


@checked
def tensordot(x: TensorLike, y: TensorLike, axes: Any = 2, name: str | None = None) -> Tensor:
    """The sum of products over some axes: the last so many of `x` and first of `y`, one list for both, or two lists."""
    a, b = as_value(x), as_value(y)
    if not is_listed(axes):
        axes = [range(-int(axes), 0), range(int(axes))]
    elif not any(map(is_listed, axes)):
        axes = [axes]
    left, right = (
        [normalise_axis(k, v.ndim) for k in as_axes(ks)] for v, ks in ((a, axes[0]), (b, axes[-1]))
    )
    if len(left) != len(right) or not all(
        may_equal(a.shape[i], b.shape[j]) for i, j in zip(left, right, strict=True)
    ):
        raise ShapeError(
            f"axes {left} of the first operand do not match axes {right} of the second"
        )
    rows, columns = (
        [k for k in range(a.ndim) if k not in left],
        [k for k in range(b.ndim) if k not in right],
    )
    height, depth, width = (
        [a.shape[k] for k in rows],
        [a.shape[k] for k in left],
        [b.shape[k] for k in columns],
    )
    a = reshaped(
        prim.transpose(a, perm=(*rows, *left)), (element_count(height), element_count(depth))
    )
    b = reshaped(
        prim.transpose(b, perm=(*right, *columns)), (element_count(depth), element_count(width))
    )
    return wrap(reshaped(matmul(a, b).value, (*height, *width)))


@checked
def kron(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """The Kronecker product: a copy of `y` for each element of `x`, scaled by it."""
    a, b = as_value(x), as_value(y)
    ndim = max(a.ndim, b.ndim)
    a, b = expand_dims(a, range(ndim - a.ndim)), expand_dims(b, range(ndim - b.ndim))
    product = wrap(expand_dims(a, range(1, 2 * ndim, 2))) * expand_dims(b, range(0, 2 * ndim, 2))
    return wrap(reshaped(product.value, [m * n for m, n in zip(a.shape, b.shape, strict=True)]))


@checked
def cross(x: TensorLike, y: TensorLike, axis: int | None = None, name: str | None = None) -> Tensor:
    """The cross product along an axis of size 3, by default the first such."""
    a, b = broadcast_tensors([x, y])
    axis = next((k for k, size in enumerate(a.shape) if size == 3), -1) if axis is None else axis
    if a.shape[normalise_axis(axis, a.ndim)] != 3:
        raise ShapeError("the axis must have size 3")
    return (a * b.roll(-1, axis) - a.roll(-1, axis) * b).roll(-1, axis)
