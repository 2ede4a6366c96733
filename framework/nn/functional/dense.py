"""Affine maps."""

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked

__all__ = ["bilinear", "linear"]


def linear(
    x: TensorLike, weight: TensorLike, bias: TensorLike = None, name: str | None = None
) -> Tensor:
    """x @ weight + bias, where `weight` is [in_features, out_features]."""
    rows, matrix = as_value(x), as_value(weight)
    product = (
        wrap(prim.matmul(rows, matrix))
        if rows.ndim == 2 == matrix.ndim
        else ops.matmul(rows, matrix)
    )
    return product if bias is None else ops.add(product, bias)


@checked
def bilinear(
    x1: TensorLike,
    x2: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """out[n, o] = x1[n] @ weight[o] @ x2[n] + bias[o]."""
    product = ops.transpose(ops.sum(ops.matmul(x1, weight) * x2, -1), [1, 0])
    return product if bias is None else ops.add(product, bias)
