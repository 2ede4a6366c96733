"""In-place and random activations, and the options that Paddle gives by position."""

import numpy as np
import pytest
from scipy import ndimage, special

import framework as fw
from framework import nn
from framework.nn import functional as F
from tests.legacy.nn.test_nn_windows import draw


@pytest.mark.parametrize(
    ("change", "plain"),
    [
        *(
            (getattr(F, f"{name}_"), getattr(F, name))
            for name in ("elu", "hardtanh", "leaky_relu", "relu", "softmax", "tanh")
        ),
        (F.thresholded_relu_, F.thresholded_relu),
        (lambda x: F.silu(x, True), F.silu),
        (nn.Silu(inplace=True), F.silu),
        (lambda x: F.dropout(x, 0.25, None, False, True, "downscale_in_infer"), lambda x: 0.75 * x),
        (nn.Dropout(1, True), lambda x: 0 * x),
        (lambda x: F.normalize(x, 2, 1, 1e-12, x), F.normalize),
    ],
)
def test_in_place_functions_change_their_input_and_keep_its_history(change, plain):
    x = fw.to_tensor(draw(3, 4), stop_gradient=False)
    y = 2 * x
    assert change(y) is y
    np.testing.assert_allclose(y, plain(2 * x))
    np.testing.assert_allclose(fw.grad(y.sin(), x), fw.grad(plain(2 * x).sin(), x))


def test_silu_in_place():
    F.silu(x := fw.to_tensor([1.0]), True)
    assert float(x) == pytest.approx(0.7310586)


def test_positional_calls_without_inplace_keep_their_meaning():
    x = fw.ones([20, 30])
    for result in (F.silu(x, "gate"), nn.Silu("gate")(x), F.swish(x, "gate")):
        np.testing.assert_allclose(result, special.expit(1), rtol=1e-6)
    np.testing.assert_allclose(F.normalize(x, 1, 0, 1e-12, "unit"), 0.05)
    np.testing.assert_allclose(F.dropout(x, 0.25, None, False, "downscale_in_infer", "drop"), 0.75)
    fw.seed(0)
    rows = nn.Dropout(0.5, 0, "downscale_in_infer")(x).numpy()
    assert set(rows.mean(1)) == {0, 1}
    assert (x == 1).all()


def test_a_layer_from_a_pickle_may_lack_a_newer_setting():
    layer = nn.AdaptiveMaxPool1D(1)
    del layer.return_mask
    assert layer([[[1.0, 3.0]]]).tolist() == [[[3]]]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (F.dropout1d, [9, 8, 3]),
        (nn.Dropout3D(), [9, 8, 2, 2, 2]),
        (nn.FeatureAlphaDropout(), [9, 8, 2, 3]),
    ],
)
def test_whole_channels_are_dropped(function, shape):
    fw.seed(0)
    y = function(fw.ones(shape)).numpy().reshape(9, 8, -1)
    assert not np.ptp(y, 2).any() and np.ptp(y, 0).any() and np.ptp(y, 1).any()


def test_random_activations_have_their_distributions():
    fw.seed(0)
    y = nn.AlphaDropout(0.3)(fw.randn([40000])).numpy()
    assert abs(y.mean()) < 0.02 and abs(y.var() - 1) < 0.03
    assert np.unique_counts(y).counts.max() / y.size == pytest.approx(0.3, abs=0.01)
    slopes = -nn.RReLU(0.2, 0.4)(-fw.ones([40000])).numpy()
    np.testing.assert_allclose(np.quantile(slopes, [0, 0.25, 1]), [0.2, 0.25, 0.4], atol=0.002)
    logits = np.array([[0.0], [1.0], [2.0]])
    chosen = F.gumbel_softmax(logits.repeat(40000, 1), 0.5, True, 0).numpy()
    assert set(chosen.flat) == {0, 1}
    np.testing.assert_allclose(chosen.mean(1), special.softmax(logits[:, 0]), atol=0.01)


def test_a_hard_gumbel_sample_has_the_gradient_of_the_soft_one():
    x = fw.to_tensor(draw(2, 3), stop_gradient=False)
    fw.seed(0)
    soft = F.gumbel_softmax(x, 0.5).numpy()
    fw.seed(0)
    (found,) = fw.grad(F.gumbel_softmax(x, 0.5, hard=True)[:, 0], x)
    np.testing.assert_allclose(found, 2 * soft[:, :1] * ([1, 0, 0] - soft))


@pytest.mark.parametrize(
    ("layer", "expected"), [(nn.RReLU(0, 0.5), -0.25), (nn.AlphaDropout(), -1)]
)
def test_random_layers_stop_in_evaluation_and_in_a_test_clone(layer, expected):
    x = -np.ones(5, "float32")
    with fw.static.program_guard(program := fw.static.Program()):
        y = layer.train()(fw.static.data("x", [None]))
    (found,) = fw.static.Executor().run(program.clone(for_test=True), {"x": x}, [y])
    assert found.tolist() == layer.eval()(x).tolist() == [expected] * 5


def test_functions_of_channels():
    x = draw(2, 6, 3, 4)
    np.testing.assert_array_equal(nn.Maxout(2)(x), np.maximum(x[:, ::2], x[:, 1::2]))
    np.testing.assert_allclose(nn.Softmax2D()(x), special.softmax(x, 1))
    np.testing.assert_allclose(F.swiglu(x), x[..., :2] * special.expit(x[..., :2]) * x[..., 2:])
    means = ndimage.uniform_filter1d(x**2, 4, 1, mode="constant")
    np.testing.assert_allclose(
        nn.LocalResponseNorm(4, 0.3, 0.6, 2)(x), x / (2 + 0.3 * means) ** 0.6
    )
    assert F.sequence_mask([2, 0, 1]).tolist() == [[1, 1], [0, 0], [1, 0]]


def test_norms_of_volumes_and_the_older_batch_norm():
    def standard(x, axes):
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)

    x = draw(2, 3, 2, 3, 2)
    np.testing.assert_allclose(nn.InstanceNorm3D(3)(x), standard(x, (2, 3, 4)))
    doubled = F.instance_norm(x, None, None, np.full(3, 2.0))
    np.testing.assert_allclose(doubled, 2 * standard(x, (2, 3, 4)))
    with pytest.raises(ValueError, match="use_input_stats"):
        F.instance_norm(x, use_input_stats=False)
    layer = nn.BatchNorm(3, "relu", dtype="float64")
    np.testing.assert_allclose(layer(x), standard(x, (0, 2, 3, 4)).clip(0))
    np.testing.assert_allclose(layer._mean, 0.1 * x.mean((0, 2, 3, 4)))
    np.testing.assert_allclose(nn.BatchNorm(3, is_test=True)(x), x / np.sqrt(1 + 1e-5))


@pytest.mark.parametrize("compile", [lambda f: f, lambda f: fw.jit.to_static(f, full_graph=True)])
def test_an_embedding_limits_the_rows_that_it_reads_and_averages_their_gradients(compile):
    table = fw.to_tensor([[3.0, 4.0], [0.3, 0.4], [6.0, 8.0]])
    layer = nn.Embedding(3, 2, None, 1.0, scale_grad_by_freq=True, _weight=table)
    rows = compile(lambda ids: layer(ids))(fw.to_tensor([0, 1, 0]))
    rows.backward(fw.to_tensor([[1.0, 1.0], [2.0, 2.0], [5.0, 5.0]]))
    np.testing.assert_allclose(rows, [[0.6, 0.8], [0.3, 0.4], [0.6, 0.8]], rtol=1e-6)
    np.testing.assert_allclose(layer.weight, [[0.6, 0.8], [0.3, 0.4], [6, 8]], rtol=1e-6)
    assert layer.weight.grad[:, 0].tolist() == [3, 2, 0]
    assert not nn.Embedding(3, 2, _freeze=True).weight.trainable


def test_query_heads_share_keys_in_runs():
    query = draw(2, 3, 4, 5)
    key, value = draw(2, 2, 6, 2, 5)
    weights = special.softmax(np.einsum("bqhw,bkhw->bhqk", query, key.repeat(2, 2)) * 0.3, -1)
    expected = np.einsum("bhqk,bkhw->bqhw", weights, value.repeat(2, 2))
    found = F.scaled_dot_product_attention(query, key, value, None, 0, False, True, None, 0.3)
    np.testing.assert_allclose(found, expected)
    with pytest.raises(ValueError, match="4 heads"):
        F.scaled_dot_product_attention(query, key, value, enable_gqa=False)


def test_torchs_spellings_that_paddle_has():
    assert (nn.Module, nn.Conv3d, nn.ReflectionPad1d) == (nn.Layer, nn.Conv3D, nn.ReflectionPad1D)
