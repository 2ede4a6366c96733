"""Look-ups and scatters in generated code, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.compiler.cpu.reasons import Native
from framework.compiler.native.reasons import Lowered

RNG = np.random.default_rng(0)


def run(function, *arrays):
    """Compile, check that no op returns to Python, and run."""
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    assert step.explain(*tensors).of(Native.SUMMARY)[0].facts["calls"] == 1
    assert step.explain(*tensors).of(Lowered.INDEXING)
    return step(*tensors).numpy()


@pytest.fixture
def threads():
    before = fw.get_num_threads()
    yield fw.set_num_threads
    fw.set_num_threads(before)


@pytest.mark.parametrize("row", [(), (3,), (8,), (37,), (4, 6)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
def test_rows_of_any_shape_and_dtype(row, dtype):
    table = RNG.integers(0, 3, (11, *row)).astype(dtype)
    index = RNG.integers(-11, 11, (5, 7)).astype("int32")
    assert_array_equal(run(lambda x, i: x[i], table, index), table[index])


def test_several_indices_on_a_transposed_table_and_a_transposed_result():
    table = RNG.normal(size=(16, 5, 6))
    i = RNG.integers(-6, 6, (9, 1))
    j = RNG.integers(-5, 5, 4)
    found = run(lambda x, i, j: x.transpose([2, 1, 0])[i, j].transpose([2, 0, 1]), table, i, j)
    assert_array_equal(found, table.T[i, j].transpose(2, 0, 1))


@pytest.mark.parametrize("row", [(), (3,), (8,), (37,), (4, 6)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("count", [1, 600])
def test_a_scatter_adds_repeated_rows(row, dtype, count):
    updates = RNG.integers(-9, 9, (count, *row)).astype(dtype)
    index = RNG.integers(-11, 11, count)
    expected = np.zeros((11, *row), dtype)
    np.add.at(expected, index, 2 * updates)
    found = run(lambda x, i: prim.scatter_add(2 * x, i, shape=(11, *row)), updates, index)
    assert_array_equal(found, expected)


def messages(h, weights, i, j):
    sent = h[j] * fw.tanh(weights)
    return prim.scatter_add(sent, i, shape=tuple(h.shape)) + sent.mean(0)


GRAPH = [RNG.normal(size=shape).astype("float32") for shape in [(50, 40), (4000, 40)]]
GRAPH += list(RNG.integers(0, 50, (2, 4000)))


def test_the_bits_do_not_depend_on_the_threads(threads):
    found = []
    for count in (1, 2, 7):
        threads(count)
        found.append(run(messages, *GRAPH))
    assert_array_equal(found[0], found[1])
    assert_array_equal(found[0], found[2])
    h, weights, i, j = GRAPH
    sent = h[j].astype(float) * np.tanh(weights.astype(float))
    assert_allclose(found[0], (i == np.arange(50)[:, None]) @ sent + sent.mean(0), atol=1e-5)


def test_a_look_up_a_product_and_a_scatter_are_one_loop():
    step = fw.jit.to_static(lambda h, w, i, j: prim.scatter_add(h[j] * w, i, shape=(50, 40)))
    assert "multiply identity gather scatter_add" in step.explain(*map(fw.to_tensor, GRAPH))


def test_many_updates_to_one_element_do_not_drift():
    updates = np.full((100_000, 8), 0.1, "float32")
    found = run(lambda x, i: prim.scatter_add(x, i, shape=(1, 8)), updates, np.zeros(100_000, int))
    assert_allclose(found, 10_000, rtol=1e-7)


@pytest.mark.parametrize("bad", [5, -6, 2**40])
@pytest.mark.parametrize("side", [0, 1], ids=["scatter", "gather"])
def test_an_index_out_of_range_is_an_error_before_anything_changes(bad, side):
    table = fw.create_parameter([5, 16], "float32")
    sgd = fw.optimizer.SGD(0.1, parameters=[table])

    @fw.jit.to_static(full_graph=True)
    def step(i, j):
        (prim.scatter_add(table[j], i, shape=(5, 16)) ** 2).sum().backward()
        sgd.step()
        sgd.clear_grad()

    good = [fw.to_tensor([0, 4, -5])] * 2
    step(*good)
    before = table.numpy()
    with pytest.raises(IndexError, match=str(bad)):
        step(*[fw.to_tensor([0, bad, 1]) if k == side else x for k, x in enumerate(good)])
    assert_array_equal(table.numpy(), before)
    step(*good)
    assert (table.numpy() != before).any()


def test_an_index_out_of_range_after_a_callback_is_still_an_error():
    class Doubled(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return fw.to_tensor(2 * x.numpy())

    step = fw.jit.to_static(lambda x, i: x[Doubled.apply(i)], full_graph=True)
    assert step(fw.arange(4.0), fw.to_tensor([1])).tolist() == [2]
    with pytest.raises(IndexError):
        step(fw.arange(4.0), fw.to_tensor([2]))
