"""Every collective against JAX's values, on each thing that can carry an axis in one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import parallel
from framework.func import grad, vmap

REFERENCE = json.loads((Path(__file__).parent / "collectives.json").read_text())
X = np.array(REFERENCE["input"])
CASES = [pytest.param(case, id=f"{case['op']}-{k}") for k, case in enumerate(REFERENCE["cases"])]


def on_threads(f, name="i"):
    return parallel.pmap(f, name)


def batched(f, name="i"):
    return vmap(f, axis_name=name)


def batched_and_compiled(f, name="i"):
    return vmap(fw.jit.to_static(f, full_graph=True), axis_name=name)


def in_turn(f, name="i"):
    def call(*args):
        with fw.testing.fake_pmap():
            return parallel.pmap(f, name)(*args)

    return call


every_map = pytest.mark.parametrize("mapped", [on_threads, batched, batched_and_compiled, in_turn])


@pytest.fixture(autouse=True)
def devices():
    parallel.set_n_cpu_devices(8)
    yield
    parallel.set_n_cpu_devices()


def collective(case):
    op = getattr(parallel, case["op"])
    return lambda x: (
        op("i") if case["op"].startswith("axis_") else op(x, axis_name="i", **case["kwargs"])
    )


@every_map
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_jax(mapped, case):
    x = fw.to_tensor(X, stop_gradient=False)
    y = mapped(collective(case))(x)
    assert y.tolist() == case["output"]
    if "grad" in case:
        cotangent = np.array(case["cotangent"])
        assert fw.grad(y, x, cotangent)[0].tolist() == case["grad"]
        inside = grad(lambda x, weights: (collective(case)(x) * weights).sum())
        assert mapped(inside)(X, cotangent).tolist() == case["grad"]


@every_map
def test_extremes_send_the_gradient_to_the_winners(mapped):
    x = np.array([[1.0, 5.0], [3.0, 5.0], [2.0, 0.0]])
    assert grad(lambda x: mapped(lambda v: parallel.pmax(v, "i"))(x).sum())(x).tolist() == [
        [0, 1.5],
        [3, 1.5],
        [0, 0],
    ]
    assert mapped(grad(lambda v: parallel.pmin(v, "i").sum()))(x).tolist() == [
        [3, 0],
        [0, 0],
        [0, 3],
    ]


@every_map
def test_trees_constants_and_booleans(mapped):
    result = mapped(lambda v: parallel.psum({"one": 1, "count": v > 0}, "i"))(X)
    assert result["one"].tolist() == [4] * 4
    assert_array_equal(result["count"][2], (X > 0).sum(0))
    assert mapped(lambda v: parallel.pmean(v, "i"))(np.array([1, 2])).tolist() == [1.5, 1.5]


@pytest.mark.parametrize("inner", [on_threads, batched, in_turn])
@pytest.mark.parametrize("outer", [on_threads, batched, in_turn])
def test_nested_axes(outer, inner):
    x = np.arange(12.0).reshape(2, 3, 2)

    def f(v):
        place = parallel.axis_index("i") * parallel.axis_size("j") + parallel.axis_index("j")
        return parallel.psum(v, "i"), parallel.pmax(v, "j"), parallel.pmean(v, ("i", "j")), place

    over_i, over_j, over_both, places = outer(inner(f, "j"), "i")(x)
    assert_array_equal(over_i, np.broadcast_to(x.sum(0), x.shape))
    assert_array_equal(over_j, np.broadcast_to(x.max(1, keepdims=True), x.shape))
    assert_allclose(over_both, np.broadcast_to(x.mean((0, 1)), x.shape))
    assert places.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_one_compiled_function_serves_maps_of_any_size():
    total = fw.jit.to_static(lambda v: parallel.pmean(v, "i") + parallel.axis_index("i"))
    for size in (2, 2, 3):
        assert vmap(total, axis_name="i")(np.full(size, 5.0)).tolist() == [5, 6, 7][:size]
    with pytest.raises(NameError):
        total(fw.to_tensor(np.float64(1)))


def test_a_reduced_value_needs_no_output_axis():
    total, top = vmap(
        lambda v: (parallel.psum(v, "i"), parallel.pmax(v, "i")), out_axes=None, axis_name="i"
    )(X)
    assert_array_equal(total, X.sum(0))
    assert_array_equal(top, X.max(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: parallel.psum(v, "j"), r"unbound axis name 'j'.*\['i'\]"),
        (lambda v: parallel.psum(v, "i", axis_index_groups=[[0], [1, 2, 3]]), "groups of one size"),
        (lambda v: parallel.psum(v, "i", axis_index_groups=[[0, 1], [1, 2]]), "must split the 4"),
        (lambda v: parallel.psum_scatter(v, "i", scatter_dimension=1), "must have size 4"),
        (lambda v: parallel.all_to_all(v, "i", 1, 0, tiled=True), "a multiple of 4"),
        (lambda v: parallel.ppermute(v, "i", [(0, 1), (2, 1)]), "unique"),
        (lambda v: parallel.ppermute(v, "i", [(0, 4)]), "below 4"),
        (lambda v: parallel.pshuffle(v, "i", [0, 0, 1, 2]), "permutation"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises((NameError, ValueError), match=message):
        on_threads(call)(X)
