"""Delicate activations against mpmath, and functions of several ops against differences."""

import mpmath as mp
import numpy as np
import pytest

import framework as fw
from framework.nn import functional as F


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def against_zero(function, index):
    return lambda x: function(fw.stack([x, fw.zeros_like(x), fw.full_like(x, -np.inf)], axis=-1))[
        :, index
    ]


EVERYWHERE = [-900, -45, -9, 0, 1e-5, 0.2, 9, 45, 900]
CASES = {
    "softplus": (F.softplus, lambda x: mp.log1p(mp.exp(x)), EVERYWHERE),
    "log_sigmoid": (F.log_sigmoid, lambda x: -mp.log1p(mp.exp(-x)), EVERYWHERE),
    "silu": (F.silu, lambda x: x * sigmoid(x), EVERYWHERE),
    "mish": (F.mish, lambda x: x * mp.tanh(mp.log1p(mp.exp(x))), EVERYWHERE),
    "gelu": (F.gelu, lambda x: x * mp.ncdf(x), [-900, -20, -9, 0, 0.2, 9, 900]),
    "gelu_tanh": (
        lambda x: F.gelu(x, True),
        lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
        [-900, -9, 0, 0.2, 9, 900],
    ),
    "elu": (F.elu, lambda x: x if x > 0 else mp.expm1(x), [-900, -45, -1e-5, 900]),
    "softsign": (F.softsign, lambda x: x / (1 + abs(x)), [-1e15, -1, 1e-9, 1, 1e15]),
    "tanhshrink": (F.tanhshrink, lambda x: x - mp.tanh(x), [*EVERYWHERE, 0.25]),
    "softmax": (against_zero(F.softmax, 0), sigmoid, EVERYWHERE),
    "log_softmax": (against_zero(F.log_softmax, 1), lambda x: -mp.log1p(mp.exp(x)), EVERYWHERE),
    "bce": (
        lambda x: F.binary_cross_entropy_with_logits(x, fw.ones_like(x), reduction="none"),
        lambda x: mp.log1p(mp.exp(-x)),
        EVERYWHERE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_four_orders_at_zero_in_the_tails_and_in_saturation(name):
    function, exact, points = CASES[name]
    with mp.workdps(150):
        expected = np.array(
            [[float(d) for d in mp.diffs(exact, mp.mpf(x), 4)][1:] for x in points]
        ).T

    def derivatives(x):
        results = [function(x)]
        for _ in range(4):
            results += fw.grad(results[-1], x, create_graph=True)
        return fw.stack(results[1:])

    x = fw.to_tensor(points, "float64", stop_gradient=False)
    # Near 0 an odd derivative is a difference of terms of size 1. In the tails nothing may be lost.
    tolerance = 1e-8 * np.abs(expected) + np.where(np.abs(points) < 1, 1e-14, 1e-140)
    for run in (derivatives, fw.jit.to_static(derivatives, full_graph=True)):
        np.testing.assert_array_less(np.abs(run(x).numpy() - expected), tolerance)
    np.testing.assert_array_less(
        np.abs(fw.grad(function(x), x)[0].numpy() - expected[0]), tolerance[0]
    )


def test_normalize_is_linear_at_zero():
    x = fw.to_tensor([[0.0, 0.0]], "float64", stop_gradient=False)
    (slope,) = fw.grad(F.normalize(x, epsilon=0.5), x, create_graph=True)
    assert slope.tolist() == [[2, 2]] and fw.grad(slope, x)[0].tolist() == [[0, 0]]


def batch_norm(x, weight):
    return F.batch_norm(x, fw.zeros([2], "float64"), fw.ones([2], "float64"), weight, training=True)


ASSEMBLED = {
    "batch_norm": (batch_norm, [(4, 2), (2,)]),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        [(1, 2, 1, 2)] * 2,
    ),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, [2, -100, 0], [0.5, 1.0, 2.0], label_smoothing=0.1),
        [(3, 3)],
    ),
    "cosine_similarity": (F.cosine_similarity, [(1, 3), (1, 3)]),
    "ctc": (lambda x: F.ctc_loss(x, [[1]], [2], [1]), [(2, 1, 2)]),
    "focal": (lambda x: F.sigmoid_focal_loss(x, [1.0, 0.0], gamma=1.5), [(2,)]),
    "gaussian_nll": (lambda x, s: F.gaussian_nll_loss(x, [1.0, 0.0], s.exp()), [(2,), (2,)]),
    "local_response_norm": (lambda x: F.local_response_norm(x, 2, 0.5), [(1, 3, 1)]),
    "conv_and_pool": (
        lambda x, w: F.adaptive_avg_pool1d(F.tanh(F.conv1d(x, w)), 2),
        [(1, 1, 4), (2, 1, 2)],
    ),
}


@pytest.mark.parametrize("name", ASSEMBLED)
def test_third_order(name):
    function, shapes = ASSEMBLED[name]
    rng = np.random.default_rng(0)
    fw.testing.check_vjp(
        function, [fw.to_tensor(rng.normal(size=shape)) for shape in shapes], order=3
    )
