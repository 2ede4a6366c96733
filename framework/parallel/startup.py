"""Starts MPI, or says why this process cannot be a rank of the job that it was launched in."""

import importlib.metadata
import os
import sys
from typing import Any

from framework.parallel import launchers
from framework.parallel.launchers import Launcher
from framework.parallel.local_ranks import wait_for_local_ranks


class StartError(RuntimeError):
    """The launcher's tasks cannot form an MPI job."""


def is_alone() -> bool:
    """Say whether this is surely a job of one rank, which then needs no MPI at all."""
    if "mpi4py.MPI" in sys.modules:
        return False
    # A launcher that we do not know still speaks PMI or PMIx.
    return launchers.current_launcher() is None and not launchers.has_pmi_variables()


def start_mpi() -> Any:
    """Start MPI, unless the program has done so itself, and return mpi4py's `MPI` module."""
    launcher = launchers.current_launcher()
    mpi = _load()
    if not mpi.Is_initialized():
        if launcher is not None:
            _check_before_start(mpi, launcher)
        with launchers.hiding_other_jobs():
            _initialise(mpi)
    if launcher is not None and mpi.COMM_WORLD.Get_size() == 1:
        raise _unconnected(mpi, launcher)
    launchers.take_place()
    return mpi


def _load() -> Any:
    """Import `mpi4py.MPI` without starting MPI, which its import otherwise does."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            if mpi4py.rc.finalize is None:
                mpi4py.rc.finalize = True
            mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if mpi4py finds no library.
        raise ImportError(
            "MPI needs the mpi extra, which brings MPICH: pip install 'primgrad[mpi]'. "
            "Or install the system-mpi extra, and put the system's libmpi on the library path."
        ) from error
    return MPI


def _initialise(mpi: Any) -> None:
    """Do what the import would have done."""
    from mpi4py import rc

    if rc.threads:
        mpi.Init_thread(getattr(mpi, f"THREAD_{rc.thread_level.upper()}"))
    else:
        mpi.Init()


def _check_before_start(mpi: Any, launcher: Launcher) -> None:
    """Raise an error where `MPI_Init` would abort or wait for ever."""
    if "PMI_FD" in os.environ and launchers.pmi_socket() is None:
        raise StartError(
            f"MPI: {launcher.name} started a parent of this process, which did not pass on the "
            "connection. Start this process with close_fds=False to make it the rank, or call "
            "get_rank() in the parent first to make it a job of its own."
        )
    speaks_pmix_only = "PMIX_NAMESPACE" in os.environ and "PMI_FD" not in os.environ
    if speaks_pmix_only and _is_packaged_mpich(mpi):
        raise _unconnected(mpi, launcher)
    if (ended := wait_for_local_ranks(launcher)) is not None:
        raise StartError(
            f"MPI: {ended} reached the end of the program before MPI had started. "
            "Every rank must call fw.parallel.get_rank() before it exits."
        )


def _is_packaged_mpich(mpi: Any) -> bool:
    """Say whether the library is the mpi extra's, which is built without PMIx."""
    versions = [package.version for package in importlib.metadata.distributions(name="mpich")]
    name, version = _library(mpi)
    return name == "MPICH" and any(packaged.startswith(version) for packaged in versions)


def _unconnected(mpi: Any, launcher: Launcher) -> StartError:
    name, version = _library(mpi)
    return StartError(
        f"MPI: {launcher.name} started several tasks, but {name} {version} cannot connect them, "
        f"so each would be rank 0 of 1. {launcher.remedy} "
        f"To run them independently, unset {launcher.size_variable} and {launcher.rank_variable}."
    )


def _library(mpi: Any) -> tuple[str, str]:
    name, version = mpi.get_vendor()
    return name, ".".join(map(str, version))
