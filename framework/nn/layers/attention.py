"""Multi-head attention."""

from typing import Any, NamedTuple

import prim
from framework import ops
from framework.core.placement import moved, place_of
from framework.core.tensor import Tensor, wrap
from framework.nn import functional as F
from framework.nn.functional.attention import attention_weights
from framework.nn.layer import Layer
from framework.nn.layers.dense import Linear
from prim.errors import ShapeError
from prim.layout import full, move_axis, reshaped
from prim.value import Value

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(Layer):
    """Apply attention to [batch, length, features], with a projection before and after.

    Args:
        embed_dim: The features of a query and of the result. `num_heads` must divide it.
        dropout: The probability of dropping each attention weight in training.
        kdim: The features of a key, by default `embed_dim`.
        vdim: The features of a value, by default `embed_dim`.
        need_weights: Whether a call also returns the attention weights.
    """

    class Cache(NamedTuple):
        """The keys and values so far, as [batch, heads, length, width]. Each call extends it."""

        k: Tensor
        v: Tensor

    class StaticCache(NamedTuple):
        """Keys and values that every call uses in place of its own."""

        k: Tensor
        v: Tensor

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        kdim: int | None = None,
        vdim: int | None = None,
        need_weights: bool = False,
        weight_attr: Any = None,
        bias_attr: Any = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiHeadAttention: embed_dim {embed_dim} does not divide into {num_heads} heads."
            )
        self.embed_dim = embed_dim
        self.kdim = kdim or embed_dim
        self.vdim = vdim or embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.need_weights = need_weights
        self.q_proj = Linear(embed_dim, embed_dim, weight_attr, bias_attr)
        self.k_proj = Linear(self.kdim, embed_dim, weight_attr, bias_attr)
        self.v_proj = Linear(self.vdim, embed_dim, weight_attr, bias_attr)
        self.out_proj = Linear(embed_dim, embed_dim, weight_attr, bias_attr)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Any = None,
        cache: Cache | StaticCache | None = None,
    ) -> Any:
        """Attend from `query` to `key` and `value`, each of which defaults to `query`.

        `attn_mask` broadcasts to [batch, heads, queries, keys]. A floating mask is added to the
        scores; any other is true where attention is allowed. Given a `cache` from `gen_cache`, the
        last result is the one for the next call.
        """
        if not isinstance(cache, self.Cache | self.StaticCache | None):
            raise TypeError(
                f"MultiHeadAttention takes a cache from gen_cache, not a {type(cache).__name__}."
            )
        queries = self._split_heads(self.q_proj(query))
        if isinstance(cache, self.StaticCache):
            keys, values = cache
        else:
            keys, values = self.compute_kv(
                query if key is None else key, query if value is None else value
            )
        if isinstance(cache, self.Cache):
            keys = ops.concat([cache.k, keys], 2)
            values = ops.concat([cache.v, values], 2)
            cache = self.Cache(keys, values)
        undropped = attention_weights(queries, keys.value, attn_mask, is_causal=False, scale=None)
        weights = F.dropout(undropped, self.dropout, training=self.training)
        attended = move_axis(prim.matmul(weights.value, values.value), 1, 2)
        out = self.out_proj(wrap(reshaped(attended, (*attended.shape[:2], self.embed_dim))))
        if cache is None:
            return (out, weights) if self.need_weights else out
        return (out, weights, cache) if self.need_weights else (out, cache)

    def compute_kv(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Project keys and values, and split each into [batch, heads, length, width]."""
        keys = self._split_heads(self.k_proj(key))
        values = self._split_heads(self.v_proj(value))
        return wrap(keys), wrap(values)

    def gen_cache(self, key: Tensor, value: Tensor | None = None, type: Any = Cache) -> Any:
        """Make a cache, for decoding one position at a time.

        A `StaticCache` holds the projections of `key` and `value`. A `Cache` starts empty, for a
        batch like `key`; or, given `value`, from the two as keys and values already projected.
        """
        if type is self.StaticCache:
            return self.StaticCache(*self.compute_kv(key, key if value is None else value))
        if value is not None:
            return self.Cache(key, value)
        like = key.value
        shape = (like.shape[0], self.num_heads, 0, self.head_dim)
        empty = moved(full(shape, 0, like.dtype), place_of(like))
        return self.Cache(wrap(empty), wrap(empty))

    def _split_heads(self, x: Tensor) -> Value:
        if x.ndim != 3:
            raise ShapeError(
                f"MultiHeadAttention takes [batch, length, features], but got {x.ndim} dimensions."
            )
        value = x.value
        return move_axis(reshaped(value, (*value.shape[:2], self.num_heads, self.head_dim)), 2, 1)
