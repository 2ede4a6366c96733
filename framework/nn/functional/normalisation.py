"""Normalisation over features, channels or the batch."""

from collections.abc import Sequence

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_sizes, as_value
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import reshaped
from prim.op import Op

__all__ = ["layer_norm"]


def _over_last_axes(
    op: Op, x: TensorLike, normalized_shape: int | Sequence[int], weight: TensorLike, bias: TensorLike, epsilon: float
) -> Tensor:
    value, shape = as_floating(x), as_sizes(normalized_shape)
    first = value.ndim - len(shape)
    if first < 0 or not all(map(may_equal, value.shape[first:], shape)):
        raise ShapeError(f"{op.name}: the input's shape {list(value.shape)} must end with {list(shape)}.")
    result = op(value, axis=tuple(range(first, value.ndim)), epsilon=float(epsilon))
    if weight is not None:
        result = result * reshaped(as_value(weight), shape)
    return wrap(result if bias is None else result + reshaped(as_value(bias), shape))


def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """`x` with mean 0 and variance 1 over its last axes, then scaled and shifted."""
    return _over_last_axes(prim.layer_norm, x, normalized_shape, weight, bias, epsilon)
