"""Handles a rank that ends before MPI has started, for which the others would wait for ever."""

import atexit
import contextlib
import functools
import os
import signal
import sys
from typing import Any

from framework.parallel.launchers import HYDRA, OPEN_MPI, current_launcher, pmi_socket
from framework.parallel.mpi import world
from framework.parallel.startup import StartError

_RANK_PID = "PRIMGRAD_RANK_PID"


def watch_for_early_end() -> None:
    """Install the exit hooks under an `mpiexec`. MPI is not started: it may never be used."""
    if _is_rank():
        sys.excepthook = functools.partial(_end_job, sys.excepthook)
        if _joins_at_exit():
            atexit.register(_join_and_leave)


def _joins_at_exit() -> bool:
    # Joining would hold back a failing exit status, on which Open MPI ends the job. So there, join
    # only if some ranks are on other hosts, and cannot see this one go.
    return current_launcher() is HYDRA or OPEN_MPI.local_size < OPEN_MPI.size


def _is_rank() -> bool:
    """Say whether this is a rank, and not a child that only inherited one's environment."""
    launcher = current_launcher()
    is_connected = launcher is OPEN_MPI or (launcher is HYDRA and pmi_socket() is not None)
    pid = str(os.getpid())
    return is_connected and os.environ.setdefault(_RANK_PID, pid) == pid


def _end_job(report: Any, *exception: Any) -> None:
    report(*exception)
    would_wait = _joins_at_exit() or "mpi4py.MPI" in sys.modules
    if would_wait and not world.cache_info().currsize and _is_rank():
        sys.stdout.flush()
        sys.stderr.flush()
        # MPICH's `mpiexec` ends the other ranks only if a signal killed this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _join_and_leave() -> None:
    """Tell ranks that go on to a collective that this one has gone. If none does, end quietly."""
    # A program that started MPI itself may have ranks that never import us, and so never answer.
    if "mpi4py.MPI" not in sys.modules and _is_rank():
        # If MPI cannot start, ranks that need it find that out for themselves.
        with contextlib.suppress(ImportError, StartError):
            world().leave()
