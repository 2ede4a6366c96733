"""A physics-informed network for Burgers' equation, trained by Levenberg-Marquardt in float64.

    u_t + u u_x = nu u_xx  on [-1, 1] x [0, 1],    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0.

With nu = 0.01 / pi, a shock forms at x = 0.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.stats import qmc
from tqdm import tqdm

import framework as fw

NU = 0.01 / np.pi


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    origin = x[..., None] - np.sqrt(4 * NU * t)[..., None] * nodes
    density = weights * np.exp(-np.cos(np.pi * origin) / (2 * np.pi * NU))
    return -(np.sin(np.pi * origin) * density).sum(-1) / density.sum(-1)


class Solution(fw.nn.Layer):
    """Meets the initial and boundary conditions by construction, so the loss is the equation's."""

    def __init__(self) -> None:
        super().__init__()
        layers = [
            layer
            for a, b in pairwise([2, 20, 20, 20, 20])
            for layer in (fw.nn.Linear(a, b), fw.nn.Tanh())
        ]
        self.net = fw.nn.Sequential(*layers, fw.nn.Linear(20, 1))

    def forward(self, points: fw.Tensor) -> fw.Tensor:
        x, t = points[:, :1], points[:, 1:]
        return -fw.sin(np.pi * x) + t * (1 - x * x) * self.net(points)


def residuals(solution: Solution, points: fw.Tensor) -> fw.Tensor:
    """The equation's error at each point, scaled so that the squares add up to their mean."""
    points = points.detach()
    points.stop_gradient = False
    u = solution(points)
    (slopes,) = fw.grad(u, points, create_graph=True)
    u_x, u_t = slopes[:, :1], slopes[:, 1:]
    u_xx = fw.grad(u_x, points, create_graph=True)[0][:, :1]
    return (u_t + u * u_x - NU * u_xx) / len(points) ** 0.5


def collocation_points(count: int) -> fw.Tensor:
    """Sobol points, crowded around the shock."""
    points = qmc.Sobol(2, seed=0).random(count) * [2, 1] - [1, 0]
    points[:, 0] = np.sinh(4 * points[:, 0]) / np.sinh(4)
    return fw.to_tensor(points)


def train(solution: Solution, points: fw.Tensor, iterations: int) -> None:
    with tqdm(total=iterations, desc="Levenberg-Marquardt") as progress:

        def report(iteration: int, loss: float) -> None:
            progress.set_postfix_str(f"loss {loss:.2e}", refresh=False)
            progress.update()

        optimizer = fw.optimizer.LevenbergMarquardt(
            solution.parameters(), max_iter=iterations, callback=report
        )
        optimizer.step(lambda: residuals(solution, points))
    print(f"Stopped at: {optimizer.stop_reason}")


def plot(x: np.ndarray, t: np.ndarray, learned: np.ndarray, truth: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    field, cuts = figure.subplots(1, 2)
    figure.colorbar(field.pcolormesh(t, x, learned, cmap="RdBu_r", vmin=-1, vmax=1), label="u")
    field.set(xlabel="t", ylabel="x", title="Network")
    for row in (len(t) // 4, len(t) // 2, -1):
        cuts.plot(x[row], truth[row], linewidth=4, color="lightgrey")
        cuts.plot(x[row], learned[row], "--", label=f"t = {t[row, 0]:.2f}")
    cuts.set(xlabel="x", ylabel="u", title="Against the exact solution, in grey")
    cuts.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Solve Burgers' equation with a physics-informed network."
    )
    parser.add_argument(
        "--quick", action="store_true", help="a short run, too short to be accurate"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build"), metavar="DIR", help="where to save the plot"
    )
    options = parser.parse_args()
    count, iterations = (256, 5) if options.quick else (4096, 50)

    fw.set_default_dtype("float64")
    fw.seed(0)
    solution = Solution()
    train(solution, collocation_points(count), iterations)

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    with fw.no_grad():
        learned = solution(fw.to_tensor(np.stack([x, t], -1).reshape(-1, 2)))
    learned = learned.numpy().reshape(x.shape)
    truth = exact(x, t)
    relative_error = np.linalg.norm(learned - truth) / np.linalg.norm(truth)
    print(f"Relative L2 error against the exact solution: {relative_error:.2e}")
    plot(x, t, learned, truth, options.out / "burgers.png")


if __name__ == "__main__":
    main()
