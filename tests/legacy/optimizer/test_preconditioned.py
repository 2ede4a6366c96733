"""SOAP and Muon against the published algorithms, written again in NumPy, and against peers."""

import json
from pathlib import Path

import numpy as np
import pytest

import framework as fw
from framework.optimizer import SOAP, AdamW, Muon
from tests.stepping import MODES, leaf, stepper

PEERS = json.loads(Path(__file__).with_name("preconditioned.json").read_text())["cases"]
# The peers' QR is in float32, and their Newton-Schulz iteration in bfloat16.
PEER_ROUNDING = {"SOAP": 1e-6, "Muon": 5e-3}


def soap(weight, gradients, rate, b1, b2, period, decay, axes):
    """Yield the weight after each gradient. The momentum stays rotated, unlike ours."""

    def into(x, transposed=False):
        for k in axes:
            x = np.moveaxis(np.tensordot(x, bases[k], (k, int(transposed))), -1, k)
        return x

    def outer(g, k):
        others = [j for j in range(g.ndim) if j != k]
        return np.tensordot(g, g, (others, others))

    averages = {k: (1 - b2) * outer(gradients[0], k) for k in axes}
    bases = {k: np.linalg.eigh(averages[k])[1][:, ::-1] for k in axes}
    m = v = np.zeros_like(weight)
    yield weight
    for t, g in enumerate(gradients[1:], 1):
        m = b1 * m + (1 - b1) * into(g)
        v = b2 * v + (1 - b2) * into(g) ** 2
        change = np.sqrt(1 - b2**t) / (1 - b1**t) * into(m / (np.sqrt(v) + 1e-8), transposed=True)
        weight = weight - rate * (change + decay * weight)
        m = into(m, transposed=True)
        for k in axes:
            averages[k] = b2 * averages[k] + (1 - b2) * outer(g, k)
            if t % period == 0:
                order = np.argsort(-np.diag(bases[k].T @ averages[k] @ bases[k]))
                v = v.take(order, k)
                bases[k] = np.linalg.qr(averages[k] @ bases[k][:, order]).Q
        m = into(m)
        yield weight


def muon(weight, gradients, rate, nesterov, decay):
    """Yield the weight after each gradient. The iteration acts on each singular value alone."""
    velocity = 0
    for g in gradients:
        velocity = 0.95 * velocity + g
        x = (g + 0.95 * velocity if nesterov else velocity).reshape(len(g), -1)
        u, s, vt = np.linalg.svd(x, full_matrices=False)
        s = s / np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        change = 0.2 * np.sqrt(max(x.shape)) * (u * s @ vt).reshape(g.shape)
        weight = weight - rate * (change + decay * weight)
        yield weight


def draw(shape, steps=9):
    start, *gradients = np.random.default_rng(0).normal(size=(steps + 1, *shape))
    return start, gradients


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "axes", "period"),
    # No first covariance has two zero eigenvalues, whose vectors would be anyone's choice.
    [((5, 5), (0, 1), 2), ((4, 3), (0, 1), 1), ((9, 4), (1,), 3), ((3, 2, 4), (0, 1, 2), 2)],
)
def test_soap_follows_the_paper(mode, shape, axes, period):
    start, gradients = draw(shape)
    p = leaf(start)
    options = {"precondition_frequency": period, "max_precondition_dim": 8}
    step = stepper(mode, [p], SOAP(0.1, 0.9, 0.8, parameters=[p], weight_decay=0.05, **options))
    path = soap(start, gradients, 0.1, 0.9, 0.8, period, 0.05, axes)
    for gradient, expected in zip(gradients, path, strict=True):
        step(gradient)
        np.testing.assert_allclose(p.numpy(), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "nesterov"), [((6, 3), True), ((2, 5), False), ((3, 2, 2), True)]
)
def test_muon_follows_the_paper(mode, shape, nesterov):
    start, gradients = draw(shape, 4)
    p = leaf(start)
    step = stepper(mode, [p], Muon(0.1, parameters=[p], weight_decay=0.05, nesterov=nesterov))
    path = muon(start, gradients, 0.1, nesterov, 0.05)
    for gradient, expected in zip(gradients, path, strict=True):
        step(gradient)
        np.testing.assert_allclose(p.numpy(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", PEERS, ids=lambda case: case["optimizer"])
def test_seven_steps_end_where_a_peer_s_do(case):
    name, p = case["optimizer"], leaf(np.array(case["start"]))
    step = stepper("eager", [p], getattr(fw.optimizer, name)(parameters=[p], **case["options"]))
    for gradient in case["gradients"]:
        step(np.array(gradient))
    np.testing.assert_allclose(p.numpy(), case["end"], rtol=0, atol=PEER_ROUNDING[name])


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (SOAP, (4,), {}),
        (SOAP, (), {}),
        (SOAP, (3, 4), {"max_precondition_dim": 2}),
        (Muon, (4,), {}),
        (Muon, (3, 4), {"orthogonalize": False}),
    ],
)
def test_other_parameters_get_adamw(kind, shape, options):
    start, gradients = draw(shape, 3)
    ends = []
    for make, own in ((kind, options), (AdamW, {})):
        p = leaf(start)
        optimizer = make(0.1, parameters=[p], beta1=0.8, beta2=0.9, weight_decay=0.1, **own)
        step = stepper("eager", [p], optimizer)
        for gradient in gradients:
            step(gradient)
        ends.append(p.tolist())
    assert ends[0] == ends[1] != start.tolist()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_muon_ignores_the_size_of_a_float32_gradient(scale):
    start, (gradient,) = draw((4, 3), 1)
    p = leaf(start, "float32")
    stepper("eager", [p], Muon(0.1, parameters=[p]))(gradient * scale)
    np.testing.assert_allclose(p.numpy(), next(muon(start, [gradient], 0.1, True, 0)), atol=1e-5)


@pytest.mark.parametrize("kind", [SOAP, Muon])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_zero_gradients_move_nothing(kind, dtype):
    p = leaf(np.ones((3, 2)), dtype)
    step = stepper("eager", [p], kind(parameters=[p]))
    for _ in range(12):
        step(np.zeros((3, 2)))
    assert (p.numpy() == 1).all()


def test_soap_undoes_a_rotated_ill_conditioning_that_adam_cannot():
    rng = np.random.default_rng(1)
    mixing = np.linalg.qr(rng.normal(size=(8, 8))).Q * np.logspace(0, -2.5, 8)
    x = fw.to_tensor(rng.normal(size=(64, 8)) @ mixing.T)
    truth = rng.normal(size=(8, 8))
    distances = []
    for kind in (SOAP, AdamW):
        weight = leaf(np.zeros((8, 8)))
        schedule = fw.optimizer.lr.CosineAnnealingDecay(0.05, 400)
        optimizer = kind(schedule, parameters=[weight], weight_decay=0.0)
        with fw.jit.auto_compile():
            for _ in range(400):
                ((x @ (weight - fw.to_tensor(truth))) ** 2).sum().backward()
                optimizer.step()
                optimizer.clear_grad()
                schedule.step()
        distances.append(np.linalg.norm(weight.numpy() - truth))
    assert distances[0] < distances[1] / 20


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SOAP, {"precondition_frequency": 0}),
        (SOAP, {"beta2": 1.0}),
        (SOAP, {"weight_decay": fw.regularizer.L1Decay(0.1)}),
        (Muon, {"ns_steps": 1.5}),
        (Muon, {"momentum": -0.1}),
    ],
)
def test_invalid_options_are_refused_by_name(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(parameters=[leaf([[1.0]])], **options)
