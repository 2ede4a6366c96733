"""Margin and likelihood losses, against their formulas and SciPy."""

import itertools
import sys

import numpy as np
import pytest
from scipy import special, stats

import framework as fw
from framework import nn
from framework.core.stand_in import PaddleStandIn
from framework.nn import functional as F

X, Y, Z = np.random.default_rng(0).normal(size=(3, 4, 5))
SIGNS = np.sign(Y)
BITS = (Y > 0).astype(float)
CLASSES = np.array([4, 0, 2, 2])
COUNTS = np.arange(20.0).reshape(4, 5) % 4
P = special.expit(X)
COSINES = (X * Y).sum(1) / np.linalg.norm(X, axis=1) / np.linalg.norm(Y, axis=1)
BCE = -stats.bernoulli.logpmf(BITS, P)


def distance(a, b):
    return np.linalg.norm(a - b + 0.1, 3, axis=1)


def multi_margin(row, label):
    return sum(max(0, 0.5 - row[label] + other) ** 2 for other in np.delete(row, label)) / len(row)


LOSSES = {
    "SoftMarginLoss": ({}, (X, SIGNS), np.log1p(np.exp(-X * SIGNS))),
    "HingeEmbeddingLoss": ({"margin": 0.5}, (X, SIGNS), np.where(Y > 0, X, (0.5 - X).clip(0))),
    "CosineEmbeddingLoss": (
        {"margin": -0.3},
        (X, Y, np.array([1, -1, -1, 1])),
        np.where([1, 0, 0, 1], 1 - COSINES, (COSINES + 0.3).clip(0)),
    ),
    "MultiLabelSoftMarginLoss": ({"weight": P[0]}, (X, BITS), (BCE * P[0]).mean(1)),
    "MultiMarginLoss": (
        {"p": 2, "margin": 0.5, "weight": P[0]},
        (X, CLASSES),
        list(map(multi_margin, X, CLASSES)) * P[0][CLASSES],
    ),
    "TripletMarginLoss": (
        {"p": 3, "epsilon": 0.1, "swap": True},
        (X, Y, Z),
        (distance(X, Y) - np.minimum(distance(X, Z), distance(Y, Z)) + 1).clip(0),
    ),
    "TripletMarginWithDistanceLoss": (
        {"distance_function": nn.PairwiseDistance(3, 0.1), "margin": 0.2},
        (X, Y, Z),
        (distance(X, Y) - distance(X, Z) + 0.2).clip(0),
    ),
    "GaussianNLLLoss": (
        {"full": True, "epsilon": 0.4},
        (X, Y, P[:, 0]),
        -stats.norm.logpdf(Y, X, P[:, :1].clip(0.4) ** 0.5),
    ),
    "PoissonNLLLoss": (
        {},
        (X, COUNTS),
        -stats.poisson.logpmf(COUNTS, np.exp(X)) - special.gammaln(COUNTS + 1),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_eagerly_and_with_an_unknown_batch(name):
    options, inputs, expected = LOSSES[name]
    np.testing.assert_allclose(getattr(nn, name)(reduction="none", **options)(*inputs), expected)
    feed = {f"x{k}": x for k, x in enumerate(inputs)}
    with fw.static.program_guard(program := fw.static.Program()):
        data = [fw.static.data(key, [None, *x.shape[1:]], x.dtype) for key, x in feed.items()]
        mean = getattr(nn.loss, name)(**options)(*data)
    np.testing.assert_allclose(*fw.static.Executor().run(program, feed, [mean]), expected.mean())


def test_losses_that_have_no_layer():
    wrong = np.where(BITS, 1 - P, P)
    focal = np.where(BITS, 0.3, 0.7) * wrong**1.5 * BCE
    np.testing.assert_allclose(F.sigmoid_focal_loss(X, BITS, 2.0, 0.3, 1.5), focal.sum() / 2)
    np.testing.assert_allclose(F.log_loss(P, BITS, 0.1), -np.log(1 - wrong + 0.1))
    dice = 1 - 2 * P[range(4), CLASSES] / (P.sum(1) + 1 + 1e-5)
    np.testing.assert_allclose(F.dice_loss(P, CLASSES[:, None]), dice.mean())
    losses, softmax = F.softmax_with_cross_entropy(X, CLASSES[:, None], return_softmax=True)
    np.testing.assert_allclose(softmax, special.softmax(X, 1))
    np.testing.assert_allclose(losses, -special.log_softmax(X, 1)[range(4), CLASSES][:, None])


def test_the_full_poisson_loss_is_within_stirlings_error():
    found = F.poisson_nll_loss(P, COUNTS, False, True, reduction="none").numpy()
    error = -stats.poisson.logpmf(COUNTS, P) - found
    assert (error > -1e-6).all() and (error < 1 / (12 * COUNTS.clip(2))).all()


def test_kl_div_of_a_negative_label():
    x = fw.to_tensor([0.5], stop_gradient=False)
    loss = F.kl_div(x, fw.to_tensor([-0.1]), "none")
    assert loss.tolist() == fw.grad(loss, x)[0].tolist() == [0]


def test_a_label_that_broadcasts_by_accident_only_warns_in_paddles_place(monkeypatch):
    with pytest.raises(ValueError, match="Reshape the label"):
        F.mse_loss(X[0], Y[0][:, None])
    monkeypatch.setitem(sys.modules, "paddle", PaddleStandIn("paddle"))
    with pytest.warns(UserWarning, match="Reshape the label"):
        losses = F.mse_loss(X[0], Y[0][:, None], "none")
    np.testing.assert_allclose(losses, (X[0] - Y[0][:, None]) ** 2)


@pytest.mark.parametrize(
    "function",
    [F.mse_loss, F.kl_div, F.cosine_similarity, F.pairwise_distance, lambda x, y: F.relu(x + y)],
)
def test_formulas_for_real_numbers_refuse_complex_ones(function):
    for operands in ((X, 1j * Y), (1j * X, Y)):
        with pytest.raises(TypeError, match="complex"):
            function(*operands)


def test_a_variance_gets_its_gradient_even_below_the_floor():
    variance = fw.to_tensor([2.0, 0.1], stop_gradient=False)
    loss = F.gaussian_nll_loss(fw.zeros([2]), fw.ones([2]), variance, False, 0.5, "sum")
    assert fw.grad(loss, variance)[0].tolist() == [0.125, -1]


def test_a_saturated_focal_loss_has_a_finite_gradient():
    logit = fw.to_tensor([200.0, -200.0], stop_gradient=False)
    loss = F.sigmoid_focal_loss(logit, fw.ones([2]), gamma=0.5)
    np.testing.assert_allclose(*fw.grad(loss, logit), [0, -0.25])


def every_alignment(logits, label, blank):
    p = special.softmax(logits, 1)
    paths = itertools.product(range(p.shape[1]), repeat=len(p))
    spelt = (
        path for path in paths if [k for k, _ in itertools.groupby(path) if k != blank] == label
    )
    return -np.log(sum(p[range(len(p)), path].prod() for path in spelt))


def test_ctc_sums_over_every_alignment():
    logits = np.random.default_rng(0).normal(size=(5, 3, 3))
    labels = np.array([[0, 0, 2], [2, 0, -7], [9, 9, 9]], "int32")
    steps = np.array([5, 3, 2])
    counts = np.array([3, 2, 0])
    expected = [
        every_alignment(logits[: steps[k], k], labels[k, : counts[k]].tolist(), 1) for k in range(3)
    ]
    np.testing.assert_allclose(F.ctc_loss(logits, labels, steps, counts, 1, "none"), expected)
    compiled = fw.jit.to_static(lambda *inputs: nn.CTCLoss(1)(*inputs))
    mean = compiled(*map(fw.to_tensor, (logits, labels, steps, counts)))
    np.testing.assert_allclose(mean, np.mean(expected / counts.clip(1)))
    x = fw.to_tensor(logits, stop_gradient=False)
    plain, by_times = (
        fw.grad(nn.CTCLoss(1)(x, labels, steps, counts, flag), x)[0] for flag in (False, True)
    )
    np.testing.assert_allclose(by_times, plain.numpy() / steps[:, None])


def test_ctc_of_a_label_that_cannot_fit():
    x = fw.to_tensor(np.zeros((2, 1, 2)), stop_gradient=False)
    assert F.ctc_loss(x, [[1, 1]], [2], [2]).item() == np.inf
    loss = F.ctc_loss(x, [[1, 1]], [2], [2], zero_infinity=True)
    assert loss.item() == 0 and not fw.grad(loss, x)[0].numpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.ctc_loss(X[:, None], [[5]], [4], [1]), "5 is out of range"),
        (lambda: F.ctc_loss(X[:, None], [[1]], [5], [1]), "5 is out of range"),
        (lambda: F.ctc_loss(X, [[1]], [4], [1]), "logits must be"),
        (lambda: F.cosine_embedding_loss(X, Y, SIGNS[:, :1]), "label must have shape"),
        (lambda: F.multi_margin_loss(X, CLASSES + 1), "5 is out of range"),
        (lambda: F.triplet_margin_loss(X, Y[0], Z), "one shape"),
        (lambda: F.triplet_margin_loss(X, Y, Z, -1), "margin"),
        (lambda: F.gaussian_nll_loss(X, Y, P[:3]), "broadcast"),
        (lambda: F.dice_loss(P, CLASSES), "label must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
