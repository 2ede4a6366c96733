"""Scaled dot-product attention."""

import math

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.dropouts import dropout
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked
from prim.dtypes import bool_, int64
from prim.errors import ShapeError
from prim.layout import astype, broadcast, expand_dims, matrix_transpose, move_axis
from prim.value import Value

__all__ = ["scaled_dot_product_attention"]


def attention_weights(
    query: Value, key: Value, mask: TensorLike, is_causal: bool, scale: float | None
) -> Value:
    """Weights of [batch, heads, queries, keys], from operands of [batch, heads, length, width]."""
    factor = int(query.shape[-1]) ** -0.5 if scale is None else as_option("scale", scale)
    scores = prim.matmul(query * factor, matrix_transpose(key))
    allowed = None
    if mask is not None:
        # Shaped now, so that a mask larger than the scores is refused rather than broadcast into them.
        mask = as_value(mask)
        prim.broadcast_to.result_type([mask], {"shape": scores.shape})
        if mask.dtype.kind == "f":
            scores, allowed = scores + astype(mask, scores.dtype), prim.not_equal(mask, -math.inf)
        else:
            allowed = astype(mask, bool_)
    if is_causal:
        queries, keys = (prim.iota(size=size, dtype=int64) for size in scores.shape[-2:])
        earlier = keys <= expand_dims(queries, 1)
        allowed = earlier if allowed is None else allowed & earlier
    if allowed is None:
        return prim.softmax(scores, axis=-1)
    # A query with no key to see gets zeros, which must not pass through a softmax of nothing but -inf.
    sees_any = prim.reduce_max(
        broadcast(allowed, (*allowed.shape[:-1], scores.shape[-1])), -1, keepdims=True
    )
    hidden = prim.select(sees_any, -math.inf, prim.size_value(size=0, dtype=scores.dtype))
    return prim.select(sees_any, prim.softmax(prim.select(allowed, scores, hidden), axis=-1), 0)


@checked
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: float | None = None,
    name: str | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value, on operands of [batch, length, heads, width].

    The mask broadcasts to [batch, heads, queries, keys]. A floating one is added; any other is true
    where attention is allowed. A query that may see no key gets zeros.
    """
    operands = [as_floating(operand) for operand in (query, key, value)]
    if any(operand.ndim not in (3, 4) for operand in operands):
        shapes = ", ".join(str(list(operand.shape)) for operand in operands)
        raise ShapeError(
            f"scaled_dot_product_attention takes [batch, length, heads, width], but got {shapes}."
        )
    queries, keys, values = (move_axis(operand, -2, -3) for operand in operands)
    weights = dropout(
        attention_weights(queries, keys, attn_mask, is_causal, scale), dropout_p, training=training
    )
    return wrap(move_axis(prim.matmul(weights.value, values), -3, -2))
