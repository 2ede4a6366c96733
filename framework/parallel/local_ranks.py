"""Watches the ranks of this host in Linux's /proc, while MPI cannot yet carry messages.

`MPI_Init` waits for every rank and cannot be interrupted, and a launcher sees nothing wrong in a
rank that exits before it calls that. So a rank goes in only when its neighbours are about to.
"""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

from framework.parallel.launchers import Launcher

# A missing rank may only be late, but a launcher starts each straight after the one before.
_LAUNCH_SECONDS = 2.0
_POLL_SECONDS = 0.05


def wait_for_local_ranks(launcher: Launcher) -> str | None:
    """Wait until all ranks of this host have loaded mpi4py, or name one that has ended instead.

    Where they cannot be seen, as from inside a container, return at once.
    """
    daemon = _ancestor_named(launcher.daemons) if launcher.local_size > 1 else None
    if daemon is None:
        return None
    most_seen = 0
    deadline = time.monotonic() + _LAUNCH_SECONDS
    while True:
        is_overdue = time.monotonic() > deadline
        children = _living_children()
        ranks = _ranks(children[daemon], launcher.rank_variable)
        if sum(_has_loaded_mpi(pid, children) for pid in ranks) >= launcher.local_size:
            return None
        if len(ranks) > most_seen:
            most_seen = len(ranks)
            deadline = time.monotonic() + _LAUNCH_SECONDS
        elif len(ranks) < launcher.local_size and is_overdue:
            if launcher.local_size < launcher.size or None in ranks.values():
                return "a rank on this host"
            return f"rank {min(set(range(launcher.local_size)) - set(ranks.values()))}"
        time.sleep(_POLL_SECONDS)


def _ancestor_named(names: tuple[str, ...]) -> int | None:
    pid = os.getppid()
    with contextlib.suppress(OSError):  # Process 0, above all others, has no entry.
        while True:
            name, _, parent = _status(pid)
            if name in names:
                return pid
            pid = parent
    return None


def _living_children() -> dict[int, list[int]]:
    """Map each process to its children that have not exited."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            _, state, parent = _status(pid)
            if state != "Z":
                children[parent].append(pid)
    return children


def _ranks(pids: list[int], variable: str) -> dict[int, int | None]:
    """Map a daemon's children to their ranks, and leave out its helpers, such as `ssh`."""
    ranks: dict[int, int | None] = {}
    for pid in pids:
        environment = {}
        with contextlib.suppress(OSError):
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        if variable in environment:
            ranks[pid] = int(environment[variable])
        elif not environment:  # It is private, or the process has written its title over it.
            ranks[pid] = None
    return ranks


def _has_loaded_mpi(pid: int, children: dict[int, list[int]]) -> bool:
    """Look at descendants too, since the launcher may have started a shell script."""
    if any(_has_loaded_mpi(child, children) for child in children[pid]):
        return True
    try:
        return b"/mpi4py/MPI." in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError as error:
        # Waiting for a process that we may not look at would never end.
        return isinstance(error, PermissionError)


def _status(pid: int) -> tuple[str, str, int]:
    """Read a process's name, state and parent."""
    start, _, end = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).rpartition(")")
    state, parent, *_ = end.split()
    return start.partition("(")[2], state, int(parent)
