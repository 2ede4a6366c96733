"""Each public function against NumPy or SciPy: eagerly, and in a Program with unknown sizes."""

import numpy as np
import pytest
from scipy import integrate, linalg, spatial, special, stats

import framework as fw

RNG = np.random.default_rng(0)
M, N, V, W = (
    RNG.normal(size=(4, 3)),
    RNG.normal(size=(4, 3)),
    RNG.normal(size=5),
    RNG.normal(size=3),
)
T = RNG.normal(size=(2, 3, 4))
SQUARES = RNG.normal(size=(2, 3, 3))
SPD = SQUARES @ SQUARES.mT + np.eye(3)
ODD = np.array([0.0, -0.0, 1.5, np.nan, np.inf, -np.inf, -2.5])
INTS = np.array([[3, -1, 3], [0, 7, -1]])
ROWS, PICKS = np.array([2, 0, 2, -1]), np.array([[2, 2], [0, 1], [1, 0], [0, 0]])
COORDINATES = np.array([[1, 2], [0, 0], [1, 2]])


def run_eagerly(function, arrays):
    result = function(*map(fw.to_tensor, arrays))
    return [part.numpy() for part in (result if isinstance(result, tuple | list) else [result])]


def run_program(function, arrays, unknown):
    fw.enable_static()
    with fw.static.program_guard(program := fw.static.Program()):
        shapes = [[None, *a.shape[1:]] if unknown and a.ndim else a.shape for a in arrays]
        result = function(
            *(fw.static.data(f"x{k}", shapes[k], a.dtype) for k, a in enumerate(arrays))
        )
    fetches = list(result) if isinstance(result, tuple | list) else [result]
    found = fw.static.Executor().run(program, {f"x{k}": a for k, a in enumerate(arrays)}, fetches)
    for tensor, array in zip(fetches, found, strict=True):
        assert tensor.dtype == array.dtype
        assert all(
            declared in (-1, size) for declared, size in zip(tensor.shape, array.shape, strict=True)
        )
    fw.disable_static()
    return found


MODES = {
    "eager": run_eagerly,
    "program": lambda function, arrays: run_program(function, arrays, unknown=False),
    "none_dims": lambda function, arrays: run_program(function, arrays, unknown=True),
}


both_modes = pytest.mark.parametrize("mode", ["eager", "none_dims"])


def check(mode, function, reference, arrays, rtol=1e-10):
    with np.errstate(all="ignore"):
        expected = reference(*arrays)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    for found, wanted in zip(MODES[mode](function, arrays), map(np.asarray, expected), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=rtol, atol=rtol * 1e-2)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    **named(np, "abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad exp"),
    **named(np, "expm1 floor isfinite isinf isnan log log10 log1p log2 rad2deg"),
    **named(np, "nan_to_num reciprocal round sign sin sinc sinh sqrt square tan"),
    **named(special, "digamma erf erfc erfinv logit"),
    "tanh": np.tanh,
    "trunc": np.trunc,
    "stanh": lambda x: 1.7159 * np.tanh(0.67 * x),
    "neg": np.negative,
    "logical_not": np.logical_not,
    "lgamma": special.gammaln,
    "sigmoid": special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frac": lambda x: x - np.trunc(x),
}

BINARY = {
    **named(np, "add atan2 divide equal floor_divide fmax fmin greater_equal"),
    **named(np, "heaviside hypot isclose less_equal logaddexp logical_and"),
    **named(np, "logical_or logical_xor maximum minimum multiply not_equal pow"),
    "copysign": np.copysign,
    "remainder": np.remainder,
    "subtract": np.subtract,
    "less_than": np.less,
    "greater_than": np.greater,
    "xlogy": special.xlogy,
}

REDUCTIONS = {
    **named(np, "all any count_nonzero max mean median min nanmean nansum prod sum"),
    "logsumexp": special.logsumexp,
    "var": lambda x, **how: np.var(x, ddof=1, **how),
    "std": lambda x, **how: np.std(x, ddof=1, **how),
    "norm": np.linalg.vector_norm,
}


@both_modes
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, mode):
    def each(function):
        return lambda *arrays: [function(x) for x in arrays]

    check(
        mode,
        each(getattr(fw, name)),
        each(UNARY[name]),
        [np.append(M, ODD), np.array(0.25), np.zeros((0, 2))],
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", UNARY)
def test_unary_keeps_a_narrow_dtype(name, dtype):
    x = np.array([0.125, 0.75, 1.5], dtype)
    with np.errstate(all="ignore"):
        expected = UNARY[name](x.astype("float64"))
    found = getattr(fw, name)(fw.to_tensor(x)).numpy()
    assert found.dtype == (bool if expected.dtype == bool else dtype)
    np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps)


@both_modes
@pytest.mark.parametrize("name", BINARY)
def test_binary(name, mode):
    def uses(f):
        return lambda x, y, odd, empty: [
            f(x, y),
            f(x, 0.5),
            f(0.5, x),
            f(odd[:, None], odd),
            f(empty, y),
        ]

    check(mode, uses(getattr(fw, name)), uses(BINARY[name]), [M, W, ODD, np.zeros((0, 1))])


@both_modes
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(name, mode):
    def uses(f):
        ways = [{}, {"axis": 0}, {"axis": -1, "keepdims": True}, {"axis": (0, 2)}]
        return lambda x, odd: [*(f(x, **how) for how in ways), f(odd), f(odd[5:])]

    check(mode, uses(getattr(fw, name)), uses(REDUCTIONS[name]), [T, ODD])


@pytest.mark.parametrize("mode", ["eager", "program"])
@pytest.mark.parametrize(
    "name", ["all", "any", "count_nonzero", "logsumexp", "norm", "prod", "sum"]
)
def test_reduction_of_nothing_and_of_one(name, mode):
    def uses(f):
        return lambda empty, one: [f(empty, axis=0), f(empty, axis=1), f(one)]

    check(mode, uses(getattr(fw, name)), uses(REDUCTIONS[name]), [np.zeros((0, 2)), np.array(-1.5)])


@pytest.mark.parametrize("name", ["logsumexp", "mean", "norm", "std", "sum", "var"])
def test_float16_reductions_accumulate_in_float32(name):
    x = RNG.uniform(4, 12, 5000).astype("float16")
    found = getattr(fw, name)(fw.to_tensor(x))
    assert found.dtype == fw.float16
    np.testing.assert_allclose(found.item(), REDUCTIONS[name](x.astype("float64")), rtol=2e-3)


def folded(ufunc, x, key, values):
    x = x.copy()
    ufunc.at(x, key, values)
    return x


def assigned(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def cross_rows(index):
    return np.arange(4)[:, None], index


CASES = {
    "clip": (
        lambda x: [x.clip(-1, 2), x.clip(min=0), x.clip(max=0)],
        lambda x: [x.clip(-1, 2), x.clip(0), x.clip(None, 0)],
        ODD,
    ),
    "lerp": (fw.lerp, lambda x, y, w: x + w * (y - x), M, N, W),
    "scale": (lambda x: fw.scale(x, 2, 1, False), lambda x: (x + 1) * 2, INTS),
    "add_n": (lambda x, y: fw.add_n([x, y, x]), lambda x, y: 2 * x + y, M, N),
    "round": (
        lambda x: [x.round(2), (x * 99).round(-1)],
        lambda x: [x.round(2), (x * 99).round(-1)],
        M,
    ),
    "bessel": (lambda x: [x.i0(), x.i1()], lambda x: [special.i0(x), special.i1(x)], M),
    "polygamma": (lambda x: x.polygamma(2), lambda x: special.polygamma(2, x), M),
    "integer_ops": (
        *[lambda x: [x // 2, x % 3, x & 5, x | 1, x ^ 6, ~x, abs(x), x**2, x.prod()]] * 2,
        INTS,
    ),
    "where": (lambda x, y: fw.where(x > 0, x, y), lambda x, y: np.where(x > 0, x, y), M, W),
    "masked_fill": (lambda x: x.masked_fill(x > 0, 0.1), lambda x: np.where(x > 0, 0.1, x), M),
    "allclose": (
        lambda x: [x.allclose(x + 1e-9), x.equal_all(x + 1e-9)],
        lambda x: [True, False],
        M,
    ),
    "cumsum": (*[lambda x: [x.cumsum(), x.cumsum(0), x.cumsum(-1), (x > 0).cumsum(1)]] * 2, T),
    "cumprod": (*[lambda x: [x.cumprod(), x.cumprod(0), x[:0].cumprod(0)]] * 2, T),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), np.logaddexp.accumulate, M),
    "diff": (lambda x: [x.diff(), x.diff(2, 0, x)], lambda x: [np.diff(x), np.diff(x, 2, 0, x)], M),
    "trapezoid": (
        lambda y, x: [y.trapezoid(x), y.trapezoid(dx=2.0, axis=0)],
        lambda y, x: [np.trapezoid(y, x), np.trapezoid(y, dx=2, axis=0)],
        M,
        W,
    ),
    "cumulative_trapezoid": (fw.cumulative_trapezoid, integrate.cumulative_trapezoid, M, N),
    "argmax": (
        *[lambda x: [x.argmax(), x.argmax(0), x.argmin(1), x.argmin(axis=0, keepdims=True)]] * 2,
        INTS,
    ),
    "argmin_unsigned": (fw.argmin, np.argmin, np.array([3, 0, 200], "uint8")),
    "sort": (
        lambda x: [x.sort(), x.sort(0, descending=True)],
        lambda x: [np.sort(x), -np.sort(-x, 0)],
        M,
    ),
    "argsort": (
        lambda x: x.argsort(descending=True),
        lambda x: np.argsort(-x, kind="stable"),
        INTS,
    ),
    "topk": (lambda x: x.topk(2, 0), lambda x: (-np.sort(-x, 0)[:2], np.argsort(-x, 0)[:2]), M),
    "kthvalue": (lambda x: x.kthvalue(2), lambda x: (np.sort(x)[:, 1], np.argsort(x)[:, 1]), M),
    "quantile": (
        lambda x: [x.quantile([0.1, 1], 0), x.quantile(0.4, interpolation="higher")],
        lambda x: [np.quantile(x, [0.1, 1], 0), np.quantile(x, 0.4, method="higher")],
        M,
    ),
    "searchsorted": (
        lambda e, x: fw.searchsorted(e, x, right=True),
        lambda e, x: e.searchsorted(x, "right"),
        np.array([-1, 3, 3]),
        INTS,
    ),
    "nonzero": (
        lambda x: [x.nonzero(), *fw.where(x)],
        lambda x: [np.argwhere(x), *np.where(x)],
        INTS,
    ),
    "unique": (
        lambda x: x.unique(True, True, True),
        lambda x: np.unique(x.ravel(), True, True, True),
        INTS,
    ),
    "masked_select": (
        lambda x: x.masked_select(x[0] > 0).mean(),
        lambda x: x[:, x[0] > 0].mean(),
        M,
    ),
    "reshape": (
        lambda x: [x.reshape([0, -1]), x.flatten(1), x.unflatten(2, [2, -1])],
        lambda x: [x.reshape(2, 12), x.reshape(2, 12), x.reshape(2, 3, 2, 2)],
        T,
    ),
    "axes": (
        lambda x: [x.T, x.mT, x.transpose([1, 2, 0]), x.moveaxis([0, 1], [-1, 0]), x[0].t()],
        lambda x: [x.T, x.mT, x.transpose(1, 2, 0), np.moveaxis(x, [0, 1], [-1, 0]), x[0].T],
        T,
    ),
    "squeeze": (lambda x: x.unsqueeze([0, 2]).squeeze([0, 3]), lambda x: x[:, None], M),
    "expand": (lambda x: x.expand([2, -1, 3]), lambda x: np.broadcast_to(x, (2, 4, 3)), M),
    "flip": (
        lambda x: [x.flip([0, -1]), x.rot90(3)],
        lambda x: [np.flip(x, [0, -1]), np.rot90(x, 3)],
        T,
    ),
    "roll": (
        lambda x: [x.roll(5), x.roll([-7, 1], [0, 2])],
        lambda x: [np.roll(x, 5), np.roll(x, [-7, 1], [0, 2])],
        T,
    ),
    "tile": (
        lambda x: [x.tile(2), x.tile([2, 3, 1])],
        lambda x: [np.tile(x, 2), np.tile(x, [2, 3, 1])],
        M,
    ),
    "repeat_interleave": (
        lambda x: [x.repeat_interleave(2), x.repeat_interleave([1, 0, 2], 1)],
        lambda x: [x.repeat(2), x.repeat([1, 0, 2], 1)],
        M,
    ),
    "meshgrid": (
        lambda x, y: [*fw.meshgrid(x, y), *fw.meshgrid([x, y], indexing="xy")],
        lambda x, y: [*np.meshgrid(x, y, indexing="ij"), *np.meshgrid(x, y)],
        V,
        W,
    ),
    "join": (
        lambda *x: [fw.concat(x), fw.stack(x, -1), fw.hstack(x), fw.vstack(x), fw.column_stack(x)],
        lambda *x: [np.concat(x), np.stack(x, -1), np.hstack(x), np.vstack(x), np.column_stack(x)],
        W,
        -W,
    ),
    "split": (
        lambda x: [*x.split([1, -1]), *x.chunk(2), *x.unbind(1)],
        lambda x: [x[:1], x[1:], x[:2], x[2:], *x.T],
        M,
    ),
    "triangles": (
        lambda x: [x.tril(), x.triu(1), (x > 0).tril(-1)],
        lambda x: [np.tril(x), np.triu(x, 1), np.tril(x > 0, -1)],
        M,
    ),
    "diagonal": (
        *[lambda x: [x.diagonal(), x.diagonal(1, 2, 0), x.diagonal(-9), x.trace(-1, 1, 2)]] * 2,
        T,
    ),
    "diag": (
        lambda x: [x.diag(), x.diag(-2), x.diagflat(1), x.diag().diag()],
        lambda x: [np.diag(x), np.diag(x, -2), np.diag(x, 1), x],
        W,
    ),
    "diag_embed": (fw.diag_embed, lambda x: x[..., None] * np.eye(3), M),
    "pad": (
        lambda x: [fw.pad(x, [1, 0, 2, -1], value=7), fw.pad(x, [0, 2])],
        lambda x: [
            np.pad(x, [(1, 0), (2, 0)], constant_values=7)[:, :-1],
            np.pad(x, [(0, 0), (0, 2)]),
        ],
        M,
    ),
    "pad_modes": (
        lambda x: [
            fw.pad(x, [2, 3], m, data_format="NLC") for m in ("reflect", "replicate", "circular")
        ],
        lambda x: [np.pad(x, [(0, 0), (2, 3), (0, 0)], m) for m in ("reflect", "edge", "wrap")],
        T,
    ),
    "gather": (
        lambda x, i: [x.gather(i), x.index_select(i, 1), x.take(i * 5, "wrap")],
        lambda x, i: [x[i], x[:, i], x.take(i * 5, mode="wrap")],
        M,
        ROWS,
    ),
    "gather_nd": (fw.gather_nd, lambda x, i: x[*i.T], T, COORDINATES),
    "take_along_axis": (
        lambda x, i: x.take_along_axis(i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        M,
        PICKS,
    ),
    "put_along_axis": (
        lambda x, i, v: [
            x.put_along_axis(i, v, 1, how) for how in ("assign", "add", "mul", "amax", "amin")
        ],
        lambda x, i, v: [
            assigned(x, cross_rows(i), v),
            *(
                folded(f, x, cross_rows(i), v)
                for f in (np.add, np.multiply, np.maximum, np.minimum)
            ),
        ],
        M,
        PICKS,
        N[:, :2],
    ),
    "put_mean": (
        lambda x, i, v: x.put_along_axis(i, v, 0, "mean", False),
        lambda x, i, v: assigned(x, 1, v.mean()),
        V,
        np.array([1, 1, 1]),
        W,
    ),
    "scatter": (
        lambda x, i, u: [x.scatter(i, u), x.scatter(i, u, False)],
        lambda x, i, u: [assigned(x, i, u), folded(np.add, assigned(x, i, 0), i, u)],
        M,
        ROWS,
        N,
    ),
    "scatter_nd_add": (
        fw.scatter_nd_add,
        lambda x, i, u: folded(np.add, x, tuple(i.T), u),
        M,
        COORDINATES,
        W,
    ),
    "index_add": (
        lambda x, i, u: [x.index_add(i, 1, u), x.index_put([slice(None), i], u, True)],
        lambda x, i, u: [folded(np.add, x, (slice(None), i), u)] * 2,
        M,
        ROWS,
        N @ N.T,
    ),
    "index_fill": (lambda x, i: x.index_fill(i, 0, 0.1), lambda x, i: assigned(x, i, 0.1), M, ROWS),
    "slice": (
        lambda x: fw.strided_slice(x, [0, 2], [1, -1], [99, 0], [1, -2]),
        lambda x: x[1:99, :, -1:0:-2],
        T,
    ),
    "sizes": (
        lambda x: [x.numel(), fw.shape(x), fw.arange(1, x.shape[0], 2), x / x.size],
        lambda x: [12, [4, 3], [1, 3], x / 12],
        M,
    ),
    "size_tensors": (
        lambda x: [
            x.reshape([fw.shape(x)[0] * 3, -1]),
            fw.ones(fw.shape(x), "int64"),
            x[: fw.shape(x)[0] // 2],
        ],
        lambda x: [x.reshape(12, 1), np.ones((4, 3), "int64"), x[:2]],
        M,
    ),
    "cummax": (
        lambda x: [x.cummax(0)[0], x.cummin()[0]],
        lambda x: [np.maximum.accumulate(x), np.minimum.accumulate(x.ravel())],
        M,
    ),
    "cummax_positions": (
        lambda x: [x.cummax(1)[1], x.cummin(1)[1]],
        lambda x: [[[0, 0, 2], [0, 1, 1]], [[0, 1, 1], [0, 0, 2]]],
        INTS,
    ),
    "isin": (lambda x: x.isin(x[2:5]), lambda x: np.isin(x, x[2:5]), ODD.astype("float32")),
    "tensor_split": (
        lambda x: [*x.tensor_split(3), *x.tensor_split([1, 9])],
        lambda x: [*np.array_split(x, 3), *np.split(x, [1, 9])],
        V,
    ),
    "atleast": (
        lambda x: [fw.atleast_1d(x[0]), *fw.atleast_2d(x, x[0])],
        lambda x: [x[:1], x[None], x[None, :1]],
        V,
    ),
    "block_diag": (lambda *x: fw.block_diag(x), linalg.block_diag, M, W, N),
    "triangle_indices": (
        lambda x: [x[*fw.tril_indices(4, 3)], x[*fw.triu_indices(3, offset=1)]],
        lambda x: [x[np.tril_indices(4, 0, 3)], x[np.triu_indices(3, 1)]],
        M,
    ),
    "fill_diagonal": (
        lambda x: (x + 0).fill_diagonal_(7, -1),
        lambda x: np.where(np.eye(4, 3, -1), 7, x),
        M,
    ),
    "masked_scatter": (
        lambda x, y: x.masked_scatter(x > 0, y),
        lambda x, y: assigned(x, x > 0, y.ravel()[: (x > 0).sum()]),
        M,
        N,
    ),
    "distances": (
        lambda x, y: [x.cdist(y), x.dist(y, 1)],
        lambda x, y: [spatial.distance.cdist(x, y), abs(x - y).sum()],
        M,
        N,
    ),
    "lstsq": (
        lambda a, b: fw.linalg.lstsq(a, b, driver="gelsd"),
        lambda a, b: [
            np.int32(part) if k == 2 else part for k, part in enumerate(np.linalg.lstsq(a, b))
        ],
        M,
        N,
    ),
    "corrcoef": (
        lambda x: [fw.linalg.corrcoef(x), x.std(correction=2)],
        lambda x: [np.corrcoef(x), x.std(ddof=2)],
        M,
    ),
    "matmul": (*[lambda t, m, w: [t @ m, m @ w, w @ t, w @ w]] * 2, T, M, W),
    "products": (
        lambda m, w: [m.dot(m), m.outer(w), m.inner(m), m.kron(w), m.cross(w)],
        lambda m, w: [(m * m).sum(1), np.outer(m, w), m @ m.T, np.kron(m, w), np.cross(m, w)],
        M,
        W,
    ),
    "tensordot": (
        lambda t, m: [t.tensordot(m, 1), t.tensordot(m, [[1, 2], [1, 0]])],
        lambda t, m: [np.tensordot(t, m, 1), np.tensordot(t, m, [[1, 2], [1, 0]])],
        T,
        M,
    ),
    "vector_norms": (
        lambda x: [x.norm(p, 0) for p in (0, 1, 3, 0.5, -2, np.inf, -np.inf)],
        lambda x: [np.linalg.norm(x, p, 0) for p in (0, 1, 3, 0.5, -2, np.inf, -np.inf)],
        M,
    ),
    "norm_range": (
        lambda x: [(x * 1e200).norm() / 1e200, (x * 1e-200).norm() * 1e200],
        lambda x: [np.linalg.norm(x)] * 2,
        V,
    ),
    "matrix_norms": (
        lambda x: [x.norm(p, [2, 1], True) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)],
        lambda x: [
            np.linalg.norm(x, p, (2, 1), True) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)
        ],
        T,
    ),
    "solve": (
        lambda a, b, w: [
            fw.linalg.solve(a, b),
            fw.linalg.solve(a, w),
            fw.linalg.solve(a, b.mT, False),
        ],
        lambda a, b, w: [np.linalg.solve(a, b), np.linalg.solve(a, w), b.mT @ np.linalg.inv(a)],
        SQUARES,
        T,
        W,
    ),
    "triangular_solve": (
        lambda a, b: [
            fw.linalg.triangular_solve(a, b),
            fw.linalg.triangular_solve(a, b, False, True, True),
        ],
        lambda a, b: [
            linalg.solve_triangular(a, b),
            linalg.solve_triangular(a, b, "T", True, True),
        ],
        SQUARES[0],
        T[0],
    ),
    "determinants": (
        lambda a: [a.det(), a.inverse(), fw.linalg.slogdet(a)],
        lambda a: [np.linalg.det(a), np.linalg.inv(a), np.stack(np.linalg.slogdet(a))],
        SQUARES,
    ),
    "cholesky": (
        lambda a: [a.cholesky(), a.tril().cholesky(), a.triu().cholesky(True).mT],
        lambda a: [np.linalg.cholesky(a)] * 3,
        SPD,
    ),
    "cholesky_solve": (
        lambda a, b: [fw.linalg.cholesky_solve(b, a.cholesky(up), up) for up in (False, True)],
        lambda a, b: [np.linalg.solve(a, b)] * 2,
        SPD,
        T,
    ),
    "eigh": (
        lambda a: [part.abs() for part in fw.linalg.eigh(a, "U")],
        lambda a: [abs(part) for part in np.linalg.eigh(a, "U")],
        SQUARES,
    ),
    "svd": (
        lambda a: [part.abs() for part in fw.linalg.svd(a)],
        lambda a: [abs(part) for part in np.linalg.svd(a, False)],
        T,
    ),
    "svd_full": (
        lambda a: [part.abs() for part in fw.linalg.svd(a, True)],
        lambda a: [abs(part) for part in np.linalg.svd(a)],
        T,
    ),
    "qr": (
        lambda a: [*fw.linalg.qr(a), *fw.linalg.qr(a.mT), fw.linalg.qr(a.mT, "complete")[0].abs()],
        lambda a: [*np.linalg.qr(a), *np.linalg.qr(a.mT), abs(np.linalg.qr(a.mT, "complete")[0])],
        T,
    ),
    "pinv": (
        lambda a: [fw.linalg.pinv(a), fw.linalg.cond(a), fw.linalg.matrix_rank(a.mT @ a)],
        lambda a: [np.linalg.pinv(a), np.linalg.cond(a), [3, 3]],
        T,
    ),
    "matrix_power": (
        lambda a: [a.matrix_power(n) for n in (0, 5, -2)],
        lambda a: [np.linalg.matrix_power(a, n) for n in (0, 5, -2)],
        SQUARES,
    ),
    "cov": (lambda x: fw.linalg.cov(x, rowvar=False), lambda x: np.cov(x, rowvar=False), M),
    "empty_matrices": (
        lambda a: [a.det(), a.inverse(), a.cholesky(), fw.linalg.eigvalsh(a)],
        lambda a: [np.ones(2), a, a, np.zeros((2, 0))],
        np.zeros((2, 0, 0)),
    ),
}


@both_modes
@pytest.mark.parametrize("name", CASES)
def test_case(name, mode):
    function, reference, *arrays = CASES[name]
    check(mode, function, reference, arrays)


# These read infinite or NaN elements, or a matrix whose rank a small step changes.
NOT_SMOOTH = {"clip", "empty_matrices", "pinv"}
SMOOTH = [
    name for name, case in CASES.items() if case[2].dtype == np.float64 and name not in NOT_SMOOTH
]


@both_modes
@pytest.mark.parametrize("name", SMOOTH)
def test_gradient_of_case(name, mode):
    function, _, first, *rest = CASES[name]
    direction, step = np.random.default_rng(1).normal(size=first.shape), 1e-6

    def total(*tensors):
        result = function(*tensors)
        parts = result if isinstance(result, tuple | list) else [result]
        return sum(part.astype("float64").asinh().sum() for part in [tensors[0], *parts])

    def slope(x, along, *others):
        x.stop_gradient = False
        return (fw.grad(total(x, *others), x)[0] * along).sum()

    after, before = (run_eagerly(total, [first + h * direction, *rest])[0] for h in (step, -step))
    check(
        mode, slope, lambda *_: (after - before) / (2 * step), [first, direction, *rest], rtol=1e-5
    )


@both_modes
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bij, bjk -> kbi", [(2, 3, 4), (1, 4, 2)]),
        ("ii", [(3, 3)]),
        ("iij->ji", [(3, 3, 2)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("i,j,k->kji", [(2,), (3,), (1,)]),
        ("ab,cd,bc,->da", [(2, 3), (4, 5), (3, 4), ()]),
        ("Ba,aj->", [(2, 1), (3, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes, mode):
    arrays = [RNG.normal(size=shape) for shape in shapes]
    check(mode, lambda *xs: fw.einsum(equation, *xs), lambda *xs: np.einsum(equation, *xs), arrays)


KEYS = [
    np.s_[1],
    np.s_[-1, 1:, ::-2],
    np.s_[..., None, 2],
    np.s_[5:, :-9],
    np.s_[()],
    np.s_[::-1, -2:9],
    np.s_[[1, 0, 1]],
    np.s_[:, [2, 0], [1, 1]],
    np.s_[[0, 1], :, [3, -1]],
    np.s_[0, :, [[1], [2]]],
    np.s_[:, [1], ..., [2]],
    np.s_[[]],
    np.s_[T > 0],
    np.s_[T[..., 0] > 0],
    np.s_[:, T[0] > 0],
    np.s_[..., [True, False, True, True]],
    np.s_[None, [True, False], 1:, [0, 3]],
    np.s_[True],
]


@both_modes
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_and_assignment(key, mode):
    def read_and_write(x, values):
        filled, written = x.clone(), x.clone()
        filled[key], written[key] = 0.1, values
        return x[key], filled, written

    values = RNG.normal(size=T[key].shape)
    check(
        mode,
        read_and_write,
        lambda x, v: (x[key], assigned(x, key, 0.1), assigned(x, key, v)),
        [T, values],
    )


def test_bincount():
    index = np.array([1, 4, 1])
    np.testing.assert_array_equal(fw.bincount(index, minlength=7), np.bincount(index, minlength=7))
    np.testing.assert_allclose(fw.bincount(index, W), np.bincount(index, W))


def test_random_draws_follow_their_distributions():
    count, weights = 6000, np.array([1.0, 0.0, 2.0, 3.0])
    assert stats.kstest(fw.uniform([count], min=2, max=5), stats.uniform(2, 3).cdf).pvalue > 1e-3
    assert stats.kstest(fw.normal(fw.full([count], 1.0), 2.0), stats.norm(1, 2).cdf).pvalue > 1e-3
    assert stats.chisquare(np.bincount(fw.randint(-2, 3, [count]) + 2)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(fw.randint(0, 2**62, [count]) % 4)).pvalue > 1e-3
    assert stats.binomtest(int(fw.bernoulli(fw.full([count], 0.2)).sum()), count, 0.2).pvalue > 1e-3
    for draws in (
        fw.multinomial(weights, count, True),
        fw.multinomial(np.tile(weights, (count, 1)), 2)[:, 0],
    ):
        assert stats.chisquare(np.bincount(draws)[[0, 2, 3]], [1000, 2000, 3000]).pvalue > 1e-3
    order = fw.randperm(50).tolist()
    assert sorted(order) == list(range(50)) != order


def test_a_program_draws_what_eager_code_does():
    def draws(x):
        return (
            fw.randint(9, shape=x.shape),
            fw.randperm(x.shape[0]),
            fw.bernoulli(x),
            fw.multinomial(x, 2),
        )

    fw.seed(3)
    expected = run_eagerly(draws, [special.expit(M)])
    fw.seed(3)
    check("none_dims", draws, lambda _: expected, [special.expit(M)])
