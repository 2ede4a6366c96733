"""PaddleScience's own Solver, on Paddle or on primgrad.

    python paddlescience.py paddle|fw-eager|fw-auto cavity|plate  ->  one JSON line

Every engine starts from the same weights and points, so `losses` must agree to 0.2%.
Paddle runs with prim off, which is faster here; with it on, its cavity losses leave the others' at the second step.
`make bench` installs PaddleScience; docs/paddlescience.md says how to do so by hand.
"""
import contextlib
import json
import sys
import tempfile
import time

import numpy as np

STEPS, WARM_UP = 60, 10


def loader(points):
    return {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 1, "batch_size": points}


def cavity(ppsci, square):
    """Steady Navier-Stokes under a moving lid."""
    equation = ppsci.equation.NavierStokes(0.01, 1.0, 2, False)
    inside = dict.fromkeys(equation.equations, 0)
    walls = {"u": lambda out: out["u"], "v": lambda out: out["v"]}
    lid = {"u": lambda point: (point["y"] > 0.999).astype("float32"), "v": 0}
    return ppsci.arch.MLP(("x", "y"), ("u", "v", "p"), 5, 50), [
        ppsci.constraint.InteriorConstraint(equation.equations, inside, square, loader(2500), ppsci.loss.MSELoss(), name="in"),
        ppsci.constraint.BoundaryConstraint(walls, lid, square, loader(400), ppsci.loss.MSELoss(), name="walls"),
    ]


def plate(ppsci, square):
    """The biharmonic equation."""
    equation = ppsci.equation.Biharmonic(2, -1.0, 1.0)
    edge = {"u": lambda out: out["u"]}
    return ppsci.arch.MLP(("x", "y"), ("u",), 4, 32), [
        ppsci.constraint.InteriorConstraint(equation.equations, {"biharmonic": 0}, square, loader(1000), ppsci.loss.MSELoss(), name="in"),
        ppsci.constraint.BoundaryConstraint(edge, {"u": 0}, square, loader(200), ppsci.loss.MSELoss(), name="edge"),
    ]


def measure(engine, problem, folder):
    import ppsci

    np.random.seed(0)
    model, constraints = {"cavity": cavity, "plate": plate}[problem](ppsci, ppsci.geometry.Rectangle((0, 0), (1, 1)))
    rng = np.random.default_rng(0)
    for p in model.parameters():
        p.set_value(rng.normal(0, (2 / sum(p.shape)) ** 0.5, p.shape).astype("float32"))
    seen, report = [], ppsci.solver.printer.update_train_loss

    def watch(solver, losses, *rest):
        seen.append((float(losses["loss"]), time.perf_counter()))
        report(solver, losses, *rest)

    ppsci.solver.printer.update_train_loss = watch
    optimizer = ppsci.optimizer.Adam(1e-3)(model)
    ppsci.solver.Solver(model, {c.name: c for c in constraints}, folder, optimizer, epochs=1, iters_per_epoch=STEPS).train()
    losses, clock = zip(*seen)
    return {"engine": engine, "problem": problem, "losses": losses[:WARM_UP],
            "ms": round(1e3 * (clock[-1] - clock[WARM_UP]) / (STEPS - 1 - WARM_UP), 2)}


def main(engine, problem):
    with contextlib.ExitStack() as stack:
        if engine != "paddle":
            import framework as fw

            fw.compat.install_as_paddle()
        if engine == "fw-auto":
            stack.enter_context(fw.jit.auto_compile())
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        result = measure(engine, problem, stack.enter_context(tempfile.TemporaryDirectory()))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
