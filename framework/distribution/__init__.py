"""Probability distributions, for eager code, static Programs and compiled functions alike."""

from framework.distribution import independent, kl, transformed_distribution
from framework.distribution.base import Distribution
from framework.distribution.categorical import Bernoulli, Categorical
from framework.distribution.continuous import (
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    LogNormal,
    Normal,
    Uniform,
)
from framework.distribution.counts import Binomial, Geometric, Multinomial, Poisson
from framework.distribution.gamma import Beta, Chi2, Dirichlet, Gamma, StudentT
from framework.distribution.independent import Independent
from framework.distribution.kl import kl_divergence, register_kl
from framework.distribution.multivariate_normal import MultivariateNormal
from framework.distribution.transformed_distribution import (
    ChainTransform,
    Transform,
    TransformedDistribution,
)
from framework.distribution.transforms import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    IndependentTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
)

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "ChainTransform",
    "Chi2",
    "Dirichlet",
    "Distribution",
    "ExpTransform",
    "Exponential",
    "Gamma",
    "Geometric",
    "Gumbel",
    "Independent",
    "IndependentTransform",
    "Laplace",
    "LogNormal",
    "Multinomial",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "PowerTransform",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "StackTransform",
    "StickBreakingTransform",
    "StudentT",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "independent",
    "kl",
    "kl_divergence",
    "register_kl",
    "transformed_distribution",
]
