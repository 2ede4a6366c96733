"""`eig` and `lu`, and the options of `linalg` that count and weigh."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework import linalg

RNG = np.random.default_rng(0)


def draw(shape, dtype):
    real = RNG.normal(size=shape)
    return (real + 1j * RNG.normal(size=shape) if "complex" in dtype else real).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_eigenvectors_have_length_one_and_satisfy_their_equation(dtype):
    a = draw((2, 4, 4), dtype)
    values, vectors = (x.numpy() for x in linalg.eig(a))
    assert values.dtype == vectors.dtype == np.result_type(dtype, "complex64")
    tolerance = 100 * np.finfo(dtype).eps
    assert_allclose(a @ vectors, vectors * values[:, None], atol=tolerance)
    assert_allclose(np.linalg.norm(vectors, axis=-2), 1, tolerance)
    assert_array_equal(linalg.eigvals(a), values)


def test_the_derivatives_of_unit_eigenvectors():
    fw.testing.check_vjp(linalg.eig, [draw((3, 3), "float64")], order=2)


def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone():
    stack = np.stack([np.eye(2), np.full((2, 2), np.inf)])
    for result in (linalg.eigvals(stack), linalg.lu(stack)[0]):
        assert result[0].isfinite().all() and result[1].isnan().all()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 2), (2, 4)])
def test_lu_is_scipy_s(shape, dtype):
    a = draw(shape, dtype)
    fw.testing.check_op(
        lambda x: linalg.lu_unpack(*linalg.lu(x)),
        lambda x: [part.astype(dtype) for part in scipy.linalg.lu(x)],
        [a],
    )
    pivots = linalg.lu(a)[1]
    assert pivots.dtype == "int32"
    assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1] + 1)


def test_infos_name_the_first_zero_pivot():
    stack = np.array([np.eye(2), [[1, 2], [2, 4]], np.zeros((2, 2))])
    assert linalg.lu(stack, get_infos=True)[2].tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("trans", "flip"), [("N", np.array), ("T", np.transpose), ("C", lambda a: a.conj().T)]
)
def test_lu_solve(trans, flip):
    def solve(a, b):
        return linalg.lu_solve(b, *linalg.lu(a), trans)

    args = [draw((3, 3), "complex128"), draw((2, 3, 1), "float64")]
    assert_allclose(solve(*args), np.linalg.solve(flip(args[0]), args[1]))
    fw.testing.check_vjp(solve, args, order=1)


def test_bad_factors_are_refused():
    packed, pivots = linalg.lu(draw((3, 3), "float64"))
    b = np.ones((3, 1))
    with pytest.raises(IndexError, match="row number from 1 to 3"):
        linalg.lu_solve(b, packed, pivots - 3)
    with pytest.raises(prim.ShapeError, match=r"pivots must have shape \[3\]"):
        linalg.lu_solve(b, packed, pivots[:2])
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        linalg.lu_solve(b, *linalg.lu(np.ones((3, 3))))
    with pytest.raises(ValueError, match="pivot=False"):
        linalg.lu(packed, pivot=False)


def test_the_tolerances_of_matrix_rank():
    a = np.diag([10.0, 1, 0.1, 0])
    assert linalg.matrix_rank(a).item() == linalg.matrix_rank(a, None, False, "name").item() == 3
    assert linalg.matrix_rank(a, atol=0.5).item() == linalg.matrix_rank(a, 0.5).item() == 2
    assert linalg.matrix_rank(a, atol=0.5, rtol=0.2).item() == 1
    assert linalg.matrix_rank(np.stack([a, a]), atol=[0.05, 5]).tolist() == [3, 1]


@pytest.mark.parametrize("ddof", [False, True])
def test_weighted_covariance(ddof):
    x = draw((2, 5), "float64")
    weights = {"fweights": np.array([1, 2, 3, 1, 2]), "aweights": RNG.uniform(0.5, 2, 5)}
    for given in (weights, *({name: w} for name, w in weights.items())):
        assert_allclose(linalg.cov(x, ddof=ddof, **given), np.cov(x, ddof=int(ddof), **given))
