"""Paddle's interface to data-parallel training, on the ranks of an MPI job."""

from framework.distributed import fleet
from framework.distributed.collectives import (
    ReduceOp,
    all_gather,
    all_gather_object,
    all_reduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_object_list,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from framework.distributed.group import (
    ParallelEnv,
    destroy_process_group,
    get_rank,
    get_world_size,
    init_parallel_env,
    is_initialized,
    new_group,
)

__all__ = [
    "ParallelEnv",
    "ReduceOp",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "fleet",
    "gather",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "is_initialized",
    "new_group",
    "reduce",
    "reduce_scatter",
    "scatter",
]
