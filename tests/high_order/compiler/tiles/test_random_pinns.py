"""Seeded random networks and residuals agree in eager, interpreted and compiled execution."""

import numpy as np
import pytest

import framework as fw
import prim
from tests.changing_sizes import check_row_counts
from tests.pinn_cases import (
    ACTIVATIONS,
    Step,
    assert_agree,
    derivatives_of,
    layers,
    mean_square,
    mlp,
)


def some_columns(h):
    """Return an index for each column of `h`. Some repeat, and some count from the end."""
    width = h.shape[1]
    return fw.to_tensor(np.random.default_rng(width).integers(-width, width, width))


BETWEEN_LAYERS = [
    lambda before, after: after,
    lambda before, after: before + after,
    lambda before, after: before * after,
    lambda before, after: prim.layer_norm(after + before, epsilon=0.1),
    lambda before, after: prim.softmax(after),
    lambda before, after: fw.concat([after[:, 1:], before[:, :1]], 1),
    lambda before, after: after + before.detach(),
    lambda before, after: (after[:, :, None] * before[:, None, ::-1]).mean(1),
    lambda before, after: after.cumsum(1) / after.shape[1],
    lambda before, after: prim.cumsum(after.T * before.T, axis=0, reverse=True).T / 4,
    lambda before, after: fw.index_select(after, some_columns(after), 1) + before,
    lambda before, after: fw.index_add(before, some_columns(after), 1, after) / 2,
    lambda before, after: fw.concat([after.T[1:], fw.sin(before.T[:1])]).T,
    lambda before, after: fw.stack([after, before]).cumsum(2).prod(0) / 8,
    # This has no native code.
    lambda before, after: after.logcumsumexp(1),
    # These couple the rows.
    lambda before, after: after.cumsum(0) / len(after),
    lambda before, after: after - after.mean(0),
    lambda before, after: after + before[::-1],
]

OUTPUTS = [
    lambda y, x: y[:, :1],
    lambda y, x: y.sum(1, keepdim=True) * x[:, :1],
    lambda y, x: y.max(1, keepdim=True),
    lambda y, x: fw.where(x[:, :1] > 0, fw.sqrt(x[:, :1] + 0.5) * y[:, :1], y[:, -1:]),
    lambda y, x: y[:, :1] * (1 + y.mean()),
    lambda y, x: y.cumsum(1)[:, [-1, 0]].prod(1, keepdim=True),
    lambda y, x: y[:, ::2].prod(1, keepdim=True) * x.prod(1, keepdim=True),
]

LOSSES = [
    mean_square,
    lambda r: fw.sqrt(mean_square(r)),
    lambda r: fw.abs(r[::2]).sum() + r[0, 0],
    lambda r: mean_square(r - r.mean()) / (1 + mean_square(r)),
    lambda r: fw.sqrt(mean_square(r[3:])) + fw.log(1 + mean_square(r[:3])),
    lambda r: fw.linalg.norm(r[::-2] - 1) * 3,
]


def random_step(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    columns = int(rng.integers(1, 4))
    width = int(rng.integers(2, 19))
    # With as many rows as features, shapes no longer tell which axis is which.
    rows = width if rng.random() < 0.15 else int(rng.integers(5, 90))
    act = pick(list(ACTIVATIONS.values()))
    between = BETWEEN_LAYERS[seed % len(BETWEEN_LAYERS)]
    output = pick(OUTPUTS)
    total = pick(LOSSES)
    terms = [
        (rng.integers(0, columns, rng.integers(1, 4)).tolist(), rng.integers(5))
        for _ in range(rng.integers(1, 5))
    ]
    params = [
        *layers(rng, [columns, *[width] * rng.integers(1, 4), int(rng.integers(1, 4))]),
        rng.normal(size=()),
    ]

    def loss(params, x):
        d = derivatives_of(output(mlp(params[:-1], x, act, between), x), x)
        coefficients = [1, -0.3, params[-1], d(), fw.cos(x[:, -1:])]
        return total(sum(coefficients[k] * d(*axes) for axes, k in terms) + fw.sin(x[:, :1]))

    return Step(loss, params, [rng.uniform(-1, 1, (rows, columns))])


@pytest.mark.parametrize("seed", range(3 * len(BETWEEN_LAYERS)))
def test_random_networks_agree(seed):
    step = random_step(seed)
    expected = step.eager()
    assert_agree(step.interpreted(), expected)
    assert_agree(step.compiled(), expected)


@pytest.mark.parametrize("seed", range(len(BETWEEN_LAYERS)))
def test_random_networks_agree_as_the_row_count_changes(seed):
    check_row_counts(random_step(seed), seed)
