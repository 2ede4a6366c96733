"""Large activations cache their derivatives. Small ones go by the rules, and are the reference."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.calculus.reverse import BackwardSlice
from framework.dygraph.derivative_cache import SMALLEST_SIZE

POINTS = np.array([-400.0, -9.0, -1.3, 0.0, 0.4, 2.0, 15.0])
REPEATS = SMALLEST_SIZE // len(POINTS) + 1


def leaf(repeats=REPEATS, dtype="float64"):
    return fw.to_tensor(np.tile(POINTS, (repeats, 1)), dtype, stop_gradient=False)


def derivatives(function, x, count):
    found = [function(x)]
    for _ in range(count - 1):
        found += fw.grad(found[-1], x, create_graph=True)
    found[-1].backward()
    return [y.numpy()[-1] for y in [*found, x.grad]]


@pytest.mark.parametrize(
    "activation", [fw.tanh, fw.sigmoid, fw.sin, fw.cos, fw.erf], ids=lambda f: f.__name__
)
def test_five_orders_match_the_rules(activation):
    def function(x):
        return activation(1.5 * x.T).T * x

    assert_allclose(
        derivatives(function, leaf(), 5), derivatives(function, leaf(1), 5), rtol=1e-10, atol=1e-300
    )


def test_float32_and_the_branch_not_taken():
    def function(x):
        return fw.where(x > 0, fw.tanh(fw.log(x)), x * x)

    found = derivatives(function, leaf(dtype="float32"), 3)
    assert found[-1].dtype == np.float32
    assert_allclose(found, derivatives(function, leaf(1), 3), rtol=1e-4, equal_nan=False)


def test_the_graph_is_smaller_and_has_no_cycles():
    def nodes(x):
        y = fw.tanh(2 * x)
        for _ in range(4):
            (y,) = fw.grad(y, x, create_graph=True)
        return len(BackwardSlice([y.value.source]).ancestors)

    assert nodes(leaf()) < nodes(leaf(1)) / 2
    while gc.collect():  # Finalizers of earlier tests' objects let go of more.
        pass
    gc.disable()
    try:
        nodes(leaf())
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_two_gradients_of_a_leafs_activation_each_allow_a_backward():
    x = leaf()
    y = fw.sin(x)
    for (slope,) in [fw.grad(y, x, create_graph=True) for _ in range(2)]:
        slope.backward()
    assert_allclose(x.grad.numpy()[0], -2 * np.sin(POINTS))


def test_a_released_derivative_is_computed_again():
    h = 2 * leaf()
    y = fw.sin(h)
    fw.grad(y, h, create_graph=True)[0].backward()
    assert_allclose(fw.grad(fw.grad(y, h, create_graph=True), h)[0].numpy()[0], -np.sin(2 * POINTS))


def test_batched_seeds_cross_a_cached_derivative():
    x = leaf()
    (slope,) = fw.grad(fw.sin(2 * x), x, create_graph=True)
    fw.grad(slope, x, create_graph=True)
    (rows,) = fw.autojac.jac(slope[0], x)
    assert_allclose(rows.numpy()[:, 0], np.diag(-4 * np.sin(2 * POINTS)))
