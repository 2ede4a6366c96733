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
    """Attention over [batch, length, features], with a projection before and after.

    The mask broadcasts to [batch, heads, queries, keys]. A floating one is added to the scores; any
    other is true where attention is allowed. With `need_weights`, the weights are returned too.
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
        self.embed_dim, self.num_heads, self.dropout, self.need_weights = (
            embed_dim,
            num_heads,
            dropout,
            need_weights,
        )
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(width or embed_dim, embed_dim, weight_attr, bias_attr)
            for width in (None, kdim, vdim, None)
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Any = None,
    ) -> Any:
        """`key` and `value` each default to `query`."""
        queries = self._by_head(self.q_proj(query))
        keys = self._by_head(self.k_proj(query if key is None else key))
        values = self._by_head(self.v_proj(query if value is None else value))
        weights = F.dropout(
            attention_weights(queries, keys, attn_mask, False, None),
            self.dropout,
            training=self.training,
        )
        mixed = move_axis(prim.matmul(weights.value, values), 1, 2)
        out = self.out_proj(wrap(reshaped(mixed, (*mixed.shape[:2], self.embed_dim))))
        return (out, weights) if self.need_weights else out

    def _by_head(self, x: Tensor) -> Value:
        if x.ndim != 3:
            raise ShapeError(
                f"MultiHeadAttention takes [batch, length, features], but got {x.ndim} dimensions."
            )
        return move_axis(
            reshaped(
                x.value, (*x.value.shape[:2], self.num_heads, self.embed_dim // self.num_heads)
            ),
            2,
            1,
        )
