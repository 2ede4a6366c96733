"""Handles a rank that ends before MPI has started, for which the others would wait for ever."""

import atexit
import functools
import importlib.util
import os
import signal
import stat
import sys
from typing import Any

from framework.parallel.mpi import world

_RANK_PID = "PRIMGRAD_RANK_PID"


def watch_for_early_end() -> None:
    """Install the exit hooks under MPICH's `mpiexec`. MPI is not started: it may never be used."""
    if _is_rank():
        sys.excepthook = functools.partial(_end_job, sys.excepthook)
        atexit.register(_join_and_leave)


def _is_rank() -> bool:
    """Say whether this is a rank, and not a child that only inherited one's environment."""
    try:
        is_connected = stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False
    pid = str(os.getpid())
    return is_connected and os.environ.setdefault(_RANK_PID, pid) == pid


def _end_job(report: Any, *exception: Any) -> None:
    report(*exception)
    if not world.cache_info().currsize and _is_rank():
        sys.stdout.flush()
        sys.stderr.flush()
        # `mpiexec` ends the other ranks only if a signal killed this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _join_and_leave() -> None:
    """Tell ranks that go on to a collective that this one has gone. If none does, end quietly."""
    # A program that started MPI itself may have ranks that never import us, and so never answer.
    if "mpi4py.MPI" not in sys.modules and _is_rank() and importlib.util.find_spec("mpi4py"):
        world().leave()
