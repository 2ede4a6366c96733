"""DeepXDE programs. Run with problem names, it trains each and prints one JSON line of results."""

import json
import math
import sys
import tempfile

import numpy as np

import framework as fw

fw.compat.install_as_paddle()

import deepxde as dde  # noqa: E402
import paddle  # noqa: E402

jacobian, hessian = dde.grad.jacobian, dde.grad.hessian


def everywhere(_x, on_boundary):
    return on_boundary


def at(position):
    return lambda x, on_boundary: on_boundary and np.isclose(x[0], position)


def train(data, net, lbfgs, variables=None):
    """A few steps of Adam, which must lower the loss, and then L-BFGS."""
    model = dde.Model(data, net)
    model.compile("adam", lr=0.003, external_trainable_variables=variables)
    history, _ = model.train(iterations=10, verbose=0)
    assert history.loss_train[-1].sum() < history.loss_train[0].sum()
    dde.optimizers.LBFGS_options.update(maxiter=lbfgs, iter_per_step=lbfgs, fun_per_step=3 * lbfgs)
    model.compile("L-BFGS", external_trainable_variables=variables)
    model.train(verbose=0)
    return model


def error(model, geometry, exact):
    x = geometry.random_points(100)
    return dde.metrics.l2_relative_error(exact(x), model.predict(x))


def fnn(*widths):
    return dde.nn.FNN(list(widths), "tanh", "Glorot uniform")


def forward():
    line = dde.geometry.Interval(-1, 1)
    ends = dde.icbc.DirichletBC(line, lambda x: 0, everywhere)
    data = dde.data.PDE(
        line, lambda x, u: hessian(u, x) + np.pi**2 * paddle.sin(np.pi * x), ends, 24, 2
    )
    return error(train(data, fnn(1, 16, 1), 80), line, lambda x: np.sin(np.pi * x))


def inverse():
    line, rate, x = dde.geometry.Interval(0, 1), dde.Variable(0.5), np.linspace(0, 1, 8)[:, None]
    observed = dde.icbc.PointSetBC(x, np.exp(-2 * x))
    data = dde.data.PDE(line, lambda x, u: jacobian(u, x) + rate * u, observed, 16, 2)
    train(data, fnn(1, 12, 1), 80, [rate])
    return abs(rate.item() / 2 - 1)


def ode_system():
    def equations(t, y):
        return [jacobian(y, t, i=0) - y[:, 1:], jacobian(y, t, i=1) + y[:, :1]]

    time = dde.geometry.TimeDomain(0, 3)
    starts = [
        dde.icbc.IC(time, lambda t: 0, everywhere, 0),
        dde.icbc.IC(time, lambda t: 1, everywhere, 1),
    ]
    model = train(dde.data.PDE(time, equations, starts, 20, 2), fnn(1, 12, 2), 150)
    return error(model, time, lambda t: np.hstack([np.sin(t), np.cos(t)]))


def beam():
    line = dde.geometry.Interval(0, 1)
    conditions = [
        dde.icbc.DirichletBC(line, lambda x: 0, at(0)),
        dde.icbc.NeumannBC(line, lambda x: 0, at(0)),
        dde.icbc.OperatorBC(line, lambda x, u, _: hessian(u, x), at(1)),
        dde.icbc.OperatorBC(line, lambda x, u, _: jacobian(hessian(u, x), x), at(1)),
    ]
    data = dde.data.PDE(line, lambda x, u: hessian(hessian(u, x), x) + 1, conditions, 12, 2)
    return error(
        train(data, fnn(1, 12, 1), 200), line, lambda x: -(x**4) / 24 + x**3 / 6 - x**2 / 4
    )


def elasticity():
    """Navier's equations with both Lamé constants 1, and the displacement (x y, x^2)."""

    def equations(x, u):
        dilation = jacobian(u, x, i=0, j=0) + jacobian(u, x, i=1, j=1)
        laplacians = [sum(hessian(u, x, component=k, i=j, j=j) for j in range(2)) for k in range(2)]
        return [
            laplacians[k] + 2 * jacobian(dilation, x, j=k) - force for k, force in enumerate((0, 4))
        ]

    def exact(x):
        return x[:, :1] * x[:, ::-1]

    square = dde.geometry.Rectangle([0, 0], [1, 1])
    edges = [
        dde.icbc.DirichletBC(square, lambda x: exact(x)[:, :1], everywhere, 0),
        dde.icbc.DirichletBC(square, lambda x: exact(x)[:, 1:], everywhere, 1),
    ]
    net = dde.nn.PFNN([2, [10, 10], 2], "tanh", "Glorot uniform")
    return error(train(dde.data.PDE(square, equations, edges, 24, 24), net, 220), square, exact)


def deeponet():
    """The antiderivative of a + b x, from four samples of it."""
    coefficients = np.random.uniform(-1, 1, (60, 2)).astype("float32")
    sensors, x = np.linspace(0, 1, 4, dtype="float32"), np.linspace(0, 1, 10, dtype="float32")
    samples, integrals = coefficients @ [sensors**0, sensors], coefficients @ [x, x**2 / 2]
    sets = (samples[:40], x[:, None]), integrals[:40], (samples[40:], x[:, None]), integrals[40:]
    net = dde.nn.DeepONetCartesianProd([4, 8], [1, 8, 8], "tanh", "Glorot normal")
    model = train(dde.data.TripleCartesianProd(*sets), net, 80)
    return dde.metrics.l2_relative_error(sets[3], model.predict(sets[2]))


def fractional():
    """Both one-sided derivatives of order 1.5, whose weights DeepXDE lists as a sparse matrix."""

    def one_sided(x):
        """The derivative from the left of x^2 (1 - x)^2, term by term."""
        terms = [(1, 2), (-2, 3), (1, 4)]
        return sum(c * math.gamma(n + 1) / math.gamma(n - 0.5) * x ** (n - 1.5) for c, n in terms)

    def equation(x, u, weights):
        derivatives = dde.backend.sparse_dense_matmul(dde.backend.sparse_tensor(*weights), u)
        x = x[: len(derivatives)]
        return derivatives - one_sided(x) - one_sided(1 - x)

    line = dde.geometry.Interval(0, 1)
    data = dde.data.FPDE(
        line, equation, 1.5, [], [400], num_domain=10, train_distribution="uniform"
    )
    net = fnn(1, 8, 1)
    net.apply_output_transform(lambda x, u: (x * (1 - x)) ** 2 * u)
    return error(train(data, net, 20), line, lambda x: (x * (1 - x)) ** 2)


def checkpoint():
    """The difference between resuming from a file and carrying on."""
    line = dde.geometry.Interval(0, 1)
    data = dde.data.Function(line, np.sin, 10, 10)
    models = [
        dde.Model(data, dde.nn.FNN([1, 6, 1], "swish", "He normal", ["l2", 0.01])) for _ in range(2)
    ]
    for model in models:
        model.compile("adamw", lr=0.01, decay=("inverse time", 0.1, 0.1))
    models[0].train(iterations=5, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        models[1].restore(models[0].save(f"{folder}/model"))
    for model in models:
        model.train(iterations=5, verbose=0)
    return error(models[1], line, models[0].predict)


if __name__ == "__main__":
    results = {"prim": paddle.base.core._is_eager_prim_enabled()}
    for name in sys.argv[1:]:
        dde.config.set_random_seed(0)
        results[name] = float(globals()[name]())
    print(json.dumps(results))
