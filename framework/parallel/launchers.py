"""What the program that started this process says about the job, through the environment."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

# Set by a rank once it has started MPI, so that its children know that the place is taken.
_TAKEN = "PRIMGRAD_MPI_JOB"
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
# How MPI finds its job. Open MPI's other variables may be the user's settings.
_JOB_PREFIXES = (
    "HYDI_",
    "MPI_LOCAL",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "ORTE_",
    "PMI",
    "SLURM_",
)

_MATCH_MPIEXEC = (
    "Use the mpiexec that belongs to this library. The mpi extra installs its own beside python; "
    "for the system's, install 'primgrad[system-mpi]' in an environment without the mpich package."
)
_USE_MPIEXEC = "Start the ranks with mpiexec instead."


class Launcher(NamedTuple):
    """A program that starts tasks, and the environment variables in which it numbers them."""

    name: str
    size_variable: str
    rank_variable: str
    remedy: str
    # The names of the process that is the parent of a host's tasks.
    daemons: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return _number(self.size_variable)

    @property
    def local_size(self) -> int:
        """The number of tasks on this host, or 0 if it is not known."""
        if self is SLURM:
            return len(os.environ.get("SLURM_GTIDS", "").replace(",", " ").split())
        return _number("OMPI_COMM_WORLD_LOCAL_SIZE" if self is OPEN_MPI else "MPI_LOCALNRANKS")


OPEN_MPI = Launcher(
    "Open MPI's mpiexec",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    _MATCH_MPIEXEC,
    ("mpiexec", "mpiexec.openmpi", "mpirun", "mpirun.openmpi", "orted", "orterun", "prted"),
)
HYDRA = Launcher("MPICH's mpiexec", "PMI_SIZE", "PMI_RANK", _MATCH_MPIEXEC, ("hydra_pmi_proxy",))
SLURM = Launcher(
    "Slurm's srun",
    # Not SLURM_NTASKS, which a batch script has too, though it runs only once.
    "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID",
    "Give srun the interface that this library speaks: --mpi=pmi2 for the mpi extra, or usually "
    "--mpi=pmix for the system-mpi extra. Or start the ranks with mpiexec in the batch script.",
    ("slurmstepd",),
)
_OTHERS = (
    Launcher("A PMI launcher", "PMI_SIZE", "PMI_RANK", _MATCH_MPIEXEC),
    Launcher("MPICH's mpiexec", "MPI_LOCALNRANKS", "PMI_ID", _MATCH_MPIEXEC),
    Launcher("Paddle's launcher", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID", _USE_MPIEXEC),
    Launcher("torchrun", "WORLD_SIZE", "LOCAL_RANK", _USE_MPIEXEC),
)


def current_launcher() -> Launcher | None:
    """Return what started this process as one of several tasks, if anything did."""
    if _is_child_of_rank():
        return None
    # An mpiexec comes first: inside an allocation, Slurm's variables describe its daemons.
    for mpiexec in (OPEN_MPI, HYDRA):
        if mpiexec.local_size and mpiexec.size:
            return mpiexec if mpiexec.size > 1 else None
    # `srun --pty` gives its first task a terminal, where the user runs one program at a time.
    if "SLURM_PTY_PORT" in os.environ and _number(SLURM.rank_variable) == 0:
        return None
    for launcher in (SLURM, OPEN_MPI, *_OTHERS):
        is_several = launcher.size > 1 or _number(launcher.rank_variable) > 0
        if is_several and launcher.rank_variable in os.environ:
            return launcher
    return None


def has_pmi_variables() -> bool:
    """Say whether the environment offers MPI a way to reach a launcher."""
    return any(name.startswith("PMI") for name in os.environ)


def pmi_socket() -> int | None:
    """Return the inode of the socket to the launcher, if this process has inherited one."""
    try:
        status = os.fstat(int(os.environ["PMI_FD"]))
    except (KeyError, ValueError, OSError):
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None


def take_place() -> None:
    """Note that this process is a rank, in the environment that its children inherit."""
    if identity := _job_identity():
        os.environ[_TAKEN] = " ".join(sorted(identity))


@contextlib.contextmanager
def hiding_other_jobs() -> Iterator[None]:
    """Hide the variables that would make MPI look for a job which this process is no part of."""
    prefixes: tuple[str, ...] = ()
    if _is_child_of_rank():
        prefixes = _JOB_PREFIXES
    elif current_launcher() is None and not has_pmi_variables():
        prefixes = ("SLURM_",)  # Open MPI aborts in a step without PMI, even one of a single task.
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefixes)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _is_child_of_rank() -> bool:
    """Say whether the launcher's variables were meant for an ancestor, which has used them."""
    return _TAKEN in os.environ and _job_identity() <= set(os.environ[_TAKEN].split())


def _job_identity() -> set[str]:
    """List what tells this job from others. A launcher that a rank runs adds something new."""
    names = [*_JOB_VARIABLES, *(launcher.rank_variable for launcher in _OTHERS)]
    identity = {f"{name}={os.environ[name]}" for name in names if name in os.environ}
    if (socket := pmi_socket()) is not None:
        identity.add(f"socket={socket}")
    return identity


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
