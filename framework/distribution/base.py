"""What all distributions share: their shapes, parameters and source of randomness."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import prim
from framework import ops
from framework.core.device_array import DeviceArray
from framework.core.placement import creation_place, moved, on_host
from framework.core.random import next_key
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, promote, value_like
from framework.ops.checking import in_one_place
from framework.ops.sizes import as_shape, as_sizes, is_sequence
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError
from prim.op import Op
from prim.shapes import broadcast_shapes

Family = TypeVar("Family", bound="Distribution")


class Distribution:
    """A batch of probability distributions. Subclass it and define the methods that you need.

    A sample has the shape `shape + batch_shape + event_shape`. `batch_shape` counts independent
    distributions, and `event_shape` is the shape of one draw.
    """

    def __init__(self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = ()) -> None:
        self._batch_shape = tuple(batch_shape)
        self._event_shape = tuple(event_shape)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        """The mean of each element of a draw."""
        raise self._lacks("mean")

    @property
    def variance(self) -> Tensor:
        """The variance of each element of a draw."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return ops.sqrt(self.variance)

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        """Draw `shape` samples from each distribution of the batch."""
        return self.rsample(shape).detach()

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        """Draw samples through which gradients flow to the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: TensorLike) -> Tensor:
        """Compute the logarithm of the density, or of the mass, at `value`."""
        raise self._lacks("log_prob")

    def prob(self, value: TensorLike) -> Tensor:
        """Compute the density, or the mass, at `value`."""
        return ops.exp(self.log_prob(value))

    def entropy(self) -> Tensor:
        """Compute the entropy in nats."""
        raise self._lacks("entropy")

    def kl_divergence(self, other: "Distribution") -> Tensor:
        """Compute KL(self || other) in nats, for another distribution of the same family."""
        raise self._lacks("kl_divergence")

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}.")

    def _extend_shape(self, sample_shape: Sequence[int]) -> tuple[Any, ...]:
        if not is_sequence(sample_shape):
            raise TypeError(f"shape must be a list of sizes, such as [{sample_shape}].")
        return as_shape([*as_sizes(sample_shape), *self.batch_shape, *self.event_shape])

    def _for_each(self, x: Tensor) -> Tensor:
        """Broadcast a result that depends on only some of the parameters over the whole batch."""
        return ops.broadcast_to(x, self.batch_shape)


class Parametric(Distribution):
    """A distribution whose parameters are tensors of one floating `dtype`."""

    def _take(self, *given: TensorLike) -> list[Tensor]:
        """Set the dtype and the batch shape from one parameter for each distribution.

        A tensor of that dtype is returned itself, so the distribution follows it through training.
        """
        tensors = self._promote(*given)
        try:
            shape = broadcast_shapes(*(x.value.shape for x in tensors))
        except ShapeError:
            raise ShapeError(
                f"{type(self).__name__}: the parameters' shapes "
                f"{[x.shape for x in tensors]} do not broadcast."
            ) from None
        broadcast = [ops.broadcast_to(x, shape) for x in tensors]
        Distribution.__init__(self, broadcast[0].shape)
        return [
            x if isinstance(original, Tensor) else full
            for original, x, full in zip(given, tensors, broadcast, strict=True)
        ]

    def _promote(self, *given: TensorLike) -> list[Tensor]:
        """Set the dtype from the parameters, and convert them to it."""
        values = promote(*given, floating=True)
        self.dtype = next(x.dtype for x in values if hasattr(x, "dtype"))
        if self.dtype.kind != "f":
            raise DTypeError(f"{type(self).__name__}: the parameters must be real.")
        # Constants and draws are made in this tensor's place.
        self._like = next((x for x in given if isinstance(x, Tensor)), None)
        return [self._as_own(x) for x in given]

    def _as_own(self, x: TensorLike) -> Tensor:
        """Convert `x` to a tensor of the distribution's dtype."""
        if isinstance(x, Tensor):
            return x if x.dtype == self.dtype else ops.cast(x, self.dtype)
        return _constant_near(self._like, x, self.dtype)

    def _require_non_negative(self, **parameters: Tensor) -> None:
        for name, x in parameters.items():
            if is_known_to(x, lambda array: array < 0):
                raise ValueError(f"{type(self).__name__}: {name} must not be negative.")

    def _require_probability(self, probs: Tensor) -> None:
        if is_known_to(probs, lambda array: (array < 0) | (array > 1)):
            raise ValueError(f"{type(self).__name__}: probs must lie between 0 and 1.")

    def _noise(self, op: Op, shape: Sequence[int], seed: int = 0) -> Tensor:
        """Draw from a random op, in the shape of a sample. A `seed` bypasses the global stream."""
        return _draw_near(self._like, op, self._extend_shape(shape), self.dtype, seed)

    def _open_uniform(self, shape: Sequence[int]) -> Tensor:
        """Draw from (0, 1), as most quantile functions are infinite at 0."""
        least = float(np.finfo(self.dtype).eps) / 4
        return ops.clip(self._noise(prim.random_uniform, shape), least)


@in_one_place
def _constant_near(like: Tensor | None, x: TensorLike, dtype: np.dtype) -> Tensor:
    return wrap(moved(value_like(x, prim.Type((), dtype)), creation_place()))


@in_one_place
def _draw_near(like: Tensor | None, op: Op, shape: Any, dtype: np.dtype, seed: int) -> Tensor:
    place = creation_place()
    key = moved(np.array([seed, 0], int64), place) if seed else next_key(place)
    return wrap(op(key, shape=shape, dtype=dtype))


def is_known_to(x: Tensor, holds: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Tell whether `holds` is true of some element, unless that would interrupt a recording."""
    value = prim.stop_gradient(x.value)
    return isinstance(value, np.ndarray | DeviceArray) and bool(holds(on_host(value)).any())


def of_family(other: Distribution, family: type[Family]) -> Family:
    """Return the second argument of a KL divergence, refusing any other family."""
    if not isinstance(other, family):
        raise TypeError(
            f"{family.__name__}.kl_divergence needs another {family.__name__}, "
            f"not {type(other).__name__}."
        )
    return other


def on_support(outside: Tensor, log_prob: Tensor) -> Tensor:
    """Give the values `outside` a distribution's support no probability."""
    return ops.where(outside, -np.inf, log_prob)


def sum_last(x: Tensor, count: int) -> Tensor:
    """Sum over the last `count` axes, which may be none."""
    return ops.sum(x, list(range(-count, 0))) if count else x
