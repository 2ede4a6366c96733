"""Affine maps."""

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value

__all__ = ["linear"]


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike = None, name: str | None = None) -> Tensor:
    """x @ weight + bias, where `weight` is [in_features, out_features]."""
    rows, matrix = as_value(x), as_value(weight)
    product = wrap(prim.matmul(rows, matrix)) if rows.ndim == 2 == matrix.ndim else ops.matmul(rows, matrix)
    return product if bias is None else ops.add(product, bias)
