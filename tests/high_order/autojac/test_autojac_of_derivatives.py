"""Jacobian descent on losses that hold derivatives, as a PINN's do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import autojac


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_jacobian_and_gramian_of_residuals_match_finite_differences(order, compiled):
    fw.seed(0)
    net = fw.nn.Sequential(fw.nn.Linear(1, 3), fw.nn.Tanh(), fw.nn.Linear(3, 1)).to(dtype="float64")
    points = fw.to_tensor(np.linspace(-1, 1, 4)[:, None])

    def residuals():
        x = points.detach()
        x.stop_gradient = False
        u = derivative = net(x)
        for _ in range(order):
            (derivative,) = fw.grad(derivative, x, create_graph=True)
        return (derivative + u * u)[:, 0]

    columns = []
    for parameter in net.parameters():
        start = parameter.numpy()
        for step in 1e-6 * np.eye(start.size).reshape(-1, *start.shape):
            sides = []
            for value in (start + step, start - step):
                parameter.set_value(value)
                sides.append(residuals().numpy())
            columns.append((sides[0] - sides[1]) / 2e-6)
        parameter.set_value(start)
    expected = np.transpose(columns)

    def both():
        r = residuals()
        return autojac.jac(r, net.parameters()), autojac.Engine(net, batch_dim=0).compute_gramian(r)

    jacobians, gramian = (fw.jit.to_static(both, full_graph=True) if compiled else both)()
    assert_allclose(np.hstack([j.numpy().reshape(4, -1) for j in jacobians]), expected, atol=1e-7)
    assert_allclose(gramian.numpy(), expected @ expected.T, atol=1e-6)
