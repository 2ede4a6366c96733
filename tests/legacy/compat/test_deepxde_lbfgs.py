"""DeepXDE's L-BFGS loop ends when a `step` adds exactly one to `n_iter`, or at `maxiter`."""

import os
import subprocess
import sys

PROGRAM = """
import framework as fw

fw.compat.install_as_paddle()
import deepxde as dde


class Rounds(dde.callbacks.Callback):
    count = 0

    def on_epoch_end(self):
        self.count += 1
        assert self.count < 10, "it would never end"


for dtype, evaluations, loss in [("float64", 3000, 1e-8), ("float32", 400, 1e-5)]:
    dde.config.set_random_seed(3)
    dde.config.set_default_float(dtype)
    line = dde.geometry.Interval(0, 1)
    start = dde.icbc.DirichletBC(line, lambda x: 1, lambda x, on: on and x[0] < 0.5)
    data = dde.data.PDE(line, lambda x, u: dde.grad.jacobian(u, x) + u, start, 12, 2)
    model = dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    model.compile("L-BFGS")
    # The second call starts where nothing is left to do.
    for _ in range(2):
        history, _ = model.train(callbacks=[Rounds()], verbose=0)
    assert history.loss_train[-1].sum() < loss
    assert model.opt.state_dict()["state"]["func_evals"] < evaluations
"""


def test_deepxde_sees_that_it_has_converged(pytestconfig):
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {"DDE_BACKEND": "paddle", "MPLBACKEND": "agg"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
