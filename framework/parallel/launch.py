"""A rank that ends before MPI has started. MPICH's `mpiexec` would let the others wait for it in MPI's start-up."""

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
    """Called on `import framework` under `mpiexec`. It starts nothing, since the job may never use MPI."""
    if _is_rank():
        sys.excepthook = functools.partial(_end_job, sys.excepthook)
        atexit.register(_join_and_leave)


def _is_rank() -> bool:
    """A process that a rank starts inherits its environment, but is no part of the job."""
    try:
        is_connected = stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False
    return is_connected and os.environ.setdefault(_RANK_PID, str(os.getpid())) == str(os.getpid())


def _end_job(report: Any, *exception: Any) -> None:
    report(*exception)
    if not world.cache_info().currsize and _is_rank():
        sys.stdout.flush()
        sys.stderr.flush()
        # `mpiexec` ends the other ranks only if a signal killed this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _join_and_leave() -> None:
    """Ranks that go on to a collective then hear that this one has gone. If none does, all end quietly."""
    # A program that started MPI by itself may have ranks that never import us, and so would never answer.
    if "mpi4py.MPI" not in sys.modules and _is_rank() and importlib.util.find_spec("mpi4py"):
        world().leave()
