"""What the ranks of `test_distributed.py` run. Each function holds for any number of ranks."""

import contextlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import distributed as dist
from framework.distributed import fleet

REDUCTIONS = {
    dist.ReduceOp.SUM: np.sum,
    dist.ReduceOp.MAX: np.max,
    dist.ReduceOp.MIN: np.min,
    dist.ReduceOp.PROD: np.prod,
    dist.ReduceOp.AVG: np.mean,
}


def collectives():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    last = ranks - 1
    # Rank r has data[r], which has a row for each rank.
    data = np.random.default_rng(0).normal(size=(ranks, ranks, 2))

    def own():
        return fw.to_tensor(data[rank])

    for op, reduction in REDUCTIONS.items():
        expected = reduction(data, axis=0)
        dist.all_reduce(x := own(), op, sync_op=False).wait()
        assert_allclose(x, expected)
        dist.reduce(x := own(), last, op)
        assert_allclose(x, expected if rank == last else data[rank])
        dist.reduce_scatter(row := fw.zeros([2], "float64"), list(own()), op)
        assert_allclose(row, expected[rank])
    for dtype in ("bool", "int32", "float16", "complex64"):
        dist.all_reduce(count := fw.ones([], dtype))
        assert_array_equal(count.numpy(), np.array(ranks, dtype), strict=True)

    dist.broadcast(x := own(), last, dist.new_group(range(ranks)))
    assert_array_equal(x, data[last])
    dist.scatter(row, list(own()) if rank == last else None, last)
    assert_array_equal(row, data[last, rank])
    dist.all_gather(found := [], own())
    assert_array_equal(fw.stack(found), data)
    dist.gather(own(), found := [], last)
    assert [x.tolist() for x in found] == (data.tolist() if rank == last else [])
    dist.alltoall(found, list(own()))
    assert_array_equal(fw.stack(found), data[:, rank])
    dist.all_gather_object(found := ["kept"], {"rank": rank})
    assert found == ["kept", *({"rank": k} for k in range(ranks))]
    dist.broadcast_object_list(found := [rank, "x" * rank], last)
    assert found == [last, "x" * last]
    dist.barrier()

    # A reduced loss keeps its own rank's gradient, and a reduced gradient stays the parameter's.
    x = fw.to_tensor(data[rank], stop_gradient=False)
    dist.all_reduce(loss := (x**2).sum())
    assert_allclose(loss, (data**2).sum())
    loss.backward()
    assert_allclose(x.grad, 2 * data[rank])
    dist.all_reduce(x.grad)
    assert_allclose(x.grad, 2 * data.sum(0))
    dist.all_reduce(infinite := x.sum() + np.inf)
    assert infinite.item() == np.inf

    @fw.jit.to_static(full_graph=True)
    def total(x):
        dist.all_reduce(y := 2 * x)
        return y

    for scale in (1, 3):
        assert_allclose(total(scale * own()), 2 * scale * data.sum(0))

    with pytest.raises(ValueError, match=f"src is {ranks}"):
        dist.broadcast(x, ranks)
    with pytest.raises(ValueError, match=f"for each of the {ranks} ranks"):
        dist.alltoall([], [])
    with pytest.raises(TypeError, match="cannot hold an average"):
        dist.all_reduce(fw.ones([1], "int32"), dist.ReduceOp.AVG)
    with pytest.raises(TypeError, match="not a ndarray"):
        dist.all_reduce(data)
    with pytest.raises(ValueError, match=r"the tensor for it is float32\[2\]"):
        dist.reduce_scatter(fw.zeros([2]), list(own()))
    with pytest.raises(NotImplementedError, match=f"all {ranks} ranks"):
        dist.new_group([])


def train(model, points, by_hand):
    optimizer = fleet.distributed_optimizer(fw.optimizer.Adam(0.01, parameters=model.parameters()))
    for _ in range(6):
        x = fw.to_tensor(points, stop_gradient=False)
        with model.no_sync() if by_hand else contextlib.nullcontext():
            (slope,) = fw.grad(model(x), x, create_graph=True)
            (((slope - x) ** 2).mean() + (model(2 * x) ** 2).mean()).backward()
        if by_hand:
            fleet.utils.hybrid_parallel_util.fused_allreduce_gradients(model.parameters(), None)
        optimizer.step()
        optimizer.clear_grad()
    return model.state_dict()


def network(seed):
    fw.seed(seed)
    return fw.nn.Sequential(fw.nn.Linear(2, 8), fw.nn.Tanh(), fw.nn.Linear(8, 1)).to(
        dtype="float64"
    )


def fleet_training():
    fleet.init(is_collective=True)
    rank, ranks = fleet.worker_index(), fleet.worker_num()
    points = np.random.default_rng(0).normal(size=(600, 2))
    expected = train(network(0), points, by_hand=False)
    for by_hand in (False, True):
        for mode in (contextlib.nullcontext, fw.jit.auto_compile):
            with mode():
                found = train(fleet.distributed_model(network(rank)), points[rank::ranks], by_hand)
            fw.testing.assert_trees_all_close(found, expected, rtol=1e-9, atol=1e-13)


def disagrees_on_the_source():
    dist.broadcast(fw.ones([2]), src=dist.get_rank())


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()} is done\n")
