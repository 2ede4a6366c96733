"""Random tensors, from the global stream that `fw.seed` restarts."""

from typing import Any

import numpy as np

import prim
from framework.core.conversion import dtype_or_default
from framework.core.device_array import DeviceArray
from framework.core.lazy import concrete
from framework.core.placement import creation_place, moved
from framework.core.random import next_key
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_value, value_like
from framework.ops.checking import check_name, checked, factory, in_one_place
from framework.ops.sizes import as_shape, as_sizes
from prim.dtypes import as_dtype, float64, int64, real_dtype
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.op import Op
from prim.primitives.probability import binomial_quantile, gamma_quantile, poisson_quantile
from prim.shapes import Type, broadcast_shapes
from prim.value import Value

__all__ = [
    "bernoulli",
    "binomial",
    "log_normal",
    "multinomial",
    "normal",
    "poisson",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "standard_gamma",
    "standard_normal",
    "uniform",
]


def _sample(op: Op, shape: Any, dtype: Any) -> Tensor:
    shape = as_shape(shape)
    dtype = dtype_or_default(dtype)
    if dtype.kind == "c":
        parts = _sample(op, (*shape, 2), real_dtype(dtype))
        # The two parts of a normal draw share its variance.
        return prim.as_complex(parts * 0.5**0.5 if op is prim.random_normal else parts)
    if dtype.kind != "f":
        raise DTypeError(f"{op.name}: the dtype must be floating, not {dtype}.")
    return wrap(op(next_key(creation_place()), shape=shape, dtype=dtype))


@factory
def rand(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Sample uniformly from `[0, 1)`."""
    return _sample(prim.random_uniform, shape, dtype)


@factory
def randn(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Sample from the standard normal distribution."""
    return _sample(prim.random_normal, shape, dtype)


@factory
def uniform(
    shape: Any,
    dtype: Any = None,
    min: float = 0.0,
    max: float = 1.0,
    seed: int = 0,
    name: str | None = None,
) -> Tensor:
    """Sample uniformly from `[min, max)`.

    A `seed` other than 0 fixes the result, and leaves the global stream as it is.
    """
    if (dtype := dtype_or_default(dtype)).kind == "c":
        return prim.as_complex(uniform((*as_shape(shape), 2), real_dtype(dtype), min, max, seed))
    if seed:
        key = moved(np.array([seed, 0], int64), creation_place())
        unit = wrap(prim.random_uniform(key, shape=as_shape(shape), dtype=dtype))
    else:
        unit = rand(shape, dtype)
    samples = unit * (max - min) + min
    # A sample that rounds up to `max` goes to `min`, which rounding makes too rare by as much.
    return samples.masked_fill((samples >= max) & (min < max), min)


@factory
def normal(
    mean: TensorLike = 0.0, std: TensorLike = 1.0, shape: Any = None, name: str | None = None
) -> Tensor:
    """Sample from the normal distribution with the given `mean` and `std`.

    Either may be a tensor, and gradients then flow to it. `shape` defaults to the shape that the
    two broadcast to.
    """
    tensors = [as_floating(x) for x in (mean, std) if isinstance(x, Tensor | np.ndarray)]
    shape = broadcast_shapes(*(x.shape for x in tensors)) if shape is None else shape
    return randn(shape, tensors[0].dtype if tensors else None) * std + mean


@factory
def rand_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Sample uniformly from `[0, 1)`, with the shape of `x` and, by default, its dtype."""
    value = as_value(x)
    return rand(value.shape, value.dtype if dtype is None else dtype)


@factory
def randn_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Sample standard normal values with the shape of `x` and, by default, its dtype."""
    value = as_value(x)
    return randn(value.shape, value.dtype if dtype is None else dtype)


@factory
def randint(
    low: Any = 0, high: Any = None, shape: Any = (1,), dtype: Any = None, name: str | None = None
) -> Tensor:
    """Sample integers uniformly from `low` up to but not including `high`.

    A single bound is `high`, and `low` is then 0. The default dtype is int64.
    """
    if isinstance(high, list | tuple):
        raise TypeError(
            "randint: the second argument is `high`; write randint(low, high, shape) or shape=."
        )
    low, high = as_sizes([0, low] if high is None else [low, high])
    span = high - low
    dtype = int64 if dtype is None else as_dtype(dtype)
    if isinstance(span, int) and span <= 0:
        raise ValueError(f"randint: there is no whole number from {low} up to {high}.")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        for bound in (low, high - 1):
            if isinstance(bound, int) and not limits.min <= bound <= limits.max:
                raise ValueError(f"randint: {dtype} cannot hold {bound}.")
    samples = (rand(shape, float64) * span).astype(int64)
    if isinstance(span, int) and span > 2**40:
        # One float has too few digits for so wide a range.
        samples = (randint(0, 2**31, shape) * 2**32 + randint(0, 2**32, shape)) % span
    return (samples + low).astype(dtype)


@factory
def randint_like(
    x: TensorLike, low: int = 0, high: Any = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Sample integers as `randint` does, with the shape of `x` and, by default, its dtype."""
    value = as_value(x)
    return randint(low, high, value.shape, value.dtype if dtype is None else dtype)


@factory
def randperm(n: Any, dtype: Any = "int64", name: str | None = None) -> Tensor:
    """Return the integers from 0 to `n - 1` in a random order."""
    order = prim.argsort(rand([n], float64).value, axis=0, descending=False)
    return wrap(astype(order, as_dtype(dtype)))


@in_one_place
def bernoulli(x: TensorLike, p: float | None = None, name: str | None = None) -> Tensor:
    """Sample 1 with the probability that each element of `x` gives, and otherwise 0.

    If `p` is given it is the probability, and `x` gives only the shape and dtype.
    """
    check_name(name)
    value = as_floating(x)
    return (rand(value.shape, float64) < (value if p is None else p)).astype(value.dtype)


@checked
def multinomial(
    x: TensorLike, num_samples: int = 1, replacement: bool = False, name: str | None = None
) -> Tensor:
    """Sample `num_samples` indices in proportion to a vector of weights, or to each row of them.

    The weights must not be negative, and need not sum to 1. Without `replacement` no index repeats,
    so each row needs `num_samples` positive weights.
    """
    weights = concrete(astype(prim.stop_gradient(as_value(x)), float64))
    if weights.ndim not in (1, 2):
        raise ShapeError("the weights must have 1 or 2 dimensions")
    needed = 1 if replacement else num_samples
    if isinstance(weights, np.ndarray | DeviceArray) and not _can_draw(wrap(weights), needed):
        raise ValueError(
            f"multinomial: no weight may be negative or NaN, and each row needs {needed} above 0."
        )
    last = weights.ndim - 1
    if replacement:
        edges = prim.cumsum(weights, axis=last)
        unit = rand((*weights.shape[:-1], num_samples), float64)
        samples = unit * prim.reduce_max(edges, last, keepdims=True)
        return wrap(prim.searchsorted(edges, samples.value, right=True))
    # Sorting exponential waiting times with these rates samples without replacement.
    times = prim.divide(-prim.log1p(-rand(weights.shape, float64).value), weights)
    order = prim.argsort(times, axis=last, descending=False)
    return wrap(prim.slice_axis(order, axis=last, start=0, size=num_samples, step=1))


def _can_draw(weights: Tensor, count: int) -> bool:
    return bool((weights >= 0).all() & ((weights > 0).sum(-1) >= count).all())


@factory
def log_normal(
    mean: TensorLike = 1.0, std: TensorLike = 2.0, shape: Any = None, name: str | None = None
) -> Tensor:
    """Sample numbers whose logarithms are drawn as by `normal`."""
    return normal(mean, std, shape).exp()


def _by_inversion(quantile: Op, *parameters: TensorLike) -> Value:
    """Sample in float64 for each element of the parameters. Invalid ones give NaN."""
    values = [value_like(parameter, Type((), float64)) for parameter in parameters]
    fractions = rand(broadcast_shapes(*(value.shape for value in values)), float64)
    return quantile(fractions.value, *values)


@checked
def standard_gamma(x: TensorLike, name: str | None = None) -> Tensor:
    """Sample from the gamma distribution of scale 1 whose shape each element of `x` gives.

    Gradients flow to `x`. A shape that is not positive gives NaN.
    """
    shapes = as_floating(x)
    return wrap(astype(_by_inversion(gamma_quantile, shapes), shapes.dtype))


@checked
def poisson(x: TensorLike, name: str | None = None) -> Tensor:
    """Sample a count from the Poisson distribution whose rate each element of `x` gives.

    The counts have the dtype of `x`. A negative rate gives NaN.
    """
    rates = as_floating(x)
    return wrap(astype(_by_inversion(poisson_quantile, rates), rates.dtype))


@checked
def binomial(count: TensorLike, prob: TensorLike, name: str | None = None) -> Tensor:
    """Sample the number of successes, as int64, in `count` trials of probability `prob` each."""
    successes = concrete(prim.stop_gradient(_by_inversion(binomial_quantile, count, prob)))
    if isinstance(successes, np.ndarray | DeviceArray) and wrap(successes).isnan().any():
        raise ValueError("binomial: count must not be negative, and prob must be from 0 to 1.")
    return wrap(astype(successes, int64))


standard_normal = randn
