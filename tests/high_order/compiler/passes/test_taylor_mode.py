"""The choice of direction, Taylor streams and collapsed sums, against eager reverse mode."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.passes.reasons import GradientReason, StreamReason
from framework.compiler.tiles import Tiling
from tests.pinn_cases import (
    Step,
    assert_agree,
    check,
    derivatives_of,
    gradient,
    kuramoto,
    make,
    mean_square,
    mlp,
)


def highest_forward_order(step):
    return max(decision.facts["order"] for decision in step.explain().of(GradientReason.FORWARD))


def test_laplacian_travels_as_one_stream():
    def loss(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square(sum(d(i, i) for i in range(6)) + 1)

    check(
        make(loss, [6, 8, 8, 1]),
        (StreamReason.CARRIED, {"streams": 7}),
        (StreamReason.COLLAPSED, {"derivatives": 6, "streams": 1}),
    )


def test_columns_taken_by_integer_index():
    def loss(params, x):
        g = gradient(mlp(params, x).sum(), x)
        return mean_square(sum(gradient(g[:, i].sum(), x)[:, i] for i in range(3)) - x[:, 0])

    check(
        make(loss, [3, 8, 8, 1]),
        (StreamReason.COLLAPSED, {"derivatives": 3, "streams": 1}),
        Tiling.TILED,
    )


def test_divergence_form_with_a_coefficient_that_depends_on_the_solution():
    def loss(params, x):
        u = mlp(params, x)
        flux = (1 + u * u) * gradient(u, x)
        return mean_square(sum(gradient(flux[:, i : i + 1], x)[:, i : i + 1] for i in range(2)))

    check(make(loss, [2, 8, 8, 1]), (GradientReason.FORWARD, {"order": 2}))


def test_rows_coupled_inside_the_network_stay_in_reverse():
    def loss(params, x):
        d = derivatives_of(mlp(params, x, lambda z: fw.tanh(z - z.mean(0))), x)
        return mean_square(d(0, 0) + d(1, 1))

    step = make(loss, [2, 8, 8, 1])
    check(step)
    assert step.explain().of(GradientReason.MIXES_ROWS)[0].op == "reduce_sum"
    assert not step.explain().of(GradientReason.FORWARD)


def test_a_batch_as_long_as_a_layer_is_wide():
    check(make(kuramoto, [2, 16, 16, 1], rows=16), Tiling.TILED)


def test_a_hook_keeps_its_gradient_in_reverse():
    def loss(params, x):
        hidden = fw.tanh(x @ params[0] + params[1])
        hidden.register_hook(lambda g: 2 * g)
        d = derivatives_of(mlp(params[2:], hidden), x)
        return mean_square(d(0, 0))

    check(make(loss, [2, 8, 8, 1]), GradientReason.BLOCKED)


def test_an_infinite_slope_in_one_column_leaves_the_others_finite():
    def second_derivative(features):
        step = make(
            lambda p, x: derivatives_of(mlp(p, features(x)), x)(0, 0).detach() + p[-1], [2, 8, 1]
        )
        step.arrays[-1] = np.stack([np.linspace(0.5, 1, 53), np.zeros(53)], 1)
        return step

    together = second_derivative(fw.sqrt)
    apart = second_derivative(lambda x: fw.concat([fw.sqrt(x[:, :1]), x[:, 1:]], 1))
    assert highest_forward_order(together) == 2
    assert_agree(together.compiled(), apart.eager())


def test_columns_picked_by_list_and_summed_as_a_stack():
    def loss(params, x):
        g = gradient(mlp(params, x)[:, [-1]], x)
        return mean_square(fw.stack([gradient(g[:, [i]], x)[:, [i]] for i in range(3)], 1).sum(1))

    check(
        make(loss, [3, 8, 8, 2]),
        (StreamReason.COLLAPSED, {"derivatives": 3, "streams": 1}),
        Tiling.TILED,
    )


def test_an_elementwise_derivative_through_a_change_of_dtype():
    def third_derivative(_, x):
        return gradient(gradient(gradient(fw.sin(x.astype("float64")) * 2, x), x), x)

    x = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)
    step = Step(third_derivative, [], [x])
    assert highest_forward_order(step) == 3
    assert step.compiled()[0].dtype == "float32"
    np.testing.assert_allclose(step.compiled()[0], -2 * np.cos(x), rtol=1e-6)


def test_coefficients_that_vary_from_point_to_point_collapse_too():
    def loss(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square(sum(x[:, i : i + 1] ** 2 * d(i, i) for i in range(5)) + d() * d(0, 1))

    check(
        make(loss, [5, 8, 8, 1]),
        (StreamReason.COLLAPSED, {"derivatives": 5, "streams": 1}),
        Tiling.TILED,
    )


@pytest.mark.parametrize(
    "flat_at_first",
    [
        prim.relu,
        lambda x: fw.maximum(x, 0),
        lambda x: fw.clip(x, 0, 9),
        lambda x: fw.where(x > 0, x, fw.zeros_like(x)).reshape([2]),
        lambda x: fw.stack([fw.zeros_like(x), x * x + 1], 2),
    ],
)
def test_a_zero_that_was_selected_or_padded_in_meets_an_infinite_slope(flat_at_first):
    step = Step(
        lambda _, x: gradient(gradient(fw.sqrt(flat_at_first(x)), x), x),
        [],
        [np.array([[-1.0], [4.0]])],
    )
    check(step, (GradientReason.FORWARD, {"order": 2}))


@pytest.mark.parametrize("flat", [prim.relu, lambda x: fw.sign(x) + 1])
def test_an_exact_zero_meets_an_infinite_seed(flat):
    def curvature(_, x):
        return gradient(gradient(fw.sqrt(flat(x).sum(0)), x), x)

    check(Step(curvature, [], [np.array([[-1.0, 1.0], [-2.0, 3.0]])]), GradientReason.INFINITE_SEED)
