import numpy as np
import pytest
from scipy.special import softmax

import framework as fw
from framework import nn


@pytest.fixture(autouse=True)
def float64():
    fw.set_default_dtype("float64")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def randomised(net):
    rng = np.random.default_rng(0)
    net.set_state_dict({key: rng.normal(size=x.shape) / 2 for key, x in net.state_dict().items()})
    return net


def textbook(state, src, tgt, masks, norm_first):
    def linear(path, x):
        return x @ state[f"{path}.weight"] + state[f"{path}.bias"]

    def norm(path, x):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * state[f"{path}.weight"] + state[f"{path}.bias"]

    def attend(path, x, source, mask):
        q, k, v = (
            np.split(linear(f"{path}.{name}_proj", y), 2, -1)
            for name, y in zip("qkv", (x, source, source), strict=True)
        )
        heads = [softmax(q[h] @ k[h].swapaxes(1, 2) / 2**0.5 + mask, -1) @ v[h] for h in range(2)]
        return linear(f"{path}.out_proj", np.concatenate(heads, -1))

    def stack(name, x, attentions):
        for path in (f"{name}.layers.0", f"{name}.layers.1"):
            for k, (attention, memory, mask) in enumerate([*attentions, (None, None, None)], 1):
                y = norm(f"{path}.norm{k}", x) if norm_first else x
                if attention:
                    x = x + attend(f"{path}.{attention}", y, y if memory is None else memory, mask)
                else:
                    x = x + linear(f"{path}.linear2", np.maximum(linear(f"{path}.linear1", y), 0))
                x = x if norm_first else norm(f"{path}.norm{k}", x)
        return norm(f"{name}.norm", x)

    memory = stack("encoder", src, [("self_attn", None, masks[0])])
    return stack("decoder", tgt, [("self_attn", None, masks[1]), ("cross_attn", memory, masks[2])])


@pytest.mark.parametrize("norm_first", [False, True])
def test_values_follow_the_equations(norm_first):
    net = randomised(nn.Transformer(4, 2, 2, 2, 6, normalize_before=norm_first)).eval()
    src, tgt = normal(2, 5, 4), normal(2, 3, 4)
    allowed = normal(3, 5) > -0.5
    masks = [normal(5, 5), np.triu(np.full((3, 3), -np.inf), 1), np.where(allowed, 0, -np.inf)]
    given = [fw.to_tensor(masks[0]), net.generate_square_subsequent_mask(3), fw.to_tensor(allowed)]
    state = {key: x.numpy() for key, x in net.state_dict().items()}
    np.testing.assert_allclose(
        net(fw.to_tensor(src), fw.to_tensor(tgt), *given).numpy(),
        textbook(state, src, tgt, masks, norm_first),
        atol=1e-12,
    )


def test_derivatives_in_every_mode():
    layer = randomised(nn.TransformerDecoderLayer(4, 2, 3, 0.0, "gelu"))

    def decode(tgt, memory):
        return layer(tgt, memory, cache=layer.gen_cache(memory))[0]

    fw.testing.check_vjp(decode, [normal(1, 2, 4), normal(1, 3, 4)], order=2)


def test_decoding_with_caches_equals_a_causal_mask():
    x, memory = fw.to_tensor(normal(2, 3, 4)), fw.to_tensor(normal(2, 5, 4))
    causal = fw.tril(fw.ones([3, 3], "bool"))
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 6, 0.0), 2)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0), 2, nn.LayerNorm(4))
    for net, context in ((decoder, [memory]), (encoder, [])):
        expected = net(x, *context, causal).numpy()
        cache = net.gen_cache(memory)
        for k in range(3):
            y, cache = net(x[:, k : k + 1], *context, cache=cache)
            np.testing.assert_allclose(y.numpy()[:, 0], expected[:, k], atol=1e-12)
    growing, fixed = decoder.gen_cache(memory, do_zip=True)
    assert growing[1].k.shape == [2, 2, 0, 2] and fixed[1].v.shape == [2, 2, 5, 2]


def test_attention_returns_weights_before_the_cache():
    attention = nn.MultiHeadAttention(4, 2, need_weights=True)
    x = fw.to_tensor(normal(2, 3, 4))
    prefix = attention.gen_cache(*attention.compute_kv(x[:, :2], x[:, :2]))
    y, weights, cache = attention(x[:, 2:], cache=prefix)
    assert weights.shape == [2, 2, 1, 3] and cache.k.shape == [2, 2, 3, 2]
    np.testing.assert_allclose(y.numpy(), attention(x)[0].numpy()[:, 2:], atol=1e-12)


def test_each_dropout_has_its_own_rate():
    layer = nn.TransformerDecoderLayer(4, 2, 6, 0.1, attn_dropout=0.2, act_dropout=0.3)
    assert (layer.self_attn.dropout, layer.cross_attn.dropout, layer.dropout.p) == (0.2, 0.2, 0.3)
    x = fw.to_tensor(normal(2, 3, 4))
    dropped = nn.TransformerDecoderLayer(4, 2, 6, 1.0, "relu", 0.0, 0.0, normalize_before=True)
    assert dropped(x, x).tolist() == x.tolist() != dropped.eval()(x, x).tolist()


def test_a_stack_draws_new_weights_with_the_same_options():
    net = nn.Transformer(4, 2, 2, 2, 6, bias_attr=[False, True, False])
    first, second = net.decoder.layers
    assert first.linear1.weight.tolist() != second.linear1.weight.tolist()
    assert second.self_attn.q_proj.bias is None and second.linear2.bias is None
    assert second.cross_attn.q_proj.bias.shape == [4]
    assert net.encoder.layers[1].linear1.bias is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Transformer(5, 2), "heads"),
        (lambda: nn.Transformer(4, 2, activation="rleu"), "activation"),
        (lambda: nn.Transformer(4, 2, dim_feedforward=0), "dim_feedforward"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 4, bias_attr=[False] * 3), "2 entries"),
        (lambda: nn.MultiHeadAttention(4, 2)(fw.ones([1, 1, 4]), cache=(1, 2)), "gen_cache"),
        (lambda: nn.Transformer(4, 2, 1, 1, 4).encoder(fw.ones([1, 1, 4]), None, []), "1 layers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
