"""Collapse moves coefficients into the network, which must not cost a result of eager mode's."""

import numpy as np
import pytest

import framework as fw
from framework.compiler.passes.reasons import StreamReason
from tests.pinn_cases import Step, assert_agree, check, derivatives_of, layers, make, mlp

ON_THE_AXIS = np.c_[np.linspace(0, 1, 10), np.ones(10), np.full(10, 0.5)]


def network(dtype="float64"):
    return layers(np.random.default_rng(0), [3, 8, 1], dtype)


def compare(residual, *arrays, dtype="float64", rtol=1e-9):
    """Hold each element to eager mode's, infinities and NaNs included, and explain."""
    params = [fw.to_tensor(p) for p in network(dtype)]

    def function(x, *others):
        return residual(derivatives_of(mlp(params, x), x), x, *others)

    compiled = fw.jit.to_static(function, full_graph=True)
    arguments = [fw.to_tensor(array, dtype, stop_gradient=False) for array in arrays]
    expected = function(*arguments).numpy()
    assert not np.isnan(expected).all()
    np.testing.assert_allclose(compiled(*arguments).numpy(), expected, rtol=rtol)
    return compiled.explain(*arguments)


SINGULAR = {
    "polar": lambda d, r: d(0, 0) + (1 / r**2) * d(1, 1),
    "spherical": lambda d, r: d(0, 0) + (1 / r**2) * (d(1, 1) + 3 * d(1) + d(2, 2)),
    "two_poles": lambda d, r: (1 / r) * d(0, 0) - (1 / r**2) * d(1, 1) + d(2, 2),
    "undefined": lambda d, r: d(0, 0) + (fw.sin(r) / r) * d(1, 1),
    "one_number": lambda d, r: d(0, 0) + (1 / r.detach().min()) * d(1, 1),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_coefficient_that_is_not_finite_on_the_axis(name):
    explanation = compare(lambda d, x: SINGULAR[name](d, x[:, :1]), ON_THE_AXIS)
    assert explanation.of(StreamReason.COEFFICIENTS_STAY)


def test_an_infinite_constant():
    compare(lambda d, _: float("inf") * d(0, 0) + d(1, 1) + d(2, 2), ON_THE_AXIS)


@pytest.mark.parametrize("weights", [(1e-40, 1, 1), (1e-30, 1e30, 1e30), (1, 1e-20, 1e20)])
def test_constants_of_very_different_sizes_still_collapse(weights):
    def residual(d, _):
        return sum(weight * d(k, k) for k, weight in enumerate(weights))

    explanation = compare(residual, ON_THE_AXIS, dtype="float32", rtol=1e-4)
    assert explanation.of(StreamReason.COLLAPSED)


def test_a_subnormal_first_weight_in_float64():
    compare(lambda d, _: 1e-320 * d(0, 0) + 1e300 * d(1, 1) + 1e300 * d(2, 2), ON_THE_AXIS)


def test_constants_whose_product_the_dtype_does_not_hold():
    def residual(d, _):
        return (d(0, 0) * 1e-30 + d(1, 1) * 1e-30 + 1e-30 * d()) * 1e30 * 1e30

    compare(residual, ON_THE_AXIS, dtype="float32", rtol=1e-4)


@pytest.mark.parametrize("factor", [1e25, 1e-25])
def test_tensors_whose_product_the_dtype_does_not_hold(factor):
    def residual(d, _, c):
        return ((d(0, 0) + d(1, 1)) / factor * c) * c + d(2, 2) * factor

    compare(residual, ON_THE_AXIS, np.array(factor), dtype="float32", rtol=1e-4)


def test_a_laplacian_transform_beside_an_infinite_coefficient():
    params = [fw.to_tensor(p) for p in network()]

    def function(x, c):
        along = [fw.to_tensor(np.tile(row, (10, 1))) for row in np.eye(3)]

        def second(v):
            def first(x):
                return fw.func.jvp(lambda x: mlp(params, x), (x,), (v,))[1]

            return fw.func.jvp(first, (x,), (v,))[1]

        return second(along[0]) + c * second(along[1])

    arguments = fw.to_tensor(ON_THE_AXIS), fw.to_tensor(np.inf, "float64")
    result = fw.jit.to_static(function, full_graph=True)(*arguments).numpy()
    assert np.isinf(result).all()
    np.testing.assert_array_equal(result, function(*arguments).numpy())


def test_training_collapses_again_once_the_axis_is_left():
    def loss(params, x):
        d = derivatives_of(mlp(params, x), x)
        r = x[:, :1].detach()
        return (fw.where(r > 0, SINGULAR["polar"](d, r), 0) ** 2).mean()

    step = Step(loss, network(), [ON_THE_AXIS + 1])
    before = step.compiled()
    step.arrays[-1] = ON_THE_AXIS
    check(step, StreamReason.COEFFICIENTS_STAY)
    step.arrays[-1] = ON_THE_AXIS + 1
    assert_agree(step.compiled(), before, tolerance=0)
    check(step, StreamReason.COLLAPSED)


def test_a_trained_coefficient_that_starts_at_zero_collapses():
    def loss(params, x):
        d = derivatives_of(mlp(params[:-1], x), x)
        return ((d(0, 0) + params[-1] * d(1, 1)) ** 2).mean()

    step = make(loss, [2, 8, 1], extra=[()])
    step.arrays[-2][...] = 0
    check(step, StreamReason.COLLAPSED)
