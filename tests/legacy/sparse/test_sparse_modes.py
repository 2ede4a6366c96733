"""Sparse tensors in Programs, compiled functions and transforms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import sparse, static

RNG = np.random.default_rng(0)
A = np.array([[0.0, 2.0, 0.0], [3.0, 0.0, 4.0]])
B = np.array([[5.0, 0.0, 0.0], [6.0, 7.0, 0.0]])
X = RNG.normal(size=(3, 2))


def leaf(array):
    x = fw.to_tensor(array).to_sparse_csr()
    x.stop_gradient = False
    return x


def test_a_program_is_fed_the_structure_and_checks_it():
    program = static.Program()
    with static.program_guard(program):
        indices = static.data("indices", [2, -1], "int64")
        crows = static.data("crows", [3], "int32")
        values = static.data("values", [-1], "float64")
        x = static.data("x", [3, -1], "float64")
        coo = sparse.sparse_coo_tensor(indices, values, [2, 3])
        csr = sparse.sparse_csr_tensor(crows, indices[1], values, [2, 3])
        results = [coo @ x, sparse.square(csr) @ x, (coo @ x).to_sparse_csr().crows()]

    def run(indices, crows, values):
        feed = {"indices": indices, "crows": crows, "values": values, "x": X}
        return static.Executor().run(program, {k: np.array(v) for k, v in feed.items()}, results)

    product, squared, offsets = run([[0, 1, 1, 1], [1, 2, 0, 2]], [0, 1, 4], [2, 1, 3, 3])
    assert_allclose(product, A @ X)
    assert_allclose(squared, A**2 @ X)
    assert offsets.tolist() == [0, 2, 4]
    for indices, crows in [
        ([[0], [3]], [0, 1, 1]),
        ([[-1], [0]], [0, 1, 1]),
        ([[0], [0]], [0, 2, 1]),
    ]:
        with pytest.raises(IndexError):
            run(indices, crows, [1.0])


@pytest.mark.filterwarnings("error")
def test_to_static_takes_captures_and_returns_sparse_tensors():
    captured = leaf(A)

    @fw.jit.to_static
    def step(given, x):
        return given @ x + captured @ x, given * 2

    a, b = leaf(A), leaf(B)
    for given, array in [(a, A), (b, B), (a * 3, A * 3), (a, A)]:
        product, doubled = step(given, fw.to_tensor(X))
        assert_allclose(product, (array + A) @ X)
        assert_allclose(doubled.to_dense(), 2 * array)
    product.sum().backward()
    assert_allclose(captured.grad.to_dense(), (A != 0) * X.sum(1))
    assert_allclose(a.grad.to_dense(), (A != 0) * X.sum(1))


def test_a_pattern_that_a_traced_function_returns_follows_the_data():
    convert = fw.jit.to_static(lambda x: x.to_sparse_coo())
    with pytest.warns(UserWarning, match="runs deferred"):
        results = [convert(fw.to_tensor(array)) for array in (A, B)]
    assert_allclose([x.to_dense() for x in results], [A, B])


def test_auto_compile_trains_as_eager_code_does():
    def losses():
        matrix = leaf(A)
        x = fw.to_tensor(X, stop_gradient=False)
        optimizer = fw.optimizer.SGD(0.01, parameters=[matrix.values(), x])
        for _ in range(6):
            loss = (matrix @ fw.tanh(x)).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield loss.item()

    expected = list(losses())
    with fw.jit.auto_compile():
        assert_allclose(list(losses()), expected, rtol=1e-12)
    assert expected[-1] < expected[0]


def test_vmap_over_the_dense_operand_the_values_and_the_indices():
    xs = RNG.normal(size=(4, 3, 2))
    assert_allclose(fw.func.vmap(sparse.matmul, (None, 0))(leaf(A), xs), A @ xs)

    def product(indices, values, x):
        return sparse.sparse_coo_tensor(indices, values, [2, 3]) @ x

    indices = np.array([np.nonzero(A), np.nonzero(B)])
    values = np.array([A[A != 0], B[B != 0]])
    assert_allclose(fw.func.vmap(product, (0, 0, None))(indices, values, X), [A @ X, B @ X])
    scaled = np.array([values[0], 2 * values[0]])
    assert_allclose(
        fw.func.vmap(product, (None, 0, 0))(indices[0], scaled, xs[:2]), [A, 2 * A] @ xs[:2]
    )
    with pytest.raises(ValueError, match="use values"):
        fw.func.vmap(lambda a: a)(leaf(A))


def test_the_gradient_of_a_sparse_tensor_has_its_pattern():
    def loss(a):
        return (a @ fw.to_tensor(X)).square().sum()

    expected = 2 * (A @ X @ X.T) * (A != 0)
    a = leaf(A)
    assert_allclose(fw.grad(loss(a), a)[0].to_dense(), expected)
    assert_allclose(fw.func.grad(loss)(a).to_dense(), expected)
    with pytest.raises(TypeError, match="without stop_gradient=False"):
        fw.func.grad(lambda v: sparse.sparse_coo_tensor([[0]], v).values().sum())(np.ones(1))
    with pytest.raises(ValueError, match="pattern of its own"):
        fw.func.jvp(loss, [a], [leaf(B)])
