"""Derivatives at removable singularities, in tails and behind masks, against exact values."""

import json
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest

import framework as fw

F = fw.nn.functional
INF = float("inf")
NAN = float("nan")
RECORDED = json.loads(Path(__file__).with_name("hard_derivatives.json").read_text())["cases"]

both_modes = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def derivative(function, point, order, compiled, dtype="float64"):
    """The gradient of the sum, taken `order` times."""

    def differentiate(x):
        y = function(x)
        for k in range(order):
            (y,) = fw.grad(y.sum(), x, create_graph=k < order - 1)
        return y

    run = fw.jit.to_static(differentiate, full_graph=True) if compiled else differentiate
    return run(fw.to_tensor(point, dtype, stop_gradient=False)).numpy()


def assert_right(found, expected, dtype="float64"):
    relative, at_zero = (1e-6, 1e-12) if dtype == "float64" else (1e-3, 1e-6)
    expected = np.asarray(expected, "float64").astype(dtype).reshape(found.shape)
    assert (
        abs(found - expected) <= np.where(expected == 0, at_zero, relative * abs(expected))
    ).all(), (
        found,
        expected,
    )


def exact(function, point, order):
    """The same by mpmath: after the first, each gradient of a sum moves along (1, 1, ...)."""

    def moved(k):
        return lambda t, s: function([mp.mpf(x) + t + s * (j == k) for j, x in enumerate(point)])

    with mp.workdps(120):
        values = [mp.diff(moved(k), (0, 0), (order - 1, 1)) for k in range(len(point))]
    return [float(value) if abs(value) > 1e-100 else 0.0 for value in values]


@both_modes
@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["id"])
def test_recorded_case(case, compiled):
    def function(x):
        return eval(case["expr"], {"fw": fw, "F": F, "x": x})

    found = derivative(function, case["x"], case["order"], compiled, case["dtype"])
    assert_right(found, case["expected"], case["dtype"])


ELEMENTWISE = {
    "atan": (fw.atan, mp.atan, [0, 1e-9, 1, -1, 1e7, -1e12, 1e25]),
    "asinh": (fw.asinh, mp.asinh, [0, 1e-9, 1, -1e7, 1e12, 1e25]),
    "acosh": (fw.acosh, mp.acosh, [1.001, 1e7, 1e25]),
    "asin": (fw.asin, mp.asin, [0, 1e-9, 0.5, -0.9999]),
    "atanh": (fw.atanh, mp.atanh, [0, 1e-9, -0.5, 0.9999]),
    "atan2": (lambda x: fw.atan2(x, 2), lambda x: mp.atan2(x, 2), [0, 3, 1e7, -1e25]),
    "sinh": (fw.sinh, mp.sinh, [0, 1e-9, -80]),
    "tanh": (fw.tanh, mp.tanh, [0, 1e-9, 15, -30, 500]),
    "sigmoid": (fw.sigmoid, mp.sigmoid, [0, 1e-9, 40, -70, 900]),
    "erf": (fw.erf, mp.erf, [0, 6, -9, 1e25]),
    "erfc": (fw.erfc, mp.erfc, [0, -6, 9]),
    "expm1": (fw.expm1, mp.expm1, [0, -70]),
    "log1p": (fw.log1p, mp.log1p, [0, 1e-9, 1e7]),
    "lgamma": (fw.lgamma, lambda x: mp.loggamma(x).real, [1e-3, -2.3, 1e4]),
    "sinc": (fw.sinc, mp.sincpi, [0, 1e-9, 1e-3, 0.1, 0.63, 0.64, -7.3, 700, -1001]),
    "logaddexp": (
        lambda x: fw.logaddexp(x, 0),
        lambda x: mp.log1p(mp.exp(x)),
        [0, 40, -70, 900, -900],
    ),
    "logaddexp_masked": (lambda x: fw.logaddexp(x * x, -INF), lambda x: x * x, [0, 3]),
    "xlogy": (lambda x: fw.xlogy(x, 2 + x), lambda x: x * mp.log(2 + x), [0, 1]),
    "xlogy_of_zero": (lambda x: fw.xlogy(0, x), lambda x: 0 * x, [0, 1]),
    "hypot": (lambda x: fw.hypot(x, 3), lambda x: mp.hypot(x, 3), [0, 3, -4, 1e-9, 1e6, -1e12]),
    "tensor_exponent": (
        lambda x: x ** fw.full_like(x, 2) + x ** fw.full_like(x, 3),
        lambda x: x**2 + x**3,
        [0, -2],
    ),
    "zero_base": (lambda x: fw.zeros_like(x) ** x, lambda x: 0 * x, [0.5, 2]),
}


@both_modes
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_in_tails_and_at_removable_singularities(name, dtype, compiled):
    function, reference, points = ELEMENTWISE[name]
    points = np.array(points, dtype).tolist()
    for order in (1, 2, 4) if compiled else (1, 2, 3, 4):
        with mp.workdps(
            40 if name == "lgamma" else 150
        ):  # Its Bernoulli numbers are slow at high precision.
            expected = [float(mp.chop(mp.diff(reference, x, order), 1e-140)) for x in points]
        assert_right(derivative(function, points, order, compiled, dtype), expected, dtype)


def running(fold, x):
    return [fold(x[: k + 1]) for k in range(len(x))]


def log_sum_exp(x):
    return mp.log(mp.fsum(map(mp.exp, x)))


def determinant(x):
    a, b, c, d, e, f, g, h, i = x
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def squares(x):
    return [item * item for item in x]


def constant(values):
    return fw.to_tensor(values, "float64")


def warped_det(x):
    return (x * constant(WEIGHTS)).reshape([3, 3]).det()


def exact_warped_det(x):
    return determinant([item * weight for item, weight in zip(x, WEIGHTS, strict=True)])


WEIGHTS = [1, 2, -1, 4, 1, 2, -2, 0.5, 1]

COUPLED = {
    "prod_three_zeros": (fw.prod, mp.fprod, [0, 2, 0, -3, 0]),
    "prod_over_rows": (
        lambda x: x.reshape([2, 2]).prod(0),
        lambda x: x[0] * x[2] + x[1] * x[3],
        [0, 0, 0, 3],
    ),
    "cumprod_zeros": (
        lambda x: x.cumprod(0),
        lambda x: mp.fsum(running(mp.fprod, x)),
        [2, 0, 0, -3, 0],
    ),
    "det_rank_2": (warped_det, exact_warped_det, np.arange(1, 10) / WEIGHTS),
    "det_rank_1": (warped_det, exact_warped_det, np.outer([1, 2, -3], [2, 1, 5]).ravel() / WEIGHTS),
    "det_rank_0": (warped_det, exact_warped_det, [0] * 9),
    "logsumexp_dominated": (
        lambda x: (x * x).logsumexp(),
        lambda x: log_sum_exp(squares(x)),
        [7, 1, 0.5],
    ),
    "logsumexp_tie": (
        lambda x: (x * x).logsumexp(),
        lambda x: log_sum_exp(squares(x)),
        [1, -1, 0.5],
    ),
    "logsumexp_dead_row": (
        lambda x: ((x * x).reshape([2, 2]) + constant([[-INF], [0]])).logsumexp(1).logsumexp(),
        lambda x: log_sum_exp(squares(x[2:])),
        [1, 2, 0.5, -1],
    ),
    "logcumsumexp_masked": (
        lambda x: (x * x + constant([-INF, -INF, 0, -INF, 0])).logcumsumexp(0)[2:],
        lambda x: 2 * x[2] ** 2 + log_sum_exp(squares([x[2], x[4]])),
        [1, 2, 0.5, 3, -1],
    ),
    "logcumsumexp_far_apart": (
        lambda x: (x * x).logcumsumexp(0),
        lambda x: mp.fsum(running(log_sum_exp, squares(x))),
        [1, 0.5, 40],
    ),
    "softmax_masked": (
        lambda x: F.softmax(x * x + constant([0, -INF, 0]))[0],
        lambda x: mp.sigmoid(x[0] ** 2 - x[2] ** 2),
        [1, 2, 0.5],
    ),
    "pinv_repeated_singular_values": (
        lambda x: fw.linalg.pinv(x.diag()),
        lambda x: 1 / x[0] + 1 / x[1],
        [2, 2],
    ),
    "pinv_rank_1": (
        lambda x: fw.linalg.pinv(x.outer(x), 1e-9),
        lambda x: mp.fsum(x) ** 2 / mp.fsum(squares(x)) ** 2,
        [1, 3],
    ),
    "svd_completed": (
        lambda x: fw.linalg.svd(x[:, None], True)[0][0, 1] ** 2,
        lambda x: x[1] ** 2 / mp.fsum(squares(x)),
        [0, 2],
    ),
    "norm_with_a_zero": (fw.norm, mp.norm, [0, 3, -4]),
    "std": (
        fw.std,
        lambda x: mp.norm([item - mp.fsum(x) / 3 for item in x]) / mp.sqrt(2),
        [0, 3, -4],
    ),
    "duplicate_assignment": (
        lambda x: (
            fw.zeros([2], "float64").put_along_axis(fw.to_tensor([1, 0, 1]), x.sin(), 0).prod()
        ),
        lambda x: mp.sin(x[1]) * mp.sin(x[2]),
        [1, 2, 3],
    ),
    "empty": (
        lambda x: x[:0].prod() * x[0].exp() + x[:0].logcumsumexp(0).sum(),
        lambda x: mp.exp(x[0]),
        [1, 2],
    ),
    "zero_dimensional": (
        lambda x: x[0].cumprod(0).prod().logsumexp().sort() ** 3,
        lambda x: x[0] ** 3,
        [2],
    ),
}


def live(y):
    """`y` without its NaN and infinities."""
    return fw.where(y.isfinite(), y, 0)


def roots(x):
    return x.sqrt().reshape([2, 2])


def two_matrices(x):
    """diag(sqrt(x[:2])), and a second matrix that is NaN."""
    return roots(x).diag_embed()


def first_matrix(y):
    return fw.where(constant([1, 0]).reshape([2, *[1] * (y.ndim - 1)]) > 0, y, 0)


HALF_DEAD = [4, 9, -1, -4]
MASKED = {
    "elementwise": (lambda x: live(x.log().sin()), lambda x: mp.sin(mp.log(x[0])), [2, 0, -1]),
    "nested": (
        lambda x: fw.where(x > 0, x.log(), fw.where(x < 0, 1 / x, x**3)),
        lambda x: mp.log(x[0]) + x[1] ** 3 + 1 / x[2],
        [2, 0, -1],
    ),
    "matmul": (
        lambda x: live(roots(x) @ x[:2]),
        lambda x: x[0] ** 1.5 + x[1] ** 1.5,
        HALF_DEAD,
    ),
    "einsum": (
        lambda x: live(fw.einsum("ij,kj->ik", roots(x), roots(x))),
        lambda x: x[0] + x[1],
        HALF_DEAD,
    ),
    "sum": (
        lambda x: live(roots(x).sum(1).exp()),
        lambda x: mp.exp(x[0] ** 0.5 + x[1] ** 0.5),
        HALF_DEAD,
    ),
    "max": (lambda x: live(roots(x).max(1)), lambda x: x[1] ** 0.5, HALF_DEAD),
    "prod": (lambda x: live(roots(x).prod(1)), lambda x: (x[0] * x[1]) ** 0.5, HALF_DEAD),
    "norm": (lambda x: live(roots(x).norm(axis=1)), lambda x: (x[0] + x[1]) ** 0.5, HALF_DEAD),
    "softmax": (
        lambda x: live(F.softmax(roots(x)))[:, 0],
        lambda x: mp.sigmoid(x[0] ** 0.5 - x[1] ** 0.5),
        HALF_DEAD,
    ),
    "logsumexp": (
        lambda x: live(roots(x).logsumexp(1)),
        lambda x: log_sum_exp(map(mp.sqrt, x[:2])),
        HALF_DEAD,
    ),
    "cumprod": (
        lambda x: live(x.sqrt().cumprod(0)),
        lambda x: x[0] ** 0.5 + (x[0] * x[1]) ** 0.5,
        HALF_DEAD,
    ),
    "gather": (
        lambda x: live(x.sqrt()[[2, 0, 0, 3, 1]].flip(0)),
        lambda x: 2 * x[0] ** 0.5 + x[1] ** 0.5,
        HALF_DEAD,
    ),
    "boolean_index": (lambda x: x.sqrt()[x > 0], lambda x: x[0] ** 0.5 + x[1] ** 0.5, HALF_DEAD),
    "overwritten": (
        lambda x: x.sqrt().index_fill([2, 3], 0, 0),
        lambda x: x[0] ** 0.5 + x[1] ** 0.5,
        HALF_DEAD,
    ),
    "triangle": (lambda x: roots(x).triu(1), lambda x: x[1] ** 0.5, HALF_DEAD),
    "det": (lambda x: live(two_matrices(x).det()), lambda x: (x[0] * x[1]) ** 0.5, HALF_DEAD),
    "slogdet": (
        lambda x: live(fw.linalg.slogdet(two_matrices(x))[1]),
        lambda x: mp.log(x[0] * x[1]) / 2,
        [4, 9, 0, 0],
    ),
    "solve": (
        lambda x: first_matrix(fw.linalg.solve(two_matrices(x), x[:2])),
        lambda x: x[0] ** 0.5 + x[1] ** 0.5,
        HALF_DEAD,
    ),
    "cholesky": (
        lambda x: first_matrix(two_matrices(x).cholesky()),
        lambda x: x[0] ** 0.25 + x[1] ** 0.25,
        HALF_DEAD,
    ),
    "eigh": (
        lambda x: live(fw.linalg.eigvalsh(two_matrices(x))),
        lambda x: x[0] ** 0.5 + x[1] ** 0.5,
        HALF_DEAD,
    ),
    "svd": (
        lambda x: live(fw.linalg.svdvals(two_matrices(x))),
        lambda x: x[0] ** 0.5 + x[1] ** 0.5,
        HALF_DEAD,
    ),
}


@both_modes
@pytest.mark.parametrize("name", [*COUPLED, *(f"where_{name}" for name in MASKED)])
def test_coupled_elements(name, compiled):
    function, reference, point = COUPLED.get(name) or MASKED[name.removeprefix("where_")]
    for order in (1, 3) if compiled else (1, 2, 3):
        assert_right(derivative(function, point, order, compiled), exact(reference, point, order))


def test_det_keeps_its_digits_when_singular_values_are_graded():
    diagonal = [1, 1e-6, 1e-7, 1e-8, 0]
    for order in (1, 2, 3, 4):
        found = derivative(lambda x: x.diag().det(), diagonal, order, compiled=False)
        expected = np.array(exact(mp.fprod, diagonal, order))
        np.testing.assert_allclose(found, expected, atol=1e-10 * abs(expected).max())


def test_a_simple_eigenvector_beside_a_null_space():
    point = [0.3, -1.1, 0.7]
    found = derivative(
        lambda x: fw.linalg.eigh(x.outer(x))[1][0, -1] ** 2, point, 1, compiled=False
    )
    assert_right(found, exact(lambda x: x[0] ** 2 / mp.fsum(squares(x)), point, 1))


@both_modes
def test_an_infinite_slope_is_not_rounded_to_a_number(compiled):
    assert derivative(lambda x: x**x, [0.0], 1, compiled) == -INF
    assert derivative(lambda x: fw.xlogy(x, x), [0.0], 1, compiled) == -INF


@both_modes
@pytest.mark.parametrize(
    ("exponent", "order", "expected"),
    [(1, 1, -INF), (1.5, 1, 0), (2, 1, 0), (2, 2, -INF), (3, 2, 0)],
)
def test_mixed_derivatives_of_a_power_of_zero(exponent, order, expected, compiled):
    def along_exponent(x):
        y = fw.to_tensor([exponent], "float64", stop_gradient=False)
        return fw.grad(x**y, y, create_graph=True)[0]

    assert derivative(along_exponent, [0.0], order, compiled).item() == expected


@both_modes
def test_the_operand_that_an_extreme_passes_over_gets_zero_from_an_infinite_slope(compiled):
    assert derivative(lambda x: x.maximum(0).sqrt(), [-1.0, 4.0], 1, compiled).tolist() == [0, 0.25]
    assert derivative(lambda x: (-x.minimum(0)).sqrt(), [1.0, -4.0], 1, compiled).tolist() == [
        0,
        -0.25,
    ]
    assert np.isnan(derivative(lambda x: x.maximum(0).sqrt(), [NAN], 1, compiled)).all()


@both_modes
@pytest.mark.parametrize(
    "root", [lambda x: x.clip(min=0).sqrt(), lambda x: (4 * F.relu(x)) ** 0.5 / 2]
)
def test_an_infinite_slope_after_a_flat_piece(root, compiled):
    assert_right(derivative(root, [-1.0, 4.0], 3, compiled), [0, 3 / 256])


@both_modes
@pytest.mark.parametrize("bounds", [(None, 5), (0.5, 5)])
def test_what_is_clipped_gets_zero_even_if_it_overflowed(bounds, compiled):
    assert_right(derivative(lambda x: x.exp().clip(*bounds), [800.0, 0.0], 3, compiled), [0, 1])


@both_modes
def test_an_infinite_element_takes_all_of_logsumexp(compiled):
    assert_right(derivative(fw.logsumexp, [INF, 0.0, 800.0], 1, compiled), [1, 0, 0])


def test_a_long_running_product_with_a_zero():
    x = np.random.default_rng(0).uniform(0.9, 1.1, (2, 300))
    x[0, 100] = 0
    expected = [[np.delete(row, k).prod() for k in range(300)] for row in x]
    assert_right(derivative(lambda x: x.prod(1), x, 1, compiled=False), expected)


@both_modes
@pytest.mark.parametrize(
    ("function", "point", "order"),
    [
        pytest.param(
            lambda x: fw.where(x < 0, x.sqrt(), 0), [-1.0], 1, id="a NaN in the branch taken"
        ),
        pytest.param(lambda x: x.sqrt().cos(), [0.0], 1, id="0 * inf"),
        pytest.param(lambda x: x.norm() ** 2, [0.0, 0.0], 2, id="through a norm's tip"),
        pytest.param(lambda x: x.std() ** 2, [1.0, 1.0], 2, id="through std at no spread"),
        pytest.param(
            lambda x: fw.linalg.eigh(x.diag())[1], [1.0, 1.0], 1, id="repeated eigenvalue"
        ),
        pytest.param(
            lambda x: fw.linalg.eigh(x.diag())[1],
            [0.3, 0.1 + 0.2],
            1,
            id="repeated but for rounding",
        ),
        pytest.param(
            lambda x: fw.linalg.qr(x.outer(x)[:, :2])[1], [0.1, 0.3, 0.7], 1, id="dependent columns"
        ),
        pytest.param(
            lambda x: fw.linalg.svd(x.outer(x)[:, :2])[0],
            [0.1, 0.3, 0.7],
            1,
            id="null singular vector",
        ),
        pytest.param(lambda x: fw.atan2(x, x), [0.0], 1, id="angle of the origin"),
    ],
)
def test_what_is_missed_is_nan(function, point, order, compiled):
    assert np.isnan(derivative(function, point, order, compiled)).all()


@both_modes
@pytest.mark.parametrize(
    ("function", "point", "slopes"),
    [
        (fw.abs, [0], [0]),
        (F.relu, [0], [0]),
        (F.leaky_relu, [0], [1]),
        (lambda x: (x - INF).logsumexp() + fw.logaddexp(x - INF, -INF), [1, 2], [0, 0]),
        (fw.norm, [0, 0], [0, 0]),
        (fw.std, [1, 1], [0, 0]),
        (lambda x: fw.hypot(x, x), [0], [0]),
        (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: x.maximum(1) + 4 * x.minimum(1), [1], [2.5]),
        (fw.max, [2, 1, 2], [0.5, 0, 0.5]),
        (lambda x: x.topk(1)[0], [2, 1, 2], [1, 0, 0]),
        (lambda x: x.floor() + x.round() + x.sign(), [0, 0.5], [0, 0]),
    ],
)
def test_conventions_at_kinks_and_ties(function, point, slopes, compiled):
    assert_right(derivative(function, point, 1, compiled), slopes)
