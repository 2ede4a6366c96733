"""One physics-informed network, trained on the summed loss and by Jacobian descent.

    u'' = f on [-1, 1],    u(-1) and u(1) given,    with the solution u = sin(5 pi x) + x.

The residual's gradient is far longer than the boundary's, so a step down their sum can raise the
boundary loss. UPGrad and ConFIG look for an update that harms neither.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import framework as fw
from framework.autojac.aggregation import Aggregator, ConFIG, QuadprogProjector, Sum, UPGrad

WAVE = 5 * np.pi
CHECK_EVERY = 50


def exact(x: fw.Tensor) -> fw.Tensor:
    return fw.sin(WAVE * x) + x


def losses(net: fw.nn.Layer, inside: fw.Tensor, ends: fw.Tensor) -> list[fw.Tensor]:
    x = inside.detach()
    x.stop_gradient = False
    (u_x,) = fw.grad(net(x), x, create_graph=True)
    (u_xx,) = fw.grad(u_x, x, create_graph=True)
    return [
        ((u_xx + WAVE**2 * fw.sin(WAVE * x)) ** 2).mean(),
        ((net(ends) - exact(ends)) ** 2).mean(),
    ]


def train(name: str, aggregator: Aggregator, steps: int) -> list[float]:
    """The relative L2 error along the way. Every call starts from the same weights."""
    fw.seed(0)
    nn = fw.nn
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = fw.optimizer.Adam(parameters=net.parameters())
    inside, ends, test = (fw.linspace(-1, 1, count).unsqueeze(1) for count in (128, 2, 501))

    @fw.jit.to_static
    def step() -> None:
        fw.autojac.backward(losses(net, inside, ends), inputs=net.parameters())
        fw.autojac.jac_to_grad(net.parameters(), aggregator)
        optimizer.step()
        optimizer.clear_grad()

    errors = []
    for k in trange(1, steps + 1, desc=name, leave=False, disable=None):
        optimizer.set_lr(5e-3 * 0.02 ** (k / steps))
        step()
        if k % CHECK_EVERY == 0:
            with fw.no_grad():
                errors.append(
                    float(fw.linalg.norm(net(test) - exact(test)) / fw.linalg.norm(exact(test)))
                )
    return errors


def plot(errors: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, history in errors.items():
        axes.semilogy(CHECK_EVERY * np.arange(1, len(history) + 1), history, label=name)
    axes.set(
        xlabel="Adam steps",
        ylabel="Relative L2 error",
        title="A Poisson problem with conflicting losses",
    )
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Train a PINN on the summed loss, with UPGrad and with ConFIG."
    )
    parser.add_argument(
        "--quick", action="store_true", help="a short run, too short to be accurate"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build"), metavar="DIR", help="where to save the plot"
    )
    options = parser.parse_args()

    # The default reg_eps, which is relative to the longest gradient, would drown the boundary's.
    aggregators = {
        "summed loss": Sum(),
        "UPGrad": UPGrad(projector=QuadprogProjector(0, 1e-12)),
        "ConFIG": ConFIG(),
    }
    errors = {
        name: train(name, aggregator, 100 if options.quick else 8000)
        for name, aggregator in aggregators.items()
    }
    for name, history in errors.items():
        print(f"Relative L2 error with {name}: {history[-1]:.2e}")
    plot(errors, options.out / "pinn_jacobian_descent.png")


if __name__ == "__main__":
    main()
