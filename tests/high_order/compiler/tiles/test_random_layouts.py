"""Seeded random chains of ops that move the rows from axis to axis, against eager execution."""

import math

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.tiles import objections
from tests.changing_sizes import check_row_counts
from tests.pinn_cases import Step, assert_agree, layers, phases

# Each takes a value, an axis that is usually not the rows', and a generator.
ALONG_AN_AXIS = [
    lambda h, axis, rng: prim.cumsum(h, axis=axis, reverse=bool(rng.integers(2))) / 2,
    lambda h, axis, rng: fw.index_select(h, positions(h, axis, rng), axis),
    lambda h, axis, rng: fw.index_add(h, positions(h, axis, rng), axis, fw.sin(h)),
    lambda h, axis, rng: fw.roll(h, 1, axis),
    lambda h, axis, rng: fw.flip(h, axis),
    lambda h, axis, rng: h * h.max(axis, keepdim=True),
    lambda h, axis, rng: h - h.mean(axis, keepdim=True),
    lambda h, axis, rng: fw.tanh(h + fw.to_tensor(rng.normal(size=h.shape[axis:]))),
    lambda h, axis, rng: fw.stack([h, h * h], axis).sum(axis),
    lambda h, axis, rng: h.logcumsumexp(axis),
]

LOSSES = [
    lambda y: (y * y).mean(),
    lambda y: fw.sqrt((y * y).sum()),
    lambda y: (y.T * y.T).sum(1).max(),
    lambda y: fw.sin(y.T[:, 1::2].cumsum(0)).sum(),
    lambda y: fw.sin(y[-1:].T * y[-1:]).sum(),
    lambda y: fw.sin(y.T).cumsum(0) * y.T,
]


def positions(h, axis, rng):
    size = h.shape[axis]
    return fw.to_tensor(rng.integers(-size, size, size))


def wander(h, features, rng):
    """Apply ops to `h` with its features in the shape `features`, and its axes in many orders."""
    h = h.reshape([-1, *features])
    order = np.arange(h.ndim)
    for _ in range(rng.integers(1, 5)):
        perm = rng.permutation(h.ndim)
        h = h.transpose(perm.tolist())
        order = order[perm]
        axes = np.arange(h.ndim) if rng.random() < 0.1 else np.flatnonzero(order)
        h = ALONG_AN_AXIS[rng.integers(len(ALONG_AN_AXIS))](h, int(rng.choice(axes)), rng)
    return h.transpose(np.argsort(order).tolist()).flatten(1)


def random_step(seed):
    rng = np.random.default_rng(seed)
    features = [(8,), (2, 4), (8, 2), (3, 1, 3), (2, 2, 2)][rng.integers(5)]
    # With 8 rows, shapes alone do not tell which axis holds them.
    rows = int(rng.choice([8, 29]))
    total = LOSSES[seed % len(LOSSES)]

    def loss(params, x):
        h = wander(fw.tanh(x @ params[0] + params[1]), features, np.random.default_rng(seed))
        return total(h @ params[2] + params[3])

    params = layers(rng, [3, math.prod(features), int(rng.choice([2, 8]))])
    return Step(loss, params, [rng.uniform(-1, 1, (rows, 3))])


@pytest.mark.parametrize("seed", range(48))
def test_tiles_agree_with_eager_code_even_where_they_do_not_pay(seed, monkeypatch):
    monkeypatch.setattr(objections, "MOST_PHASES", math.inf)
    monkeypatch.setattr(objections, "_objection_to_overhead", lambda *_: None)
    monkeypatch.setattr(objections, "_objection_to_layers_outside", lambda *_: None)
    step = random_step(seed)
    assert phases(step) > 0
    assert_agree(step.compiled(), step.eager())


@pytest.mark.parametrize("seed", range(2 * len(LOSSES)))
def test_random_layouts_agree_as_the_row_count_changes(seed):
    check_row_counts(random_step(seed), seed)
