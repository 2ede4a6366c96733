"""Averages gradients on request, after backward passes inside `DataParallel.no_sync`."""

from collections.abc import Iterable

from framework.core.tensor import Tensor
from framework.parallel.data_parallel import average_gradients

__all__ = ["fused_allreduce_gradients"]


def fused_allreduce_gradients(parameter_list: Iterable[Tensor], hcg: None) -> None:
    """Replace the parameters' gradients with their means over the ranks, in one exchange a dtype.

    Every rank must have gradients for the same parameters. `hcg` must be None.
    """
    if hcg is not None:
        raise NotImplementedError(
            "fused_allreduce_gradients: there are no hybrid groups, so hcg must be None."
        )
    average_gradients(parameter_list)
