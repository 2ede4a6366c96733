"""What `fw.linalg` makes of matrices that are not finite, and of `hermitian` and `driver`."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import framework as fw
from framework import linalg

GOOD = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
ONES = np.ones((3, 1))

OF_A_BATCH = {
    "cholesky": linalg.cholesky,
    "det": linalg.det,
    "det_gradient": fw.func.grad(lambda a: linalg.det(a).sum()),
    "eigvalsh": linalg.eigvalsh,
    "inv": linalg.inv,
    "lstsq": lambda a: linalg.lstsq(a, ONES)[0],
    "lstsq_gels": lambda a: linalg.lstsq(a, ONES, driver="gels")[0],
    "pinv": linalg.pinv,
    "qr": lambda a: linalg.qr(a)[1],
    "slogdet": lambda a: linalg.slogdet(a).T,
    "solve": lambda a: linalg.solve(a, ONES),
    "svdvals": linalg.svdvals,
    "triangular_solve": lambda a: linalg.triangular_solve(a, ONES, upper=False),
}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", OF_A_BATCH)
def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone(name, bad):
    # The zeros would make LAPACK call the last matrix singular on any platform.
    batch = np.stack([GOOD, GOOD, np.zeros((3, 3))])
    batch[1, 0, 0] = batch[2, 2, 1] = bad
    found = OF_A_BATCH[name](fw.to_tensor(batch)).numpy()
    assert_allclose(found[:1], OF_A_BATCH[name](fw.to_tensor(GOOD[None])))
    assert np.isnan(found[1:]).all()


def test_a_singular_matrix_beside_one_of_nan_is_still_an_error():
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1\] is singular"):
        linalg.inv(fw.to_tensor(np.stack([GOOD * np.nan, GOOD * 0])))


@pytest.mark.parametrize("junk", [7, np.nan, np.inf])
def test_the_triangle_that_is_not_read_may_hold_anything(junk):
    lower = fw.to_tensor(np.where(np.tri(3), GOOD, junk))
    expected = np.linalg.solve(np.tril(GOOD), ONES)
    assert_allclose(linalg.triangular_solve(lower, ONES, upper=False), expected)
    assert_allclose(linalg.cholesky(lower), np.linalg.cholesky(GOOD))
    assert_allclose(linalg.pinv(lower, hermitian=True), np.linalg.inv(GOOD))
    rank_one = fw.to_tensor(np.where(np.tri(3), 1.0, junk))
    assert int(linalg.matrix_rank(rank_one, hermitian=True)) == 1


def test_hermitian_pinv_has_a_symmetric_gradient_at_a_symmetric_matrix():
    inverse = np.linalg.inv(GOOD)
    product = np.outer(inverse[0], inverse[1])
    gradient = fw.func.grad(lambda a: linalg.pinv(a, hermitian=True)[0, 1])(fw.to_tensor(GOOD))
    assert_allclose(gradient, -(product + product.T) / 2)


def test_gels_drops_no_singular_value():
    tall = np.array([[1, 1e-20], [1, 2e-20], [1, 4e-20]])
    b = np.array([[1.0], [2], [3]])
    expected = scipy.linalg.lstsq(tall * [1, 1e20], b)[0] * [[1], [1e20]]
    solution, residuals, *_ = linalg.lstsq(fw.to_tensor(tall), b, driver="gels")
    assert_allclose(solution, expected)
    assert_allclose(residuals, ((tall @ expected - b) ** 2).sum(0))
    assert int(linalg.lstsq(fw.to_tensor(tall), b, driver="gelsd")[2]) == 1


@pytest.mark.parametrize(
    "a", [GOOD[:2], GOOD[:, :2], np.ones((3, 2))], ids=["wide", "tall", "flat"]
)
def test_gels_gives_the_shortest_solution_and_its_gradient(a):
    b = np.arange(len(a), dtype="float64")
    a = fw.to_tensor(a, stop_gradient=False)
    by_qr, by_svd = (linalg.lstsq(a, b, driver=driver)[0] for driver in ("gels", None))
    assert_allclose(by_qr, np.linalg.lstsq(a.numpy(), b)[0], atol=1e-14)
    assert_allclose(fw.grad(by_qr.sum(), a)[0], fw.grad(by_svd.sum(), a)[0], atol=1e-14)


def test_an_unknown_driver_is_refused():
    with pytest.raises(ValueError, match="driver must be"):
        linalg.lstsq(GOOD, ONES, driver="qr")


@pytest.mark.parametrize(
    ("driver", "shapes"),
    [
        (None, [[0], [], [0]]),
        ("gelsy", [[0], [], [0]]),
        ("gelsd", [[3], [], [2]]),
        ("gelss", [[3], [], [2]]),
        ("gels", [[3], [0], [0]]),
    ],
)
def test_the_driver_decides_which_results_of_lstsq_are_empty(driver, shapes):
    rng = np.random.default_rng(0)
    tall, b = rng.normal(size=(4, 2)), rng.normal(size=(4, 3))
    results = linalg.lstsq(tall, b, driver=driver)[1:]
    assert [x.shape for x in results] == shapes
    assert results[1].dtype == ("int64" if driver == "gels" else "int32")
    assert linalg.lstsq(tall[:2], b[:2], driver=driver)[1].shape == [0]
