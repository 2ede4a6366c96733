"""Batches whose derivatives are read on only some rows, which the compiler cuts there."""

from unittest.mock import Mock

import numpy as np
import pytest

import framework as fw
from framework.compiler import specialisation
from framework.compiler.passes import windows
from framework.compiler.passes.reasons import StreamReason
from framework.compiler.tiles import Tiling
from tests.pinn_cases import (
    assert_agree,
    check,
    derivatives_of,
    gradient,
    make,
    mean_square,
    mlp,
)


@pytest.fixture
def always_pays(monkeypatch):
    monkeypatch.setattr(windows, "_LEAST_WORK", 0)


def poisson(boundary):
    def loss(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square((d(0, 0) + d(1, 1))[boundary:]) + mean_square(d()[:boundary])

    return loss


def multiply_adds(step):
    return {d.facts["rows"]: d.facts["multiply_adds"] for d in step.explain().of(Tiling.TILED)}


def test_boundary_rows_carry_no_streams():
    step = make(poisson(900), [2, 50, 50, 50, 1], rows=2000)
    check(step, (StreamReason.WINDOW, {"start": 900, "stop": 2000}), StreamReason.COLLAPSED)
    work = multiply_adds(step)
    assert work.keys() == {900, 1100} and work[1100] > 3.9 * work[900]


@pytest.mark.parametrize(("widths", "boundary"), [([2, 8, 1], 900), ([2, 200, 200, 1], 200)])
def test_a_cut_that_would_save_little_is_not_made(widths, boundary):
    assert not make(poisson(boundary), widths, rows=2000).explain().of(StreamReason.WINDOW)


def coupled(z):
    return fw.tanh(z - z.mean(0))


@pytest.mark.parametrize("seed", range(40))
def test_random_slices_of_random_derivatives(seed, always_pays):
    rng = np.random.default_rng(seed)
    act = [fw.tanh, fw.sin, coupled][rng.choice(3, p=[0.4, 0.4, 0.2])]
    start, stop = rng.choice([0, 9, 20]).item(), rng.choice([30, 41]).item()
    orders = sorted(rng.integers(0, 3, rng.integers(1, 4)))
    terms = [(rng.integers(2, size=k).tolist(), sorted(rng.choice(54, 2, False))) for k in orders]
    terms.append((rng.integers(2, size=3).tolist(), (start, stop)))
    sums_first, scales_rows, moves_points = rng.random(3) < 0.3

    def loss(params, x):
        u = mlp(params, x, act)
        u = u * fw.linspace(1, 2, len(x), "float64")[:, None] if scales_rows else u
        d = derivatives_of(u, x)
        total = sum(mean_square((d(*axes) * x[:, :1])[a:b]) for axes, (a, b) in terms)
        if sums_first:
            total = total + mean_square(gradient(u.sum(), x)[start:stop])
        return total + mean_square(gradient(total, x)[start:stop]) if moves_points else total

    step = make(loss, [2, 8, 8, 1])
    check(step, StreamReason.WINDOW)


def test_the_points_own_gradient_is_whole(always_pays):
    def loss(params, _):
        *network, x = params
        return poisson(20)(network, x)

    check(make(loss, [2, 8, 8, 1], extra=[(53, 2)]), StreamReason.WINDOW)


def test_streams_that_need_units_are_right_on_each_piece(always_pays):
    def loss(params, x):
        d = derivatives_of(mlp(params, x * 1e-12), x)
        return mean_square((d(0, 0, 0) * 1e18 * 1e18)[20:]) + mean_square(d(1)[:20] * 1e12)

    narrow = make(loss, [2, 8, 8, 1], dtype="float32")
    assert_agree(narrow.compiled(), make(loss, [2, 8, 8, 1]).eager(), 1e-4)
    assert narrow.explain().of(StreamReason.WINDOW) and narrow.explain().of(StreamReason.IN_UNITS)


def test_new_sizes_of_the_pieces_need_no_passes(always_pays, monkeypatch):
    monkeypatch.setattr(specialisation, "optimise", passes := Mock(wraps=specialisation.optimise))
    for k in range(12):
        step = make(poisson(300 + k), [2, 8, 8, 1], rows=1000 + 3 * k)
        check(step, (StreamReason.WINDOW, {"start": 300 + k, "stop": 1000 + 3 * k}))
    assert passes.call_count <= 4


def test_a_network_that_no_boundary_term_reads_skips_those_rows(always_pays):
    def loss(params, x):
        fields = fw.concat([mlp(params[:6], x), mlp(params[6:], x)], 1)
        slope = gradient(fields[:, :1] * fields[:, 1:], x)[:, :1]
        return mean_square(slope[20:]) + mean_square(fields[:20, :1])

    step = make(loss, [2, 8, 8, 1], extra=[(2, 64), (64,), (64, 64), (64,), (64, 1), (1,)])
    check(step, StreamReason.WINDOW)
    assert multiply_adds(step)[20] < 64 * 64
