"""Sparse tensors against the dense arrays that they stand for."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import sparse
from prim import DTypeError, ShapeError

LAYOUTS = ["coo", "csr", "hybrid", "jumbled"]


def draw(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(0.1, 0.9, shape) * (rng.uniform(size=shape) < 0.5)


def make(array, layout):
    if layout == "jumbled":  # Each element is stored in two parts, in no order.
        indices = np.tile(np.argwhere(array).T, 2)
        values = np.outer([0.25, 0.75], array[array != 0]).ravel()
        order = np.random.default_rng(0).permutation(len(values))
        return sparse.sparse_coo_tensor(indices[:, order], values[order], array.shape)
    dense = fw.to_tensor(array)
    if layout == "csr":
        return dense.to_sparse_csr()
    return dense.to_sparse_coo(1 if layout == "hybrid" else array.ndim)


def assert_stands_for(x, expected):
    assert x.is_sparse() and x.shape == list(expected.shape)
    assert_allclose(x.to_dense(), expected, rtol=1e-12, atol=1e-15)
    if x.is_sparse_csr():  # The offsets and the columns must describe the same tensor.
        rebuilt = sparse.sparse_csr_tensor(x.crows(), x.cols(), x.values(), x.shape)
        assert_allclose(rebuilt.to_dense(), expected, rtol=1e-12, atol=1e-15)


def test_a_coo_tensor_keeps_what_it_was_given_and_duplicates_add_up():
    x = sparse.sparse_coo_tensor(np.array([[1, 0, 1], [2, 1, 2]], "int32"), [1.0, 2.0, 3.0])
    assert isinstance(x, fw.Tensor) and x.is_sparse_coo() and not x.is_coalesced()
    assert (x.shape, x.nnz(), x.dtype, x.indices().dtype) == ([2, 3], 3, "float32", "int32")
    assert x.indices().tolist() == [[1, 0, 1], [2, 1, 2]]
    assert x.to_dense().tolist() == [[0, 2, 0], [0, 0, 4]]
    tidy = x.coalesce()
    assert (tidy.indices().tolist(), tidy.values().tolist()) == ([[0, 1], [1, 2]], [2, 4])
    assert "indices=[[0, 1]," in repr(tidy) and "values=[2., 4.]" in repr(tidy)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_csr_arrays_are_scipy_s(layout):
    array = draw(6, 5)
    array[[0, 3, 5]] = 0
    x = make(array, layout).to_sparse_csr()
    if layout == "hybrid":  # Its rows are stored whole.
        return assert_stands_for(x, array)
    expected = scipy.sparse.csr_array(array)
    assert_array_equal(x.crows(), expected.indptr)
    assert_array_equal(x.cols(), expected.indices)
    assert_allclose(x.values(), expected.data)
    assert_stands_for(x.to_sparse_coo(2), array)


def test_a_batch_in_csr_has_offsets_for_each_matrix_and_its_shape_is_inferred():
    x = sparse.sparse_csr_tensor([0, 1, 1, 0, 0, 3], [0, 1, 0, 1], [1, 2, 3, 4])
    assert x.to_dense().tolist() == [[[1, 0], [0, 0]], [[0, 0], [3, 6]]]
    assert (x.crows().tolist(), x.cols().tolist()) == ([0, 1, 1, 0, 0, 3], [0, 1, 0, 1])
    assert sparse.sparse_csr_tensor([], [], [], [0, 1, 2]).crows().tolist() == []
    assert x.coalesce().crows().tolist() == [0, 1, 1, 0, 0, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "left, right",
    [
        ((4, 5), (5, 3)),
        ((4, 5), (5,)),
        ((2, 4, 5), (2, 5, 3)),
        ((2, 4, 5), (1, 5, 3)),
        ((2, 4, 5), (5, 3)),
        ((2, 4, 5), (5,)),
        ((4, 5), (3, 2, 5, 1)),
        ((0, 5), (5, 3)),
        ((0, 4, 5), (0, 5, 3)),
        ((4, 0), (0, 3)),
        ((4, 5), (5, 0)),
        ((1, 5), (5, 1)),
    ],
)
def test_products_with_a_dense_operand_on_either_side(layout, left, right):
    a, b = draw(*left), draw(*right, seed=1) + 1
    assert_allclose(make(a, layout) @ fw.to_tensor(b), a @ b, strict=True)
    a, b = a.mT, b.mT if b.ndim > 1 else b
    assert_allclose(fw.to_tensor(b) @ make(a, layout), b @ a, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_products_with_a_sparse_result(layout, batch):
    a, b, c = draw(*batch, 4, 5), draw(*batch, 5, 3, seed=1), draw(*batch, 4, 3, seed=2)
    assert_stands_for(make(a, layout) @ make(b, layout), a @ b)
    operands = [make(x, layout) for x in (c, a, b)]
    assert_stands_for(sparse.addmm(*operands, 2.0, 3.0), 2 * c + 3 * a @ b)
    stored = c.any(tuple(range(1, c.ndim)), keepdims=True) if layout == "hybrid" else c != 0
    assert_stands_for(sparse.masked_matmul(a, b, make(c, layout)), a @ b * stored)
    assert_stands_for(sparse.mask_as(a @ b, make(c, layout)), a @ b * stored)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32", "int64"])
def test_a_product_keeps_its_dtype(dtype):
    x = sparse.sparse_csr_tensor([0, 2, 3], [1, 0, 1], [1, 2, 3], [2, 2], dtype)
    product = sparse.mv(x, fw.to_tensor([4, 5], dtype))
    assert (product.dtype, product.tolist()) == (dtype, [13, 15])
    total = sparse.addmm(fw.ones([2, 1], dtype), x, fw.to_tensor([[4], [5]], dtype), 2, 3)
    assert (total.dtype, total.tolist()) == (dtype, [[41], [47]])


def test_a_matrix_that_could_never_be_dense():
    n = 10**6
    x = sparse.sparse_coo_tensor([[0, n - 1], [n - 1, 3]], [2.0, 3.0], [n, n], stop_gradient=False)
    y = fw.arange(n, dtype="float32")
    scaled = sparse.tanh(x + x).T.to_sparse_csr() * y.unsqueeze(1)
    assert scaled.cols().tolist() == [n - 1, 0]
    assert sparse.reshape(x, [-1]).indices().tolist() == [[n - 1, (n - 1) * n + 3]]
    (x @ y).sum().backward()
    assert x.grad.values().tolist() == [n - 1, 3]


NUMPY_NAMES = {"asin": "arcsin", "asinh": "arcsinh", "atan": "arctan", "atanh": "arctanh"}
UNARY = [
    "abs",
    "deg2rad",
    "expm1",
    "log1p",
    "rad2deg",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_functions_of_one_tensor(layout):
    array = draw(3, 4)
    x = make(array, layout)
    for name in [*UNARY, *NUMPY_NAMES]:
        assert_stands_for(getattr(sparse, name)(x), getattr(np, NUMPY_NAMES.get(name, name))(array))
    assert_stands_for(-x, -array)
    assert_stands_for(sparse.pow(x, 3), array**3)
    assert_stands_for(sparse.cast(x * 10, "int32", "int64"), (array * 10).astype(int))
    array[1, 1] = np.nan
    assert_array_equal(sparse.isnan(make(array, layout)).to_dense(), np.isnan(array))


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_arithmetic(left, right):
    a, b = draw(2, 3, 4), draw(2, 3, 4, seed=1)
    x, y = make(a, left), make(b, right)
    assert_stands_for(x + y, a + b)
    assert_stands_for(x - y, a - b)
    assert_stands_for(x * y, a * b)
    with np.errstate(all="ignore"):
        assert_stands_for(x / y, a / b)
    assert_stands_for(2 * x / 3, 2 * a / 3)
    for dense in (b + 1, b[0] + 1, b[:, :1] + 1):
        assert_stands_for(fw.to_tensor(dense) * x, a * dense)
        assert_stands_for(x / fw.to_tensor(dense), a / dense)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_values(layout):
    array = draw(2, 3, 4)
    x = make(array, layout)
    assert_stands_for(sparse.transpose(x, [2, 0, -2]), array.transpose(2, 0, 1))
    assert_stands_for(sparse.reshape(x, [0, -1]), array.reshape(2, 12))
    assert_stands_for(sparse.slice(x, [1, -1], [1, -3], [9, -1]), array[:, 1:, -3:-1])
    assert_stands_for(sparse.slice(x, [1], [2], [1]), array[:, 2:1])
    for axis in (0, 1, -1, (0, 2), None):
        assert_stands_for(sparse.sum(x, axis, keepdim=True), array.sum(axis, keepdims=True))
    assert_stands_for(sparse.sum(x, 1), array.sum(1))


def test_a_sum_keeps_the_axes_that_its_layout_needs():
    array = draw(3, 4)
    assert_stands_for(sparse.sum(make(array, "coo")), array.sum().reshape(1))
    assert_stands_for(sparse.sum(make(array, "hybrid"), 0), array.sum(0, keepdims=True))
    assert_stands_for(sparse.sum(make(array, "csr"), -1), array.sum(1, keepdims=True))


def test_indices_widen_when_they_would_overflow():
    x = sparse.sparse_coo_tensor(np.array([[99], [99]], "int8"), [1.0])
    flat = sparse.reshape(x, [-1])
    assert flat.indices().tolist() == [[9999]]
    with pytest.raises(DTypeError, match="int8 cannot hold"):
        sparse.cast(flat, "int8")


def test_gradients_reach_a_sparse_leaf_and_an_optimizer_s_steps_show():
    weights = fw.create_parameter([2], "float32", default_initializer=fw.nn.initializer.Constant(1))
    x = sparse.sparse_coo_tensor([[0, 1], [1, 0]], weights, stop_gradient=False)
    sparse.mv(x, fw.to_tensor([2.0, 3.0])).sum().backward()
    assert x.grad.to_dense().tolist() == [[0, 3], [2, 0]]
    fw.optimizer.SGD(1.0, parameters=[weights]).step()
    assert x.to_dense().tolist() == [[0, -2], [-1, 0]]
    x.clear_grad()
    sparse.square(x).backward(fw.to_tensor([[9.0, 1.0], [2.0, 9.0]]))
    assert weights.grad.tolist() == [-4, -4]
    assert sparse.sparse_coo_tensor([[0, 1]], weights).stop_gradient and not weights.stop_gradient


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    assert_stands_for(duplicate(make(draw(3, 4), "csr")), draw(3, 4))


COO, CSR = sparse.sparse_coo_tensor, sparse.sparse_csr_tensor


@pytest.mark.parametrize(
    "error, message, function, arguments",
    [
        (IndexError, "row 1 of indices holds 3", COO, ([[0], [3]], [1.0], [4, 3])),
        (IndexError, "holds -1", COO, ([[0], [-1]], [1.0], [2, 2])),
        (DTypeError, "must be integers", COO, ([[0.5]], [1.0])),
        (ShapeError, "sparse_dim, nnz", COO, ([0], [1.0])),
        (ShapeError, "there are 1 indices", COO, ([[0]], [1.0, 2.0])),
        (ShapeError, "1 sparse sizes", COO, ([[0]], [1.0], [2, 2])),
        (ShapeError, "int64", COO, ([[0], [0]], [1.0], [2**40, 2**40])),
        (IndexError, "cols holds 2", CSR, ([0, 1], [2], [1.0], [1, 2])),
        (ShapeError, "offsets for each", CSR, ([0, 1], [0], [1.0], [2, 2])),
        (ValueError, "never fall", CSR, ([0, 2, 1], [0], [1.0], [2, 2])),
        (ValueError, "start at 0", CSR, ([1, 1, 2], [0], [1.0], [2, 2])),
        (ValueError, "number of values", CSR, ([0, 1, 2], [0], [1.0], [2, 2])),
    ],
)
def test_bad_structure_is_refused(error, message, function, arguments):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_operands_that_do_not_fit_are_refused():
    x = make(draw(2, 3), "coo")
    with pytest.raises(ShapeError, match="3 columns but the second has 2 rows"):
        x @ fw.ones([2, 2])
    with pytest.raises(ShapeError, match="same shape"):
        x + x.T
    with pytest.raises(ShapeError, match="does not broadcast"):
        x * fw.ones([2])
    with pytest.raises(TypeError, match="must be a sparse tensor"):
        sparse.sin(fw.ones([2]))
    with pytest.raises(TypeError, match="Only a CSR tensor"):
        x.crows()


@pytest.mark.parametrize(
    "use",
    [
        fw.exp,
        fw.to_tensor,
        np.asarray,
        lambda x: fw.matmul(x, fw.ones([3, 1])),
        lambda x: fw.ones([2, 3]) + x,
        lambda x: fw.concat([x, x]),
        lambda x: x[0],
        lambda x: x.zero_(),
        lambda x: fw.optimizer.SGD(0.1, parameters=[x]).step(),
        lambda x: fw.save({"x": x}, io.BytesIO()),
    ],
)
def test_a_dense_function_refuses_a_sparse_tensor(use):
    x = make(draw(2, 3), "coo")
    x.stop_gradient = False
    with pytest.raises(TypeError, match="sparse tensor was given where a dense one is needed"):
        use(x)
