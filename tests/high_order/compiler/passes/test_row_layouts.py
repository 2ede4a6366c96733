"""Grids and joined batches, which the compiler restates as rows."""

import pytest

import framework as fw
from framework.compiler.passes.reasons import GradientReason, StreamReason
from framework.compiler.tiles import Tiling
from tests.pinn_cases import check, derivatives_of, gradient, make, mean_square, mlp, phases


def check_one_phase(step, *expected):
    check(step, Tiling.TILED, *expected)
    assert phases(step) == 1


@pytest.mark.parametrize("grid", [(5, 9), (8, 8), (1, 20), (2, 3, 7)], ids=str)
def test_points_on_a_grid(grid):
    def loss(params, x):
        slope = gradient(mlp(params, x), x)
        curvature = sum(gradient(slope[..., k].sum(), x)[..., k] for k in range(2))
        return mean_square(curvature - fw.arange(grid[-1]).astype("float64"))

    check_one_phase(
        make(loss, [2, 8, 8, 1], points=[(*grid, 2)]),
        (StreamReason.COLLAPSED, {"derivatives": 2, "streams": 1}),
    )


def test_a_grid_of_separate_coordinates_with_terms_along_one_axis():
    def loss(params, x, t):
        u = mlp(params, fw.stack([x, t], -1))[..., 0]
        residual = gradient(u, t) - gradient(gradient(u, x), x) * t[:, :1].detach()
        return (residual**2).mean(1).cumsum(0).sum() + mean_square(u[0] - u[-1])

    check(make(loss, [2, 8, 8, 1], points=[(6, 7)] * 2), (GradientReason.FORWARD, {"order": 2}))


def test_points_of_a_grid_that_meet_stay_in_reverse():
    def loss(params, x):
        u = mlp(params, x, lambda z: fw.tanh(z - z.mean(1, keepdim=True)))
        return mean_square(gradient(gradient(u, x)[..., 0], x))

    step = make(loss, [2, 8, 8, 1], points=[(6, 7, 2)])
    check(step)
    assert not step.explain().of(GradientReason.FORWARD)


def test_batches_that_are_joined_for_the_network():
    def loss(params, x, boundary):
        joined = fw.concat([boundary, x, -x])
        shift = fw.linspace(0, 1, len(joined), "float64")[:, None]
        u = mlp(params, fw.concat([joined, shift], 1), lambda z: fw.tanh(z + shift))
        d = derivatives_of(u[11:41] + u[41:], x)
        return mean_square(d(0, 0) + d(1, 1)) + mean_square(u[:11]) + u.mean()

    check(
        make(loss, [3, 8, 8, 1], points=[(30, 2), (11, 2)]),
        (StreamReason.COLLAPSED, {"derivatives": 2, "streams": 1}),
        (Tiling.TILED, {"rows": 30}),
    )
