"""Affine maps."""

import prim
from framework import ops
from framework.core.cuda_driver import DEVICES
from framework.core.deferred_whole import DeferredWhole
from framework.core.lazy import DEFERRER
from framework.core.tensor import Tensor, place_of_tensors, wrap
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from prim.value import Value

__all__ = ["bilinear", "linear"]


def linear(
    x: TensorLike, weight: TensorLike, bias: TensorLike = None, name: str | None = None
) -> Tensor:
    """Compute `x @ weight + bias`, where `weight` is [in_features, out_features]."""
    if DEVICES:
        place_of_tensors("linear", (x, weight, bias))
    rows = as_value(x)
    matrix = as_value(weight)
    if len(rows.shape) != 2 or len(matrix.shape) != 2:
        product = ops.matmul(rows, matrix)
        return product if bias is None else ops.add(product, bias)
    shift = bias.value if DEFERRER.get() and isinstance(bias, Tensor) else None
    if shift is not None and shift.dtype is matrix.dtype:
        return wrap(_linear(rows, matrix, shift))
    product = wrap(prim.matmul(rows, matrix))
    return product if bias is None else ops.add(product, bias)


@DeferredWhole
def _linear(rows: Value, matrix: Value, bias: Value) -> Value:
    return prim.add(prim.matmul(rows, matrix), bias)


@checked
def bilinear(
    x1: TensorLike,
    x2: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """Compute `out[n, o] = x1[n] @ weight[o] @ x2[n] + bias[o]`.

    `weight` is [out_features, in1_features, in2_features].
    """
    product = ops.transpose(ops.sum(ops.matmul(x1, weight) * x2, -1), [1, 0])
    return product if bias is None else ops.add(product, bias)
