"""The usual changes of variables."""

import math
from collections.abc import Callable, Sequence

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.distribution.base import sum_last
from framework.distribution.transformed_distribution import Transform, as_tensor, as_transforms
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError


class AbsTransform(Transform):
    """`y = abs(x)`. It is two-to-one, so its inverse gives the pair `(-y, y)`."""

    def _forward(self, x: Tensor) -> Tensor:
        return ops.abs(x)

    def _inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return -y, y

    def _inverse_log_det_jacobian(self, y: Tensor) -> tuple[Tensor, Tensor]:
        zero = ops.zeros_like(ops.sum(y))
        return zero, zero


class AffineTransform(Transform):
    """`y = loc + scale * x`. Its log determinant has the shape of `scale`."""

    def __init__(self, loc: TensorLike, scale: TensorLike) -> None:
        self.loc = as_tensor(loc)
        self.scale = as_tensor(scale)

    def _forward(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return ops.log(ops.abs(self.scale))

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return ops.broadcast_shape(shape, ops.broadcast_shape(self.loc.shape, self.scale.shape))

    _inverse_shape = _forward_shape


class ExpTransform(Transform):
    """`y = exp(x)`."""

    def _forward(self, x: Tensor) -> Tensor:
        return ops.exp(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.log(y)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return x


class PowerTransform(Transform):
    """`y = x**power`, for `x` above 0."""

    def __init__(self, power: TensorLike) -> None:
        self.power = as_tensor(power)

    def _forward(self, x: Tensor) -> Tensor:
        return x**self.power

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.power)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return ops.log(ops.abs(self.power)) + ops.xlogy(self.power - 1, ops.abs(x))

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return ops.broadcast_shape(shape, self.power.shape)

    _inverse_shape = _forward_shape


class SigmoidTransform(Transform):
    """`y = sigmoid(x)`."""

    def _forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.logit(y)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return _log_sigmoid(x) + _log_sigmoid(-x)


class TanhTransform(Transform):
    """`y = tanh(x)`."""

    def _forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.atanh(y)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        # Not log(1 - tanh(x)**2), which is infinite once tanh rounds to 1.
        return math.log(4) + _log_sigmoid(2 * x) + _log_sigmoid(-2 * x)


class SoftmaxTransform(Transform):
    """`y = softmax(x)` along the last axis. It is not one-to-one, and `log(y)` is one inverse."""

    _ranks = (1, 1)

    def _forward(self, x: Tensor) -> Tensor:
        return wrap(prim.softmax(x.value, axis=x.ndim - 1))

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.log(y)


class StickBreakingTransform(Transform):
    """Maps `n` numbers one-to-one to `n + 1` shares. Zeros give equal shares.

    Each number is the logit, relative to an even split, of its share of what is still left.
    """

    _ranks = (1, 1)

    def _forward(self, x: Tensor) -> Tensor:
        logits = x - _log_shares_after(x)
        zero = ops.zeros_like(ops.sum(x, -1, keepdim=True))
        log_left = ops.concat([zero, ops.cumsum(_log_sigmoid(-logits), -1)], -1)
        return ops.exp(log_left + ops.concat([_log_sigmoid(logits), zero], -1))

    def _inverse(self, y: Tensor) -> Tensor:
        log_odds = ops.log(y[..., :-1]) - ops.log(_sums_to_end(y[..., 1:]))
        return log_odds + _log_shares_after(log_odds)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return ops.sum(ops.log(self._forward(x)), -1)

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] + 1)

    def _inverse_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] - 1)


class ReshapeTransform(Transform):
    """Reshapes the last axes from `in_event_shape` to `out_event_shape`."""

    def __init__(self, in_event_shape: Sequence[int], out_event_shape: Sequence[int]) -> None:
        if math.prod(in_event_shape) != math.prod(out_event_shape):
            raise ShapeError(
                f"ReshapeTransform: the shapes {list(in_event_shape)} and {list(out_event_shape)} "
                "have different numbers of elements."
            )
        self.in_event_shape = tuple(in_event_shape)
        self.out_event_shape = tuple(out_event_shape)
        self._ranks = (len(in_event_shape), len(out_event_shape))

    def _forward(self, x: Tensor) -> Tensor:
        return ops.reshape(x, self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return ops.reshape(y, self.inverse_shape(y.shape))

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return ops.zeros_like(sum_last(x, self._ranks[0]))

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return _with_ending(shape, self.in_event_shape, self.out_event_shape)

    def _inverse_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return _with_ending(shape, self.out_event_shape, self.in_event_shape)


class IndependentTransform(Transform):
    """Applies `base`, and sums its log determinant over `reinterpreted_batch_rank` more axes."""

    def __init__(self, base: Transform, reinterpreted_batch_rank: int) -> None:
        (self._base,) = as_transforms([base])
        if reinterpreted_batch_rank < 1:
            raise ValueError(
                f"reinterpreted_batch_rank must be at least 1, not {reinterpreted_batch_rank}."
            )
        taken, given = base._ranks
        self._ranks = (taken + reinterpreted_batch_rank, given + reinterpreted_batch_rank)

    def _forward(self, x: Tensor) -> Tensor:
        return self._base.forward(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._base.inverse(y)

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return self._base._log_det_of_event(x, self._ranks[0])

    def _forward_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return self._base.forward_shape(shape)

    def _inverse_shape(self, shape: tuple[int, ...]) -> Sequence[int]:
        return self._base.inverse_shape(shape)


class StackTransform(Transform):
    """Applies one elementwise transform to each slice along `axis`."""

    def __init__(self, transforms: Sequence[Transform], axis: int = 0) -> None:
        self.transforms = as_transforms(transforms)
        self.axis = axis
        if any(transform._ranks != (0, 0) for transform in self.transforms):
            raise ValueError("StackTransform takes only elementwise transforms.")

    def _forward(self, x: Tensor) -> Tensor:
        return self._by_slice(x, lambda transform, part: transform.forward(part))

    def _inverse(self, y: Tensor) -> Tensor:
        return self._by_slice(y, lambda transform, part: transform.inverse(part))

    def _forward_log_det_jacobian(self, x: Tensor) -> Tensor:
        return self._by_slice(x, lambda transform, part: transform._log_det_of_event(part, 0))

    def _by_slice(self, x: Tensor, apply: Callable[[Transform, Tensor], Tensor]) -> Tensor:
        parts = ops.unstack(x, self.axis)
        if len(parts) != len(self.transforms):
            raise ShapeError(
                f"StackTransform: shape {x.shape} has {len(parts)} slices along axis {self.axis}, "
                f"for {len(self.transforms)} transforms."
            )
        return ops.stack(list(map(apply, self.transforms, parts)), self.axis)


def _log_sigmoid(x: Tensor) -> Tensor:
    return wrap(prim.log_sigmoid(x.value))


def _sums_to_end(x: Tensor) -> Tensor:
    return ops.flip(ops.cumsum(ops.flip(x, -1), -1), -1)


def _log_shares_after(x: Tensor) -> Tensor:
    return ops.log(_sums_to_end(ops.ones_like(x)))


def _with_ending(
    shape: tuple[int, ...], old: tuple[int, ...], new: tuple[int, ...]
) -> tuple[int, ...]:
    kept = len(shape) - len(old)
    if kept < 0 or shape[kept:] != old:
        raise ShapeError(f"ReshapeTransform: the shape {list(shape)} does not end in {list(old)}.")
    return shape[:kept] + new
