"""A physics-informed network for Poisson's equation, trained on several processes.

    mpiexec -n 2 python examples/pinn_mpi.py

    -(u_xx + u_yy) = 2 pi^2 sin(pi x) sin(pi y)  on the unit square,    u = 0 on its edge.

Each rank takes an equal share of the points, and `DataParallel` averages the gradients.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from tqdm import trange

import framework as fw


class Solution(fw.nn.Layer):
    """Zero on the edge by construction, so the equation is the whole loss."""

    def __init__(self) -> None:
        super().__init__()
        layers = [
            layer
            for a, b in pairwise([2, 32, 32, 32])
            for layer in (fw.nn.Linear(a, b), fw.nn.Tanh())
        ]
        self.net = fw.nn.Sequential(*layers, fw.nn.Linear(32, 1))

    def forward(self, points: fw.Tensor) -> fw.Tensor:
        x, y = points[:, :1], points[:, 1:]
        return 16 * x * (1 - x) * y * (1 - y) * self.net(points)


def exact(points: fw.Tensor) -> fw.Tensor:
    return fw.sin(np.pi * points[:, :1]) * fw.sin(np.pi * points[:, 1:])


def residual_loss(model: fw.nn.Layer, points: fw.Tensor) -> fw.Tensor:
    points = points.detach()
    points.stop_gradient = False
    second = fw.autograd.hessian(model(points), points, batch_axis=0)
    laplacian = second[:, 0, :1] + second[:, 1, 1:]
    return ((laplacian + 2 * np.pi**2 * exact(points)) ** 2).mean()


def train(model: fw.DataParallel, points: fw.Tensor, steps: int) -> None:
    schedule = fw.optimizer.lr.CosineAnnealingDecay(5e-3, steps)
    optimizer = fw.optimizer.Adam(schedule, parameters=model.parameters())

    def step(points: fw.Tensor) -> fw.Tensor:
        loss = residual_loss(model, points)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return fw.parallel.pmean(loss.detach(), "ranks")

    compiled = fw.parallel.pmap(step, "ranks", backend="mpi")
    with trange(steps, desc="Adam", unit="step", disable=fw.parallel.get_rank() != 0) as progress:
        for _ in progress:
            progress.set_postfix_str(f"loss {float(compiled(points)):.2e}", refresh=False)
            schedule.step()


def plot(error: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 4), layout="constrained")
    axes, largest = figure.subplots(), np.abs(error).max()
    figure.colorbar(
        axes.imshow(
            error, origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", vmin=-largest, vmax=largest
        )
    )
    axes.set(xlabel="x", ylabel="y", title="Network minus exact solution")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Solve Poisson's equation with a network, on every MPI rank."
    )
    parser.add_argument(
        "--quick", action="store_true", help="a short run, too short to be accurate"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build"), metavar="DIR", help="where to save the plot"
    )
    options = parser.parse_args()
    count, steps = (256, 50) if options.quick else (4096, 2000)
    rank, ranks = fw.parallel.get_rank(), fw.parallel.get_world_size()

    fw.seed(0)
    model = fw.DataParallel(Solution())
    shares = np.random.default_rng(0).uniform(size=(ranks, count // ranks, 2))
    train(model, fw.to_tensor(shares[rank], "float32"), steps)

    if rank == 0:
        grid = fw.to_tensor(
            np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), -1).reshape(-1, 2), "float32"
        )
        with fw.no_grad():
            truth, error = exact(grid).numpy(), (model(grid) - exact(grid)).numpy()
        relative_error = np.linalg.norm(error) / np.linalg.norm(truth)
        print(f"Relative L2 error against the exact solution: {relative_error:.2e}")
        plot(error.reshape(101, 101), options.out / "pinn_mpi.png")


if __name__ == "__main__":
    main()
