import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.autograd import hessian, jacobian, jvp, vjp

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 2))
SLOPES = np.cos(X @ W)[:, :, None] * W.T


def variable(array):
    return fw.to_tensor(array, stop_gradient=False)


@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[:, 1, 2], np.s_[:, -1], np.s_[2, :, 1:], np.s_[..., 0], np.s_[1, 0]]
)
def test_batched_jacobian(index):
    x = variable(X)
    found = jacobian(fw.sin(x @ fw.to_tensor(W)), x, batch_axis=0)
    assert found.shape == [5, 2, 3]
    assert_allclose(found[index].numpy(), SLOPES[index], strict=True)


def test_unbatched_jacobians_of_several_tensors():
    x, s = variable(X[0]), variable(np.float64(2))
    (dx, ds), (unused, one) = jacobian((s * fw.sin(x @ fw.to_tensor(W)), s + 1), (x, s))
    assert_allclose(dx[:], 2 * SLOPES[0])
    assert_allclose(ds.numpy(), np.sin(X[0] @ W)[:, None])
    assert_allclose(unused[:], np.zeros((1, 3)))
    assert (one * 3 + one).tolist() == [[4]]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, 1, 2]])
def test_batched_hessian_can_be_differentiated(index):
    x, scale = variable(X), variable(np.float64(3))
    found = hessian(scale * fw.sin(x @ fw.to_tensor(W)).sum(1, keepdim=True), x, batch_axis=0)[
        index
    ]
    expected = -np.einsum("bk,ik,jk->bij", np.sin(X @ W), W, W)[index]
    assert_allclose(found, 3 * expected)
    found.sum().backward()
    assert_allclose(scale.grad, expected.sum())


def test_hessian_blocks():
    x, y = variable(X[0]), variable(X[1])
    (xx, xy), (_, yy) = hessian((x * x * y).sum(), (x, y))
    assert_allclose(xx[:], np.diag(2 * X[1]))
    assert_allclose(xy[:], np.diag(2 * X[0]))
    assert_allclose(yy[:], np.zeros((3, 3)))


def test_bad_shapes_are_refused():
    x = variable(X)
    for call in (
        lambda: jacobian(x, x),
        lambda: jacobian(x, x, 1),
        lambda: hessian(x, x, 0),
        lambda: jacobian(x.T, x, 0),
    ):
        with pytest.raises(ValueError):
            call()


def test_products_default_to_ones():
    x, w = fw.to_tensor(X), fw.to_tensor(W)
    result, (dx, dw) = vjp(fw.matmul, [x, w])
    assert_allclose(result, X @ W)
    assert_allclose(dx, np.ones((5, 2)) @ W.T)
    assert_allclose(dw, X.T @ np.ones((5, 2)))
    assert_allclose(jvp(fw.sin, x)[1], np.cos(X))
    assert_allclose(jvp(fw.matmul, (x, w), [x, w])[1], 2 * X @ W)
    assert_allclose(vjp(fw.sin, x, x)[1], X * np.cos(X))


@pytest.mark.parametrize("mode", [lambda f: f, fw.jit.to_static(full_graph=True)])
def test_a_jacobian_given_to_an_op_keeps_its_history(mode):
    def f(x):
        found = jacobian(x**3, x)
        return fw.grad(fw.sum(found) + (x * found).sum(), x)[0], jacobian(x**2, x)

    slope, whole = mode(f)(variable(X[0]))
    assert_allclose(slope, 6 * X[0] + 9 * X[0] ** 2)
    assert_allclose(whole, np.diag(2 * X[0]))


def test_a_row_first_read_under_no_grad_is_right_and_can_be_differentiated_later():
    x = variable(X[0])
    found = jacobian(x**2, x)
    with fw.no_grad():
        assert_allclose(found[1], [0, 2 * X[0, 1], 0])
    assert fw.grad(found[1, 1], x)[0].tolist() == [0, 2, 0]
    with pytest.raises(IndexError, match="Row 3 is out of range"):
        found[3]
