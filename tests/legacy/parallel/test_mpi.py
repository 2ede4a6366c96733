"""Real `mpiexec` jobs on this host, under the mpi extra's MPICH or the system's Open MPI."""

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
OPEN_MPI_SETTINGS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# The rank before MPI has started.
RANK = 'int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])'


def launch(ranks, *arguments):
    assert MPIEXEC, "these tests need the mpi extra"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    # mpiexec's own limit also ends the ranks, which killing it from here might not.
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "240"}
    environment |= OPEN_MPI_SETTINGS
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL
    )


def assert_ended_with(message, finished):
    assert finished.returncode != 0
    assert message in finished.stderr
    output = (finished.stdout + finished.stderr).lower()
    assert "timed out" not in output
    assert "time limit" not in output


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
        ("finalizes_early", "rank 1 reached the end of the program"),
        ("sends_another_shape", "all_reduce of float32[2]"),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_message(job, message):
    finished = launch(2, JOBS, job)
    assert_ended_with(message, finished)
    assert "is done" not in finished.stdout


EARLY = f"""
import os, sys
if {RANK} == 1:
    {{}}
import framework as fw
fw.DataParallel(fw.nn.Linear(2, 1))
"""


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("import framework; raise ValueError('no data')", "ValueError: no data"),
        ("import framework; sys.exit(0)", "rank 1 reached the end of the program"),
        ("sys.exit(0)", "rank 1 reached the end of the program before MPI had started"),
    ],
)
def test_a_rank_that_ends_before_mpi_starts_ends_the_job(ending, message):
    assert_ended_with(message, launch(2, "-c", EARLY.format(ending)))


def test_a_rank_that_fails_before_mpi_starts_fails_the_job():
    assert_ended_with("no data", launch(2, "-c", EARLY.format("sys.exit('no data')")))


def test_a_late_rank_is_waited_for_even_if_it_starts_mpi_itself():
    late = "import time; time.sleep(4); from mpi4py import MPI"
    finished = launch(2, "-c", EARLY.format(late))
    assert finished.returncode == 0, finished.stderr


def test_a_job_in_which_only_one_rank_imports_the_framework_ends_quietly():
    finished = launch(2, "-c", f"import os\nif {RANK} == 0: import framework")
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")


def test_children_of_a_rank_take_no_part_in_the_job():
    finished = launch(2, JOBS, "has_children")
    assert finished.returncode == 0, finished.stderr
    assert "a process forked from rank 1 reached all_reduce" in finished.stderr


def test_a_job_that_never_communicates_ends_quietly_and_may_start_processes():
    child = (
        "subprocess.run([sys.executable, '-c', 'import framework'], check=True, close_fds=False)"
    )
    finished = launch(2, "-c", f"import os, subprocess, sys, framework\nif {RANK} == 1: {child}")
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
