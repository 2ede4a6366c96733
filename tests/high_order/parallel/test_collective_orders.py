"""Collectives at high order, against the same function written on the whole stack."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import parallel
from framework.func import grad, jet, jvp, vmap

RNG = np.random.default_rng(0)
X, V, WEIGHTS = (fw.to_tensor(array) for array in RNG.uniform(-1, 1, size=(3, 3, 3)))
PAIRS = {
    "psum": (lambda v: parallel.psum(v, "i"), lambda x: x.sum(0, keepdim=True)),
    "pmax": (lambda v: parallel.pmax(v, "i"), lambda x: x.max(0, keepdim=True)),
    "all_gather": (lambda v: parallel.all_gather(v, "i")[:, 1], lambda x: x.T[1:2]),
    "psum_scatter": (
        lambda v: parallel.psum_scatter(v, "i", tiled=True),
        lambda x: x.sum(0, keepdim=True).T,
    ),
    "pswapaxes": (lambda v: parallel.pswapaxes(v, "i", 0), lambda x: x.T),
    "ppermute": (
        lambda v: parallel.ppermute(v, "i", [(0, 1), (1, 2)]),
        lambda x: fw.concat([x[:1] * 0, x[:2]]),
    ),
}


@pytest.fixture(params=["threads", "vmap", "in turn"])
def mapped(request):
    parallel.set_n_cpu_devices(3)
    with fw.testing.fake_pmap(request.param == "in turn"):
        yield lambda f: (vmap if request.param == "vmap" else parallel.pmap)(f, axis_name="i")
    parallel.set_n_cpu_devices()


def around(exchange):
    return lambda x: fw.sin(exchange(x * x) + x)


def by_tape(function, x, weights):
    x = x * 1
    x.stop_gradient = False
    y = function(x)
    for _ in range(3):
        (y,) = fw.grad(y, x, weights, create_graph=True)
    return y


@pytest.mark.parametrize("name", PAIRS)
def test_third_order_from_outside_and_inside(mapped, name):
    local, whole = map(around, PAIRS[name])
    expected = by_tape(whole, X, WEIGHTS)
    assert_allclose(by_tape(mapped(local), X, WEIGHTS), expected, rtol=1e-10)
    assert_allclose(
        mapped(lambda x, weights: by_tape(local, x, weights))(X, WEIGHTS), expected, rtol=1e-10
    )


def test_forward_taylor_and_batching_through_the_map(mapped):
    local, whole = (
        around(lambda x, k=k: PAIRS["pmax"][k](x) * PAIRS["psum"][k](x)) for k in (0, 1)
    )

    def results(f):
        slope = grad(lambda x: (f(x) * WEIGHTS).sum())
        return (
            jvp(slope, (X,), (V,))[1],
            jet(f, (X,), ([V, X, V],))[1],
            vmap(slope)(fw.stack([X, V])),
        )

    fw.testing.assert_trees_all_close(results(mapped(local)), results(whole), rtol=1e-10)
