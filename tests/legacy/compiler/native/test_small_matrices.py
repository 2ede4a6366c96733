"""Small solves, determinants and QRs in generated code, and LAPACK beside our threads."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import framework as fw
import prim
from framework.compiler.cpu.code_cache import compile_for_host
from framework.compiler.cpu.householder import HouseholderKernel
from framework.compiler.cpu.lapack import blas_threads_for
from framework.compiler.cpu.loops.transposing import TransposeKernel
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


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (3, 7, 4, 4), (16, 16), (130, 33), (2, 70, 70)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_qr_against_lapack(shape, dtype):
    a = RNG.normal(size=shape).astype(dtype)
    found = run(lambda turned: fw.linalg.qr(turned.mT), a.mT.copy())
    for own, expected in zip(found, np.linalg.qr(a), strict=True):
        assert own.dtype == dtype
        assert_allclose(own, expected, atol=500 * np.finfo(dtype).eps, rtol=0)
    assert not np.tril(found[1], -1).any()


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e300])
def test_qr_of_a_column_whose_squares_are_out_of_range(scale):
    a = RNG.normal(size=(20, 18))
    scales = np.where(np.arange(18) % 5 == 1, scale, 1)
    q, r = run(fw.linalg.qr, a * scales)
    expected = np.linalg.qr(a)
    assert_allclose(q, expected.Q, atol=1e-13)
    assert_allclose(r / scales, expected.R, atol=1e-13)


def test_qr_leaves_columns_that_are_already_clear():
    for a in (np.zeros((4, 3)), -np.eye(4), np.triu(RNG.normal(size=(5, 5))), np.eye(3)[::-1]):
        for own, expected in zip(run(fw.linalg.qr, a.copy()), np.linalg.qr(a), strict=True):
            assert_allclose(own, expected, atol=1e-15)


def test_qr_of_dependent_columns_is_still_a_factorisation():
    a = RNG.normal(size=(30, 3)) @ RNG.normal(size=(3, 20))
    q, r = run(fw.linalg.qr, a)
    assert_allclose(q.T @ q, np.eye(20), atol=1e-14)
    assert_allclose(q @ r, a, atol=1e-13)


def test_qr_of_a_matrix_that_is_not_finite_is_nan_and_spares_the_others():
    a = RNG.normal(size=(2, 4, 4))
    a[0, 0, 3] = np.inf
    q, r = map(np.asarray, fw.jit.to_static(fw.linalg.qr)(fw.to_tensor(a)))
    assert np.isnan(q[0]).all() and np.isnan(r[0]).all()
    assert_allclose(q[1] @ r[1], a[1], atol=1e-14)


def test_lapack_is_given_a_large_matrix_by_columns(monkeypatch):
    seen = []
    kernel = prim.solve.kernel
    monkeypatch.setattr(
        prim.solve, "kernel", lambda a, b: (seen.append(a.flags.f_contiguous), kernel(a, b))[1]
    )
    a, b = RNG.normal(size=(300, 300)), RNG.normal(size=(300, 2))
    found = fw.jit.to_static(lambda a, b: prim.solve(a + 1, b))(*map(fw.to_tensor, (a, b)))
    assert seen == [True]
    assert_allclose((a + 1) @ found.numpy(), b, atol=1e-9)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_keeps_to_one_thread_for_a_moderate_matrix_and_is_then_put_back(monkeypatch):
    seen = []
    kernel = prim.cholesky.kernel
    monkeypatch.setattr(
        prim.cholesky,
        "kernel",
        lambda *xs, **attrs: (seen.append(blas_threads()), kernel(*xs, **attrs))[1],
    )
    with threadpool_limits(2, "blas"):
        fw.jit.to_static(fw.linalg.cholesky)(fw.eye(30))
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


def test_kernels_of_two_kinds_with_equal_fields_get_their_own_code():
    fields = (np.dtype("float64"), 4, 1)
    kernels = [HouseholderKernel(*fields), TransposeKernel(*fields)]
    assert len({compile_for_host(kernel).address for kernel in kernels}) == 2
