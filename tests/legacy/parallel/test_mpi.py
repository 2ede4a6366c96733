"""Real `mpiexec` jobs on this host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)


JOBS = str(Path(__file__).with_name("mpi_job.py"))


def launch(ranks, *arguments):
    assert MPIEXEC, "these tests need the mpi extra"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    # mpiexec's own limit also ends the ranks, which killing it from here might not.
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "240"}
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL
    )


@pytest.mark.parametrize(("ranks", "job"), [(4, "collectives"), (2, "data_parallel")])
def test_every_rank_passes(ranks, job):
    finished = launch(ranks, JOBS, job)
    assert finished.returncode == 0, finished.stderr
    assert sorted(finished.stdout.splitlines()) == [
        f"rank {rank} of {ranks} is done" for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raises", "ValueError: the data of rank one is bad"),
        ("exits_inside_a_step", "rank one gives up"),
        ("leaves_early", "rank 1 reached the end of the program"),
        ("sends_another_shape", "all_reduce of float32[2]"),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_message(job, message):
    finished = launch(2, JOBS, job)
    assert finished.returncode != 0
    assert message in finished.stderr
    assert "is done" not in finished.stdout
    assert "timed out" not in (finished.stdout + finished.stderr).lower()


EARLY = """
import os, sys, framework as fw
if os.environ["PMI_RANK"] == "1":
    {}
fw.DataParallel(fw.nn.Linear(2, 1))
"""


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("raise ValueError('no data')", "ValueError: no data"),
        ("sys.exit(3)", "rank 1 reached the end of the program"),
    ],
)
def test_a_rank_that_ends_before_mpi_starts_ends_the_job(ending, message):
    finished = launch(2, "-c", EARLY.format(ending))
    assert finished.returncode != 0
    assert message in finished.stderr
    assert "timed out" not in (finished.stdout + finished.stderr).lower()


def test_a_job_that_never_communicates_ends_quietly_and_may_start_processes():
    child = (
        "subprocess.run([sys.executable, '-c', 'import framework'], check=True, close_fds=False)"
    )
    finished = launch(
        2, "-c", f"import os, subprocess, sys, framework\nif os.environ['PMI_RANK'] == '1': {child}"
    )
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
