"""`fw.distributed`, alone and under `mpiexec`."""

import subprocess
import sys
from pathlib import Path

import pytest

import framework as fw
from framework.distributed import fleet
from tests.legacy.parallel import distributed_job
from tests.legacy.parallel.test_mpi import ROOT, assert_ended_with, launch

JOBS = str(Path(distributed_job.__file__))


def test_collectives_of_a_process_on_its_own():
    distributed_job.collectives()


def test_every_rank_passes():
    finished = launch(3, JOBS, "collectives", "fleet_training")
    assert finished.returncode == 0, finished.stderr
    assert sorted(finished.stdout.splitlines()) == [f"rank {k} of 3 is done" for k in range(3)]


def test_ranks_that_pass_different_options_end_the_job():
    assert_ended_with("broadcast(src=1)", launch(2, JOBS, "disagrees_on_the_source"))


ALONE = """
import sys
sys.modules["mpi4py"] = None
import framework as fw
dist = fw.distributed
assert not dist.is_initialized()
assert dist.init_parallel_env().ranks == [0] and dist.is_initialized()
assert (dist.ParallelEnv().local_rank, dist.ParallelEnv().nranks) == (0, 1)
fw.DataParallel(fw.nn.Linear(1, 1), None, 25)(fw.ones([1])).backward()
dist.barrier()
dist.destroy_process_group()
assert not dist.is_initialized()
"""


def test_a_process_on_its_own_needs_no_mpi():
    subprocess.run([sys.executable, "-c", ALONE], cwd=ROOT, check=True)


def test_other_kinds_of_parallelism_are_refused():
    strategy = fleet.DistributedStrategy()
    with pytest.raises(AttributeError, match="sharding"):
        strategy.sharding = True
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
    with pytest.raises(NotImplementedError, match="mp_degree=2"):
        fleet.init(is_collective=True, strategy=strategy)
    with pytest.raises(NotImplementedError, match="hcg"):
        fleet.utils.hybrid_parallel_util.fused_allreduce_gradients([], object())
    with pytest.raises(TypeError, match="new_group"):
        fw.distributed.get_rank([0])
