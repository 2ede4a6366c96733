"""No step overflows or underflows where the result is representable.

A function that is homogeneous of degree d has f(s x) = s**d f(x), and its k-th derivatives scale as
s**(d - k). Scales are powers of two, so the operands are exact. The values at scale 1, in float64,
are those that the other tests check against NumPy and finite differences.
"""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import linalg, nn
from framework.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")
modes = pytest.mark.parametrize(
    "mode", [lambda f: f, fw.jit.to_static(full_graph=True)], ids=["eager", "compiled"]
)
INF = math.inf

TALL = np.array([[40, -22, 13], [-18, 51, 9], [27, 14, -45], [11, -35, -30]]) / 64
SQUARE = TALL[:3]
DEFINITE = TALL.T @ TALL / 2


def batch_norm(x):
    running = fw.zeros([3], x.dtype), fw.ones([3], x.dtype)
    return F.batch_norm(x, *running, training=True, epsilon=0)


# Each function, with its degree and an operand.
HOMOGENEOUS = {
    "layer_norm": (lambda x: F.layer_norm(x, 3, epsilon=0), 0, TALL),
    "rms_norm": (lambda x: F.rms_norm(x, 3, eps=0), 0, TALL),
    "group_norm": (lambda x: F.group_norm(x[None], 2, 0), 0, TALL),
    "batch_norm": (batch_norm, 0, TALL),
    "normalize": (lambda x: F.normalize(x, epsilon=0), 0, TALL),
    "normalize_3": (lambda x: F.normalize(x, 3, epsilon=0), 0, TALL),
    "cosine": (lambda x: F.cosine_similarity(x[:2], x[2:], eps=0), 0, TALL),
    "corrcoef": (linalg.corrcoef, 0, TALL),
    "cov": (linalg.cov, 2, TALL),
    "var": (lambda x: x.var(1), 2, TALL),
    "std": (lambda x: x.std(1), 1, TALL),
    "norm": (lambda x: x.norm(axis=1), 1, TALL),
    "norm_3": (lambda x: x.norm(3, axis=1), 1, TALL),
    "norm_half": (lambda x: x.norm(0.5, axis=1), 1, TALL),
    "norm_negative": (lambda x: x.norm(-2, axis=1), 1, TALL),
    "cdist": (lambda x: fw.cdist(x[:2], x[2:]), 1, TALL / 2),
    "hypot": (lambda x: fw.hypot(x[:2], x[2:]), 1, TALL),
    "atan2": (lambda x: fw.atan2(x[:2], x[2:]), 0, TALL),
    "divide": (lambda x: x[:2] / x[2:], 0, TALL),
    "cholesky": (linalg.cholesky, 0.5, DEFINITE),
    "qr_q": (lambda x: linalg.qr(x)[0], 0, TALL),
    "qr_r": (lambda x: linalg.qr(x)[1], 1, TALL),
    "svd_u": (lambda x: linalg.svd(x)[0], 0, TALL),
    "svd_s": (linalg.svdvals, 1, TALL),
    "svd_vh": (lambda x: linalg.svd(x)[2], 0, TALL),
    "eigh_values": (linalg.eigvalsh, 1, DEFINITE),
    "eigh_vectors": (lambda x: linalg.eigh(x)[1], 0, DEFINITE),
    "det_2": (linalg.det, 2, TALL[:2, :2]),
    "det_3": (linalg.det, 3, SQUARE),
    "pinv": (linalg.pinv, -1, TALL),
    "solve": (lambda x: linalg.solve(x[:3], x[3]), 0, TALL),
    "lstsq": (lambda x: linalg.lstsq(x[:, :2], x[:, 2:])[0], 0, TALL),
    "cond": (lambda x: linalg.cond(x, "fro"), 0, SQUARE),
}
# The powers of two to scale by, and the error allowed beside the largest element.
SCALES = {
    "float16": ([-8, 12], 3e-2),
    "float32": ([-118, -64, 64, 118, 127], 1e-4),
    "float64": ([-996, -532, 532, 996, 1023], 1e-11),
}


def pattern(like, wave):
    return fw.to_tensor(wave(1 + np.arange(math.prod(like.shape))).reshape(like.shape), like.dtype)


def in_reverse(function, x):
    y = function(x)
    (first,) = fw.grad(y, x, pattern(y, np.sin), create_graph=True)
    return y, first, fw.grad(first, x, pattern(x, np.cos))[0]


def forwards(function, x):
    def first(x):
        return fw.func.jvp(function, (x,), (pattern(x, np.cos),))[1]

    return function(x), *fw.func.jvp(first, (x,), (pattern(x, np.cos),))


def check_scale_law(name, differentiate, mode, dtypes):
    function, degree, operand = HOMOGENEOUS[name]
    at_one = differentiate(function, fw.to_tensor(operand, stop_gradient=False))
    run = mode(lambda x: differentiate(function, x))
    checked = 0
    for dtype in dtypes:
        exponents, tolerance = SCALES[dtype]
        info = np.finfo(dtype)
        for exponent in exponents:
            results = run(fw.to_tensor(np.ldexp(operand, exponent), dtype, stop_gradient=False))
            for order, (found, expected) in enumerate(zip(results, at_one, strict=True)):
                shift = exponent * (degree - order)
                size = float(expected.abs().max())
                # A derivative is a sum, whose terms may be somewhat larger than it is.
                if size and info.minexp + 4 < math.log2(size) + shift < info.maxexp - order:
                    unscaled = np.ldexp(found.numpy().astype("float64"), -int(shift))
                    unscaled *= 2 ** (int(shift) - shift)
                    where = f"order {order} in {dtype} at 2**{exponent}"
                    assert_allclose(unscaled, expected, 0, tolerance * size, err_msg=where)
                    checked += 1
    assert checked >= 2 * len(dtypes)


@pytest.mark.parametrize("differentiate", [in_reverse, forwards])
@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_scale_law(name, differentiate):
    check_scale_law(name, differentiate, lambda f: f, SCALES)


@pytest.mark.parametrize(
    "name", ["layer_norm", "batch_norm", "cosine", "var", "std", "norm", "hypot", "svd_u"]
)
def test_scale_law_compiled(name):
    check_scale_law(name, in_reverse, fw.jit.to_static(full_graph=True), ["float32"])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("name", ["divide", "hypot", "norm", "std", "qr_r", "svd_u", "pinv"])
def test_a_change_of_units_changes_no_derivative(name, scale):
    function, degree, operand = HOMOGENEOUS[name]
    x = fw.to_tensor(operand, "float32", stop_gradient=False)
    found = in_reverse(lambda x: function(x * scale) * scale**-degree, x)
    for result, expected in zip(found, in_reverse(function, x), strict=True):
        assert_allclose(result, expected, 0, 1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("function", [fw.norm, fw.std, lambda x: fw.hypot(x[0], x[1])])
def test_a_cotangent_as_extreme_as_the_operand(function, size):
    x = fw.to_tensor([3 * size, -4 * size], stop_gradient=False)
    direction = [0.5**0.5, -(0.5**0.5)] if function is fw.std else [0.6, -0.8]
    (gradient,) = fw.grad(function(x), x, fw.to_tensor(size))
    assert_allclose(gradient, size * np.array(direction), rtol=1e-6)


@modes
def test_layer_norm_of_huge_values(mode):
    found = mode(lambda x: F.layer_norm(x, [2]))(fw.to_tensor([[3e21, -3e21]]))
    assert_allclose(found.numpy(), [[1, -1]], rtol=1e-5)


@modes
def test_each_row_has_its_own_scale_and_keeps_epsilon(mode):
    rows = np.array([[1], [1e-3], [1e-30], [1e21], [1e38]]) * [3, -3, -2.5]
    rows = np.r_[rows, [[3.3e30] * 3, [1000.1] * 3, [1e7, 1e7 + 1, 1e7 + 3]]].astype("float32")
    wide = rows.astype("float64")
    root = np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    standard = (wide - wide.mean(1, keepdims=True)) / root
    first = np.array([1, 0, 0])

    def with_gradient(x):
        y = F.layer_norm(x, 3)
        return y, fw.grad(y[:, 0].sum(), x)[0]

    y, gradient = mode(with_gradient)(fw.to_tensor(rows, stop_gradient=False))
    assert_allclose(y, standard, rtol=1e-5)
    assert_allclose(gradient * root, first - (1 + standard * standard[:, :1]) / 3, atol=1e-5)


@modes
def test_statistics_whose_sums_overflow(mode):
    def statistics(same, outlier, opposed):
        variances = outlier.var(), linalg.cov(outlier)
        return same.var(), same.std(), *variances, opposed.std()

    operands = [np.full(7, 3.3e38), np.r_[1e20, np.zeros(99)], np.r_[3e38, np.full(9, -3e38)]]
    found = mode(statistics)(*(fw.to_tensor(x, "float32") for x in operands))
    expected = [0, 0, 1e38, 1e38, operands[2].std(ddof=1)]
    assert_allclose(list(map(float, found)), expected, rtol=1e-5)


def test_batch_norm_keeps_running_statistics_whose_sums_overflow():
    layer = nn.BatchNorm1D(1, momentum=0.0)
    layer(fw.to_tensor([[3e19], [1e19]] * 8))
    assert_allclose([float(layer._mean), float(layer._variance)], [2e19, 1e38], rtol=1e-6)


@modes
def test_the_angle_between_a_vector_and_itself(mode):
    v = fw.to_tensor(np.random.default_rng(0).normal(size=(200, 7)), "float32")
    angle = mode(lambda a, b: fw.acos(F.cosine_similarity(a, b)))
    assert_allclose(angle(v, v.clone()).numpy(), 0, atol=2e-3)
    assert_allclose(angle(v, -3 * v).numpy(), math.pi, atol=2e-3)


@modes
def test_correlations_stay_within_one(mode):
    lines = np.outer(np.linspace(-3, 3, 30), np.random.default_rng(0).normal(size=7))
    found = mode(linalg.corrcoef)(fw.to_tensor(lines, "float32")).abs().numpy()
    assert found.max() == 1
    assert found.min() > 1 - 1e-6


@modes
def test_a_clamped_cosine_keeps_its_curvature(mode):
    """At b = a, the Hessian along b is minus the projection across a, over a's squared length."""
    a = np.random.default_rng(0).normal(size=(200, 7))
    squares = (a * a).sum(1, keepdims=True)

    def first_row(a, b):
        (gradient,) = fw.grad(F.cosine_similarity(a, b).sum(), b, create_graph=True)
        return fw.grad(gradient[:, 0].sum(), b)[0]

    found = mode(first_row)(fw.to_tensor(a), fw.to_tensor(a, stop_gradient=False))
    assert_allclose(found, (a * a[:, :1] / squares - np.eye(7)[0]) / squares, atol=1e-14)


def test_cosine_of_long_float16_vectors():
    ones = fw.ones([1, 70_000], "float16")
    assert F.cosine_similarity(ones * 300, ones).tolist() == [1]


def test_cross_entropy_of_many_float16_rows():
    loss = F.cross_entropy(fw.zeros([70_000, 4], "float16"), fw.zeros([70_000], "int64"))
    assert loss.dtype == fw.float16
    assert_allclose(float(loss), math.log(4), rtol=1e-3)


def test_normalize_keeps_its_floor():
    x = fw.to_tensor([[3e-30, 4e-30], [0, 0], [3e38, 3e38]])
    for p in (2, 3):
        expected = [[3e-18, 4e-18], [0, 0], [0.5 ** (1 / p)] * 2]
        assert_allclose(F.normalize(x, p), expected, rtol=1e-6)


def test_weight_norm_of_a_huge_weight():
    layer = nn.Linear(2, 2)
    weight = np.array([[3e25, -4e25], [0.3, 0.4]], "float32")
    layer.weight.set_value(weight)
    nn.utils.weight_norm(layer)
    assert_allclose(layer.weight_g, [5e25, 0.5], rtol=1e-6)
    assert_allclose(layer.weight, weight, rtol=1e-6)
    layer.weight[:, 0].sum().backward()
    assert_allclose(layer.weight_v.grad, [[0.64, 0.48], [0.64, -0.48]], rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [("float16", 1e4, 1e-3), ("float32", 8e37, 1e-8), ("float64", 4e307, 1), ("float64", 1e200, 1)],
)
def test_clipping_huge_gradients(dtype, size, limit):
    gradient = np.array([3, -4]) * size
    p = fw.zeros([2], dtype, requires_grad=True)
    for clip in (nn.ClipGradByNorm(limit), nn.ClipGradByGlobalNorm(limit)):
        ((_, clipped),) = clip([(p, fw.to_tensor(gradient, dtype))])
        assert_allclose(clipped, [0.6 * limit, -0.8 * limit], rtol=8 * np.finfo(dtype).eps)
    for order in (2, 30):
        p.grad = fw.to_tensor(gradient, dtype)
        nn.utils.clip_grad_norm_(p, limit, order)
        expected = np.array([3, -4]) / np.linalg.norm([3, 4], order) * limit
        assert_allclose(p.grad, expected, rtol=8 * np.finfo(dtype).eps)


def test_the_norm_of_tiny_gradients():
    p = fw.zeros([2], "float64", requires_grad=True)
    p.grad = fw.to_tensor([3e-200, 4e-200], "float64")
    assert_allclose(float(nn.utils.clip_grad_norm_(p, 1)), 5e-200)


@modes
def test_hypot_and_atan2_at_infinity(mode):
    def slopes(x, y):
        length = fw.hypot(x, y)
        along_x, along_y = fw.grad(length.sum(), [x, y], create_graph=True)
        second = fw.grad(along_x.sum(), [x, y])
        return length, along_x, along_y, *second, *fw.grad(fw.atan2(x, y).sum(), [x, y])

    sides = ([INF, -INF, 3, INF], [2, 0, -INF, -INF])
    length, along_x, along_y, *zeros = mode(slopes)(
        *(fw.to_tensor(side, stop_gradient=False) for side in sides)
    )
    assert_array_equal(length, INF)
    assert_allclose(along_x, [1, -1, 0, 0.5**0.5])
    assert_allclose(along_y, [0, 0, -1, -(0.5**0.5)])
    assert_array_equal(fw.stack(zeros), 0)


@modes
def test_lerp_where_the_difference_is_not_finite(mode):
    x, y, weight, expected = np.array(
        [
            [INF, INF, 0, INF],
            [INF, INF, 0.3, INF],
            [-INF, -INF, 2, -INF],
            [1, INF, 0, 1],
            [INF, 1, 1, 1],
            [INF, 1, 0.25, INF],
            [1, -INF, 0.75, -INF],
            [INF, -INF, 0.5, math.nan],
            [1, math.nan, 0, math.nan],
            [-(2.0**127), 2.0**127, 0.25, -(2.0**126)],
        ],
        "float32",
    ).T

    def with_gradient(x, y, weight):
        between = fw.lerp(x, y, weight)
        return between, fw.grad(between, y, fw.ones_like(y))[0]

    operands = [fw.to_tensor(operand, stop_gradient=False) for operand in (x, y, weight)]
    between, along_y = mode(with_gradient)(*operands)
    assert_array_equal(between, expected)
    assert_allclose(along_y, weight)


def by_reverse_mode(function, x):
    found = [function(x)]
    for _ in range(3):
        found += fw.grad(found[-1], x, create_graph=True)
    return found[1:]


def by_nested_jvp(function, x):
    found = []
    for _ in range(3):
        found.append(fw.func.jvp(function, (x,), (fw.ones_like(x),))[1])
        function = lambda x, f=function: fw.func.jvp(f, (x,), (fw.ones_like(x),))[1]  # noqa: E731
    return found


def by_jet(function, x):
    return fw.func.jet(function, (x,), ([fw.ones_like(x), None, None],))[1]


# Functions of u = exp(x) in other units, each with its n-th derivative along x.
IN_OTHER_UNITS = {
    "quotient": (lambda u, s: (u * u * s) / (u * s), lambda x, n: np.exp(x)),
    "reciprocal": (lambda u, s: fw.reciprocal(u * s) * s, lambda x, n: (-1) ** n * np.exp(-x)),
    "log": (lambda u, s: fw.log(u * s) + u, lambda x, n: (n == 1) + np.exp(x)),
    "rsqrt": (lambda u, s: fw.rsqrt(u * s) * s**0.5, lambda x, n: (-0.5) ** n * np.exp(-x / 2)),
    "power": (lambda u, s: (u * s**0.5) ** -1 * s**0.5, lambda x, n: (-1) ** n * np.exp(-x)),
}


@modes
@pytest.mark.parametrize("differentiate", [by_reverse_mode, by_nested_jvp, by_jet])
@pytest.mark.parametrize("name", IN_OTHER_UNITS)
def test_a_quotient_forms_no_power_of_its_divisor(name, differentiate, mode):
    function, derivative = IN_OTHER_UNITS[name]
    points = np.linspace(0.2, 0.8, 8)[:, None]
    x = fw.to_tensor(points, "float32", stop_gradient=False)
    run = mode(lambda x, scale: differentiate(lambda x: function(x.exp(), scale), x))
    for scale in fw.to_tensor([1e-25, 1e25]):
        for order, found in enumerate(run(x, scale), 1):
            assert_allclose(found, derivative(points, order), rtol=1e-4)
