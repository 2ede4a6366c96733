"""A network learns the deflection of an Euler-Bernoulli beam from its equation alone.

The beam has unit length and stiffness, is clamped at x = 0, is free at x = 1, and carries a uniform
load:

    u'''' = 1,    u(0) = u'(0) = 0,    u''(1) = u'''(1) = 0.
"""

import argparse
import importlib.util
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import framework as fw

LOAD = 1.0
POINTS = 32
STEPS = 3000
QUICK_STEPS = 300
LEARNING_RATE = 5e-3
TOLERANCE = 0.01


def exact_deflection(x: np.ndarray) -> np.ndarray:
    """Evaluate the solution in closed form."""
    return LOAD * x**2 * (x**2 - 4 * x + 6) / 24


def beam_loss(net: fw.nn.Layer, x: fw.Tensor) -> fw.Tensor:
    """Measure the equation's residual at `x`, whose first and last points are the beam's ends."""
    u = [net(x)]  # u[k] is the kth derivative.
    for _ in range(4):
        u.append(fw.grad(u[-1], x, create_graph=True)[0])
    boundary = u[0][0] ** 2 + u[1][0] ** 2 + u[2][-1] ** 2 + u[3][-1] ** 2
    return ((u[4] - LOAD) ** 2).mean() + boundary.sum()


def train(net: fw.nn.Layer, steps: int) -> list[float]:
    """Train with Adam, and return each step's loss.

    The learning rate is held for half of the steps, and then falls a hundredfold.
    """
    from tqdm import trange

    schedule = fw.optimizer.lr.LambdaDecay(
        LEARNING_RATE, lambda step: 0.01 ** max(0.0, 2 * step / steps - 1)
    )
    optimizer = fw.optimizer.Adam(schedule, parameters=net.parameters())

    @fw.jit.to_static(full_graph=True)
    def step(points: fw.Tensor) -> fw.Tensor:
        x = points.detach()
        x.stop_gradient = False
        loss = beam_loss(net, x)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.detach()

    points = fw.linspace(0, 1, POINTS).reshape([POINTS, 1])
    losses = []
    with trange(steps, desc="Training", unit="step") as progress:
        for _ in progress:
            losses.append(float(step(points)))
            schedule.step()
            progress.set_postfix_str(f"loss {losses[-1]:.2e}", refresh=False)
    return losses


def plot(x: np.ndarray, learned: np.ndarray, losses: Sequence[float], path: Path) -> None:
    """Save the two deflections beside the loss."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    beam, history = figure.subplots(1, 2)
    beam.plot(x, exact_deflection(x), linewidth=4, color="lightgrey", label="exact")
    beam.plot(x, learned, "--", label="network")
    beam.set(xlabel="x", ylabel="deflection", title="Cantilever under a uniform load")
    beam.invert_yaxis()
    beam.legend()
    history.semilogy(losses, linewidth=0.8)
    history.set(xlabel="step", ylabel="loss", title="Training")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str] | None = None) -> int:
    """Check the derivatives, train and report. Return 1 if a full run misses the solution."""
    parser = argparse.ArgumentParser(
        description="Train a network on the beam equation u'''' = load."
    )
    parser.add_argument(
        "--quick", action="store_true", help="a short run, too short to be accurate"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="where to save beam.png"
    )
    options = parser.parse_args(argv)

    fw.seed(0)
    net = fw.nn.Sequential(
        fw.nn.Linear(1, 20), fw.nn.Tanh(), fw.nn.Linear(20, 20), fw.nn.Tanh(), fw.nn.Linear(20, 1)
    )
    start = time.perf_counter()
    fw.testing.check_vjp(net, [fw.to_tensor([[0.2], [0.5], [0.9]])], order=4)
    seconds = time.perf_counter() - start
    print(f"Derivatives to order 4: eager, compiled and finite differences agree ({seconds:.1f} s)")

    losses = train(net, QUICK_STEPS if options.quick else STEPS)

    x = np.linspace(0, 1, 201)
    learned = net(fw.to_tensor(x[:, None], fw.get_default_dtype())).numpy()[:, 0]
    error = np.linalg.norm(learned - exact_deflection(x)) / np.linalg.norm(exact_deflection(x))
    print(f"Relative L2 error against the exact solution: {error:.4%}")
    if importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib to get a plot.")
    else:
        plot(x, learned, losses, options.out / "beam.png")
        print(f"Saved {options.out / 'beam.png'}")
    return 0 if options.quick or error < TOLERANCE else 1
