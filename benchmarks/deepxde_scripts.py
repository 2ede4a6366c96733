"""Time `model.train` in ordinary DeepXDE scripts. Nothing here knows of primgrad.

    python -m framework run deepxde_scripts.py paddle PROBLEM
    python deepxde_scripts.py pytorch PROBLEM  ->  one JSON line

The networks and the numbers of points are those of DeepXDE's own examples. Both backends start from
the same weights and points, so `losses` (after 0, 1 and 2 steps of Adam) must agree. It then
trains with Adam, with Adam on points drawn anew for every step, and with L-BFGS.
"""

import argparse
import contextlib
import json
import os
import sys
import time

import numpy as np


def beam(dde):
    def curvature(x, u, _=None):
        return dde.grad.hessian(u, x)

    def shear(x, u, _=None):
        return dde.grad.jacobian(curvature(x, u), x)

    def at(end):
        return lambda x, on_boundary: on_boundary and np.isclose(x[0], end)

    line = dde.geometry.Interval(0, 1)
    conditions = [
        dde.icbc.DirichletBC(line, lambda x: 0, at(0)),
        dde.icbc.NeumannBC(line, lambda x: 0, at(0)),
        dde.icbc.OperatorBC(line, curvature, at(1)),
        dde.icbc.OperatorBC(line, shear, at(1)),
    ]
    data = dde.data.PDE(
        line, lambda x, u: dde.grad.hessian(curvature(x, u), x) + 1, conditions, 10, 2
    )
    return data, dde.nn.FNN([1, 20, 20, 20, 1], "tanh", "zeros"), []


def navier_stokes(dde):
    """Kovasznay's flow, at a Reynolds number of 20."""
    viscosity = 1 / 20
    decay = 1 / (2 * viscosity) - np.sqrt(1 / (4 * viscosity**2) + 4 * np.pi**2)

    def residuals(x, fields):
        def slope(i, j):
            return dde.grad.jacobian(fields, x, i=i, j=j)

        def momentum(i):
            transport = fields[:, 0:1] * slope(i, 0) + fields[:, 1:2] * slope(i, 1)
            diffusion = sum(dde.grad.hessian(fields, x, component=i, i=j, j=j) for j in (0, 1))
            return transport + slope(2, i) - viscosity * diffusion

        return [momentum(0), momentum(1), slope(0, 0) + slope(1, 1)]

    exact = [
        lambda x: 1 - np.exp(decay * x[:, :1]) * np.cos(2 * np.pi * x[:, 1:]),
        lambda x: decay / (2 * np.pi) * np.exp(decay * x[:, :1]) * np.sin(2 * np.pi * x[:, 1:]),
        lambda x: (1 - np.exp(2 * decay * x[:, :1])) / 2,
    ]
    box = dde.geometry.Rectangle([-0.5, -0.5], [1, 1.5])
    places = [lambda _, edge: edge] * 2 + [lambda x, edge: edge and np.isclose(x[0], 1)]
    conditions = [dde.icbc.DirichletBC(box, exact[k], places[k], component=k) for k in range(3)]
    data = dde.data.PDE(box, residuals, conditions, 2601, 400)
    return data, dde.nn.FNN([2, 50, 50, 50, 50, 3], "tanh", "zeros"), []


def elasticity(dde):
    """A loaded plate. Each displacement and each stress has a network of its own."""
    lame, shear = 1.0, 0.5
    sin, cos = dde.backend.sin, dde.backend.cos

    def residuals(x, fields):
        def slope(i, j):
            return dde.grad.jacobian(fields, x, i=i, j=j)

        load = sin(np.pi * x[:, 1:2]) * cos(2 * np.pi * x[:, 0:1]) + x[:, 1:2] ** 3
        swelling = lame * (slope(0, 0) + slope(1, 1))
        return [
            slope(2, 0) + slope(4, 1) - load,
            slope(3, 1) + slope(4, 0) - x[:, 0:1] * load,
            swelling + 2 * shear * slope(0, 0) - fields[:, 2:3],
            swelling + 2 * shear * slope(1, 1) - fields[:, 3:4],
            shear * (slope(0, 1) + slope(1, 0)) - fields[:, 4:5],
        ]

    def side(axis, end):
        return lambda x, edge: edge and np.isclose(x[axis], end)

    square = dde.geometry.Rectangle([0, 0], [1, 1])
    held = [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 0, 1), (3, 1, 1)]
    conditions = [
        dde.icbc.DirichletBC(square, lambda x: 0 * x[:, :1], side(axis, end), component=field)
        for field, axis, end in held
    ]
    data = dde.data.PDE(square, residuals, conditions, 500, 500)
    return data, dde.nn.PFNN([2, *[[40] * 5] * 4, 5], "tanh", "zeros"), []


def helmholtz(dde):
    wave = 4 * np.pi
    sin = dde.backend.sin

    def residual(x, u):
        source = wave**2 * sin(wave * x[:, 0:1]) * sin(wave * x[:, 1:2])
        laplacian = dde.grad.hessian(u, x, i=0, j=0) + dde.grad.hessian(u, x, i=1, j=1)
        return laplacian + wave**2 * u + source

    net = dde.nn.FNN([2, 150, 150, 150, 1], "sin", "zeros")
    net.apply_output_transform(
        lambda x, u: x[:, 0:1] * (1 - x[:, 0:1]) * x[:, 1:2] * (1 - x[:, 1:2]) * u
    )
    return dde.data.PDE(dde.geometry.Rectangle([0, 0], [1, 1]), residual, [], 400, 80), net, []


def inverse_diffusion(dde):
    diffusivity = dde.Variable(2.0)

    def residual(x, u):
        forcing = dde.backend.exp(-x[:, 1:]) * dde.backend.sin(np.pi * x[:, :1]) * (1 - np.pi**2)
        return dde.grad.jacobian(u, x, j=1) - diffusivity * dde.grad.hessian(u, x) + forcing

    def exact(x):
        return np.sin(np.pi * x[:, :1]) * np.exp(-x[:, 1:])

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    sensors = np.stack([np.linspace(-1, 1, 10), np.ones(10)], 1)
    conditions = [
        dde.icbc.DirichletBC(domain, exact, lambda _, edge: edge),
        dde.icbc.IC(domain, exact, lambda _, initial: initial),
        dde.icbc.PointSetBC(sensors, exact(sensors)),
    ]
    data = dde.data.TimePDE(domain, residual, conditions, 40, 20, 10, anchors=sensors)
    return data, dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "zeros"), [diffusivity]


def inverse_lorenz(dde):
    sigma, rho, beta = unknowns = [dde.Variable(1.0) for _ in range(3)]

    def residuals(t, state):
        x, y, z = (state[:, k : k + 1] for k in range(3))
        rates = [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]
        return [dde.grad.jacobian(state, t, i=k) - rates[k] for k in range(3)]

    def constant(value):
        return lambda _: value

    span = dde.geometry.TimeDomain(0, 3)
    times = np.linspace(0.1, 3, 25)[:, None]
    conditions = []
    for k, start in enumerate([-8, 7, 27]):
        conditions += [
            dde.icbc.IC(span, constant(start), lambda _, initial: initial, component=k),
            dde.icbc.PointSetBC(times, start * np.cos((k + 1) * times), component=k),
        ]
    data = dde.data.PDE(span, residuals, conditions, 400, 2, anchors=times)
    return data, dde.nn.FNN([1, 40, 40, 40, 3], "tanh", "zeros"), unknowns


def deeponet(dde):
    """A physics-informed DeepONet for diffusion with a reaction, on 32 sources at a time."""

    def residual(x, u, source):
        return dde.grad.jacobian(u, x, j=1) - 0.01 * dde.grad.hessian(u, x) + 0.01 * u**2 - source

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, edge: edge),
        dde.icbc.IC(domain, lambda _: 0, lambda _, initial: initial),
    ]
    equation = dde.data.TimePDE(domain, residual, conditions, 200, 40, 20)
    sensors = np.linspace(0, 1, 50)[:, None]
    data = dde.data.PDEOperatorCartesianProd(
        equation, dde.data.GRF(length_scale=0.2), sensors, 64, [0], num_test=4, batch_size=32
    )
    net = dde.nn.DeepONetCartesianProd([50, 128, 128, 128], [2, 128, 128, 128], "tanh", "zeros")
    return data, net, []


PROBLEMS = {
    problem.__name__: problem
    for problem in (
        beam,
        navier_stokes,
        elasticity,
        helmholtz,
        inverse_diffusion,
        inverse_lorenz,
        deeponet,
    )
}


class _TimeIsUp(Exception):
    pass


def set_weights(dde, net):
    """Draw the same weights on both backends. torch stores each matrix transposed."""
    rng = np.random.default_rng(0)
    is_torch = dde.backend.backend_name == "pytorch"
    for weight in net.parameters():
        if weight.ndim == 2:
            shape = tuple(weight.shape)[::-1] if is_torch else tuple(weight.shape)
            drawn = rng.normal(0, (2 / sum(shape)) ** 0.5, shape).astype("float32")
            weight.data.copy_(dde.backend.as_tensor(drawn.T if is_torch else drawn))


def median_step(model, seconds, **options):
    """Train for so long, and return the median time in ms between evaluations of the network."""
    starts = []

    def clock(*_):
        starts.append(time.perf_counter())
        if starts[-1] > starts[0] + seconds and len(starts) > 20:
            raise _TimeIsUp

    hook = model.net.register_forward_pre_hook(clock)
    with contextlib.suppress(_TimeIsUp):
        model.train(iterations=10**6, verbose=0, **options)
    hook.remove()
    return round(1e3 * float(np.median(np.diff(starts))), 3)


def measure(backend, problem, seconds):
    os.environ["DDE_BACKEND"] = backend
    import deepxde as dde

    dde.config.set_random_seed(0)
    data, net, unknowns = PROBLEMS[problem](dde)
    set_weights(dde, net)
    model = dde.Model(data, net)
    model.compile("adam", lr=1e-3, external_trainable_variables=unknowns)
    history, _ = model.train(iterations=2, display_every=1, verbose=0)
    result = {"losses": [float(loss.sum()) for loss in history.loss_train]}
    result["ms"] = median_step(model, seconds)
    # DeepXDE does not resample an operator's points, and its batches do not suit L-BFGS.
    if isinstance(data, dde.data.PDE):
        data.train_distribution = "pseudo"  # The default sequence would give the same points.
        resampler = dde.callbacks.PDEPointResampler(period=1)
        result["resampled_ms"] = median_step(model, seconds, callbacks=[resampler])
        dde.optimizers.set_LBFGS_options(gtol=0)
        model.compile("L-BFGS", external_trainable_variables=unknowns)
        result["lbfgs_ms"] = median_step(model, seconds)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", choices=["paddle", "pytorch"])
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each kind of training")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        result = measure(**vars(arguments))
    print(json.dumps(result))
