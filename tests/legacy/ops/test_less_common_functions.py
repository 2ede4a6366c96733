"""Special functions, parts, statistics and bits against NumPy and SciPy, in every mode."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from scipy import spatial, special, stats

import framework as fw
import prim
from tests.legacy.ops.test_forward_values import INTS, MODES, M, N, T, V, W, assigned, check, folded

POSITIVE = abs(M) + 0.5
GAPS = np.array([[4.0, np.nan, 1.0, 2.0], [np.nan] * 4, [3.0, 0.0, 9.0, 5.0]])
REPEATS = np.array([[2, 1], [2, 1], [1, 3], [2, 0], [2, 1]])
INDEX = np.array([[1, 0], [1, 2], [3, 0]])
CORNER = INDEX, np.arange(2)

# Each has a derivative along its first operand.
SMOOTH = {
    "scaled_bessel": (
        lambda x: [x.i0e(), x.i1e(), (x * 99).i0e(), (x * 99).i1e()],
        lambda x: [special.i0e(x), special.i1e(x), special.i0e(x * 99), special.i1e(x * 99)],
        M,
    ),
    "gammainc": (
        lambda a, x: [a.gammainc(x), a.gammaincc(x), a.gammainc(2.0), fw.gammaincc(2.0, a)],
        lambda a, x: [
            special.gammainc(a, x),
            special.gammaincc(a, x),
            special.gammainc(a, 2),
            special.gammaincc(2, a),
        ],
        POSITIVE,
        abs(W) + 0.5,
    ),
    "multigammaln": (
        lambda x: x.multigammaln(3),
        lambda x: special.multigammaln(x, 3),
        POSITIVE + 1,
    ),
    "ldexp": (lambda x: x.ldexp(x), lambda x: x * 2**x, M * 3),
    "vander": (
        lambda x: [x.vander(3), x.vander(increasing=True)],
        lambda x: [np.vander(x, 3), np.vander(x, increasing=True)],
        np.array([0.0, 1.5, -2.0]),
    ),
    "baddbmm": (lambda x: fw.baddbmm(1.0, x, x.mT, 2, 3), lambda x: 2 + 3 * x @ x.mT, T),
    "tensordot": (
        lambda x: [x.tensordot(x, [[0, 1, 2], [0]]), x.tensordot(x[:, :1], [0, 1])],
        lambda x: [(x * x).sum(), np.einsum("ijk,il->kl", x, x[:, 0])],
        T,
    ),
    "renorm": (
        lambda x: [x.renorm(2, 0, 1.0), x[0].renorm(1, -1, 0.2)],
        lambda x: [x / np.linalg.norm(x, axis=1)[:, None].clip(1), x[0].clip(-0.2, 0.2)],
        M,
    ),
    "reduce_as": (lambda x: x.reduce_as(x[0, :, :1]), lambda x: x.sum((0, 2))[:, None], T),
    "stacks": (
        lambda x: [fw.dstack([x, x]), fw.atleast_3d(x[0]), *x.hsplit([1]), *x.vsplit(3)],
        lambda x: [
            np.dstack([x, x]),
            np.atleast_3d(x[0]),
            *np.hsplit(x, [1]),
            *np.array_split(x, 3),
        ],
        M,
    ),
    "blocks": (
        lambda x: [x.narrow(0, -3, 2), fw.crop(x, [-1, 2], [1, 1]), x.ravel(), x.msort()],
        lambda x: [x[1:3], x[1:, 1:], x.ravel(), np.sort(x, 0)],
        M,
    ),
    "unfold": (
        lambda x: [x.unfold(0, 2, 2), x.unfold(-1, 2, 1)],
        lambda x: [sliding_window_view(x, 2, 0)[::2], sliding_window_view(x, 2, 1)],
        M,
    ),
    "as_strided": (
        lambda x: x.as_strided([3, 2], [1, 4], 16),
        lambda x: as_strided(x.ravel()[2:], (3, 2), (8, 32)),
        M,
    ),
    "replaced_parts": (
        lambda x: [
            x.slice_scatter(x[:, :1] ** 2, [1], [0], [3], [2]),
            x.select_scatter(x[0] ** 2, 0, -1),
            x.diagonal_scatter(x[0, :2] ** 2, 1),
            x.fill_diagonal_tensor(x[0, :2], -1, 1, 0),
        ],
        lambda x: [
            assigned(x, np.s_[:, ::2], x[:, :1] ** 2),
            assigned(x, -1, x[0] ** 2),
            assigned(x, ([0, 1], [1, 2]), x[0, :2] ** 2),
            assigned(x, ([0, 1], [1, 2]), x[0, :2]),
        ],
        M,
    ),
    "scatter_reduce": (
        lambda x, y: [
            x.scatter_add(0, INDEX, y),
            x.scatter_reduce(0, INDEX, y, "prod"),
            x.scatter_reduce(0, INDEX, y, "amax"),
            x.scatter_reduce(0, INDEX, y, "amin", include_self=False),
        ],
        lambda x, y: [
            folded(np.add, x, CORNER, y[:3, :2]),
            folded(np.multiply, x, CORNER, y[:3, :2]),
            folded(np.maximum, x, CORNER, y[:3, :2]),
            folded(np.minimum, assigned(x, CORNER, np.inf), CORNER, y[:3, :2]),
        ],
        M,
        N,
    ),
    "index_add": (
        lambda x: x.index_add(np.array([1, 1]), 1, x[:, :2], -2),
        lambda x: assigned(x, np.s_[:, 1], x[:, 1] - 2 * x[:, :2].sum(1)),
        M,
    ),
    "multiplex": (
        lambda x: fw.multiplex([x, -x], np.array([[1], [0], [0], [1]])),
        lambda x: x * [[-1], [1], [1], [-1]],
        M,
    ),
    "cartesian_prod": (
        lambda x, y: fw.cartesian_prod([x, y]),
        lambda x, y: np.array(list(itertools.product(x, y))),
        V,
        W,
    ),
    "scale": (lambda x: x.scale(2, 1, True, "tanh"), lambda x: np.tanh(2 * x + 1), M),
    "medians": (
        lambda x: [*x.median(0, mode="min"), x.nanmedian(1, True), x.nanquantile([0.2, 1], 0)],
        lambda x: [
            np.sort(x, 0)[1],
            np.argsort(x, 0)[1],
            np.median(x, 1, keepdims=True),
            np.quantile(x, [0.2, 1], 0),
        ],
        M,
    ),
}
OTHERS = {
    "nan_statistics": (
        lambda x: [x.nanmedian(1), x.nanquantile([0.3, 0.9], 1, True), x.nanmedian()],
        lambda x: [np.nanmedian(x, 1), np.nanquantile(x, [0.3, 0.9], 1, keepdims=True), 3.0],
        GAPS,
    ),
    "lower_medians": (
        lambda x: [*x.nanmedian(1, mode="min"), *x.median(1, mode="min")],
        lambda _: [[2, np.nan, 3], [3, -1, 0], [np.nan, np.nan, 3], [1, 0, 0]],
        GAPS,
    ),
    "unique_slices": (
        lambda x: [*x.unique(True, True, True, 0), x.T.unique(axis=1)],
        lambda x: [*np.unique(x, True, True, True, 0), np.unique(x.T, axis=1)],
        REPEATS,
    ),
    "unique_consecutive": (
        lambda x: [*x.unique_consecutive(True, True, 0), x[:, 0].unique_consecutive()],
        lambda x: [x[1:], [0, 0, 1, 2, 3], [2, 1, 1, 1], [2, 1, 2]],
        REPEATS,
    ),
    "searchsorted": (
        lambda x: fw.searchsorted(x, x, side="right", sorter=x.argsort()),
        lambda x: np.searchsorted(x, x, "right", x.argsort()),
        V,
    ),
    "rounded_division": (
        lambda x: [x.divide(k, rounding_mode=mode) for k in (2, -3) for mode in ("floor", "trunc")],
        lambda x: [how(x / k).astype(int) for k in (2, -3) for how in (np.floor, np.trunc)],
        INTS,
    ),
    "infinities": (
        lambda x: [x.isposinf(), x.isneginf(), x.signbit(), x.argwhere()],
        lambda x: [np.isposinf(x), np.isneginf(x), np.signbit(x), np.argwhere(x)],
        np.array([0.0, -0.0, np.inf, -np.inf, -2.0]),
    ),
}
# These need the number of rows when they are called.
SIZED = {
    "pdist": (lambda x: fw.pdist(x, 3), lambda x: spatial.distance.pdist(x, "minkowski", p=3), M),
    "combinations": (
        lambda x: [x.combinations(3), x.combinations(2, True)],
        lambda x: [
            np.array(list(itertools.combinations(x, 3))),
            np.array(list(itertools.combinations_with_replacement(x, 2))),
        ],
        V,
    ),
}


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("mode", ["eager", "none_dims"])
@pytest.mark.parametrize("name", [*SMOOTH, *OTHERS, *SIZED])
def test_values(name, mode):
    function, reference, *arrays = (SMOOTH | OTHERS | SIZED)[name]
    check("program" if name in SIZED and mode != "eager" else mode, function, reference, arrays)


@pytest.mark.parametrize("name", [*SMOOTH, *SIZED])
def test_derivatives(name):
    function, _, *arrays = (SMOOTH | SIZED)[name]

    def floating_results(*tensors):
        results = fw.tree.leaves(function(*tensors))
        return fw.concat([y.flatten() for y in results if y.is_floating_point()])

    fw.testing.check_vjp(floating_results, arrays, order=2)


@pytest.mark.parametrize("mode", ["eager", "program"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_shifts_and_divisors_are_exact(dtype, mode):
    limits = np.iinfo(dtype)
    fibonacci = [1, 2]
    while sum(fibonacci[-2:]) <= limits.max:
        fibonacci.append(sum(fibonacci[-2:]))
    x = np.array([0, 1, 12, 90, limits.max, *fibonacci[-2:], -12, limits.min + 1]).astype(dtype)
    places = np.array([0, 1, 5, limits.bits - 1, limits.bits, 100, -1]).astype(dtype)

    def results(x, places):
        column = x[:, None]
        logical = column.bitwise_right_shift(places, False)
        return [column << places, column >> places, logical, column.gcd(x), x[:3].lcm(8)]

    column = x[:, None]
    unsigned = f"u{x.itemsize}"
    logical = (column.view(unsigned) >> places.view(unsigned)).view(dtype)
    expected = [column << places, column >> places, logical, np.gcd(column, x), np.lcm(x[:3], 8)]
    for found, wanted in zip(MODES[mode](results, [x, places]), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("mode", ["eager", "program"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_exponents_and_neighbours_are_exact(dtype, mode):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.3, 1, 8 - 4 * limits.eps, limits.max]
    x = np.array([*sizes, *np.negative(sizes), np.inf, -np.inf, np.nan], dtype)

    def results(x):
        return [*x.frexp(), fw.ldexp(*x.frexp()), x[:, None].nextafter(x)]

    with np.errstate(all="ignore"):
        expected = [*np.frexp(x), x, np.nextafter(x[:, None], x)]
    for found, wanted in zip(MODES[mode](results, [x]), expected, strict=True):
        np.testing.assert_array_equal(found, wanted.astype(dtype), strict=True)


@pytest.mark.parametrize("a", [1e-3, 0.3, 1.0, 7.5, 400.0, 1e5])
def test_gammainc_has_its_derivative_along_the_shape_in_both_tails(a):
    x = special.gammaincinv(a, [0.6, 0.99]) if a < 0.1 else special.gammaincinv(a, [1e-9, 0.4, 0.7])
    x = np.append(x, special.gammainccinv(a, 1e-12))
    step = 1e-6 * min(a, a**0.5)
    lower, upper = (f(a + step, x) - f(a - step, x) for f in (special.gammainc, special.gammaincc))
    shapes = fw.to_tensor(np.full_like(x, a), stop_gradient=False)
    (found,) = fw.grad(shapes.gammainc(x), shapes)
    np.testing.assert_allclose(found, np.where(x < a, lower, -upper) / (2 * step), rtol=1e-6)


def test_a_gamma_draw_has_its_second_derivative_in_float16():
    fraction = np.array([0.1875, 0.125, 0.5])
    shapes = np.array([0.1875, 0.25, 0.125])

    @fw.jit.to_static(full_graph=True)
    def curvature(p, a):
        (slope,) = fw.grad(prim.gamma_quantile(p, a), p, create_graph=True)
        return fw.grad(slope, p)[0]

    x = special.gammaincinv(shapes, fraction)
    expected = (1 + (1 - shapes) / x) / stats.gamma.pdf(x, shapes) ** 2
    found = curvature(
        *(fw.to_tensor(v, "float16", stop_gradient=False) for v in (fraction, shapes))
    )
    np.testing.assert_allclose(found, expected, rtol=5e-3)


@pytest.mark.parametrize("mode", ["eager", "none_dims"])
@pytest.mark.parametrize(
    ("bins", "ranges", "density"),
    [
        (2, None, False),
        ([3, 2, 4], [-1, 1, -2, 2, 0, 3], True),
        ([[-3, 0, 0.5, 3]] * 3, None, True),
    ],
)
def test_histogramdd(bins, ranges, density, mode):
    points = np.random.default_rng(0).normal(size=(50, 3))
    pairs = ranges and np.reshape(ranges, (3, 2))
    check(
        mode,
        lambda x: fw.tree.leaves(x.histogramdd(bins, ranges, density, x[:, 0].abs())),
        lambda x: fw.tree.leaves(np.histogramdd(x, bins, pairs, density, abs(x[:, 0]))),
        [points],
    )


def test_histogram_bin_edges():
    assert fw.histogram_bin_edges([1, 3, 2], 4).tolist() == [1, 1.5, 2, 2.5, 3]
    assert fw.histogram_bin_edges([1, 1], 2).tolist() == [0.5, 1, 1.5]
    assert fw.histogram_bin_edges([1, 1], 2, 4, 8).tolist() == [4, 6, 8]


def test_draws_follow_their_distributions():
    fw.seed(0)
    ones = fw.ones([4000])
    assert stats.kstest(fw.standard_gamma(ones * 0.7), stats.gamma(0.7).cdf).pvalue > 1e-3
    assert stats.kstest(fw.log_normal(0.0, 0.5, [4000]), stats.lognorm(0.5).cdf).pvalue > 1e-3
    for counts, law in [
        (fw.poisson(ones * 3), stats.poisson(3)),
        (fw.binomial(ones * 9, 0.3), stats.binom(9, 0.3)),
    ]:
        frequencies = counts.astype("int64").bincount()[:8] / 4000
        np.testing.assert_allclose(frequencies, law.pmf(range(8)), atol=0.02)
    assert fw.poisson([0.0]).tolist() == [0]
    assert fw.binomial([0, 5, 5], [0.5, 0.0, 1.0]).tolist() == [0, 0, 5]


def test_strides_are_those_of_shared_memory():
    x = fw.zeros([2, 3, 4])
    array = np.zeros((2, 3, 4), np.uint8)
    assert x.strides == list(array.strides) and x.is_contiguous()
    assert x.T[::2].stride() == list(array.T[::2].strides) and not x.T.is_contiguous()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.narrow(0, 3, 2), "no 2 elements from position 3"),
        (lambda x: fw.crop(x, [2, 3], [0, 1]), "no 3 elements from position 1"),
        (lambda x: x.unfold(1, 4, 1), "no 4 elements"),
        (lambda x: x.as_strided([4, 4], [4, 1]), "out of"),
        (lambda x: x.as_strided([2], [1], 1), "whole elements"),
        (lambda x: x[1:].as_strided([2], [1]), "clone"),
        (lambda x: x.T.as_strided([2], [1]), "clone"),
        (lambda x: x.view("int64"), "another dtype"),
        (lambda x: x << 1, "must be integers"),
        (lambda x: x.median(mode="max"), "'avg' or 'min'"),
        (lambda x: x.divide(2, rounding_mode="up"), "'floor' or 'trunc'"),
        (lambda x: x.scale(2, 0, True, "gelu"), "act must be"),
        (lambda x: x.histogramdd([2, 2]), "each coordinate"),
        (lambda x: x.repeat_interleave(2, 0, output_size=7), "do not fill"),
        (lambda x: fw.binomial(3, x + 9), "prob must be from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(fw.to_tensor(M))


@pytest.mark.parametrize("sign", [1, -1])
def test_scattered_extremes_share_the_gradient_among_ties_and_pass_nan_on(sign):
    x = fw.to_tensor(sign * np.array([2, 5, np.inf, 0]), stop_gradient=False)
    src = fw.to_tensor(sign * np.array([2, 2, 1, 0, np.nan, 3]), stop_gradient=False)
    result = x.scatter_reduce(0, [0, -4, 0, 2, 3, 3], src, "amax" if sign > 0 else "amin")
    np.testing.assert_array_equal(result * sign, [2, 5, np.inf, np.nan])
    of_x, of_src = fw.grad(result[:3], [x, src])
    np.testing.assert_allclose(of_x[:3], [1 / 3, 1, 1])
    np.testing.assert_allclose(of_src[:4], [1 / 3, 1 / 3, 0, 0], atol=1e-15)


def test_a_scattered_maximum_needs_no_table_of_all_pairs():
    count = 300_000  # The pairs would take 360 GB.
    values = fw.arange(count, dtype="float32")
    result = fw.zeros([count]).scatter_reduce(0, fw.arange(count) // 2, values, "amax")
    np.testing.assert_array_equal(result[: count // 2], values[1::2])
