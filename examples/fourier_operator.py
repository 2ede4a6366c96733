"""A Fourier neural operator that learns to solve a nonlinear equation from the equation alone.

    -nu u'' + u + u^3 = f  on the periodic unit interval.

The network maps the whole function f to u. Its loss is the equation's residual, whose derivatives
are spectral, so it sees no solution in training. It is then tested on a grid four times as fine.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import framework as fw

NU = 0.002
POINTS = 64
WAVES = 6


class SpectralConvolution(fw.nn.Layer):
    """Mixes the channels with a complex matrix for each of the lowest frequencies."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        initializer = fw.nn.initializer.Normal(std=0.5 / width)
        self.pairs = self.create_parameter(
            [modes, width, width, 2], default_initializer=initializer
        )

    def forward(self, x: fw.Tensor) -> fw.Tensor:
        spectrum = fw.fft.rfft(x, axis=1)[:, : self.modes]
        mixed = fw.einsum("bki,kio->bko", spectrum, fw.as_complex(self.pairs))
        return fw.fft.irfft(mixed, x.shape[1], axis=1)


class FourierOperator(fw.nn.Layer):
    def __init__(self, width: int = 16, modes: int = 16, depth: int = 3) -> None:
        super().__init__()
        self.lift = fw.nn.Linear(1, width)
        self.spectral = fw.nn.LayerList([SpectralConvolution(width, modes) for _ in range(depth)])
        self.pointwise = fw.nn.LayerList([fw.nn.Linear(width, width) for _ in range(depth)])
        self.project = fw.nn.Linear(width, 1)

    def forward(self, f: fw.Tensor) -> fw.Tensor:
        x = self.lift(f.unsqueeze(-1))
        for spectral, pointwise in zip(self.spectral, self.pointwise, strict=True):
            x = x + fw.tanh(spectral(x) + pointwise(x))
        return self.project(x).squeeze(-1)


def random_sources(count: int, points: int) -> fw.Tensor:
    """Smooth periodic functions, each a sum of a few waves."""
    amplitudes = fw.as_complex(fw.randn([count, WAVES, 2])) / (2 + fw.arange(WAVES))
    return fw.fft.irfft(amplitudes, points, norm="forward")


def linear_symbol(points: int) -> fw.Tensor:
    """What -nu u'' + u multiplies each frequency by."""
    return 1 + NU * (2 * np.pi * fw.fft.rfftfreq(points, 1 / points)) ** 2


def residual(u: fw.Tensor, f: fw.Tensor) -> fw.Tensor:
    """The equation's error, divided by its linear part so that all frequencies weigh alike."""
    points = u.shape[1]
    return u + fw.fft.irfft(fw.fft.rfft(u**3 - f) / linear_symbol(points), points)


def exact(f: np.ndarray) -> np.ndarray:
    """Solve by Newton's method, with second differences on the grid."""
    points = f.shape[1]
    identity = np.eye(points)
    second = (np.roll(identity, 1, 0) + np.roll(identity, -1, 0) - 2 * identity) * points**2
    linear = identity - NU * second
    u = np.zeros(f.shape)
    for _ in range(20):
        jacobian = linear + 3 * u[:, :, None] ** 2 * identity
        u -= np.linalg.solve(jacobian, (u @ linear + u**3 - f)[..., None])[..., 0]
    return u


def train(operator: FourierOperator, steps: int) -> None:
    schedule = fw.optimizer.lr.CosineAnnealingDecay(5e-3, steps)
    adam = fw.optimizer.Adam(schedule, parameters=operator.parameters())

    @fw.jit.to_static
    def step() -> fw.Tensor:
        f = random_sources(32, POINTS)
        loss = (residual(operator(f), f) ** 2).mean()
        loss.backward()
        adam.step()
        adam.clear_grad()
        return loss

    progress = trange(steps)
    for _ in progress:
        progress.set_postfix(loss=float(step()), refresh=False)
        schedule.step()


def plot(f: np.ndarray, found: np.ndarray, expected: np.ndarray, path: Path) -> None:
    import matplotlib.pyplot as plt

    x = np.arange(f.shape[1]) / f.shape[1]
    figure, panels = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    for k, panel in enumerate(panels):
        panel.plot(x, f[k], color="0.7", label="source f")
        panel.plot(x, expected[k], label="Newton's u")
        panel.plot(x, found[k], "--", label="operator's u")
        panel.set_xlabel("x")
    panels[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="take only a few steps")
    parser.add_argument("--out", type=Path, default=Path("build"), help="where the plot goes")
    options = parser.parse_args()
    fw.seed(0)
    operator = FourierOperator()
    train(operator, 100 if options.quick else 3000)
    f = random_sources(16, 4 * POINTS)
    found = operator(f).numpy()
    expected = exact(f.numpy())
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    print(f"Relative L2 error on new sources and a finer grid: {error:.2%}")
    plot(f.numpy(), found, expected, options.out / "fourier_operator.png")


if __name__ == "__main__":
    main()
