"""Solves Laplace's equation with PaddleScience, on any number of ranks, and prints the results.

Every batch is the whole data set, so the results do not depend on how the ranks share it.
"""

import json
import sys

import numpy as np
import paddle
import ppsci

POINTS = 64
EPOCHS = 3
FOLDER = sys.argv[1]
RANKS = paddle.distributed.get_world_size()


def exact(point):
    return np.cos(point["x"]) * np.cosh(point["y"])


def solver(epochs, folder, **options):
    np.random.seed(0)
    # Only rank 0's weights count.
    rng = np.random.default_rng(paddle.distributed.get_rank())
    model = ppsci.arch.MLP(("x", "y"), ("u",), 2, 12)
    for _, parameter in sorted(model.named_parameters()):
        parameter.set_value(rng.normal(0, 0.3, parameter.shape))
    square = ppsci.geometry.Rectangle((0, 0), (1, 1))
    value = {"u": lambda out: out["u"]}
    mse = ppsci.loss.MSELoss()
    data = {"dataset": "NamedArrayDataset", "batch_size": POINTS // RANKS}
    batches = data | {"iters_per_epoch": RANKS}
    equations = ppsci.equation.Laplace(2).equations
    constraints = {
        "in": ppsci.constraint.InteriorConstraint(
            equations, {"laplace": 0}, square, dict(batches), mse
        ),
        "edge": ppsci.constraint.BoundaryConstraint(
            value, {"u": exact}, square, dict(batches), mse
        ),
    }
    # Two ranks cannot share 25 points evenly.
    validator = ppsci.validate.GeometryValidator(
        value,
        {"u": exact},
        square,
        {"dataset": "NamedArrayDataset", "batch_size": 8, "total_size": 25},
        mse,
        metric={"error": ppsci.metric.L2Rel()},
    )
    schedule = ppsci.optimizer.lr_scheduler.Cosine(EPOCHS, 10, 0.02)()
    return ppsci.solver.Solver(
        model,
        constraints,
        f"{FOLDER}/{folder}",
        ppsci.optimizer.Adam(schedule)(model),
        epochs=epochs,
        iters_per_epoch=10,
        validator={"exact": validator},
        **options,
    )


def results(trained):
    line = np.linspace(0, 1, 5)[:, None]
    u = trained.predict({"x": line, "y": line**2}, return_numpy=True)["u"]
    return [trained.eval()[0], *u.ravel().tolist()]


paddle.set_default_dtype("float64")
whole = solver(EPOCHS, "whole")
whole.train()
found = {"whole": results(whole)}

solver(1, "part").train()
if RANKS > 1:
    paddle.distributed.barrier()
resumed = solver(EPOCHS, "part", checkpoint_path=f"{FOLDER}/part/checkpoints/latest")
resumed.train()
found["resumed"] = results(resumed)

if RANKS == 1:
    spec = {key: paddle.static.InputSpec([None, 1], "float64", key) for key in "xy"}
    whole.export([spec], f"{FOLDER}/exported")
    line = paddle.linspace(0, 1, 5)[:, None]
    found["exported"] = paddle.jit.load(f"{FOLDER}/exported")(line, line**2)["u"][:, 0].tolist()

with open(f"{FOLDER}/rank{paddle.distributed.get_rank()}.json", "w") as file:
    json.dump(found, file)
