"""The ranks of an MPI job. None waits for ever: one that fails, leaves or strays ends the job."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import zlib
from types import TracebackType
from typing import Any

import numpy as np

from framework.compiler.backend import set_num_threads
from framework.parallel.devices import usable_cores
from framework.parallel.teams import DivergedError
from prim.dtypes import float16, float32

_EXIT = "the end of the program"
# Waiting longer than this means that another rank is busy, perhaps in need of this core.
_SPIN_SECONDS = 2e-4


class World:
    """Collectives on arrays, within a group of ranks. Every rank of the job makes every call."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except ImportError as error:
            raise ImportError("MPI needs the mpi extra: pip install 'primgrad[mpi]'.") from error
        self._mpi = MPI
        # A copy, so that the user's own messages never meet ours.
        self._all = MPI.COMM_WORLD.Dup()
        self.rank = self._all.Get_rank()
        self.size = self._all.Get_size()
        self._groups: dict[Any, Any] = {None: self._all}
        self._has_left = False
        if self.size > 1:
            self._share_cores()
            sys.excepthook = functools.partial(self._abort, sys.excepthook)
            atexit.register(self.leave)

    def agree(self, call: str) -> None:
        """Check that every rank makes this same call. MPI itself would hang, or mix up the data."""
        reached = self._differing_calls(call)
        if reached is not None:
            other = next(rank for rank, there in enumerate(reached) if there != call)
            raise DivergedError(
                f"MPI: rank {self.rank} reached {call} while rank {other} reached "
                f"{reached[other]}. Every rank must call the same collectives in the same order."
            )

    def all_reduce(self, x: np.ndarray, groups: Any) -> np.ndarray:
        # MPI cannot add float16.
        sent = np.asarray(x, float32 if x.dtype == float16 else x.dtype, order="C")
        total = np.empty_like(sent)
        self._wait(self._group(groups).Iallreduce(sent, total))
        return total.astype(x.dtype, copy=False)

    def all_gather(self, x: np.ndarray, groups: Any) -> np.ndarray:
        group = self._group(groups)
        sent = _bytes(x)
        gathered = np.empty((group.Get_size(), *x.shape), x.dtype)
        self._wait(group.Iallgather(sent, _bytes(gathered)))
        return gathered

    def all_to_all(self, x: np.ndarray, groups: Any) -> np.ndarray:
        sent = _bytes(x)
        received = np.empty(x.shape, x.dtype)
        self._wait(self._group(groups).Ialltoall(sent, _bytes(received)))
        return received

    def permute(self, x: np.ndarray, pairs: tuple[tuple[int, int], ...]) -> np.ndarray:
        sent = _bytes(x)
        received = np.zeros(x.shape, x.dtype)
        requests = [
            self._all.Irecv(_bytes(received), source)
            for source, target in pairs
            if target == self.rank
        ]
        requests += [
            self._all.Isend(sent, target) for source, target in pairs if source == self.rank
        ]
        for request in requests:
            self._wait(request)
        return received

    def broadcast(self, x: np.ndarray) -> np.ndarray:
        """Return rank 0's array."""
        shared = np.array(x, order="C")
        self._wait(self._all.Ibcast(_bytes(shared)))
        return shared

    def leave(self) -> None:
        """Answer each call of the other ranks by saying that this one has ended, until all have."""
        while not self._has_left and not self._mpi.Is_finalized():
            self._has_left = self._differing_calls(_EXIT) is None

    def _group(self, groups: Any) -> Any:
        if groups not in self._groups:
            colour = next(k for k, group in enumerate(groups) if self.rank in group)
            self._groups[groups] = self._all.Split(colour, groups[colour].index(self.rank))
        return self._groups[groups]

    def _differing_calls(self, call: str) -> list[str] | None:
        """List the call that each rank makes, or return None if all make the same."""
        own = np.array([zlib.crc32(call.encode())], np.int64)
        codes = np.empty(self.size, np.int64)
        self._wait(self._all.Iallgather(own, codes))
        return None if (codes == own).all() else self._all.allgather(call)

    def _wait(self, request: Any) -> None:
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not request.Test():
            if time.perf_counter() > deadline:
                time.sleep(1e-5)

    def _share_cores(self) -> None:
        """Give each rank of this host an equal part of the cores that they have in common."""
        host = self._all.Split_type(self._mpi.COMM_TYPE_SHARED)
        own = usable_cores()
        rivals = sum(not own.isdisjoint(cores) for cores in host.allgather(own))
        host.Free()
        if rivals > 1 and "OMP_NUM_THREADS" not in os.environ:
            from threadpoolctl import threadpool_limits

            threads = max(1, len(own) // rivals)
            set_num_threads(threads)
            threadpool_limits(threads)

    def _abort(
        self,
        report: Any,
        kind: type[BaseException],
        error: BaseException,
        where: TracebackType | None,
    ) -> None:
        error.add_note(f"Raised on MPI rank {self.rank} of {self.size}, which ends the job.")
        report(kind, error, where)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # Lets mpiexec pass the message on before it kills the ranks.
        self._mpi.COMM_WORLD.Abort(1)


def _bytes(array: np.ndarray) -> np.ndarray:
    """View the array's memory, which is copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@functools.cache
def world() -> World:
    """Return this process's place in the job. The first call starts MPI: all must make it."""
    return World()


def get_rank() -> int:
    """Return this process's number in the MPI job, from 0."""
    return world().rank


def get_world_size() -> int:
    """Return the number of processes in the MPI job. It is 1 without `mpiexec`."""
    return world().size
