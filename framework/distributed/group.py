"""The process group. There is only one, of all the job's ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from framework import parallel


class Group:
    """All the ranks of the job."""

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return parallel.get_rank()

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return parallel.get_world_size()

    nranks = world_size

    @property
    def ranks(self) -> list[int]:
        """The numbers of all the ranks."""
        return list(range(self.world_size))


class ParallelEnv(Group):
    """This process's place in the job, under Paddle's older names."""

    # As in Paddle, whatever the host.
    local_rank = Group.rank


@dataclass
class _Job:
    is_initialized: bool = False


_JOB = _Job()


def checked_group(group: Group | None) -> Group:
    """Return the group that a `group` argument stands for."""
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be None or come from new_group, but it is {group!r}.")
    return group or Group()


def init_parallel_env() -> Group:
    """Wait for the job's other ranks, if there are any, and return the group of all.

    Calling it is optional: the first call that needs the other ranks does the same.
    """
    parallel.get_rank()
    _JOB.is_initialized = True
    return Group()


def is_initialized() -> bool:
    """Say whether `init_parallel_env` or `fleet.init` has been called."""
    return _JOB.is_initialized


def destroy_process_group(group: Group | None = None) -> None:
    """Make `is_initialized` false again. MPI itself runs until the program ends."""
    checked_group(group)
    if group is None:
        _JOB.is_initialized = False


def new_group(
    ranks: Sequence[int] | None = None, backend: str | None = None, timeout: Any = None
) -> Group:
    """Return the group of all ranks, which `ranks` must list. The backend is always MPI."""
    group = Group()
    if ranks is not None and sorted(ranks) != group.ranks:
        raise NotImplementedError(
            f"new_group: a group must have all {group.world_size} ranks, not {list(ranks)}. "
            "To split the job, use axis_index_groups with the collectives of fw.parallel."
        )
    return group


def get_rank(group: Group | None = None) -> int:
    """Return this process's number in the job, from 0."""
    return checked_group(group).rank


def get_world_size(group: Group | None = None) -> int:
    """Return the number of processes in the job. It is 1 without `mpiexec`."""
    return checked_group(group).world_size
