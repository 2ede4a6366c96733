"""`linearize`, `checkpoint`, `vmap(chunk_size=)` and `tree.ravel`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework.func import checkpoint, grad, hessian, linearize, scan, vmap
from prim.errors import ShapeError

X = np.array([0.3, -0.7, 1.1])
ROWS = np.arange(21.0).reshape(7, 3) / 10


def test_linearize_calls_the_function_once():
    calls = []

    def f(p, y):
        calls.append(p)
        return [fw.sin(p["x"]) * y, y, p["x"] > 0], "note"

    values, push, aux = linearize(f, {"x": X}, 2 * X, has_aux=True)
    assert_allclose(values[0], np.sin(X) * 2 * X)
    assert_allclose(push({"x": X}, None)[:2], [np.cos(X) * 2 * X * X, 0 * X])
    assert_allclose(push({"x": None}, X)[:2], [np.sin(X) * X, X])
    assert len(calls) == 1 and aux == "note"
    with pytest.raises(ShapeError, match=r"linearize: tangents\[1\] has shape \[2\]"):
        push({"x": X}, X[:2])


def test_a_linearization_keeps_its_random_draws(call):
    def f(x):
        y, push = linearize(lambda x: x * fw.rand([3], "float64"), x)
        return y, push(x), push(x)

    y, first, second = call(f, X)
    assert_allclose([first, second], [y, y])


def test_a_linearization_in_a_scan_and_under_vmap(call):
    def diagonals(x):
        push = linearize(grad(lambda x: fw.sin(x).prod()), x)[1]
        eye = fw.eye(3, dtype="float64")
        return scan(lambda _, e: (None, push(e) @ e), None, eye)[1], vmap(push)(eye).diagonal()

    assert_allclose(call(vmap(diagonals), X[None]), np.full((2, 1, 3), -np.sin(X).prod()))


def test_a_linearization_is_differentiated_at_its_point_too(call):
    f = lambda x, v: linearize(lambda x: checkpoint(fw.sin)(x), x)[1](v).sum()  # noqa: E731
    assert_allclose(call(grad(f, (0, 1)), X, 2 * X), [-np.sin(X) * 2 * X, np.cos(X)])


def test_checkpoint_gives_every_order_and_passes_any_keyword_on(call):
    f = checkpoint(lambda x, use_reentrant: (fw.sin(x) * use_reentrant).sum())
    assert_allclose(call(hessian(lambda x: f(x, use_reentrant=2)), X), np.diag(-2 * np.sin(X)))


def test_checkpoint_leaves_one_node_on_the_tape():
    x = fw.to_tensor(X, stop_gradient=False)
    y = checkpoint(lambda x: fw.sin(fw.sin(x)))(x)
    assert y.value.source[0].op.name == "checkpoint"


@pytest.mark.parametrize("chunk_size", [1, 2, 6, 7, 100])
def test_chunks_give_what_one_batch_does(call, chunk_size):
    def f(x, w):
        return {"rows": fw.sin(x * w), "shared": 2 * w}

    mapped = vmap(f, (1, None), {"rows": 1, "shared": None}, chunk_size=chunk_size)
    found = call(mapped, ROWS.T, X)
    assert_allclose(found["rows"], np.sin(ROWS * X).T)
    assert_allclose(found["shared"], 2 * X)
    slope = call(grad(lambda w, x: mapped(x, w)["rows"].sum()), X, ROWS.T)
    assert_allclose(slope, (np.cos(ROWS * X) * ROWS).sum(0))


def test_the_function_sees_no_more_than_a_chunk():
    sizes = []
    vmap(lambda x: (sizes.append(x.value.inner.shape[0]), x)[1], chunk_size=3)(fw.to_tensor(ROWS))
    assert sizes == [3, 3, 1]


@pytest.mark.parametrize(("randomness", "distinct"), [("different", 7), ("same", 1)])
def test_draws_in_chunks(call, randomness, distinct):
    draws = vmap(lambda: fw.rand([]), axis_size=7, randomness=randomness, chunk_size=2)
    first, second = call(lambda: (draws(), draws()))
    assert len(set(first)) == distinct and not set(first) & set(second)


@pytest.mark.parametrize("rows", [0, 1, 6, 7])
def test_chunks_of_a_batch_whose_size_is_open(rows):
    fw.enable_static()
    with fw.static.program_guard(program := fw.static.Program()):
        y = vmap(fw.cumsum, chunk_size=3)(fw.static.data("x", [None, 3], "float64"))
    (found,) = fw.static.Executor().run(program, {"x": ROWS[:rows]}, [y])
    assert_allclose(found, ROWS[:rows].cumsum(1))


@pytest.mark.parametrize(
    "options", [{"chunk_size": 0}, {"chunk_size": 2.0}, {"chunk_size": 2, "axis_name": "i"}]
)
def test_a_chunk_size_that_cannot_work(options):
    with pytest.raises(ValueError, match="chunk_size"):
        vmap(fw.sin, **options)


def test_ravel_and_back_with_derivatives(call):
    def f(tree):
        flat, unravel = fw.tree.ravel(tree)
        return flat, unravel(2 * flat), grad(lambda v: (unravel(v)["w"] ** 2).sum())(flat)

    flat, doubled, slope = call(f, {"w": ROWS[:2], "b": (X[0], None)})
    assert_allclose(flat, [*ROWS[:2].flat, X[0]])
    assert_allclose(doubled["w"], 2 * ROWS[:2])
    assert doubled["b"][0].shape == () and doubled["b"][1] is None
    assert_allclose(slope, [*(2 * ROWS[:2]).flat, 0])


def test_ravel_restores_each_dtype_and_loses_no_digit():
    tree = [np.float32([0.1]), np.int32([2**24 + 1]), np.array([True])]
    flat, unravel = fw.tree.ravel(tree)
    for found, leaf in zip(unravel(flat), tree, strict=True):
        assert_array_equal(found.numpy(), leaf, strict=True)


def test_ravel_of_nothing_and_of_the_wrong_things():
    flat, unravel = fw.tree.ravel({})
    assert flat.shape == [0] and unravel(flat) == {}
    with pytest.raises(ShapeError, match=r"must have shape \[3\], not \[4\]"):
        fw.tree.ravel([X])[1](fw.zeros([4]))
    with pytest.raises(TypeError, match=r"tree\[1\] is a str"):
        fw.tree.ravel([X, "x"])
