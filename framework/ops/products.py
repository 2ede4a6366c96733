"""Matrix products."""

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value
from prim.layout import drop_axes, expand_dims, matrix_transpose

__all__ = ["matmul"]


def matmul(
    x: TensorLike, y: TensorLike, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Tensor:
    """Matrix product over the last two axes; the others broadcast, and a vector loses its axis."""
    a, b = as_value(x), as_value(y)
    a = matrix_transpose(a) if transpose_x and a.ndim > 1 else a
    b = matrix_transpose(b) if transpose_y and b.ndim > 1 else b
    left, right = expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b
    product = prim.matmul_rows(left, right) if left.ndim > 2 == right.ndim else prim.matmul(left, right)
    if a.ndim == 1 or b.ndim == 1:
        product = drop_axes(product, [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1])
    return wrap(product)
