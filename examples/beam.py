"""An inverse problem: a beam's stiffness, from its deflection at three points.

The beam has unit length, is clamped at x = 0, is free at x = 1, and carries the load q = sin(pi x):

    EI u'''' = q,    u(0) = u'(0) = 0,    u''(1) = u'''(1) = 0.

A network stands for the deflection u. The stiffness EI is one more parameter, trained with it.
"""

import argparse
from pathlib import Path

import numpy as np

import framework as fw

TRUE_STIFFNESS = 0.25
SENSORS = np.array([[0.4], [0.7], [1.0]])


def exact(x: np.ndarray) -> np.ndarray:
    """The deflection in closed form. Training sees it only at the sensors."""
    bending = np.sin(np.pi * x) / np.pi**4 - x / np.pi**3 + (3 * x**2 - x**3) / (6 * np.pi)
    return bending / TRUE_STIFFNESS


class Beam(fw.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.deflection = fw.nn.Sequential(fw.nn.Linear(1, 20), fw.nn.Tanh(), fw.nn.Linear(20, 1))
        # Its logarithm is trained, so that the stiffness stays positive. The first guess is 1.
        zero = fw.nn.initializer.Constant(0.0)
        self.log_stiffness = self.create_parameter([], default_initializer=zero)


def loss_of(beam: Beam, x: fw.Tensor, sensors: fw.Tensor, measured: fw.Tensor) -> fw.Tensor:
    """Add up the squared residuals. The first and the last of the points `x` are the ends."""
    u = [beam.deflection(x)]  # u[k] is the kth derivative.
    for _ in range(4):
        u += fw.grad(u[-1], x, create_graph=True)
    equation = beam.log_stiffness.exp() * u[4] - fw.sin(np.pi * x)
    ends = fw.concat([u[0][0], u[1][0], u[2][-1], u[3][-1]])
    misfit = beam.deflection(sensors) - measured
    return (equation**2).mean() + (ends**2).sum() + (misfit**2).sum()


def train(beam: Beam, iterations: int) -> list[float]:
    """Fit the beam to its equation and the sensors, and return each iteration's stiffness."""
    x = fw.to_tensor(np.linspace(0, 1, 50)[:, None], stop_gradient=False)
    sensors = fw.to_tensor(SENSORS)
    measured = fw.to_tensor(exact(SENSORS))
    history = []

    def record(iteration: int, loss: float) -> None:
        history.append(beam.log_stiffness.exp().item())

    optimizer = fw.optimizer.SSBroyden(beam.parameters(), max_iter=iterations, callback=record)

    @fw.jit.to_static
    def closure() -> fw.Tensor:
        optimizer.clear_grad()
        loss = loss_of(beam, x, sensors, measured)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return history


def plot(x: np.ndarray, learned: np.ndarray, history: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    shape, progress = figure.subplots(1, 2)
    shape.plot(x, exact(x), linewidth=4, color="lightgrey", label="exact")
    shape.plot(x, learned, "--", label="network")
    shape.plot(SENSORS, exact(SENSORS), "o", label="sensors")
    shape.set(xlabel="x", ylabel="deflection", title="The beam")
    shape.invert_yaxis()
    shape.legend()
    progress.semilogy(np.abs(np.array(history) / TRUE_STIFFNESS - 1))
    progress.set(xlabel="iteration", ylabel="relative error", title="The stiffness")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description="Find a beam's stiffness from its deflection.")
    parser.add_argument(
        "--quick", action="store_true", help="a short run, too short to be accurate"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="where to save beam.png"
    )
    options = parser.parse_args()

    fw.set_default_dtype("float64")
    fw.seed(0)
    beam = Beam()
    history = train(beam, 50 if options.quick else 2000)

    x = np.linspace(0, 1, 201)[:, None]
    learned = beam.deflection(fw.to_tensor(x)).numpy()
    error = np.linalg.norm(learned - exact(x)) / np.linalg.norm(exact(x))
    print(f"Stiffness: {history[-1]:.6f}, where the true one is {TRUE_STIFFNESS}")
    print(f"Relative L2 error against the exact solution: {error:.2e}")
    plot(x, learned, history, options.out / "beam.png")


if __name__ == "__main__":
    main()
