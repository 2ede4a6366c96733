"""Trains DeepXDE models with the step as it is and wrapped in `to_static`, and prints both."""

import json
import warnings

import numpy as np

import framework as fw

fw.compat.install_as_paddle()

import deepxde as dde  # noqa: E402

from framework.jit.obstacles import CallMode  # noqa: E402


def beam():
    def pde(x, u):
        return dde.grad.hessian(dde.grad.hessian(u, x), x) + 1

    line = dde.geometry.Interval(0, 1)
    conditions = [
        dde.icbc.DirichletBC(line, lambda x: np.sin(x), lambda x, on: on),
        dde.icbc.NeumannBC(line, lambda x: 0, lambda x, on: on and x[0] < 0.5),
        dde.icbc.OperatorBC(line, lambda x, u, _: dde.grad.hessian(u, x), lambda x, on: on),
    ]
    return dde.data.PDE(line, pde, conditions, 16, 2, num_test=20), 1, None


def inverse_diffusion():
    rate = dde.Variable(2.0)

    def pde(x, u):
        return dde.grad.jacobian(u, x, j=1) - rate * dde.grad.hessian(u, x)

    box = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    points = np.random.rand(5, 2)
    conditions = [
        dde.icbc.IC(box, lambda x: np.sin(x[:, :1]), lambda x, on: on),
        dde.icbc.PointSetBC(points, points[:, :1]),
    ]
    return dde.data.TimePDE(box, pde, conditions, 20, 4, 4, anchors=points), 2, rate


def train(problem, compiled):
    dde.config.set_random_seed(0)
    data, inputs, variable = problem()
    model = dde.Model(data, dde.nn.FNN([inputs, 8, 8, 1], "tanh", "Glorot uniform"))
    model.compile("adam", lr=0.01, external_trainable_variables=variable)
    step = model.train_step
    runs = 0

    def counted(*args):
        nonlocal runs
        runs += 1
        step(*args)

    model.train_step = fw.jit.to_static(counted) if compiled else counted
    # New points miss the memoised boundary values, which the step must then fill.
    resampler = dde.callbacks.PDEPointResampler(period=12)
    history, state = model.train(iterations=30, display_every=10, callbacks=[resampler], verbose=0)
    is_traced = compiled and not model.train_step.explain(state.X_train, None, None).of(CallMode)
    return {"losses": np.ravel(history.loss_train).tolist(), "runs": runs, "traced": is_traced}


if __name__ == "__main__":
    warnings.filterwarnings("error", "to_static")
    dde.config.set_default_float("float64")
    problems = [beam, inverse_diffusion]
    print(json.dumps([[train(problem, mode) for mode in (False, True)] for problem in problems]))
