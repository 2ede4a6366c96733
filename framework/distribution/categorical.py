"""Distributions over a few classes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework import ops
from framework.core.placement import beside
from framework.core.tensor import Tensor, wrap
from framework.distribution.base import Distribution, Parametric, is_known_to, of_family
from framework.ops.arguments import TensorLike, as_value
from prim.errors import DTypeError, ShapeError, user_line
from prim.shapes import element_count


class Categorical(Parametric):
    """A distribution over the classes `0, 1, ...`, which lie along the last axis of `logits`.

    As in Paddle, `logits` has two meanings. `sample`, `entropy` and `kl_divergence` take the
    probabilities to be `softmax(logits)`. `probs` and `log_prob` take `logits / sum(logits)`.
    """

    def __init__(self, logits: TensorLike, name: str | None = None) -> None:
        (self.logits,) = self._promote(logits)
        if not self.logits.ndim or self.logits.shape[-1] == 0:
            raise ShapeError(
                f"Categorical: logits of shape {self.logits.shape} have no axis of classes."
            )
        super().__init__(self.logits.shape[:-1])

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        """Draw int64 classes with the probabilities `softmax(logits)`."""
        return draw_classes(ops.exp(self._log_softmax()), self._extend_shape(shape))

    def probs(self, value: TensorLike) -> Tensor:
        """Pick the classes `value` from `logits / sum(logits)`.

        With a batch, a vector of classes is picked from every distribution, along a new last axis.
        Any other `value` has the batch's axes and then that axis.
        """
        classes = wrap(beside(as_value(value), self.logits.value))
        if classes.dtype.kind not in "iu":
            raise DTypeError(f"Categorical: classes must be integers, not {classes.dtype}.")
        if is_known_to(self.logits, lambda array: array < 0):
            warnings.warn(
                "Categorical.probs and log_prob divide logits by their sum, as Paddle's do, but "
                f"some are negative (at {user_line()}). For the distribution that sample() draws "
                "from, use Categorical(softmax(logits)).log_prob.",
                stacklevel=2,
            )
        shares = self.logits / ops.sum(self.logits, -1, keepdim=True)
        if not self.batch_shape:
            return ops.reshape(ops.gather(shares, ops.flatten(classes)), classes.shape)
        if classes.ndim == 1:
            return ops.gather(shares, classes, axis=-1)
        return ops.take_along_axis(shares, classes, -1)

    def prob(self, value: TensorLike) -> Tensor:
        return self.probs(value)

    def log_prob(self, value: TensorLike) -> Tensor:
        """Compute the logarithm of `probs(value)`."""
        return ops.log(self.probs(value))

    def entropy(self) -> Tensor:
        log_probs = self._log_softmax()
        return -ops.sum(weighted(log_probs, log_probs), -1)

    def kl_divergence(self, other: Distribution) -> Tensor:
        """Compute KL(self || other). As in Paddle, the axis of classes stays, with size 1."""
        other = of_family(other, Categorical)
        if other.logits.shape[-1] != self.logits.shape[-1]:
            raise ShapeError(
                f"Categorical.kl_divergence: logits of shapes {self.logits.shape} and "
                f"{other.logits.shape} have different numbers of classes."
            )
        log_probs = self._log_softmax()
        return ops.sum(weighted(log_probs, log_probs - other._log_softmax()), -1, keepdim=True)

    def _log_softmax(self) -> Tensor:
        return wrap(prim.log_softmax(self.logits.value, axis=self.logits.ndim - 1))


class Bernoulli(Parametric):
    """The distribution that gives 1 with probability `probs`, and otherwise 0.

    As in Paddle, `probs` is held one machine epsilon away from 0 and 1, so logarithms are finite.
    """

    def __init__(self, probs: TensorLike, name: str | None = None) -> None:
        (self._exact_probs,) = self._take(probs)
        self._require_probability(self._exact_probs)

    @property
    def probs(self) -> Tensor:
        """The probability of 1."""
        epsilon = float(np.finfo(self.dtype).eps)
        return ops.clip(self._exact_probs, epsilon, 1 - epsilon)

    @property
    def logits(self) -> Tensor:
        """The logarithm of the odds of 1."""
        return ops.logit(self.probs)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        return ops.bernoulli(ops.broadcast_to(self._exact_probs, self._extend_shape(shape)))

    def rsample(self, shape: Sequence[int] = (), temperature: float = 1.0) -> Tensor:
        """Draw logits whose sigmoids approach samples as `temperature` falls to 0."""
        if temperature <= 0:
            raise ValueError(f"Bernoulli.rsample: temperature must be above 0, not {temperature}.")
        return (self.logits + ops.logit(self._open_uniform(shape))) / temperature

    def log_prob(self, value: TensorLike) -> Tensor:
        """Compute the logarithm of the mass. Between 0 and 1, that is minus the cross entropy."""
        x = self._as_own(value)
        return x * ops.log(self.probs) + (1 - x) * ops.log1p(-self.probs)

    def cdf(self, value: TensorLike) -> Tensor:
        """Compute the probability of a draw up to `value`."""
        x = self._as_own(value)
        return ops.where(x < 0, 0.0, ops.where(x < 1, 1 - self.probs, 1.0))

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)

    def kl_divergence(self, other: Distribution) -> Tensor:
        return self.log_prob(self.probs) - of_family(other, Bernoulli).log_prob(self.probs)


def draw_classes(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """Draw classes in proportion to `weights`. `shape` ends with the shape of their batch."""
    batch = weights.value.shape[:-1]
    count: Any = element_count(shape[: len(shape) - len(batch)])
    rows = ops.reshape(weights, [element_count(batch), weights.shape[-1]])
    return ops.reshape(ops.t(ops.multinomial(rows, count, replacement=True)), shape)


def weighted(log_prob: Tensor, x: Tensor) -> Tensor:
    """Multiply `x` by a probability. What cannot happen adds 0, even where `x` is infinite."""
    return ops.where(log_prob == -np.inf, 0.0, ops.exp(log_prob) * x)
