"""Time DeepXDE's own training step on its Paddle backend, with primgrad or Paddle behind it.

    python deepxde_training.py fw|paddle [burgers|beam|deeponet]  ->  one JSON line

Both engines start from the same weights and points, so `losses` (after 0, 1 and 2 steps) must
agree.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time

import numpy as np


def burgers(dde):
    def residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=j) for j in range(2))
        return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, initial: initial),
    ]
    data = dde.data.TimePDE(
        domain, residual, conditions, num_domain=2540, num_boundary=80, num_initial=160
    )
    return data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "zeros")


def beam(dde):
    line = dde.geometry.Interval(0, 1)
    clamped = [
        kind(line, lambda x: 0, lambda _, end: end)
        for kind in (dde.icbc.DirichletBC, dde.icbc.NeumannBC)
    ]
    data = dde.data.PDE(
        line, lambda x, u: dde.grad.hessian(dde.grad.hessian(u, x), x) + 1, clamped, 100, 2
    )
    return data, dde.nn.FNN([1, 20, 20, 20, 1], "tanh", "zeros")


def deeponet(dde):
    samples = np.random.normal(size=(150, 100)).astype("float32")
    inputs, integrals = (
        (samples, np.linspace(0, 1, 100, dtype="float32")[:, None]),
        samples.cumsum(1) / 100,
    )
    data = dde.data.TripleCartesianProd(inputs, integrals, inputs, integrals)
    return data, dde.nn.DeepONetCartesianProd([100, 40, 40], [1, 40, 40], "relu", "zeros")


PROBLEMS = {problem.__name__: problem for problem in (burgers, beam, deeponet)}


def measure(engine, problem, seconds=2.0):
    os.environ["DDE_BACKEND"] = "paddle"
    if engine == "fw":
        import framework as fw

        fw.compat.install_as_paddle()
    import deepxde as dde

    dde.config.set_random_seed(0)
    data, net = PROBLEMS[problem](dde)
    rng = np.random.default_rng(0)
    for parameter in net.parameters():
        if parameter.ndim == 2:
            parameter.set_value(
                rng.normal(0, (2 / sum(parameter.shape)) ** 0.5, parameter.shape).astype("float32")
            )
    model = dde.Model(data, net)
    model.compile("adam", lr=1e-3)
    history, _ = model.train(iterations=2, display_every=1, verbose=0)

    batch, times = (*data.train_next_batch(None), None)[:3], []
    while sum(times) < seconds:
        start = time.perf_counter()
        model.train_step(*batch)
        times.append(time.perf_counter() - start)
    losses = [float(loss.sum()) for loss in history.loss_train]
    return {
        "engine": engine,
        "problem": problem,
        "ms": round(statistics.median(times) * 1e3, 3),
        "losses": losses,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=["fw", "paddle"])
    parser.add_argument("problem", choices=PROBLEMS, nargs="?", default="burgers")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        result = measure(arguments.engine, arguments.problem)
    print(json.dumps(result))
