"""What the ranks of `test_mpi.py` run. The first argument names a function here."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import parallel
from framework.parallel import mpi
from prim.dtypes import SUPPORTED


def collectives():
    reference, rank = (
        json.loads((Path(__file__).parent / "collectives.json").read_text()),
        parallel.get_rank(),
    )
    for case in reference["cases"]:
        op = getattr(parallel, case["op"])

        def apply(x, op=op, case=case):
            return (
                op("i")
                if case["op"].startswith("axis_")
                else op(x, axis_name="i", **case["kwargs"])
            )

        x = fw.to_tensor(np.array(reference["input"][rank]), stop_gradient=False)
        y = parallel.pmap(apply, "i", backend="mpi")(x)
        assert np.asarray(y).tolist() == case["output"][rank], case["op"]
        if "grad" in case:
            assert (
                fw.grad(y, x, np.array(case["cotangent"][rank]))[0].tolist() == case["grad"][rank]
            ), case["op"]
    total = parallel.pmap(
        lambda x: (parallel.psum(x, "i"), parallel.pmax(x, "i")), "i", backend="mpi"
    )
    for dtype in ("float16", "int32", "bool"):
        assert [x.item() for x in total(fw.ones([], dtype))] == [4, 1]
    # The sum over the 4 ranks of (sum of x) ** 3, differentiated twice, each time summed again.
    curvature = fw.func.grad(fw.func.grad(lambda x: parallel.psum(x, "i") ** 3))
    assert (
        parallel.pmap(curvature, "i", backend="mpi")(fw.to_tensor(float(rank))).item()
        == 4 * 4 * 6 * 6
    )
    every_dtype_in_small_pieces()


def extreme_values(dtype):
    """A row for each of 4 ranks. Sums overflow, and are long enough for MPI's vector loops."""
    rng = np.random.default_rng(0)
    shape = (4, 4, 67)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        return (rng.integers(-2000, 2000, (*shape, 2)) @ [1, 1j]).astype(dtype)
    if dtype.kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    # Whole numbers, whose sum is the same in any order, unless it is made in float16.
    values = rng.integers(-2000, 2000, shape).astype(dtype)
    values[:, 0, :3] = [[np.inf, np.inf, 6e4], [1, -np.inf, 6e4], [1, 1, -6e4], [1, 1, -6e4]]
    values[range(4), 1, range(4)] = np.nan
    return values


def every_collective(x):
    groups = [[3, 0], [1, 2]]
    ordered = x.real() if x.is_complex() else x
    return {
        "psum": parallel.psum(x, "i"),
        "psum in groups": parallel.psum(x, "i", axis_index_groups=groups),
        "psum of a scalar": parallel.psum(x[0, 0], "i"),
        "psum of nothing": parallel.psum(x[:0], "i"),
        "pmax": parallel.pmax(ordered, "i"),
        "pmin": parallel.pmin(ordered, "i"),
        "pmean": parallel.pmean(x if x.dtype.kind in "fc" else x.astype("int8"), "i"),
        "psum_scatter": parallel.psum_scatter(x, "i"),
        "all_gather": parallel.all_gather(x.T, "i"),
        "all_gather of nothing": parallel.all_gather(x[:0], "i"),
        "all_to_all": parallel.all_to_all(x, "i", 0, 1),
        "all_to_all in groups": parallel.all_to_all(x[:2], "i", 0, 0, axis_index_groups=groups),
        "ppermute": parallel.ppermute(x, "i", [(0, 1), (1, 0), (2, 2)]),
    }


class CountingCommunicator:
    """Notes the size of each buffer that MPI is given."""

    def __init__(self, communicator, sizes):
        self.communicator = communicator
        self.sizes = sizes

    def __getattr__(self, name):
        def call(*arguments):
            self.sizes.extend(x.size for x in arguments if isinstance(x, np.ndarray))
            return getattr(self.communicator, name)(*arguments)

        return call


def every_dtype_in_small_pieces():
    world = mpi.world()
    counts = []
    world._all = world._groups[None] = CountingCommunicator(world._all, counts)
    mpi._PIECE_BYTES = 200
    for dtype in SUPPORTED:
        values = extreme_values(dtype)
        with fw.testing.fake_pmap():
            expected = parallel.pmap(every_collective, "i")(values)
            found = parallel.pmap(every_collective, "i", backend="mpi")(values[world.rank])
        for name, stack in expected.items():
            own = stack.numpy()[world.rank]
            assert_array_equal(found[name].numpy(), own, f"{name}, {dtype}", strict=True)
        assert_array_equal(world.broadcast(values[world.rank]), values[0], strict=True)
    assert max(counts) == 200


def network(seed):
    fw.seed(seed)
    return fw.nn.Sequential(fw.nn.Linear(2, 8), fw.nn.Tanh(), fw.nn.Linear(8, 1))


def train(model, points, compiled):
    optimizer = fw.optimizer.SGD(0.1, parameters=model.parameters())

    def step(x):
        x.stop_gradient = False
        (slope,) = fw.grad(model(x), x, create_graph=True)
        (((slope - x) ** 2).mean() + (model(x * 2) ** 2).mean()).backward()
        optimizer.step()
        optimizer.clear_grad()

    step = fw.jit.to_static(step, full_graph=True) if compiled else step
    for _ in range(4):
        step(fw.to_tensor(points))
    return model.state_dict()


def data_parallel():
    # Each rank has 8 cores in common with the other, but a quota of 6 between them.
    os.environ.pop("OMP_NUM_THREADS", None)
    mpi.usable_cores = lambda: set(range(8))
    mpi.cpu_quota = lambda: 6
    parallel.get_rank()
    assert fw.get_num_threads() == 3
    fw.set_num_threads(1)

    fw.set_default_dtype("float64")
    rank, points = parallel.get_rank(), np.random.default_rng(0).normal(size=(16, 2))
    expected = train(network(0), points, compiled=False)
    for compiled in (False, True):
        found = train(fw.DataParallel(network(rank)), points[rank::2], compiled)
        fw.testing.assert_trees_all_close(found, expected, rtol=1e-10, atol=1e-14)

    model = copy.deepcopy(fw.DataParallel(fw.nn.Linear(2, 1)))
    layer = model._layers
    with model.no_sync():
        model(fw.to_tensor(points[rank])).backward()
    assert_allclose(layer.weight.grad[:, 0], points[rank])
    model(fw.to_tensor(points[rank + 2])).backward()
    assert_allclose(layer.weight.grad[:, 0], points[:4].sum(0) / 2)

    pair = fw.DataParallel(
        layers := fw.nn.LayerList([network(0), network(1)]), find_unused_parameters=True
    )
    layers[rank](fw.ones([2])).backward()
    assert [layer[2].bias.grad.item() for layer in pair._layers] == [0.5, 0.5]


def wait_for_everyone(size=1):
    parallel.pmap(lambda x: parallel.psum(x, "i"), "i", backend="mpi")(fw.ones([size]))


def raises():
    if parallel.get_rank() == 1:
        raise ValueError("the data of rank one is bad")
    wait_for_everyone()


def leaves_early():
    if parallel.get_rank() == 1:
        sys.exit()
    wait_for_everyone()


def exits_inside_a_step():
    def step(x):
        if parallel.get_rank() == 1:
            sys.exit("rank one gives up")
        return parallel.psum(x, "i")

    parallel.pmap(step, "i", backend="mpi")(fw.ones([1]))


def sends_another_shape():
    wait_for_everyone(1 + parallel.get_rank())


def finalizes_early():
    if parallel.get_rank() == 1:
        sys.modules["mpi4py.MPI"].Finalize()
        sys.exit()
    wait_for_everyone()


def has_children():
    if parallel.get_rank() == 1:
        alone = "import framework as fw; assert fw.parallel.get_world_size() == 1"
        subprocess.run([sys.executable, "-c", alone], check=True)
        if (child := os.fork()) == 0:
            wait_for_everyone()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    wait_for_everyone()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.stdout.write(f"rank {parallel.get_rank()} of {parallel.get_world_size()} is done\n")
