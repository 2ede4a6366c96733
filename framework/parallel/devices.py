"""How many replicas may run at once in this process."""

import operator
import os

_chosen: int | None = None


def usable_cores() -> set[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def device_count() -> int:
    """Return the most replicas that `pmap` runs on threads.

    That is one for each core, unless `set_n_cpu_devices` was called.
    """
    return len(usable_cores()) if _chosen is None else _chosen


def set_n_cpu_devices(n: int | None = None) -> None:
    """Set `device_count()` for the whole process, at any time.

    It may exceed the number of cores. None restores the default.
    """
    global _chosen
    if n is not None and operator.index(n) < 1:
        raise ValueError(f"set_n_cpu_devices: there must be at least one device, not {n}.")
    _chosen = None if n is None else operator.index(n)
