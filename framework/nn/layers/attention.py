"""Multi-head attention."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn import functional as F
from framework.nn.functional.attention import attention_weights
from framework.nn.layer import Layer
from framework.nn.layers.dense import Linear
from prim.errors import ShapeError
from prim.layout import move_axis, reshaped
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
        self.num_heads = num_heads
        self.dropout = dropout
        self.need_weights = need_weights
        self.q_proj = Linear(embed_dim, embed_dim, weight_attr, bias_attr)
        self.k_proj = Linear(kdim or embed_dim, embed_dim, weight_attr, bias_attr)
        self.v_proj = Linear(vdim or embed_dim, embed_dim, weight_attr, bias_attr)
        self.out_proj = Linear(embed_dim, embed_dim, weight_attr, bias_attr)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Any = None,
    ) -> Any:
        """Attend from `query` to `key` and `value`, each of which defaults to `query`.

        `attn_mask` broadcasts to [batch, heads, queries, keys]. A floating mask is added to the
        scores; any other is true where attention is allowed.
        """
        queries = self._split_heads(self.q_proj(query))
        keys = self._split_heads(self.k_proj(query if key is None else key))
        values = self._split_heads(self.v_proj(query if value is None else value))
        undropped = attention_weights(queries, keys, attn_mask, is_causal=False, scale=None)
        weights = F.dropout(undropped, self.dropout, training=self.training)
        attended = move_axis(prim.matmul(weights.value, values), 1, 2)
        out = self.out_proj(wrap(reshaped(attended, (*attended.shape[:2], self.embed_dim))))
        return (out, weights) if self.need_weights else out

    def _split_heads(self, x: Tensor) -> Value:
        if x.ndim != 3:
            raise ShapeError(
                f"MultiHeadAttention takes [batch, length, features], but got {x.ndim} dimensions."
            )
        value = x.value
        head_dim = self.embed_dim // self.num_heads
        return move_axis(reshaped(value, (*value.shape[:2], self.num_heads, head_dim)), 2, 1)
