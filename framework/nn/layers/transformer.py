"""The Transformer of "Attention Is All You Need", and its parts."""

import math
from collections.abc import Sequence
from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.containers import LayerList
from framework.nn.layer import Layer
from framework.nn.layers.attention import MultiHeadAttention
from framework.nn.layers.dense import Linear
from framework.nn.layers.dropouts import Dropout
from framework.nn.layers.normalisation import LayerNorm

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]


class _Block(Layer):
    """Attentions and then a feed-forward network, each on a residual branch with a norm."""

    _attention_names: tuple[str, ...]
    self_attn: MultiHeadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Any = None,
        bias_attr: Any = None,
        layer_norm_eps: float = 1e-5,
    ) -> None:
        # A stack makes its further layers from these.
        config = {key: item for key, item in locals().items() if key not in ("self", "__class__")}
        super().__init__()
        caller = type(self).__name__
        if dim_feedforward < 1:
            raise ValueError(f"{caller}: dim_feedforward must be positive, not {dim_feedforward}.")
        if activation not in F.__all__:
            raise ValueError(
                f"{caller}: activation must name a function of nn.functional, such as 'gelu', "
                f"but is {activation!r}."
            )
        self._config = config
        self.normalize_before = normalize_before
        self.activation = getattr(F, activation)
        branches = len(self._attention_names) + 1
        weight_attrs = _for_each_branch("weight_attr", weight_attr, branches)
        bias_attrs = _for_each_branch("bias_attr", bias_attr, branches)
        for name, weight, bias in zip(
            self._attention_names, weight_attrs, bias_attrs, strict=False
        ):
            rate = dropout if attn_dropout is None else attn_dropout
            attention = MultiHeadAttention(d_model, nhead, rate, weight_attr=weight, bias_attr=bias)
            self.add_sublayer(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, weight_attrs[-1], bias_attrs[-1])
        self.dropout = Dropout(dropout if act_dropout is None else act_dropout)
        self.linear2 = Linear(dim_feedforward, d_model, weight_attrs[-1], bias_attrs[-1])
        for k in range(branches):
            self.add_sublayer(f"norm{k + 1}", LayerNorm(d_model, layer_norm_eps))
        for k in range(branches):
            self.add_sublayer(f"dropout{k + 1}", Dropout(dropout))

    def _attend(
        self,
        attention: Layer,
        norm: Layer,
        dropout: Layer,
        x: Tensor,
        memory: Tensor | None,
        mask: Any,
        cache: Any,
    ) -> tuple[Tensor, Any]:
        query = norm(x) if self.normalize_before else x
        source = query if memory is None else memory
        if cache is None:
            attended = attention(query, source, source, mask)
        else:
            attended, cache = attention(query, source, source, mask, cache)
        return self._add_branch(x, dropout(attended), norm), cache

    def _feed_forward(self, norm: Layer, dropout: Layer, x: Tensor) -> Tensor:
        hidden = self.activation(self.linear1(norm(x) if self.normalize_before else x))
        return self._add_branch(x, dropout(self.linear2(self.dropout(hidden))), norm)

    def _add_branch(self, x: Tensor, branch: Tensor, norm: Layer) -> Tensor:
        return x + branch if self.normalize_before else norm(x + branch)


def _for_each_branch(name: str, attr: Any, count: int) -> Sequence[Any]:
    if not isinstance(attr, list | tuple):
        return [attr] * count
    if len(attr) != count:
        raise ValueError(
            f"A list as {name} needs {count} entries, one for each attention and one for the "
            f"feed-forward network, but has {len(attr)}."
        )
    return attr


class TransformerEncoderLayer(_Block):
    """Apply self-attention and a feed-forward network to [batch, length, d_model].

    Args:
        dropout: The probability of dropping an element of each residual branch.
        activation: The name of the function in `nn.functional` that the network uses.
        attn_dropout: That of dropping an attention weight, by default `dropout`.
        act_dropout: That of dropping an activation in the network, by default `dropout`.
        normalize_before: Whether each norm is at the start of its branch, or after the sum.
        weight_attr: One attr, or a list: the attention's and the network's. So is `bias_attr`.
    """

    _attention_names = ("self_attn",)

    def forward(self, src: Tensor, src_mask: Any = None, cache: Any = None) -> Any:
        """Encode `src`. Given a cache from `gen_cache`, also return the extended one."""
        x, cache = self._attend(
            self.self_attn, self.norm1, self.dropout1, src, None, src_mask, cache
        )
        x = self._feed_forward(self.norm2, self.dropout2, x)
        return x if cache is None else (x, cache)

    def gen_cache(self, src: Tensor) -> Any:
        """Make an empty cache for a batch like `src`."""
        return self.self_attn.gen_cache(src)


class TransformerDecoderLayer(_Block):
    """Apply self-attention, attention to an encoder's memory, and a feed-forward network.

    The arguments are those of `TransformerEncoderLayer`, but a list of attrs has three entries.
    """

    _attention_names = ("self_attn", "cross_attn")
    cross_attn: MultiHeadAttention
    norm3: LayerNorm
    dropout3: Dropout

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        cache: Any = None,
    ) -> Any:
        """Decode `tgt`. Given a cache from `gen_cache`, also return the extended one."""
        if memory is None and cache is None:
            raise TypeError("TransformerDecoderLayer needs a memory, or a cache made from one.")
        past, encoded = (None, None) if cache is None else cache
        x, past = self._attend(self.self_attn, self.norm1, self.dropout1, tgt, None, tgt_mask, past)
        x, encoded = self._attend(
            self.cross_attn, self.norm2, self.dropout2, x, memory, memory_mask, encoded
        )
        x = self._feed_forward(self.norm3, self.dropout3, x)
        return x if cache is None else (x, (past, encoded))

    def gen_cache(self, memory: Tensor) -> tuple[Any, Any]:
        """Make an empty cache for the self-attention, and the keys and values of `memory`."""
        encoded = self.cross_attn.gen_cache(memory, memory, MultiHeadAttention.StaticCache)
        return self.self_attn.gen_cache(memory), encoded


class _Stack(Layer):
    def __init__(self, layer: Any, num_layers: int, norm: Layer | None) -> None:
        super().__init__()
        if num_layers < 0:
            raise ValueError(f"{type(self).__name__}: num_layers cannot be {num_layers}.")
        self.layers = LayerList(
            type(layer)(**layer._config) if k else layer for k in range(num_layers)
        )
        self.num_layers = num_layers
        self.norm = norm

    def _apply_layers(self, x: Tensor, cache: Any, *context: Any, **masks: Any) -> Any:
        if cache is not None and len(cache) != len(self.layers):
            raise ValueError(
                f"{type(self).__name__} has {len(self.layers)} layers, "
                f"but got caches for {len(cache)}."
            )
        caches = []
        for k, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, *context, **masks)
            else:
                x, extended = layer(x, *context, **masks, cache=cache[k])
                caches.append(extended)
        if self.norm is not None:
            x = self.norm(x)
        return x if cache is None else (x, caches)


class TransformerEncoder(_Stack):
    """Apply `encoder_layer`, further layers made with the same arguments, and then `norm`."""

    def __init__(self, encoder_layer: Layer, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(self, src: Tensor, src_mask: Any = None, cache: Any = None) -> Any:
        """Encode `src`. Given a cache from `gen_cache`, also return the extended one."""
        return self._apply_layers(src, cache, src_mask=src_mask)

    def gen_cache(self, src: Tensor) -> list[Any]:
        """List a cache for each layer."""
        return [layer.gen_cache(src) for layer in self.layers]


class TransformerDecoder(_Stack):
    """Apply `decoder_layer`, further layers made with the same arguments, and then `norm`."""

    def __init__(self, decoder_layer: Layer, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        cache: Any = None,
    ) -> Any:
        """Decode `tgt`. Given a cache from `gen_cache`, also return the extended one."""
        return self._apply_layers(tgt, cache, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    def gen_cache(self, memory: Tensor, do_zip: bool = False) -> list[Any]:
        """List a pair of caches for each layer, or with `do_zip` all firsts and all seconds."""
        caches = [layer.gen_cache(memory) for layer in self.layers]
        return list(zip(*caches, strict=True)) if do_zip else caches


class Transformer(Layer):
    """Encode a source sequence and decode a target one, each [batch, length, d_model].

    `custom_encoder` and `custom_decoder` replace the stacks. The other arguments are those of
    `TransformerEncoderLayer`. A list of attrs is for the self-attention, the attention to the
    memory and the network; with two entries, the attentions share the first.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Any = None,
        bias_attr: Any = None,
        custom_encoder: Layer | None = None,
        custom_decoder: Layer | None = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model
        self.nhead = nhead
        rates = (attn_dropout, act_dropout)
        options = (d_model, nhead, dim_feedforward, dropout, activation, *rates, normalize_before)
        weights = _as_three("weight_attr", weight_attr)
        biases = _as_three("bias_attr", bias_attr)
        if custom_encoder is None:
            encoding = TransformerEncoderLayer(*options, weights[::2], biases[::2])
            custom_encoder = TransformerEncoder(encoding, num_encoder_layers, LayerNorm(d_model))
        if custom_decoder is None:
            decoding = TransformerDecoderLayer(*options, weights, biases)
            custom_decoder = TransformerDecoder(decoding, num_decoder_layers, LayerNorm(d_model))
        self.encoder = custom_encoder
        self.decoder = custom_decoder

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
    ) -> Tensor:
        """Return the decoder's output. The masks are those of `MultiHeadAttention`."""
        memory = self.encoder(src, src_mask=src_mask)
        return self.decoder(tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    def generate_square_subsequent_mask(self, length: Any) -> Tensor:
        """Make the mask that hides later positions: `-inf` above the diagonal, and else 0."""
        return ops.triu(ops.full([length, length], -math.inf), 1)


def _as_three(name: str, attr: Any) -> Sequence[Any]:
    if isinstance(attr, list | tuple) and len(attr) in (1, 2):
        return [attr[0], attr[0], attr[-1]]
    return _for_each_branch(name, attr, 3)
