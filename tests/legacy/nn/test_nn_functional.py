"""Values against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import special, stats

import framework as fw
from framework import nn
from framework.nn import functional as F


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape) * 3


def close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


ACTIVATIONS = [
    (nn.CELU(2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2))),
    (nn.ELU(2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    (nn.GELU(), lambda x: x * special.ndtr(x)),
    (nn.GELU(True), lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    (nn.GLU(), lambda x: x[:, :4] * special.expit(x[:, 4:])),
    (nn.Hardshrink(), lambda x: x * (abs(x) > 0.5)),
    (nn.Hardsigmoid(), lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    (nn.Hardswish(), lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    (nn.Hardtanh(), lambda x: np.clip(x, -1, 1)),
    (nn.LeakyReLU(), lambda x: np.maximum(x, x / 100)),
    (nn.LogSigmoid(), special.log_expit),
    (nn.LogSoftmax(0), lambda x: special.log_softmax(x, 0)),
    (nn.Mish(), lambda x: x * np.tanh(np.logaddexp(x, 0))),
    (nn.PReLU(8).astype("float64"), lambda x: np.maximum(x, x / 4)),
    (nn.ReLU(), lambda x: np.maximum(x, 0)),
    (nn.ReLU6(), lambda x: np.clip(x, 0, 6)),
    (nn.SELU(), lambda x: 1.05070098735548 * np.where(x > 0, x, 1.67326324235438 * np.expm1(x))),
    (nn.Silu(), lambda x: x * special.expit(x)),
    (nn.Softmax(), lambda x: special.softmax(x, -1)),
    (nn.Softplus(2, 3), lambda x: np.where(x > 1.5, x, np.logaddexp(2 * x, 0) / 2)),
    (nn.Softshrink(), lambda x: x - np.clip(x, -0.5, 0.5)),
    (nn.Softsign(), lambda x: x / (1 + abs(x))),
    (nn.Tanhshrink(), lambda x: x - np.tanh(x)),
    (nn.ThresholdedReLU(), lambda x: x * (x > 1)),
]


@pytest.mark.parametrize(
    ("layer", "reference"), ACTIVATIONS, ids=[type(layer).__name__ for layer, _ in ACTIVATIONS]
)
def test_activation_values_and_nan(layer, reference):
    x = draw(6, 8)
    x[0, 0] = np.nan
    for decomposed in (False, True):
        with fw.prim_guard(decomposed), np.errstate(invalid="ignore"):
            close(layer(fw.to_tensor(x)), reference(x))


def test_norms():
    x, weight, bias = draw(3, 4, 5), draw(4, seed=1), draw(4, seed=2)
    close(F.layer_norm(x, [4, 5], epsilon=0), stats.zscore(x.reshape(3, -1), 1).reshape(x.shape))
    close(
        F.rms_norm(x, 5, np.arange(5.0), 0),
        x / np.sqrt((x * x).mean(-1, keepdims=True)) * np.arange(5),
    )
    grouped = (
        stats.zscore(x.reshape(3, 2, -1), 2).reshape(x.shape) * weight[:, None] + bias[:, None]
    )
    close(F.group_norm(x, 2, 0, weight, bias), grouped)
    close(F.group_norm(x.transpose(0, 2, 1), 2, 0, weight, bias, "NLC"), grouped.transpose(0, 2, 1))
    close(F.instance_norm(x, eps=0), stats.zscore(x, 2))
    for p in (1, 2, 3, np.inf):
        close(F.normalize(x * 1e200, p), x / np.linalg.norm(x, p, 1, keepdims=True))


def test_a_float16_norm_does_not_overflow():
    np.testing.assert_array_equal(F.layer_norm(np.array([-900, 900], "float16"), 2), [-1, 1])


def test_batch_norm_tracks_and_then_uses_its_statistics():
    layer, x = nn.BatchNorm2D(3, epsilon=0.0).astype("float64"), draw(4, 3, 2, 2) + 1
    close(layer(fw.to_tensor(x)), stats.zscore(x, (0, 2, 3)))
    mean, variance = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * x.var((0, 2, 3))
    close(
        layer.eval()(fw.to_tensor(x)), (x - mean[:, None, None]) / np.sqrt(variance)[:, None, None]
    )
    close(layer._variance, variance)


def test_elementwise_losses():
    x, y, w = draw(3, 4), draw(3, 4, seed=1), np.arange(4.0)
    p, q = special.expit(x), special.softmax(y, 1)
    close(nn.MSELoss()(x, y), ((x - y) ** 2).mean())
    close(nn.L1Loss("sum")(x, y), abs(x - y).sum())
    close(nn.SmoothL1Loss("none", 2.0)(x, y), special.huber(2.0, x - y))
    close(nn.BCELoss(w, "none")(p, q), -w * (q * np.log(p) + (1 - q) * np.log1p(-p)))
    expected = -(w * q * special.log_expit(300 * x) + (1 - q) * special.log_expit(-300 * x))
    close(nn.BCEWithLogitsLoss(reduction="none", pos_weight=w)(300 * x, q), expected)
    close(
        nn.KLDivLoss("batchmean")(np.log(p), q * (w > 0)),
        special.rel_entr(q * (w > 0), p).sum() / 3,
    )
    close(
        nn.MarginRankingLoss(0.5, "none")(x, y, np.sign(p - q)),
        np.maximum(0, 0.5 - np.sign(p - q) * (x - y)),
    )
    close(
        nn.CosineSimilarity()(x, y),
        (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1),
    )
    close(
        F.binary_cross_entropy(np.array([0.0, 1, 0, 1]), [0.0, 1, 1, 0], reduction="none"),
        [0, 0, 100, 100],
    )


def test_cross_entropy():
    x, labels, w = draw(4, 3), np.array([2, 0, -100, 2]), np.array([0.5, 1, 2])
    log_p, counted, hot = special.log_softmax(x, 1), labels >= 0, np.eye(3)[labels % 3]
    each = -(log_p * hot).sum(1) * counted
    close(F.cross_entropy(x, labels), each.sum() / 3)
    close(F.cross_entropy(x.T, labels[None], reduction="none", axis=0), each[None])
    close(nn.CrossEntropyLoss(w)(x, labels), (each * (hot @ w)).sum() / 4.5)
    close(nn.NLLLoss(reduction="sum")(log_p, labels), each.sum())
    close(F.cross_entropy(np.exp(log_p), labels, use_softmax=False), each.sum() / 3)
    smoothed = -(log_p * (0.7 * hot + 0.1)).sum(1).mean()
    close(F.cross_entropy(x, labels % 3, label_smoothing=0.3), smoothed)
    close(
        F.cross_entropy(x, F.one_hot(labels % 3, 3), soft_label=True, label_smoothing=0.3), smoothed
    )
    assert F.cross_entropy(x, np.full(4, -100)).item() == 0


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_with_a_masked_class(soft):
    x = fw.to_tensor([[0.0, -np.inf, 0.0]], "float64", stop_gradient=False)
    loss = F.cross_entropy(x, [[1.0, 0.0, 0.0]] if soft else [0], soft_label=soft)
    close(loss, np.log(2))
    close(fw.grad(loss, x)[0], [[-0.5, 0, 0.5]])


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize(
    "function", [F.cross_entropy, lambda x, i: F.embedding(i, x), lambda x, i: F.one_hot(i, 3)]
)
def test_a_label_out_of_range_is_an_error_in_both_modes(function, label):
    for run in (function, fw.jit.to_static(function)):
        with pytest.raises(IndexError):
            run(fw.ones([3, 3]), fw.to_tensor([0, label, 1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.mse_loss(draw(5, 1), draw(5)), "Reshape the label"),
        (lambda: F.mse_loss(draw(5), draw(5), "average"), "reduction"),
        (lambda: F.cross_entropy(draw(5, 2), draw(5)), "integers"),
        (lambda: F.cross_entropy(draw(5, 2), [0, 1]), "label must have shape"),
        (lambda: F.layer_norm(draw(5, 2), 5), "must end with"),
        (lambda: F.dropout(draw(5), 1.5), "between 0 and 1"),
        (lambda: F.softmax(draw(5), 1), "axis 1"),
        (lambda: nn.BatchNorm2D(3)(fw.ones([2, 4, 2, 2])), "4 channels"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "padding_idx"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_dropout():
    fw.seed(0)
    x = fw.to_tensor(np.ones((100, 100)), stop_gradient=False)
    y = F.dropout(x, 0.2)
    assert set(np.unique(y)) == {0, 1.25} and y.mean().item() == pytest.approx(1, abs=0.02)
    close(fw.grad(y, x)[0], y.numpy())
    assert set(F.dropout(x, axis=0).sum(1).tolist()) == {0, 200}
    assert set(np.unique(nn.Dropout2D()(x.reshape([10, 10, 10, 10])).sum([2, 3]))) == {0, 200}
    close(nn.Dropout(0.2, mode="downscale_in_infer").eval()(x), 0.8 * x.numpy())
    assert not F.dropout(x, 1).numpy().any()


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_trains_the_rows_looked_up_but_not_the_padding(sparse):
    layer = nn.Embedding(4, 2, padding_idx=-1, sparse=sparse)
    table, ids = layer.weight.numpy(), np.array([[0, 3], [2, 0]])
    assert not table[3].any()
    rows = layer(fw.to_tensor(ids))
    np.testing.assert_array_equal(rows, table[ids])
    rows.sum().backward()
    fw.optimizer.SGD(1.0, layer.parameters()).step()
    np.testing.assert_allclose(
        table - layer.weight.numpy(), [[2, 2], [0, 0], [1, 1], [0, 0]], rtol=1e-6
    )


def test_bilinear():
    x, y, weight = draw(5, 2), draw(5, 3), draw(4, 2, 3)
    close(F.bilinear(x, y, weight), np.einsum("ni,oij,nj->no", x, weight, y))


def reference_attention(q, k, v, mask):
    weights = special.softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + mask, -1)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def test_attention_masks():
    q, k, v = (draw(2, 3, 2, 4, seed=seed) for seed in range(3))
    causal, bias = np.where(np.tri(3), 0, -np.inf), draw(2, 1, 3, 3)
    close(
        F.scaled_dot_product_attention(q, k, v, np.tri(3, dtype=bool)),
        reference_attention(q, k, v, causal),
    )
    close(
        F.scaled_dot_product_attention(q, k, v, bias, is_causal=True),
        reference_attention(q, k, v, causal + bias),
    )


def test_a_query_that_sees_no_key_gets_zeros_and_spoils_no_gradient():
    x = fw.to_tensor(draw(1, 2, 1, 3), stop_gradient=False)
    y = F.scaled_dot_product_attention(x, x, x, np.array([[-np.inf, -np.inf], [0, -np.inf]]))
    close(y[0, :, 0], [[0, 0, 0], x.numpy()[0, 0, 0]])
    close(fw.grad(y, x)[0][0, :, 0], [[1, 1, 1], [0, 0, 0]])


def test_multi_head_attention():
    layer = nn.MultiHeadAttention(4, 2, kdim=3, vdim=3).astype("float64")
    x, memory = draw(2, 5, 4), draw(2, 6, 3)
    q, k, v = (
        (source @ projection.weight.numpy()).reshape(2, -1, 2, 2)
        for source, projection in (
            (x, layer.q_proj),
            (memory, layer.k_proj),
            (memory, layer.v_proj),
        )
    )
    close(
        layer(x, memory, memory),
        reference_attention(q, k, v, 0).reshape(2, 5, 4) @ layer.out_proj.weight.numpy(),
    )
