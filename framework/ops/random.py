"""Random tensors, from the stream that `seed` restarts."""

from typing import Any

import numpy as np

import prim
from framework.core.conversion import dtype_or_default
from framework.core.random import next_key
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_shape, as_sizes, as_value
from framework.ops.checking import checked, factory
from prim.dtypes import as_dtype, float64, int64
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.op import Op
from prim.shapes import broadcast_shapes

__all__ = [
    "bernoulli",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "standard_normal",
    "uniform",
]


def _draw(op: Op, shape: Any, dtype: Any) -> Tensor:
    shape, dtype = as_shape(shape), dtype_or_default(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"{op.name}: the dtype must be floating, not {dtype}.")
    return wrap(op(next_key(), shape=shape, dtype=dtype))


@factory
def rand(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Uniform draws from [0, 1)."""
    return _draw(prim.random_uniform, shape, dtype)


@factory
def randn(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Standard normal draws."""
    return _draw(prim.random_normal, shape, dtype)


@factory
def uniform(
    shape: Any,
    dtype: Any = None,
    min: float = 0.0,
    max: float = 1.0,
    seed: int = 0,
    name: str | None = None,
) -> Tensor:
    """Uniform draws from [min, max). A `seed` other than 0 fixes the draws, apart from the global stream."""
    if seed:
        key = np.array([seed, 0], int64)
        unit = wrap(prim.random_uniform(key, shape=as_shape(shape), dtype=dtype_or_default(dtype)))
    else:
        unit = rand(shape, dtype)
    draws = unit * (max - min) + min
    # A draw that rounds up to `max` goes to `min`, which rounding leaves short by as much.
    return draws.masked_fill((draws >= max) & (min < max), min)


@factory
def normal(
    mean: TensorLike = 0.0, std: TensorLike = 1.0, shape: Any = None, name: str | None = None
) -> Tensor:
    """Normal draws, of the given shape or else of that of `mean` and `std`."""
    tensors = [as_floating(x) for x in (mean, std) if isinstance(x, Tensor | np.ndarray)]
    shape = broadcast_shapes(*(x.shape for x in tensors)) if shape is None else shape
    return randn(shape, tensors[0].dtype if tensors else None) * std + mean


@factory
def rand_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """`rand` in the shape and dtype of `x`."""
    value = as_value(x)
    return rand(value.shape, value.dtype if dtype is None else dtype)


@factory
def randn_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """`randn` in the shape and dtype of `x`."""
    value = as_value(x)
    return randn(value.shape, value.dtype if dtype is None else dtype)


@factory
def randint(
    low: Any = 0, high: Any = None, shape: Any = (1,), dtype: Any = None, name: str | None = None
) -> Tensor:
    """Whole numbers from `low` up to, but without, `high`; with one bound, from 0 up to it."""
    if isinstance(high, list | tuple):
        raise TypeError(
            "randint: the second argument is `high`; write randint(low, high, shape) or shape=."
        )
    low, high = as_sizes([0, low] if high is None else [low, high])
    span, dtype = high - low, int64 if dtype is None else as_dtype(dtype)
    if isinstance(span, int) and span <= 0:
        raise ValueError(f"randint: there is no whole number from {low} up to {high}.")
    for bound in (low, high - 1):
        if (
            isinstance(bound, int)
            and dtype.kind in "iu"
            and not np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max
        ):
            raise ValueError(f"randint: {dtype} cannot hold {bound}.")
    draws = (rand(shape, float64) * span).astype(int64)
    if isinstance(span, int) and span > 2**40:
        # One float has too few digits for so wide a range.
        draws = (randint(0, 2**31, shape) * 2**32 + randint(0, 2**32, shape)) % span
    return (draws + low).astype(dtype)


@factory
def randint_like(
    x: TensorLike, low: int = 0, high: Any = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """`randint` in the shape and dtype of `x`."""
    value = as_value(x)
    return randint(low, high, value.shape, value.dtype if dtype is None else dtype)


@factory
def randperm(n: Any, dtype: Any = "int64", name: str | None = None) -> Tensor:
    """0 to n - 1 in a random order."""
    return wrap(
        astype(prim.argsort(rand([n], float64).value, axis=0, descending=False), as_dtype(dtype))
    )


def bernoulli(x: TensorLike, p: float | None = None, name: str | None = None) -> Tensor:
    """1 with the probability that `x` holds, or `p` if given, and else 0."""
    value = as_floating(x)
    return (rand(value.shape, float64) < (value if p is None else p)).astype(value.dtype)


@checked
def multinomial(
    x: TensorLike, num_samples: int = 1, replacement: bool = False, name: str | None = None
) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights in `x`."""
    weights = astype(prim.stop_gradient(as_value(x)), float64)
    if weights.ndim not in (1, 2):
        raise ShapeError("the weights must have 1 or 2 dimensions")
    needed = 1 if replacement else num_samples
    if isinstance(weights, np.ndarray) and not (
        (weights >= 0).all() and ((weights > 0).sum(-1) >= needed).all()
    ):
        raise ValueError(
            f"multinomial: no weight may be negative or NaN, and each row needs {needed} above 0."
        )
    last = weights.ndim - 1
    if replacement:
        edges = prim.cumsum(weights, axis=last)
        draws = rand((*weights.shape[:-1], num_samples), float64) * prim.reduce_max(
            edges, last, keepdims=True
        )
        return wrap(prim.searchsorted(edges, draws.value, right=True))
    # Exponential clocks with these rates ring in the order of draws without replacement.
    times = prim.divide(-prim.log1p(-rand(weights.shape, float64).value), weights)
    order = prim.argsort(times, axis=last, descending=False)
    return wrap(prim.slice_axis(order, axis=last, start=0, size=num_samples, step=1))


standard_normal = randn
