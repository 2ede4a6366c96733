"""The gamma distribution, and those whose samples are made from it."""

import math
from collections.abc import Sequence

import numpy as np

import prim
from framework import ops
from framework.core.tensor import Tensor
from framework.distribution.base import Distribution, Parametric, of_family, on_support
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError


class Gamma(Parametric):
    """The distribution with a density in proportion to `x**(concentration - 1) / exp(rate * x)`."""

    def __init__(self, concentration: TensorLike, rate: TensorLike) -> None:
        self.concentration, self.rate = self._take(concentration, rate)
        self._require_non_negative(concentration=self.concentration, rate=self.rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        draws = ops.exp(_log_gamma_draws(self.concentration, self._extend_shape(shape)))
        return ops.clip(draws / self.rate, float(np.finfo(self.dtype).tiny))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        log_kernel = ops.xlogy(self.concentration - 1, x) - self.rate * x
        return on_support(x < 0, log_kernel - self._log_normaliser())

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)

    def kl_divergence(self, other: Distribution) -> Tensor:
        return self._cross_entropy(of_family(other, Gamma)) - self.entropy()

    def _log_normaliser(self) -> Tensor:
        return ops.lgamma(self.concentration) - self.concentration * ops.log(self.rate)

    def _cross_entropy(self, q: "Gamma") -> Tensor:
        mean_log = ops.digamma(self.concentration) - ops.log(self.rate)
        return q._log_normaliser() - (q.concentration - 1) * mean_log + q.rate * self.mean


class Chi2(Gamma):
    """The distribution of the sum of `df` squares of standard normal numbers."""

    def __init__(self, df: TensorLike) -> None:
        (self.df,) = self._take(df)
        self._require_non_negative(df=self.df)
        super().__init__(self.df / 2, 0.5)


class Dirichlet(Parametric):
    """The distribution over vectors of shares, whose mean is in proportion to `concentration`."""

    def __init__(self, concentration: TensorLike) -> None:
        (self.concentration,) = self._promote(concentration)
        self._require_non_negative(concentration=self.concentration)
        shape = self.concentration.shape
        if not shape or shape[-1] == 0:
            raise ShapeError(f"Dirichlet: a concentration of shape {shape} has no axis of shares.")
        super().__init__(shape[:-1], shape[-1:])

    @property
    def mean(self) -> Tensor:
        return self.concentration / self._total()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self._total() + 1)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        logs = _log_gamma_draws(self.concentration, self._extend_shape(shape))
        shares = ops.exp(logs - ops.logsumexp(logs, -1, keepdim=True))
        # The density may be infinite at 0 and 1, which rounding would otherwise reach.
        limits = np.finfo(self.dtype)
        return ops.clip(shares, float(limits.tiny), 1 - float(limits.epsneg))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        terms = on_support(x < 0, ops.xlogy(self.concentration - 1, x))
        return ops.sum(terms, -1) - self._log_normaliser()

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)

    def kl_divergence(self, other: Distribution) -> Tensor:
        return self._cross_entropy(of_family(other, Dirichlet)) - self.entropy()

    def _total(self) -> Tensor:
        return ops.sum(self.concentration, -1, keepdim=True)

    def _log_normaliser(self) -> Tensor:
        return ops.sum(ops.lgamma(self.concentration), -1) - ops.lgamma(self._total()[..., 0])

    def _cross_entropy(self, q: "Dirichlet") -> Tensor:
        mean_logs = ops.digamma(self.concentration) - ops.digamma(self._total())
        return q._log_normaliser() - ops.sum((q.concentration - 1) * mean_logs, -1)


class Beta(Parametric):
    """The distribution with a density in proportion to `x**(alpha - 1) * (1 - x)**(beta - 1)`."""

    def __init__(self, alpha: TensorLike, beta: TensorLike) -> None:
        self.alpha, self.beta = self._take(alpha, beta)
        self._require_non_negative(alpha=self.alpha, beta=self.beta)

    @property
    def mean(self) -> Tensor:
        return self._shares().mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._shares().variance[..., 0]

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self._shares().rsample(shape)[..., 0]

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        return self._shares().log_prob(ops.stack([x, 1 - x], -1))

    def entropy(self) -> Tensor:
        return self._shares().entropy()

    def kl_divergence(self, other: Distribution) -> Tensor:
        return self._shares().kl_divergence(of_family(other, Beta)._shares())

    def _shares(self) -> Dirichlet:
        return Dirichlet(ops.stack([self._for_each(self.alpha), self._for_each(self.beta)], -1))


class StudentT(Parametric):
    """The distribution of `loc + scale * t`, where `t` is Student's, with `df` degrees of freedom.

    A moment that does not exist is NaN.
    """

    def __init__(
        self, df: TensorLike, loc: TensorLike, scale: TensorLike, name: str | None = None
    ) -> None:
        self.df, self.loc, self.scale = self._take(df, loc, scale)
        self._require_non_negative(df=self.df, scale=self.scale)

    @property
    def mean(self) -> Tensor:
        return self._for_each(ops.where(self.df > 1, self.loc, np.nan))

    @property
    def variance(self) -> Tensor:
        finite = ops.square(self.scale) * self.df / (self.df - 2)
        variance = ops.where(self.df > 2, finite, np.inf)
        return self._for_each(ops.where(self.df > 1, variance, np.nan))

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        logs = _log_gamma_draws(self.df / 2, self._extend_shape(shape))
        t = self._noise(prim.random_normal, shape) * ops.sqrt(self.df / 2) * ops.exp(-logs / 2)
        return self.loc + self.scale * t

    def log_prob(self, value: TensorLike) -> Tensor:
        t = (self._as_own(value) - self.loc) / self.scale
        return -(self.df + 1) / 2 * ops.log1p(ops.square(t) / self.df) - self._log_normaliser()

    def entropy(self) -> Tensor:
        half = ops.cast(self.df, "float64") / 2
        mean_log_kernel = (half + 0.5) * (ops.digamma(half) - ops.digamma(half + 0.5))
        return self._for_each(self._log_normaliser() - self._as_own(mean_log_kernel))

    def _log_normaliser(self) -> Tensor:
        # In float64, as the terms cancel when there are many degrees of freedom.
        half = ops.cast(self.df, "float64") / 2
        standard = ops.lgamma(half) - ops.lgamma(half + 0.5) + ops.log(2 * math.pi * half) / 2
        return self._as_own(standard) + ops.log(self.scale)


def _log_gamma_draws(concentration: Tensor, shape: Sequence[int]) -> Tensor:
    """Draw logarithms of gamma numbers, which themselves underflow for a small `concentration`."""
    a = ops.broadcast_to(concentration, shape)
    # Gamma(a) is distributed as Gamma(a + 1) * uniform**(1 / a).
    return ops.log(ops.standard_gamma(a + 1)) + ops.log1p(-ops.rand_like(a)) / a
