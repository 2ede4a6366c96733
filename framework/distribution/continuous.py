"""Distributions over one real number that are functions of a normal or a uniform draw."""

import math
from collections.abc import Sequence

import numpy as np

import prim
from framework import ops
from framework.core.tensor import Tensor
from framework.distribution.base import Distribution, Parametric, of_family, on_support
from framework.ops.arguments import TensorLike

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class _LocationScale(Parametric):
    """The distribution of `loc + scale * z`. A subclass describes the standard variable `z`."""

    _standard_mean = 0.0
    _standard_variance: float
    _standard_entropy: float

    def __init__(self, loc: TensorLike, scale: TensorLike, name: str | None = None) -> None:
        self.loc, self.scale = self._take(loc, scale)
        self._require_non_negative(scale=self.scale)

    @property
    def mean(self) -> Tensor:
        return self.loc + self._standard_mean * self.scale

    @property
    def variance(self) -> Tensor:
        return self._for_each(self._standard_variance * ops.square(self.scale))

    def log_prob(self, value: TensorLike) -> Tensor:
        return self._standard_log_prob(self._standardised(value)) - ops.log(self.scale)

    def cdf(self, value: TensorLike) -> Tensor:
        """Compute the probability of a draw up to `value`."""
        return self._standard_cdf(self._standardised(value))

    def entropy(self) -> Tensor:
        return self._for_each(self._standard_entropy + ops.log(self.scale))

    def _standardised(self, value: TensorLike) -> Tensor:
        return (self._as_own(value) - self.loc) / self.scale

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _standard_cdf(self, z: Tensor) -> Tensor:
        raise NotImplementedError


class _ByQuantile(_LocationScale):
    """A location-scale family that is sampled through its quantile function."""

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(self._open_uniform(shape))

    def icdf(self, value: TensorLike) -> Tensor:
        """Find the point up to which a draw has the probability `value`."""
        return self.loc + self.scale * self._standard_icdf(self._as_own(value))

    def _standard_icdf(self, p: Tensor) -> Tensor:
        raise NotImplementedError


class Normal(_LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    _standard_variance = 1.0
    _standard_entropy = 0.5 + HALF_LOG_TWO_PI

    def sample(self, shape: Sequence[int] = (), seed: int = 0) -> Tensor:
        """Draw samples, which carry gradients as in Paddle. A `seed` other than 0 fixes them."""
        return self.loc + self.scale * self._noise(prim.random_normal, shape, seed)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self.loc + self.scale * self._noise(prim.random_normal, shape)

    def probs(self, value: TensorLike) -> Tensor:
        """Compute the density at `value`, as `prob` does."""
        return self.prob(value)

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, Normal)
        ratio = self.scale / other.scale
        distance = (self.loc - other.loc) / other.scale
        return (ops.square(ratio) - 1 + ops.square(distance)) / 2 - ops.log(ratio)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -ops.square(z) / 2 - HALF_LOG_TWO_PI

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return ops.erfc(-z / math.sqrt(2)) / 2


class Laplace(_ByQuantile):
    """The distribution with density `exp(-abs(x - loc) / scale) / (2 * scale)`."""

    _standard_variance = 2.0
    _standard_entropy = 1 + math.log(2)

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, Laplace)
        # Not `abs`: its slope of 0 would make the second derivative wrong where the two meet.
        difference = self.loc - other.loc
        distance = ops.where(difference < 0, -difference, difference)
        mean_distance = distance + self.scale * ops.exp(-distance / self.scale)
        return mean_distance / other.scale - 1 - ops.log(self.scale / other.scale)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -ops.abs(z) - math.log(2)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return ops.where(z < 0, ops.exp(z) / 2, 1 - ops.exp(-z) / 2)

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return ops.where(p < 0.5, ops.log(2 * p), -ops.log(2 * (1 - p)))


class Cauchy(_ByQuantile):
    """The distribution with density `1 / (pi * scale * (1 + ((x - loc) / scale)**2))`."""

    _standard_entropy = math.log(4 * math.pi)

    @property
    def mean(self) -> Tensor:
        raise ValueError("A Cauchy distribution has no mean.")

    @property
    def variance(self) -> Tensor:
        raise ValueError("A Cauchy distribution has no variance.")

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, Cauchy)
        distance = ops.square(self.scale - other.scale) + ops.square(self.loc - other.loc)
        return ops.log1p(distance / (4 * self.scale * other.scale))

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -ops.log1p(ops.square(z)) - math.log(math.pi)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return ops.atan2(ops.ones_like(z), -z) / math.pi

    def _standard_icdf(self, p: Tensor) -> Tensor:
        # Not tan(pi * (p - 0.5)), whose far left tail rounds over to the far right.
        return ops.where(p < 0.5, -1 / ops.tan(math.pi * p), 1 / ops.tan(math.pi * (1 - p)))


class Gumbel(_ByQuantile):
    """The distribution of maxima, whose `cdf` is `exp(-exp(-(x - loc) / scale))`."""

    _standard_mean = np.euler_gamma
    _standard_variance = math.pi**2 / 6
    _standard_entropy = 1 + np.euler_gamma

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z - ops.exp(-z)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return ops.exp(-ops.exp(-z))

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return -ops.log(-ops.log(p))


class LogNormal(Parametric):
    """The distribution of `exp(x)`, where `x` is `Normal(loc, scale)`."""

    def __init__(self, loc: TensorLike, scale: TensorLike) -> None:
        self.loc, self.scale = self._take(loc, scale)
        self._require_non_negative(scale=self.scale)
        self._normal = Normal(self.loc, self.scale)

    @property
    def mean(self) -> Tensor:
        return ops.exp(self.loc + ops.square(self.scale) / 2)

    @property
    def variance(self) -> Tensor:
        return ops.expm1(ops.square(self.scale)) * ops.square(self.mean)

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        """Draw samples, which carry gradients as in Paddle."""
        return self.rsample(shape)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return ops.exp(self._normal.rsample(shape))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        return on_support(x <= 0, self._normal.log_prob(ops.log(x)) - ops.log(x))

    def probs(self, value: TensorLike) -> Tensor:
        """Compute the density at `value`, as `prob` does."""
        return self.prob(value)

    def entropy(self) -> Tensor:
        return self._normal.entropy() + self.loc

    def kl_divergence(self, other: Distribution) -> Tensor:
        return self._normal.kl_divergence(of_family(other, LogNormal)._normal)


class Uniform(Parametric):
    """The uniform distribution from `low` to `high`. As in Paddle, its density is 0 at both."""

    def __init__(self, low: TensorLike, high: TensorLike, name: str | None = None) -> None:
        self.low, self.high = self._take(low, high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return ops.square(self.high - self.low) / 12

    def sample(self, shape: Sequence[int] = (), seed: int = 0) -> Tensor:
        """Draw samples, which carry gradients as in Paddle. A `seed` other than 0 fixes them."""
        return self.low + (self.high - self.low) * self._noise(prim.random_uniform, shape, seed)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return Uniform.sample(self, shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        inside = ops.cast((self.low < x) & (x < self.high), self.dtype)
        return ops.log(inside) - self.entropy()

    def probs(self, value: TensorLike) -> Tensor:
        """Compute the density at `value`, as `prob` does."""
        return self.prob(value)

    def entropy(self) -> Tensor:
        return ops.log(self.high - self.low)

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, Uniform)
        sticks_out = (self.low < other.low) | (self.high > other.high)
        return ops.where(sticks_out, np.inf, other.entropy() - self.entropy())


class Exponential(Parametric):
    """The distribution with density `rate * exp(-rate * x)` for `x >= 0`."""

    def __init__(self, rate: TensorLike) -> None:
        (self.rate,) = self._take(rate)
        self._require_non_negative(rate=self.rate)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def variance(self) -> Tensor:
        return 1 / ops.square(self.rate)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(self._open_uniform(shape))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        return on_support(x < 0, ops.log(self.rate) - self.rate * x)

    def cdf(self, value: TensorLike) -> Tensor:
        """Compute the probability of a draw up to `value`."""
        return -ops.expm1(-self.rate * ops.clip(self._as_own(value), 0))

    def icdf(self, value: TensorLike) -> Tensor:
        """Find the point up to which a draw has the probability `value`."""
        return -ops.log1p(-self._as_own(value)) / self.rate

    def entropy(self) -> Tensor:
        return 1 - ops.log(self.rate)

    def kl_divergence(self, other: Distribution) -> Tensor:
        ratio = of_family(other, Exponential).rate / self.rate
        return ratio - 1 - ops.log(ratio)
