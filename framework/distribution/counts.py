"""Distributions over counts.

Their masses are small differences of large logarithms of factorials, and so use float64.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.distribution.base import Distribution, Parametric, of_family, on_support
from framework.distribution.categorical import draw_classes, weighted
from framework.ops.arguments import TensorLike
from prim.dtypes import float64
from prim.errors import ShapeError

# The terms in a sum over a distribution's support.
_TERMS = 256


class Geometric(Parametric):
    """The number of failures before the first success, in trials of probability `probs`."""

    def __init__(self, probs: TensorLike) -> None:
        (self.probs,) = self._take(probs)
        self._require_probability(self.probs)

    @property
    def mean(self) -> Tensor:
        return (1 - self.probs) / self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        """Draw samples. They are whole numbers, so their gradient is 0."""
        return ops.floor(ops.log(self._open_uniform(shape)) / ops.log1p(-self.probs))

    def log_prob(self, value: TensorLike) -> Tensor:
        k = self._as_own(value)
        return on_support(k < 0, self._log_failures(k) + ops.log(self.probs))

    def log_pmf(self, k: TensorLike) -> Tensor:
        """Compute the logarithm of the probability of `k` failures, as `log_prob` does."""
        return self.log_prob(k)

    def pmf(self, k: TensorLike) -> Tensor:
        """Compute the probability of `k` failures, as `prob` does."""
        return self.prob(k)

    def cdf(self, k: TensorLike) -> Tensor:
        """Compute the probability of at most `k` failures."""
        return -ops.expm1(self._log_failures(ops.clip(ops.floor(self._as_own(k)) + 1, 0)))

    def entropy(self) -> Tensor:
        return -self.log_prob(self.mean)

    def kl_divergence(self, other: Distribution) -> Tensor:
        # The logarithm of the mass is linear in the count, so its mean is its value at the mean.
        return self.log_prob(self.mean) - of_family(other, Geometric).log_prob(self.mean)

    def _log_failures(self, k: Tensor) -> Tensor:
        return _times_log_complement(k, self.probs)


class Poisson(Parametric):
    """The number of independent events, when `rate` of them are expected."""

    def __init__(self, rate: TensorLike) -> None:
        # Paddle makes a number into a batch of one.
        (self.rate,) = self._take([rate] if isinstance(rate, int | float) else rate)
        self._require_non_negative(rate=self.rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        return ops.poisson(ops.broadcast_to(self.rate.detach(), self._extend_shape(shape)))

    def log_prob(self, value: TensorLike) -> Tensor:
        return self._as_own(self._log_mass(_wide(self._as_own(value))))

    def entropy(self) -> Tensor:
        rate = _wide(self.rate)
        return self._as_own(-_expectation(self._log_mass, self._log_mass, rate, rate))

    def kl_divergence(self, other: Distribution) -> Tensor:
        p = _wide(self.rate)
        q = _wide(of_family(other, Poisson).rate)
        return self._as_own(ops.xlogy(p, p) - ops.xlogy(p, q) + q - p)

    def _log_mass(self, k: Tensor) -> Tensor:
        rate = _wide(self.rate)
        return on_support(k < 0, ops.xlogy(k, rate) - rate - _log_factorial(k))


class Binomial(Parametric):
    """The number of successes in `total_count` trials of probability `probs`."""

    def __init__(self, total_count: TensorLike, probs: TensorLike) -> None:
        self.total_count, self.probs = self._take(total_count, probs)
        self._require_non_negative(total_count=self.total_count)
        self._require_probability(self.probs)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        probs = ops.broadcast_to(self.probs, self._extend_shape(shape))
        return self._as_own(ops.binomial(self.total_count, probs))

    def log_prob(self, value: TensorLike) -> Tensor:
        return self._as_own(self._log_mass(_wide(self._as_own(value))))

    def entropy(self) -> Tensor:
        return self._as_own(-_binomial_expectation(self._log_mass, self.total_count, self.probs))

    def kl_divergence(self, other: Distribution) -> Tensor:
        q = of_family(other, Binomial)
        probs = ops.broadcast_to(self.probs, ops.broadcast_shape(self.batch_shape, q.batch_shape))
        divergence = _binomial_expectation(
            lambda k: self._log_mass(k) - q._log_mass(k), self.total_count, probs
        )
        sticks_out = (self.total_count > q.total_count) & (probs > 0)
        return self._as_own(ops.where(sticks_out, np.inf, divergence))

    def _log_mass(self, k: Tensor) -> Tensor:
        return _binomial_log_mass(_wide(self.total_count), _wide(self.probs), k)


class Multinomial(Parametric):
    """How often each class comes up in `total_count` draws. `probs` is divided by its sum."""

    def __init__(self, total_count: int, probs: TensorLike) -> None:
        if not isinstance(total_count, int | np.integer) or total_count < 1:
            raise ValueError(f"Multinomial: total_count must be an int above 0, not {total_count}.")
        self.total_count = int(total_count)
        (self._weights,) = self._promote(probs)
        self._require_non_negative(probs=self._weights)
        if not self._weights.ndim:
            raise ShapeError("Multinomial: probs needs an axis of classes.")
        super().__init__(self._weights.shape[:-1], self._weights.shape[-1:])

    @property
    def probs(self) -> Tensor:
        """The probability of each class."""
        return self._as_own(self._wide_probs())

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        *rows, classes = self._extend_shape(shape)
        drawn = ops.moveaxis(draw_classes(self._weights, [self.total_count, *rows]), 0, -1)
        counts = ops.zeros_like(ops.broadcast_to(self._weights, [*rows, classes]))
        return ops.put_along_axis(counts, drawn, 1.0, -1, reduce="add", broadcast=False)

    def log_prob(self, value: TensorLike) -> Tensor:
        """Compute the logarithm of the mass. As in Paddle, the total is that of `value` itself."""
        k = _wide(self._as_own(value))
        terms = on_support(k < 0, ops.xlogy(k, self._wide_probs()) - _log_factorial(k))
        return self._as_own(_log_factorial(ops.sum(k, -1)) + ops.sum(terms, -1))

    def entropy(self) -> Tensor:
        probs = self._wide_probs()
        total = ops.full_like(probs, self.total_count)
        # Each class's count is binomial.
        terms = _binomial_expectation(_log_factorial, total, probs) - total * ops.xlogy(
            probs, probs
        )
        return self._as_own(ops.sum(terms, -1) - _log_factorial(total[..., 0]))

    def _wide_probs(self) -> Tensor:
        weights = _wide(self._weights)
        return weights / ops.sum(weights, -1, keepdim=True)


def _wide(x: Tensor) -> Tensor:
    return ops.cast(x, float64)


def _log_factorial(k: Tensor) -> Tensor:
    return ops.lgamma(k + 1)


def _times_log_complement(k: Tensor, p: Tensor) -> Tensor:
    """Compute `k * log(1 - p)`, which is 0 where `k` is 0, and keeps the digits of a small `p`."""
    return ops.where(p < 0.5, k * ops.log1p(-p), ops.xlogy(k, 1 - p))


def _binomial_log_mass(n: Tensor, p: Tensor, k: Tensor) -> Tensor:
    ways = _log_factorial(n) - _log_factorial(k) - _log_factorial(n - k)
    return on_support((k < 0) | (k > n), ways + ops.xlogy(k, p) + _times_log_complement(n - k, p))


def _binomial_expectation(function: Callable[[Tensor], Tensor], n: Tensor, p: Tensor) -> Tensor:
    n = _wide(n)
    p = _wide(p)
    return _expectation(function, partial(_binomial_log_mass, n, p), n * p, n * p * (1 - p))


def _expectation(
    function: Callable[[Tensor], Tensor],
    log_mass: Callable[[Tensor], Tensor],
    mean: Tensor,
    variance: Tensor,
) -> Tensor:
    """Average `function` over a bell-shaped distribution of counts, with a fixed number of terms.

    A wide bell is summed in strides of at most a quarter of its standard deviation. The error of
    that trapezoid rule, like the mass that is left out of the tails, is far below rounding.
    """
    reach = 12 * ops.sqrt(variance.detach()) + 30
    first = ops.floor(ops.clip(mean.detach() - reach, 0))
    stride = ops.ceil(2 * reach / _TERMS)
    counts = first + stride * np.arange(_TERMS, dtype=float64).reshape(-1, *[1] * mean.ndim)
    log_masses = log_mass(counts)
    # The masses share a rounding error, which dividing by their sum removes.
    return ops.sum(weighted(log_masses, function(counts)), 0) / ops.sum(ops.exp(log_masses), 0)
