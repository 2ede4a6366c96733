"""Tasks that MPI cannot connect are an error, and a process on its own is not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from framework.parallel import launchers

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_GTIDS": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_GTIDS": "0,1"}


def hydra(size):
    return {"PMI_SIZE": str(size), "PMI_RANK": "0", "MPI_LOCALNRANKS": "1"}


def open_mpi(size, job="1"):
    return {
        "OMPI_COMM_WORLD_SIZE": str(size),
        "OMPI_COMM_WORLD_RANK": "0",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        "PMIX_NAMESPACE": job,
    }


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        (SRUN, "Slurm's srun"),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "0"}, "Slurm's srun"),
        (SRUN | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "1"}, "Slurm's srun"),
        (hydra(2), "MPICH's mpiexec"),
        (BATCH_SCRIPT | open_mpi(2), "Open MPI's mpiexec"),
        ({"PMI_SIZE": "2", "PMI_RANK": "0"}, "A PMI launcher"),
        ({"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ID": "0"}, "Paddle's launcher"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "0"}, "torchrun"),
    ],
)
def test_one_of_several_tasks(environment, name, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(environment))
    assert launchers.current_launcher().name == name


@pytest.mark.parametrize(
    "environment",
    [
        {},
        BATCH_SCRIPT,
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_PTY_PORT": "1"},
        SRUN | hydra(1),
        SRUN | open_mpi(1),
        {"WORLD_SIZE": "2"},
    ],
)
def test_a_process_on_its_own(environment, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(environment))
    assert launchers.current_launcher() is None


def test_a_child_of_a_rank_is_on_its_own_unless_another_launcher_starts_it(monkeypatch):
    monkeypatch.setattr(os, "environ", SRUN | open_mpi(2))
    launchers.take_place()
    assert launchers.current_launcher() is None
    os.environ.update(open_mpi(2, job="2"))
    assert launchers.current_launcher() is launchers.OPEN_MPI


def test_slurm_is_hidden_from_mpi_in_a_step_of_one_task(monkeypatch):
    settings = {"OMPI_MCA_btl": "self"}
    step = SRUN | {"SLURM_STEP_NUM_TASKS": "1"} | settings
    monkeypatch.setattr(os, "environ", dict(step))
    with launchers.hiding_other_jobs():
        assert os.environ == settings
    assert os.environ == step


UNCONNECTED = """
import framework as fw, pytest
for call in (fw.parallel.get_rank, lambda: fw.DataParallel(fw.nn.Linear(1, 1))):
    with pytest.raises(RuntimeError, match={!r}):
        call()
"""


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (SRUN, "srun started several tasks.*rank 0 of 1.*--mpi=pmi2"),
        (hydra(2), "mpiexec started several tasks.*system-mpi"),
    ],
)
def test_tasks_that_mpi_cannot_connect_are_an_error(environment, message):
    finished = subprocess.run(
        [sys.executable, "-c", UNCONNECTED.format(message)],
        env=os.environ | environment | {"OMPI_MCA_ess_singleton_isolated": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
