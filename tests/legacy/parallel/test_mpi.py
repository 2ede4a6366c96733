"""Real `mpiexec` jobs on this host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def launch(ranks, job):
    assert MPIEXEC, "these tests need the mpi extra"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, str(Path(__file__).with_name("mpi_job.py")), job]
    # mpiexec's own limit also ends the ranks, which killing it from here might not.
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "240"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(("ranks", "job"), [(4, "collectives"), (2, "data_parallel")])
def test_every_rank_passes(ranks, job):
    finished = launch(ranks, job)
    assert finished.returncode == 0, finished.stderr
    assert sorted(finished.stdout.splitlines()) == [f"rank {rank} of {ranks} is done" for rank in range(ranks)]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raises", "ValueError: the data of rank one is bad"),
        ("raises_before_mpi_starts", "ValueError: rank one cannot find its data"),
        ("leaves_early", "rank 1 reached the end of the program"),
        ("sends_another_shape", "all_reduce of float32[2]"),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_message(job, message):
    finished = launch(2, job)
    assert finished.returncode != 0
    assert message in finished.stderr
    assert "is done" not in finished.stdout
    assert "timed out" not in (finished.stdout + finished.stderr).lower()
