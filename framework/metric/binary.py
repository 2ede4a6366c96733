"""Metrics of a classifier with two classes. Each is 0 while it is not defined."""

import numpy as np

from framework.metric.base import Metric
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError


def _examples(caller: str, preds: TensorLike, labels: TensorLike) -> tuple[np.ndarray, np.ndarray]:
    """Return each example's probability of class 1, and whether it is of that class."""
    probabilities = np.asarray(preds).ravel()
    classes = np.asarray(labels).ravel()
    if probabilities.size != classes.size:
        raise ShapeError(
            f"{caller} got {probabilities.size} predictions but {classes.size} labels."
        )
    if not np.all((probabilities >= 0) & (probabilities <= 1)):
        raise ValueError(f"{caller}: predictions must be probabilities, from 0 to 1.")
    if not np.isin(classes, (0, 1)).all():
        raise ValueError(f"{caller}: labels must be 0 or 1.")
    return probabilities, classes == 1


class Precision(Metric):
    """The fraction of the examples with a prediction of 0.5 or more whose label is 1."""

    def __init__(self, name: str = "precision") -> None:
        self._name = name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Add a probability and a label for each example of a batch."""
        probabilities, is_positive = _examples("Precision", preds, labels)
        chosen = is_positive[probabilities >= 0.5]
        self.tp += int(chosen.sum())
        self.fp += int((~chosen).sum())

    def reset(self) -> None:
        self.tp: int = 0
        self.fp: int = 0

    def accumulate(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)

    def name(self) -> str:
        return self._name


class Recall(Metric):
    """The fraction of the examples with the label 1 whose prediction is above 0.5."""

    def __init__(self, name: str = "recall") -> None:
        self._name = name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Add a probability and a label for each example of a batch."""
        probabilities, is_positive = _examples("Recall", preds, labels)
        found = probabilities[is_positive] > 0.5
        self.tp += int(found.sum())
        self.fn += int((~found).sum())

    def reset(self) -> None:
        self.tp: int = 0
        self.fn: int = 0

    def accumulate(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)

    def name(self) -> str:
        return self._name


class Auc(Metric):
    """The area under the ROC curve, with predictions rounded down to `num_thresholds` steps."""

    def __init__(self, curve: str = "ROC", num_thresholds: int = 4095, name: str = "auc") -> None:
        if curve != "ROC":
            raise ValueError(f"Auc computes only the curve 'ROC', not {curve!r}.")
        if num_thresholds < 1:
            raise ValueError(f"Auc: num_thresholds must be positive, not {num_thresholds}.")
        self._num_thresholds = num_thresholds
        self._name = name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Add a batch: the probabilities of both classes as [examples, 2], and the labels."""
        both = np.asarray(preds)
        if both.ndim != 2 or both.shape[1] != 2:
            raise ShapeError(f"Auc takes predictions of [examples, 2], not {list(both.shape)}.")
        probabilities, is_positive = _examples("Auc", both[:, 1], labels)
        bins = (probabilities.astype(np.float64) * self._num_thresholds).astype(np.int64)
        np.add.at(self._histograms, (is_positive.astype(np.int64), bins), 1)

    def reset(self) -> None:
        self._histograms = np.zeros((2, self._num_thresholds + 1))

    def accumulate(self) -> float:
        # The area is the chance that a positive outranks a negative, with a tie as a half.
        negatives, positives = self._histograms
        outranked = np.cumsum(negatives) - negatives / 2
        return np.sum(positives * outranked) / max(positives.sum() * negatives.sum(), 1)

    def name(self) -> str:
        return self._name
