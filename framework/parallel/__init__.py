"""Replicas of one function, on threads or on MPI ranks, and the collectives between them."""

from framework.parallel.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    pmin,
    ppermute,
    pshuffle,
    psum,
    psum_scatter,
    pswapaxes,
)
from framework.parallel.data_parallel import DataParallel
from framework.parallel.devices import device_count, set_n_cpu_devices
from framework.parallel.mapping import pmap
from framework.parallel.mpi import get_rank, get_world_size

__all__ = [
    "DataParallel",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "device_count",
    "get_rank",
    "get_world_size",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
    "set_n_cpu_devices",
]
