"""Batches of small solves and determinants in generated code, and LAPACK beside our threads."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import framework as fw
import prim
from framework.compiler.cpu.lapack import blas_threads_for
from framework.compiler.cpu.reasons import Native
from framework.compiler.native.reasons import Lowered
from framework.func import jacfwd, vmap
from tests.pinn_cases import check, make, mean_square, mlp, phases

RNG = np.random.default_rng(0)


def run(function, *arrays):
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    assert step.explain(*tensors).of(Native.SUMMARY)[0].facts["calls"] == 1
    return fw.tree.map(np.asarray, step(*tensors))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("batch", [(), (5,), (3, 43)])
def test_against_lapack(size, batch):
    a = RNG.normal(size=(*batch, size, size))
    b = RNG.normal(size=(*batch[1:], size, 3))

    def f(a, b):
        return prim.solve(a, b), prim.det(a), prim.slogdet(a), prim.cofactors(a)

    solution, determinant, (sign, logarithm), cofactors = run(f, a, b)
    assert_allclose(solution, np.linalg.solve(a, b), rtol=1e-8)
    assert_allclose(determinant, np.linalg.det(a), rtol=1e-10)
    assert_allclose([sign, logarithm], np.linalg.slogdet(a), atol=1e-11)
    assert_allclose(cofactors, np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT, rtol=1e-8)


def test_a_zero_on_the_diagonal_is_pivoted_away_in_float32():
    a = np.array([[0, 2, 0], [0, 0, 4], [-1, 0, 0]], "float32")
    inverse, determinant = run(lambda a: (fw.linalg.inv(a), fw.linalg.det(a)), a)
    assert_array_equal(inverse @ a, np.eye(3))
    assert determinant == -8 and determinant.dtype == inverse.dtype == "float32"


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_only_the_named_triangle_is_read(triangle):
    a = RNG.normal(size=(4, 4)) + 3 * np.eye(4)
    b = RNG.normal(size=(4, 2))
    expected = scipy.linalg.solve_triangular(a, b, lower=triangle == "lower")
    a[np.triu_indices(4, 1) if triangle == "lower" else np.tril_indices(4, -1)] = np.nan
    assert_allclose(run(lambda a, b: prim.solve(a, b, triangle=triangle), a, b), expected)


def test_a_singular_matrix_is_the_same_error_as_in_eager_mode():
    a = np.stack([np.eye(2), [[1, 2], [2, 4]]])
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1\] is singular"):
        run(prim.solve, a, np.ones((2, 1)))


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("odd", [0.0, np.nan, np.inf, 1e-200, 1e200])
def test_singular_and_extreme_matrices_give_what_eager_mode_does(size, odd):
    a = RNG.normal(size=(40, size, size))
    a[7, :2] *= odd
    a[7, 2] *= 1 / odd if 0 < odd < np.inf else 1

    def f(a):
        return prim.det(a), *prim.slogdet(a), prim.cofactors(a)

    for found, expected in zip(run(f, a), f(fw.to_tensor(a)), strict=True):
        assert_allclose(found, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("size", [2, 3])
def test_a_jacobians_determinant_stays_in_the_tiles_at_every_order(size):
    def loss(params, x):
        def volume(p):
            return fw.linalg.det(jacfwd(lambda p: p + mlp(params, p))(p))

        return mean_square(vmap(jacfwd(volume))(x))

    step = make(loss, [size, 12, size])
    check(step, (Lowered.POLYNOMIAL, {"size": size}))
    assert phases(step) == 1


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_keeps_to_one_thread_for_a_moderate_matrix_and_is_then_put_back(monkeypatch):
    seen = []
    kernel = prim.qr.kernel
    monkeypatch.setattr(
        prim.qr,
        "kernel",
        lambda *xs, **attrs: (seen.append(blas_threads()), kernel(*xs, **attrs))[1],
    )
    with threadpool_limits(2, "blas"):
        fw.jit.to_static(fw.linalg.qr)(fw.eye(30))
        assert seen == [{1}] and blas_threads() == {2}
        with blas_threads_for(np.broadcast_to(0.0, (4000, 4000))):
            assert blas_threads() == {2}


def test_overlapping_calls_put_blas_back_whichever_ends_first():
    with threadpool_limits(2, "blas"):
        first, second = (blas_threads_for(np.eye(3)) for _ in range(2))
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}
