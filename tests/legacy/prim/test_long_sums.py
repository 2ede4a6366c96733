"""Sums of many float32 terms keep their accuracy whichever way the terms lie in memory."""

import numpy as np
import pytest

import framework as fw

TERMS = 500_001


def nearly_constant(*shape):
    return (0.1 + 1e-3 * np.random.default_rng(0).random(shape)).astype("float32")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "order", "axis"),
    [
        ((TERMS, 3), (0, 1), 0),
        ((4096, 3), (0, 1), 0),
        ((TERMS, 3), (1, 0), 1),
        ((2, TERMS, 2), (0, 1, 2), 1),
        ((TERMS, 2, 2), (0, 1, 2), (0, 2)),
    ],
)
def test_a_long_sum_does_not_drift(shape, order, axis, compiled):
    data = nearly_constant(*shape)

    def total(x):
        return x.transpose(order).sum(axis)

    found = (fw.jit.to_static(total) if compiled else total)(fw.to_tensor(data))
    assert found.dtype == fw.float32
    np.testing.assert_allclose(found, total(data.astype("float64")), rtol=1e-5)


def test_the_spread_of_a_long_column_is_not_lost_in_its_mean():
    data = nearly_constant(TERMS, 2)
    np.testing.assert_allclose(
        fw.to_tensor(data).std(0), data.astype("float64").std(0, ddof=1), rtol=1e-4
    )


def test_a_long_running_sum_does_not_drift():
    data = nearly_constant(TERMS)
    np.testing.assert_allclose(
        fw.to_tensor(data).cumsum(0), data.astype("float64").cumsum(), rtol=1e-6
    )


def test_the_gradient_of_a_row_that_is_looked_up_many_times():
    table = fw.to_tensor([1.0, 2.0], stop_gradient=False)
    weights = nearly_constant(TERMS)
    (gradient,) = fw.grad(table[np.zeros(TERMS, "int64")] * weights, table)
    np.testing.assert_allclose(gradient.numpy(), [weights.sum(dtype="float64"), 0], rtol=1e-6)
