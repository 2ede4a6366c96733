"""Changes of variables, and the distributions that they make of others."""

from collections.abc import Sequence
from typing import Any

from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.distribution.base import Distribution, sum_last
from framework.ops.arguments import TensorLike, as_argument, as_floating
from prim.errors import ShapeError

__all__ = ["ChainTransform", "Transform", "TransformedDistribution"]


class Transform:
    """A function of a random variable, with its inverse and the determinant of its Jacobian.

    A subclass defines `_forward`, `_inverse` and `_forward_log_det_jacobian`. One that is not
    elementwise also sets `_ranks`, and one that changes the shape defines `_forward_shape` and
    `_inverse_shape`.
    """

    # How many trailing axes make up one argument, and one result.
    _ranks = (0, 0)

    def __call__(self, input: Any) -> Any:
        """Transform a tensor or a distribution. Given a transform, chain this one before it."""
        if isinstance(input, Distribution):
            return TransformedDistribution(input, [self])
        return (
            ChainTransform([self, input]) if isinstance(input, Transform) else self.forward(input)
        )

    def forward(self, x: TensorLike) -> Tensor:
        """Apply the function."""
        return self._forward(self._with_axes(x, self._ranks[0]))

    def inverse(self, y: TensorLike) -> Any:
        """Apply the inverse function."""
        return self._inverse(self._with_axes(y, self._ranks[1]))

    def forward_log_det_jacobian(self, x: TensorLike) -> Tensor:
        """Compute the logarithm of the absolute determinant of the Jacobian at `x`."""
        return self._forward_log_det_jacobian(self._with_axes(x, self._ranks[0]))

    def inverse_log_det_jacobian(self, y: TensorLike) -> Any:
        """Compute the logarithm of the absolute determinant of the inverse's Jacobian at `y`."""
        return self._inverse_log_det_jacobian(self._with_axes(y, self._ranks[1]))

    def forward_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the result for an argument of this shape."""
        return tuple(self._forward_shape(tuple(shape)))

    def inverse_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the argument for a result of this shape."""
        return tuple(self._inverse_shape(tuple(shape)))

    def _forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _forward.")

    def _inverse(self, y: Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no inverse.")

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        raise NotImplementedError(
            f"{type(self).__name__} has no forward_log_det_jacobian, which needs a one-to-one "
            "function and a definition of _forward_log_det_jacobian."
        )

    def _inverse_log_det_jacobian(self, y: Tensor) -> Any:
        return -self._forward_log_det_jacobian(self._inverse(y))

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return shape

    def _inverse_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return shape

    def _with_axes(self, x: TensorLike, rank: int) -> Tensor:
        tensor = as_tensor(x)
        if tensor.ndim < rank:
            raise ShapeError(f"{type(self).__name__} needs {rank} axes, not shape {tensor.shape}.")
        return tensor

    def _log_det_of_event(self, x: Tensor, rank: int) -> Tensor:
        """Compute the log determinant for the last `rank` axes of `x` together."""
        shape = self.forward_shape(x.shape)
        # A constant slope has fewer elements than `x`, but counts once for each of them.
        each = ops.broadcast_to(
            self.forward_log_det_jacobian(x), shape[: len(shape) - self._ranks[1]]
        )
        return sum_last(each, rank - self._ranks[0])


class ChainTransform(Transform):
    """Applies `transforms` one after another, from first to last."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.transforms = as_transforms(transforms)
        needed = 0
        gained = 0
        for transform in self.transforms:
            taken, given = transform._ranks
            needed = max(needed, taken - gained)
            gained += given - taken
        self._ranks = (needed, needed + gained)

    def _forward(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform.forward(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for transform in reversed(self.transforms):
            y = transform.inverse(y)
            if isinstance(y, tuple):
                raise NotImplementedError(
                    f"{type(transform).__name__} is not one-to-one, so a chain cannot undo it."
                )
        return y

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        rank = self._ranks[0]
        total = ops.zeros_like(sum_last(x, rank))
        for transform in self.transforms:
            total = total + transform._log_det_of_event(x, rank)
            rank += transform._ranks[1] - transform._ranks[0]
            x = transform.forward(x)
        return total

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        for transform in self.transforms:
            shape = transform.forward_shape(shape)
        return shape

    def _inverse_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        for transform in reversed(self.transforms):
            shape = transform.inverse_shape(shape)
        return shape


class TransformedDistribution(Distribution):
    """The distribution of a draw from `base` after it has gone through `transforms` in order."""

    def __init__(self, base: Distribution, transforms: Sequence[Transform]) -> None:
        if not isinstance(base, Distribution):
            raise TypeError(f"base must be a Distribution, not {type(base).__name__}.")
        self._base = base
        self._chain = ChainTransform(transforms)
        taken, given = self._chain._ranks
        base_shape = base.batch_shape + base.event_shape
        if len(base_shape) < taken:
            raise ShapeError(f"The transforms need {taken} axes, not shape {list(base_shape)}.")
        self._base_rank = max(taken, len(base.event_shape))
        shape = self._chain.forward_shape(base_shape)
        batch_rank = len(shape) - (self._base_rank + given - taken)
        super().__init__(shape[:batch_rank], shape[batch_rank:])
        # The transforms' parameters may add axes to the batch, and each entry needs its own draw.
        self._added_shape = shape[: len(shape) - (len(base_shape) + given - taken)]

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        return self._chain.forward(self._base.sample([*shape, *self._added_shape]))

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self._chain.forward(self._base.rsample([*shape, *self._added_shape]))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._chain.inverse(value)
        log_det = self._chain._log_det_of_event(x, self._base_rank)
        joined_axes = self._base_rank - len(self._base.event_shape)
        return sum_last(self._base.log_prob(x), joined_axes) - log_det


def as_tensor(x: TensorLike) -> Tensor:
    """Return a tensor itself, and convert anything else to a floating one."""
    return x if isinstance(x, Tensor) else wrap(as_floating(as_argument(x)))


def as_transforms(transforms: Sequence[Transform]) -> list[Transform]:
    """Return a sequence of transforms as a list, refusing anything else."""
    if not isinstance(transforms, Sequence) or not all(
        isinstance(x, Transform) for x in transforms
    ):
        raise TypeError(f"Expected a list of transforms, not {transforms!r}.")
    return list(transforms)
