"""Matrix factorisation with sparse embeddings: a step costs only the rows in its batch.

The ratings are synthetic. Users and items have hidden tastes, a few are far more active than the
rest, and each rating is the product of two tastes plus noise.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import framework as fw

TASTES, NOISE, BATCH = 4, 0.1, 4096


class Ratings:
    """Draws batches of (users, items, ratings)."""

    def __init__(self, users: int, items: int) -> None:
        self.rng = np.random.default_rng(0)
        self.tastes = [
            self.rng.normal(0, TASTES**-0.25, (count, TASTES)) for count in (users, items)
        ]

    def batch(self, size: int) -> list[fw.Tensor]:
        users, items = (
            (len(table) * self.rng.random(size) ** 3).astype("int64") for table in self.tastes
        )
        ratings = (self.tastes[0][users] * self.tastes[1][items]).sum(1) + self.rng.normal(
            0, NOISE, size
        )
        return [fw.to_tensor(users), fw.to_tensor(items), fw.to_tensor(ratings, "float32")]


class Factorisation(fw.nn.Layer):
    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        small = fw.ParamAttr(initializer=fw.nn.initializer.Normal(std=0.05))
        self.users = fw.nn.Embedding(users, width, sparse=True, weight_attr=small)
        self.items = fw.nn.Embedding(items, width, sparse=True, weight_attr=small)

    def forward(self, users: fw.Tensor, items: fw.Tensor) -> fw.Tensor:
        return (self.users(users) * self.items(items)).sum(axis=-1)


def plot(history: dict[int, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(history), list(history.values()), label="fresh ratings")
    axes.axhline(NOISE, color="grey", linestyle=":", label="noise")
    axes.set(xlabel="step", ylabel="root-mean-square error", ylim=(0, None))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a recommender with sparse embeddings.")
    parser.add_argument("--quick", action="store_true", help="small tables and few steps")
    parser.add_argument(
        "--out", type=Path, default=Path("build"), metavar="DIR", help="where to save the plot"
    )
    options = parser.parse_args()
    users, items, steps = (2_000, 500, 200) if options.quick else (200_000, 20_000, 5_000)

    fw.seed(0)
    data, model = Ratings(users, items), Factorisation(users, items, width=16)
    optimizer = fw.optimizer.Adagrad(0.2, parameters=model.parameters(), row_wise=True)

    @fw.jit.to_static(full_graph=True)
    def step(users: fw.Tensor, items: fw.Tensor, ratings: fw.Tensor) -> None:
        ((model(users, items) - ratings) ** 2).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    *pairs, ratings = data.batch(20_000)

    @fw.no_grad()
    def error() -> float:
        return float(((model(*pairs) - ratings) ** 2).mean().sqrt())

    history = {0: error()}
    for done in trange(1, steps + 1, desc="Training", unit="step"):
        step(*data.batch(BATCH))
        if done % (steps // 20) == 0:
            history[done] = error()
    print(
        f"RMS error on fresh ratings: {history[0]:.3f} before, {history[steps]:.3f} after; "
        f"the noise is {NOISE}"
    )
    plot(history, options.out / "recommender.png")


if __name__ == "__main__":
    main()
