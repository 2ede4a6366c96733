"""The shapes here were recorded from Paddle 3.3.1."""

import numpy as np
from numpy.testing import assert_allclose

import framework as fw
from framework.autograd import hessian, jacobian

X = np.arange(1.0, 7.0).reshape(2, 3)


def variable(array):
    return fw.to_tensor(array, stop_gradient=False)


def test_a_number_has_no_axis(paddle):
    x, s = variable(X[0]), variable(np.float64(2))
    assert jacobian((x * x).sum(), x).shape == [3]
    assert_allclose(jacobian((x * x).sum(), x)[1].numpy(), 4.0, strict=True)
    assert_allclose(jacobian(s * x, s)[:].numpy(), X[0], strict=True)
    assert_allclose(hessian(s**3, s).numpy(), 12.0, strict=True)


def test_a_batch_of_numbers(paddle):
    x, t = variable(X), variable(X[:, 0])
    assert_allclose(hessian(t**3, t, batch_axis=0)[:].numpy(), 6 * X[:, 0], strict=True)
    assert_allclose(jacobian(x * t[:, None], t, batch_axis=0)[:, 2].numpy(), X[:, 2], strict=True)
    found = jacobian((x * x).sum(1), x, batch_axis=0)
    assert_allclose(found[:, 2].numpy(), 2 * X[:, 2], strict=True)
    assert_allclose(found[:].numpy(), 2 * X[:, None], strict=True)
