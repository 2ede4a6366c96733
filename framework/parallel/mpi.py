"""The ranks of an MPI job. None waits for ever: one that fails, leaves or strays ends the job."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import zlib
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from framework.compiler.backend import set_num_threads
from framework.core.cpu_quota import cpu_quota
from framework.parallel.devices import usable_cores
from framework.parallel.startup import is_alone, start_mpi
from framework.parallel.teams import DivergedError
from prim.dtypes import DType, float16, float32, int8, int16, int32, uint8

_EXIT = "the end of the program"
# Waiting longer than this means that another rank is busy, perhaps in need of this core.
_SPIN_SECONDS = 2e-4
# Larger arrays travel in pieces, since counts and offsets are 32-bit before MPI 4.
_PIECE_BYTES = 2**30
# MPI cannot add float16, and Open MPI's sums of small integers saturate where ours wrap around.
_SUMMED_AS = {float16: float32, int8: int32, uint8: int32, int16: int32}


class World:
    """Collectives on arrays, within a group of ranks. Every rank of the job makes every call."""

    def __init__(self) -> None:
        self._mpi = start_mpi()
        # A copy, so that the user's own messages never meet ours.
        self._all = self._mpi.COMM_WORLD.Dup()
        self.rank = self._all.Get_rank()
        self.size = self._all.Get_size()
        self._groups: dict[Any, Any] = {None: self._all}
        self._has_left = False
        self._pid = os.getpid()
        if self.size > 1:
            self._share_cores()
            sys.excepthook = functools.partial(self._abort, sys.excepthook)
            atexit.register(self._at_exit)
            # If the program calls `MPI.Finalize()`, that first deletes this attribute.
            on_finalize = self._mpi.Comm.Create_keyval(delete_fn=lambda *_: self.leave())
            self._mpi.COMM_SELF.Set_attr(on_finalize, None)

    def agree(self, call: str) -> None:
        """Check that every rank makes this same call. MPI itself would hang, or mix up the data."""
        if self.size > 1 and self._is_forked():
            raise RuntimeError(
                f"MPI: a process forked from rank {self.rank} reached {call}. "
                "Only the rank itself can communicate."
            )
        reached = self._differing_calls(call)
        if reached is not None:
            other = next(rank for rank, there in enumerate(reached) if there != call)
            raise DivergedError(
                f"MPI: rank {self.rank} reached {call} while rank {other} reached "
                f"{reached[other]}. Every rank must call the same collectives in the same order."
            )

    def all_reduce(self, x: np.ndarray, groups: Any) -> np.ndarray:
        total = np.empty(x.shape, x.dtype)
        dtype = _SUMMED_AS.get(x.dtype, x.dtype)
        self._exchange(self._group(groups).Iallreduce, x.reshape(-1), total.reshape(-1), dtype)
        return total

    def all_gather(self, x: np.ndarray, groups: Any) -> np.ndarray:
        group = self._group(groups)
        gathered = np.empty((group.Get_size(), *x.shape), x.dtype)
        self._exchange(group.Iallgather, _bytes(x), _rows_of_bytes(gathered), uint8)
        return gathered

    def all_to_all(self, x: np.ndarray, groups: Any) -> np.ndarray:
        group = self._group(groups)
        received = np.empty(x.shape, x.dtype)
        self._exchange(group.Ialltoall, _rows_of_bytes(x), _rows_of_bytes(received), uint8)
        return received

    def permute(self, x: np.ndarray, pairs: tuple[tuple[int, int], ...]) -> np.ndarray:
        sources = [source for source, target in pairs if target == self.rank]
        targets = [target for source, target in pairs if source == self.rank]
        result = np.zeros(x.shape, x.dtype)
        sent = _bytes(x)
        received = _bytes(result)
        for piece in _pieces(sent.size, sent.size):
            requests = [self._all.Irecv(received[piece], source) for source in sources]
            requests += [self._all.Isend(sent[piece], target) for target in targets]
            for request in requests:
                self._wait(request)
        return result

    def broadcast(self, x: np.ndarray) -> np.ndarray:
        """Return rank 0's array."""
        result = np.array(x, order="C")
        shared = _bytes(result)
        for piece in _pieces(shared.size, shared.size):
            self._wait(self._all.Ibcast(shared[piece]))
        return result

    def all_gather_objects(self, call: str, own: Any) -> list[Any]:
        """List a pickled copy of what each rank passes. `call` is as for `agree`."""
        self.agree(call)
        return self._all.allgather(own)

    def leave(self) -> None:
        """Answer each call of the other ranks by saying that this one has ended, until all have."""
        while not self._has_left and not self._mpi.Is_finalized():
            self._has_left = self._differing_calls(_EXIT) is None

    def _at_exit(self) -> None:
        if self._is_forked():
            # mpi4py would go on to finalise the parent's connection, and both would hang.
            sys.stdout.flush()
            message = f"MPI: a process forked from rank {self.rank} must end with os._exit()."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)
        self.leave()

    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _exchange(
        self, start: Callable[..., Any], sent: np.ndarray, received: np.ndarray, dtype: DType
    ) -> None:
        """Run a collective on each piece of the arrays' last axis, which travels as `dtype`."""
        nbytes = received.size * dtype.itemsize
        if nbytes <= _PIECE_BYTES and received.dtype == dtype:
            self._wait(start(np.ascontiguousarray(sent), received))
            return
        for piece in _pieces(received.shape[-1], nbytes):
            outgoing = np.ascontiguousarray(sent[..., piece], dtype)
            incoming = np.empty(received[..., piece].shape, dtype)
            self._wait(start(outgoing, incoming))
            received[..., piece] = incoming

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
        """Give each rank of this host an equal part of their common cores and CPU quota."""
        host = self._all.Split_type(self._mpi.COMM_TYPE_SHARED)
        own = usable_cores()
        rivals = sum(not own.isdisjoint(cores) for cores in host.allgather(own))
        threads = len(own) // rivals
        if (quota := cpu_quota()) is not None:
            threads = min(threads, quota // host.Get_size())
        host.Free()
        if threads < len(own) and "OMP_NUM_THREADS" not in os.environ:
            from threadpoolctl import threadpool_limits

            set_num_threads(max(1, threads))
            threadpool_limits(max(1, threads))

    def _abort(
        self,
        report: Any,
        kind: type[BaseException],
        error: BaseException,
        where: TracebackType | None,
    ) -> None:
        if self._is_forked():
            report(kind, error, where)
            return
        error.add_note(f"Raised on MPI rank {self.rank} of {self.size}, which ends the job.")
        report(kind, error, where)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # Lets mpiexec pass the message on before it kills the ranks.
        self._mpi.COMM_WORLD.Abort(1)


def _bytes(array: np.ndarray) -> np.ndarray:
    """View the array's memory, which is copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _rows_of_bytes(array: np.ndarray) -> np.ndarray:
    return _bytes(array).reshape(len(array), -1)


def _pieces(length: int, nbytes: int) -> list[slice]:
    """Split an axis of an array of `nbytes`, so that no piece is larger than `_PIECE_BYTES`."""
    step = max(1, length * _PIECE_BYTES // max(1, nbytes))
    return [slice(start, start + step) for start in range(0, length, step)]


@functools.cache
def world() -> World:
    """Return this process's place in the job. The first call starts MPI: all must make it."""
    return World()


def get_rank() -> int:
    """Return this process's number in the MPI job, from 0."""
    return 0 if is_alone() else world().rank


def get_world_size() -> int:
    """Return the number of processes in the MPI job. It is 1 without `mpiexec`."""
    return 1 if is_alone() else world().size
