"""Paddle's `fleet`, for its collective, data-parallel mode."""

from framework.distributed.fleet import utils
from framework.distributed.fleet.training import (
    DistributedStrategy,
    barrier_worker,
    distributed_model,
    distributed_optimizer,
    init,
    is_first_worker,
    worker_index,
    worker_num,
)

__all__ = [
    "DistributedStrategy",
    "barrier_worker",
    "distributed_model",
    "distributed_optimizer",
    "init",
    "is_first_worker",
    "utils",
    "worker_index",
    "worker_num",
]
