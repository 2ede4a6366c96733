"""What the ranks of `test_mpi.py` run. The first argument names a function here."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import framework as fw
from framework import parallel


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


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.stdout.write(f"rank {parallel.get_rank()} of {parallel.get_world_size()} is done\n")
