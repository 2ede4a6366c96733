"""Scaled dot-product attention."""

import math

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.dropouts import dropout
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked
from prim.dims import Size, may_equal
from prim.dtypes import bool_, int64
from prim.errors import ShapeError
from prim.layout import astype, broadcast, expand_dims, matrix_transpose, move_axis, reshaped
from prim.value import Value

__all__ = ["scaled_dot_product_attention"]


def attention_weights(
    query: Value, key: Value, mask: TensorLike, is_causal: bool, scale: float | None
) -> Value:
    """Compute weights of [batch, heads, queries, keys] from [batch, heads, length, width]."""
    factor = int(query.shape[-1]) ** -0.5 if scale is None else as_option("scale", scale)
    scores = prim.matmul(query * factor, matrix_transpose(key))
    allowed = None
    if mask is not None:
        mask = as_value(mask)
        # Raises if the mask is larger than the scores, which would otherwise broadcast to it.
        prim.broadcast_to.result_type([mask], {"shape": scores.shape})
        if mask.dtype.kind == "f":
            scores = scores + astype(mask, scores.dtype)
            allowed = prim.not_equal(mask, -math.inf)
        else:
            allowed = astype(mask, bool_)
    if is_causal:
        queries, keys = (prim.iota(size=size, dtype=int64) for size in scores.shape[-2:])
        causal = keys <= expand_dims(queries, 1)
        allowed = causal if allowed is None else allowed & causal
    if allowed is None:
        return prim.softmax(scores, axis=-1)
    # A query that sees no key gets zeros. Its scores become 0, since a softmax of all -inf is NaN.
    allowed_by_key = broadcast(allowed, (*allowed.shape[:-1], scores.shape[-1]))
    sees_any = prim.reduce_max(allowed_by_key, -1, keepdims=True)
    masked_score = prim.select(sees_any, -math.inf, prim.size_value(size=0, dtype=scores.dtype))
    weights = prim.softmax(prim.select(allowed, scores, masked_score), axis=-1)
    return prim.select(sees_any, weights, 0)


def _shared_heads(x: Value, heads: Size, may_share: bool) -> Value:
    """Repeat each head of [..., heads, length, width], so that there are `heads` of them."""
    *batch, own, length, width = x.shape
    if may_equal(own, heads) or (may_share and 1 in (own, heads)):
        return x
    if not may_share or heads % own:
        raise ShapeError(
            f"the query has {heads} heads, so the key and the value cannot have {own}. "
            "With enable_gqa they may have a divisor of that number"
        )
    repeated = broadcast(expand_dims(x, -3), (*batch, own, heads // own, length, width))
    return reshaped(repeated, (*batch, heads, length, width))


@checked
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """Compute `softmax(query @ key.T * scale + mask) @ value` for each head.

    The operands are [batch, length, heads, width], or the same without the batch. A query that may
    see no key gets zeros.

    Args:
        attn_mask: Broadcasts to [batch, heads, queries, keys]. A floating mask is added to the
            scores; any other is true where attention is allowed.
        dropout_p: The probability of dropping each attention weight, if `training`.
        is_causal: Whether query `i` sees only the keys up to `i`. It combines with `attn_mask`.
        backend: Has no effect, as there is one implementation.
        scale: The factor on the scores, by default `1 / sqrt(width)`.
        enable_gqa: Whether `key` and `value` may have fewer heads than `query`. Each then serves a
            run of consecutive query heads.
    """
    operands = [as_floating(operand) for operand in (query, key, value)]
    if any(operand.ndim not in (3, 4) for operand in operands):
        shapes = ", ".join(str(list(operand.shape)) for operand in operands)
        raise ShapeError(
            f"scaled_dot_product_attention takes [batch, length, heads, width], but got {shapes}."
        )
    queries, keys, values = (move_axis(operand, -2, -3) for operand in operands)
    keys, values = (_shared_heads(each, queries.shape[-3], enable_gqa) for each in (keys, values))
    weights = attention_weights(queries, keys, attn_mask, is_causal, scale)
    weights = dropout(weights, dropout_p, training=training).value
    return wrap(move_axis(prim.matmul(weights, values), -3, -2))
