"""`Jacobian`, `Hessian` and `forward_grad` of Paddle's `incubate.autograd`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import static
from framework.autograd.incubate import Hessian, Jacobian, forward_grad, vjp
from prim.errors import DTypeError, ShapeError

A, B = np.random.default_rng(0).normal(size=(2, 2, 2))


def test_inputs_and_results_are_flattened_and_joined():
    jacobian = Jacobian(lambda a, b: (a @ b, a.sum()), [fw.to_tensor(A), fw.to_tensor(B)])
    expected = np.block(
        [[np.kron(np.eye(2), B.T), np.kron(A, np.eye(2))], [np.ones((1, 4)), np.zeros((1, 4))]]
    )
    assert jacobian.shape == [5, 8]
    for index in [(1, slice(None)), (-1, 2), (slice(None), 0), slice(1, 3), slice(None)]:
        assert_allclose(jacobian[index], expected[index])


def test_only_the_argument_is_differentiated():
    a = fw.to_tensor(A[0], stop_gradient=False)
    assert_allclose(Jacobian(lambda x: x * a, a)[:], np.diag(A[0]))
    assert_allclose(
        Jacobian(lambda x, y: x * y * y, (a, a))[0], [A[0, 0] ** 2, 0, 2 * A[0, 0] ** 2, 0]
    )
    with fw.no_grad():
        assert_allclose(Hessian(lambda x: (x**3).sum(), a)[:], np.diag(6 * A[0]))


@pytest.mark.parametrize("function", [lambda x: x.sum(), lambda x: fw.ones([], "float64")])
def test_a_hessian_may_be_zero(function):
    assert_allclose(Hessian(function, fw.to_tensor(A))[:], np.zeros((4, 4)))


def test_batches_of_any_size_in_a_program():
    with static.program_guard(static.Program()):
        x = static.data("x", [None, 2], "float64")
        t = static.data("t", [x.shape[0]], "float64")
        hessian = Hessian(lambda x, t: (x * x).sum(1) * t, [x, t], is_batched=True)
        row, whole = static.Executor().run(None, {"x": A, "t": B[0]}, [hessian[:, 2], hessian[:]])
    expected = [
        [[2 * t, 0, 2 * p], [0, 2 * t, 2 * q], [2 * p, 2 * q, 0]]
        for (p, q), t in zip(A, B[0], strict=True)
    ]
    assert_allclose(whole, expected)
    assert_allclose(row, whole[:, 2])


@pytest.mark.parametrize("kind", [Jacobian, Hessian])
def test_they_are_differentiated_again(kind):
    def derivatives(a, b):
        return kind(lambda x, y: fw.sin(x * y).sum(1), [a, b], is_batched=True)[:]

    fw.testing.check_vjp(derivatives, [A, B], order=2)


def test_forward_grad():
    a = fw.to_tensor(A, stop_gradient=False)
    tangent, none = forward_grad([a @ a, fw.ones([1])], a, fw.to_tensor(B))
    assert_allclose(tangent, A @ B + B @ A)
    assert none.tolist() == [0]


def test_bad_arguments_are_named():
    a = fw.to_tensor(A)
    with pytest.raises(RuntimeError, match="one number, but gives 4"):
        Hessian(fw.sin, a)
    with pytest.raises(ShapeError, match="one batch size"):
        Jacobian(fw.add, [a, a[:1]], is_batched=True)
    with pytest.raises(DTypeError, match="must be floating"):
        Jacobian(fw.sin, fw.arange(3))
    with pytest.raises(RuntimeError, match=r"v has shape \[2\] in place of \[2, 2\]"):
        vjp(fw.sin, a, a[0])
