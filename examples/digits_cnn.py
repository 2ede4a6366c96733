"""A convolutional network on scikit-learn's 8x8 digits, trained eagerly and as a static Program."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import framework as fw
from framework import nn
from framework.nn import functional as F
from framework.optimizer.lr import CosineAnnealingDecay, LRScheduler


def network() -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(1, 16, 3, padding=1),
        nn.BatchNorm2D(16),
        nn.ReLU(),
        nn.Conv2D(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def adam(
    epochs: int, parameters: list[fw.Tensor] | None = None
) -> tuple[fw.optimizer.Adam, LRScheduler]:
    """The optimizer, and the schedule to step after each epoch."""
    schedule = CosineAnnealingDecay(3e-3, epochs)
    return fw.optimizer.Adam(schedule, parameters=parameters), schedule


def train_eagerly(
    loader: fw.io.DataLoader, epochs: int, test_images: np.ndarray
) -> tuple[list[float], np.ndarray]:
    """The loss of each step, and the logits for the test images."""
    net, losses = network(), []
    optimizer, schedule = adam(epochs, net.parameters())
    for _ in trange(epochs, desc="eager"):
        for images, labels in loader:
            loss = F.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(loss.item())
        schedule.step()
    with fw.no_grad():
        return losses, net.eval()(fw.to_tensor(test_images)).numpy()


def train_statically(
    loader: fw.io.DataLoader, epochs: int, test_images: np.ndarray
) -> tuple[list[float], np.ndarray]:
    """The same, from a Program and its test clone."""
    program, startup, losses = fw.static.Program(), fw.static.Program(), []
    with fw.static.program_guard(program, startup):
        logits = network()(fw.static.data("images", [None, 1, 8, 8]))
        test_program = program.clone(for_test=True)
        loss = F.cross_entropy(logits, fw.static.data("labels", [None], "int64"))
        optimizer, schedule = adam(epochs)
        optimizer.minimize(loss)
    executor = fw.static.Executor()
    executor.run(startup)
    for _ in trange(epochs, desc="static"):
        for images, labels in loader:
            losses.append(
                executor.run(program, {"images": images, "labels": labels}, [loss])[0].item()
            )
        schedule.step()
    return losses, executor.run(test_program, {"images": test_images}, [logits])[0]


def plot(curves: dict[str, list[float]], folder: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    for mode, losses in curves.items():
        axes.semilogy(losses, label=mode, alpha=0.7)
    axes.set(xlabel="step", ylabel="cross-entropy")
    axes.legend()
    folder.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(folder / "digits_cnn.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 2 epochs instead of 12")
    parser.add_argument("--out", type=Path, help="a folder for a plot of the losses")
    arguments = parser.parse_args()

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    curves = {}
    for mode, train in (("eager", train_eagerly), ("static", train_statically)):
        fw.seed(0)
        dataset = fw.io.TensorDataset([train_images, train_labels])
        loader = fw.io.DataLoader(dataset, batch_size=32, shuffle=True, drop_last=True, seed=0)
        curves[mode], logits = train(loader, 2 if arguments.quick else 12, test_images)
        print(f"{mode}: test accuracy {np.mean(logits.argmax(1) == test_labels):.2%}")
    if arguments.out:
        plot(curves, arguments.out)


if __name__ == "__main__":
    main()
