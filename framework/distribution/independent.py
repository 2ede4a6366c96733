"""Several independent distributions, taken as one."""

from collections.abc import Sequence

from framework.core.tensor import Tensor
from framework.distribution.base import Distribution, of_family, sum_last
from framework.distribution.categorical import Categorical
from framework.distribution.kl import kl_divergence
from framework.ops.arguments import TensorLike

__all__ = ["Independent"]


class Independent(Distribution):
    """Takes the last `reinterpreted_batch_rank` axes of a batch as axes of one draw.

    `log_prob`, `entropy` and `kl_divergence` are then summed over those axes.
    """

    def __init__(self, base: Distribution, reinterpreted_batch_rank: int) -> None:
        if not isinstance(base, Distribution):
            raise TypeError(f"Independent: base must be a Distribution, not {type(base).__name__}.")
        if isinstance(base, Categorical):
            raise TypeError("Independent: a Categorical's log_prob has an extra axis of classes.")
        kept = len(base.batch_shape) - reinterpreted_batch_rank
        if reinterpreted_batch_rank < 1 or kept < 0:
            raise ValueError(
                f"Independent: a batch of shape {list(base.batch_shape)} cannot give up "
                f"reinterpreted_batch_rank={reinterpreted_batch_rank} axes."
            )
        self._base = base
        self._rank = reinterpreted_batch_rank
        super().__init__(base.batch_shape[:kept], base.batch_shape[kept:] + base.event_shape)

    @property
    def mean(self) -> Tensor:
        return self._base.mean

    @property
    def variance(self) -> Tensor:
        return self._base.variance

    def sample(self, shape: Sequence[int] = ()) -> Tensor:
        return self._base.sample(shape)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self._base.rsample(shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        return sum_last(self._base.log_prob(value), self._rank)

    def entropy(self) -> Tensor:
        return sum_last(self._base.entropy(), self._rank)

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, Independent)
        if other.event_shape != self.event_shape or other._rank != self._rank:
            raise ValueError(
                f"Independent.kl_divergence: the event shapes {list(self.event_shape)} and "
                f"{list(other.event_shape)} must be equal, and take equally many batch axes."
            )
        return sum_last(kl_divergence(self._base, other._base), self._rank)
