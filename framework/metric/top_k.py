"""How often the true class is among those with the highest scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.metric.base import Metric
from framework.ops.arguments import TensorLike, as_value
from prim.errors import ShapeError
from prim.shapes import same_shape


def _hits(caller: str, scores: TensorLike, label: TensorLike, k: int) -> Tensor:
    """Flag which of each example's `k` best classes, from the best down, is the true one."""
    scores = wrap(as_value(scores))
    label = wrap(as_value(label))
    given = label.shape
    if label.ndim == scores.ndim - 1:
        label = ops.unsqueeze(label, -1)
    elif label.ndim and label.shape[-1] != 1 and label.shape[-1] == scores.shape[-1]:
        label = ops.argmax(label, -1, keepdim=True)
    expected = (*scores.value.shape[:-1], 1)
    if not same_shape(label.value.shape, expected):
        raise ShapeError(
            f"{caller}: scores of shape {scores.shape} need one class or one one-hot row for each "
            f"example, but the labels have shape {given}."
        )
    best = ops.argsort(scores, -1, descending=True)[..., :k]
    return ops.cast(best == label, "float32")


def accuracy(
    input: TensorLike,
    label: TensorLike,
    k: int = 1,
    correct: Tensor | None = None,
    total: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the fraction of examples whose label is among the `k` highest of their scores.

    `input` is [examples, classes]. The tensors `correct` and `total`, if given, get the counts.
    """
    if k < 1:
        raise ValueError(f"accuracy: k must be positive, not {k}.")
    hits = ops.sum(_hits("accuracy", input, label, k), -1)
    for target, counted in ((correct, hits), (total, ops.ones_like(hits))):
        if target is not None:
            ops.assign(ops.sum(ops.cast(counted, "int32"), dtype="int32"), target)
    return ops.mean(hits)


class Accuracy(Metric):
    """The fraction of examples whose label is among the `k` highest scores, for each of `topk`.

    With one `k` the results are numbers, and otherwise lists.
    """

    total: list[float]
    count: list[int]

    def __init__(self, topk: Sequence[int] = (1,), name: str | None = None) -> None:
        if min(topk, default=0) < 1:
            raise ValueError(f"Accuracy: topk must hold positive numbers, but is {topk}.")
        self.topk = topk
        self.maxk = max(topk)
        name = name or "acc"
        self._name = [name] if self.maxk == 1 else [f"{name}_top{k}" for k in topk]
        self.reset()

    def compute(self, pred: TensorLike, label: TensorLike, *args: Any) -> Tensor:
        """Flag the hits among each example's best classes. Labels are classes or one-hot rows."""
        return _hits("Accuracy", pred, label, self.maxk)

    def update(self, correct: TensorLike, *args: Any) -> Any:
        """Add the result of `compute`, and return the accuracy of that batch alone."""
        hits = np.asarray(correct, np.float64)
        count = int(np.prod(hits.shape[:-1]))
        totals = [hits[..., :k].sum() for k in self.topk]
        self.total = [float(old + new) for old, new in zip(self.total, totals, strict=True)]
        self.count = [old + count for old in self.count]
        return self._fractions(totals, count)

    def reset(self) -> None:
        self.total = [0.0] * len(self.topk)
        self.count = [0] * len(self.topk)

    def accumulate(self) -> Any:
        return self._fractions(self.total, self.count[0])

    def name(self) -> list[str]:
        return self._name

    def _fractions(self, totals: list[float], count: int) -> Any:
        fractions = [total / max(count, 1) for total in totals]
        return fractions[0] if len(fractions) == 1 else fractions
