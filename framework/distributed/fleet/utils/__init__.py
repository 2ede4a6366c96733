"""Helpers that Paddle keeps under `fleet`."""

from framework.autograd.recompute import recompute
from framework.distributed.fleet.utils import hybrid_parallel_util

__all__ = ["hybrid_parallel_util", "recompute"]
