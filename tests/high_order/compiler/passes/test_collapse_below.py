"""Sums whose second highest order collapses too, against eager reverse mode."""

from itertools import product

import pytest

import framework as fw
from framework.compiler.passes.reasons import StreamReason
from tests.pinn_cases import (
    ACTIVATIONS,
    check,
    derivatives_of,
    gradient,
    make,
    mean_square,
    mlp,
)


def carries(streams):
    return StreamReason.CARRIED, {"streams": streams}


def biharmonic(d, dimensions=2):
    return sum(d(i, i, j, j) for i, j in product(range(dimensions), repeat=2))


def solving(residual, act=fw.tanh):
    return lambda params, x: mean_square(residual(derivatives_of(mlp(params, x, act), x)) - 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_plate_carries_two_third_derivatives_through_any_activation(name):
    check(make(solving(biharmonic, ACTIVATIONS[name]), [2, 7, 9, 1]), carries(2 + 3 + 2 + 1))


@pytest.mark.parametrize(
    ("residual", "dimensions", "streams"),
    [
        pytest.param(lambda d: biharmonic(d, 3), 3, 3 + 6 + 3 + 1, id="in three dimensions"),
        pytest.param(lambda d: d(0, 0, 0) - 3 * d(0, 1, 1), 2, 2 + 2 + 1, id="third order"),
        pytest.param(
            lambda d: d(0, 0, 0, 0) + 0.3 * d(0, 0, 0, 1) - 2 * d(0, 0, 1, 1) + 5 * d(1, 1, 1, 1),
            2,
            2 + 3 + 2 + 1,
            id="anisotropic",
        ),
        pytest.param(lambda d: d(2, 2) + biharmonic(d), 3, 3 + 3 + 2 + 1, id="with a lower order"),
        pytest.param(
            lambda d: d(0, 0, 0, 0, 0) + d(0, 0, 1, 1, 1), 2, 2 + 3 + 4 + 2 + 1, id="fifth order"
        ),
    ],
)
def test_other_operators(residual, dimensions, streams):
    check(make(solving(residual), [dimensions, 6, 5, 1]), carries(streams))


def test_third_derivatives_that_are_read_anyway_are_not_summed_as_well():
    def residual(d):
        return biharmonic(d) + d(0, 0, 0) * d(1, 1, 1) + d(0, 0, 1) * d(0, 1, 1)

    check(make(solving(residual), [2, 6, 5, 1]), carries(2 + 3 + 4 + 1))


def test_trained_stiffnesses_get_their_gradients():
    def loss(params, x):
        *weights, a, b = params
        d = derivatives_of(mlp(weights, x), x)
        return mean_square(a * (d(0, 0, 0, 0) + b * d(0, 0, 1, 1)) + d(1, 1, 1, 1) - 1)

    check(make(loss, [2, 6, 5, 1], extra=[(), (1,)]), carries(2 + 3 + 2 + 1))


def test_a_stiffness_that_varies_between_points():
    def loss(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square(fw.exp(x[:, :1]) * d(0, 0, 0, 0) + 2 * d(0, 0, 1, 1) + d(1, 1, 1, 1))

    check(make(loss, [2, 6, 5, 1]), StreamReason.COLLAPSED)


def test_separate_coordinates_and_factors_that_depend_on_one_of_them():
    def loss(params, x, y):
        u = fw.sin(2 * x) * mlp(params, fw.concat([x, y], 1)) / (2 + y * y)

        def laplacian(f):
            return gradient(gradient(f, x), x) + gradient(gradient(f, y), y)

        return mean_square(laplacian(laplacian(u)) - 1)

    check(make(loss, [2, 6, 5, 1], points=[(53, 1), (53, 1)]), carries(2 + 3 + 2 + 1))


@pytest.mark.parametrize(
    "act",
    [
        pytest.param(lambda z: fw.cumprod(fw.tanh(z), 1), id="cumprod"),
        pytest.param(fw.nn.functional.softmax, id="softmax"),
        pytest.param(lambda z: fw.atan2(z, 2 + fw.cos(z)), id="two operands"),
        pytest.param(lambda z: (z[:, :, None] @ z[:, None, :]).mean(2), id="bilinear"),
    ],
)
def test_ops_that_are_not_functions_of_one_element(act):
    check(make(solving(biharmonic, act), [2, 4, 3, 1]), StreamReason.COLLAPSED)
