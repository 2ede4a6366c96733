"""Functions that fill a tensor with random samples, in place, and return it."""

import math

import numpy as np

from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, value_like
from framework.ops.checking import check_name, in_one_place
from framework.ops.in_place import copy_
from framework.ops.random import log_normal, normal, rand, randint, uniform
from prim.dtypes import float64
from prim.errors import DTypeError

__all__ = [
    "bernoulli_",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "normal_",
    "random_",
    "uniform_",
]


def _unit_samples(caller: str, x: Tensor) -> Tensor:
    """Sample from `[0, 1)` for each element of a floating tensor, in float64 for the tails."""
    if x.dtype.kind != "f":
        raise DTypeError(f"{caller}: the tensor must be floating, not {x.dtype}.")
    return rand(x.shape, float64)


def _check_probability(caller: str, p: TensorLike) -> None:
    if not isinstance(p, Tensor) and not 0 <= np.min(p) <= np.max(p) <= 1:
        raise ValueError(f"{caller}: a probability must be between 0 and 1, not {p}.")


@in_one_place
def uniform_(
    x: Tensor, min: float = 0.0, max: float = 1.0, seed: int = 0, name: str | None = None
) -> Tensor:
    """Fill `x` with samples from `[min, max)`, as `fw.uniform` does."""
    check_name(name)
    return copy_(x, uniform(x.shape, x.dtype, min, max, seed))


@in_one_place
def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> Tensor:
    """Fill `x` with samples from a normal distribution."""
    check_name(name)
    return copy_(x, normal(wrap(value_like(mean, x.value)), std, x.shape))


@in_one_place
def log_normal_(x: Tensor, mean: float = 1.0, std: float = 2.0, name: str | None = None) -> Tensor:
    """Fill `x` with samples whose logarithms are normal, with the given `mean` and `std`."""
    check_name(name)
    if x.dtype.kind != "f":
        raise DTypeError(f"log_normal_: the tensor must be floating, not {x.dtype}.")
    return copy_(x, log_normal(wrap(value_like(mean, x.value)), std, x.shape))


@in_one_place
def bernoulli_(x: Tensor, p: TensorLike = 0.5, name: str | None = None) -> Tensor:
    """Set each element of `x` to 1 with probability `p`, and otherwise to 0."""
    check_name(name)
    _check_probability("bernoulli_", p)
    return copy_(x, rand(x.shape, float64) < p)


@in_one_place
def exponential_(x: Tensor, lam: float = 1.0, name: str | None = None) -> Tensor:
    """Fill `x` with samples from the exponential distribution of rate `lam`."""
    check_name(name)
    if not lam > 0:
        raise ValueError(f"exponential_: lam must be positive, not {lam}.")
    return copy_(x, -(-_unit_samples("exponential_", x)).log1p() / lam)


@in_one_place
def cauchy_(
    x: Tensor, loc: TensorLike = 0, scale: TensorLike = 1, name: str | None = None
) -> Tensor:
    """Fill `x` with samples from the Cauchy distribution whose quartiles are `loc` ± `scale`."""
    check_name(name)
    return copy_(x, ((_unit_samples("cauchy_", x) - 0.5) * math.pi).tan() * scale + loc)


@in_one_place
def geometric_(x: Tensor, probs: TensorLike, name: str | None = None) -> Tensor:
    """Fill `x` with waiting times for a success that has probability `probs` in each trial.

    As in Paddle they are not rounded. Their `ceil` is the number of trials.
    """
    check_name(name)
    _check_probability("geometric_", probs)
    unit = _unit_samples("geometric_", x)
    return copy_(x, (-unit).log1p() / (-wrap(value_like(probs, unit.value))).log1p())


@in_one_place
def random_(x: Tensor, from_: int = 0, to: int | None = None) -> Tensor:
    """Fill `x` with whole numbers from `from_` up to but not including `to`.

    A single bound is `to`. With none, they range from 0 to the largest that the dtype can count to.
    """
    if to is not None or from_:
        return copy_(x, randint(from_, to, x.shape, x.dtype))
    if x.dtype.kind == "f":
        limit = 2 ** (np.finfo(x.dtype).nmant + 1)
    else:
        limit = 2 if x.dtype.kind == "b" else min(np.iinfo(x.dtype).max + 1, 2**63 - 1)
    return copy_(x, randint(0, limit, x.shape, x.dtype))
