"""Each lowering rule against NumPy, and the inline maths in units in the last place."""

import ctypes
import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import prim
from framework.compiler.llvm.builder import POINTER, Module
from framework.compiler.llvm.jit import compile_module
from framework.compiler.llvm.lowering import LOWERINGS, find_lowering, lower
from framework.compiler.llvm.target import current_target, named_target, use_target
from prim.dtypes import REAL, bool_, float32, float64, int64

# "formula" only strings the others together, and is no registered op.
REGISTERED = [name for name in LOWERINGS if name != "formula"]
SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -7.0,
    3.0,
    100.25,
    1e-40,
    1e30,
    -1e30,
]


@pytest.fixture(params=["host", "avx2", "sse2"])
def target(request):
    if not named_target(request.param).runs_here():
        pytest.skip(f"this processor cannot run {request.param}")
    with use_target(request.param):
        yield


def source(op, dtypes, attrs, lanes):
    module = Module()
    b = module.function("kernel", [int64, *[POINTER] * (len(dtypes) + 1)])
    count, out, *pointers = b.arguments
    with b.loop(0, count, lanes) as loop:
        operands = [
            b.load(b.offset(p, loop.index, t), t, lanes)
            for p, t in zip(pointers, dtypes, strict=True)
        ]
        result = lower(b, op, operands, attrs)
        b.store(result, b.offset(out, loop.index, result.dtype))
    return str(module), result.dtype


def native(name, *arrays, lanes=None, quick=False, **attrs):
    size, lanes = arrays[0].size, lanes or current_target().lanes(float32)
    text, dtype = source(prim.ops()[name], [x.dtype for x in arrays], attrs, lanes)
    padded = [np.resize(x, size + lanes) for x in arrays]
    out, code = np.empty(size + lanes, dtype), compile_module(text, quick)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(arrays) + 2))(code.address("kernel"))
    function(size, *(x.ctypes.data for x in (out, *padded)))
    return out[:size]


def awkward(dtype):
    if dtype.kind == "f":
        return np.array(SPECIAL, dtype)
    if dtype == bool_:
        return np.array([False, True])
    return np.array([0, 1, -1, 2, -3, 7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(
        dtype
    )


def applications(name, dtypes=REAL):
    op = prim.ops()[name]
    for dtype in dtypes:
        if dtype.kind not in op.accepts and name not in ("cast", "where", "select"):
            continue
        operands = (
            [bool_, dtype, dtype] if name in ("where", "select") else [dtype] * len(op.partials)
        )
        choices = {
            "logarithm": [{"base": 2}, {"base": 10}],
            "cast": [{"dtype": other} for other in REAL],
            "power": [
                {"exponent": e} for e in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 0.3, -2.2, 40)
            ],
        }
        yield from (
            (op, operands, attrs)
            for attrs in choices.get(name, [{}])
            if find_lowering(op, operands, attrs)
        )


@pytest.mark.parametrize("name", REGISTERED)
def test_awkward_values_give_numpys_answer(name, target):
    styles = itertools.cycle([(None, False), (None, True), (1, False), (None, True), (1, True)])
    for (op, dtypes, attrs), (lanes, quick) in zip(
        reversed(list(applications(name))), styles, strict=False
    ):
        arrays = [grid.ravel() for grid in np.meshgrid(*map(awkward, dtypes))]
        expected, found = (
            op.run(arrays, attrs),
            native(name, *arrays, lanes=lanes, quick=quick, **attrs),
        )
        assert found.dtype == expected.dtype
        if found.dtype.kind != "f" or not LOWERINGS[name].approximate:
            assert_array_equal(found, expected, err_msg=f"{dtypes} {attrs}")
        if found.dtype.kind != "f":
            continue
        limits = np.finfo(found.dtype)
        np.testing.assert_allclose(
            found,
            expected,
            rtol=6 * limits.eps,
            atol=4 * limits.smallest_subnormal,
            err_msg=f"{dtypes} {attrs}",
        )
        if name not in ("maximum", "minimum") and not (
            name == "power" and attrs["exponent"] == 0.5
        ):
            zeros = (expected == 0) & (found == 0)
            assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("name", REGISTERED)
def test_interleaved_vectors_get_the_bits_of_a_single_one(name, target):
    lanes = current_target().lanes(float32)
    # Tiles take three vectors at once, and other loops two or four.
    cases = zip(applications(name, [float32, float64, int64]), [3, 4, 3, 2], strict=False)
    for (op, dtypes, attrs), vectors in cases:
        arrays = [grid.ravel() for grid in np.meshgrid(*map(awkward, dtypes))]
        found = native(op.name, *arrays, lanes=vectors * lanes, **attrs)
        assert_array_equal(found, native(op.name, *arrays, **attrs), err_msg=f"{dtypes} {attrs}")


EXACT = {
    "exp": (mpmath.exp, 1.5),
    "expm1": (mpmath.expm1, 2.5),
    "log": (mpmath.log, 1.5),
    "log1p": (mpmath.log1p, 2),
    "sin": (mpmath.sin, 2.5),
    "cos": (mpmath.cos, 2.5),
    "tanh": (mpmath.tanh, 3.5),
    "sech_squared": (lambda x: mpmath.sech(x) ** 2, 5),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "erf": (mpmath.erf, 2),
    "erfc": (mpmath.erfc, 5),
    "sinh": (mpmath.sinh, 3),
    "cosh": (mpmath.cosh, 3),
    "tan": (mpmath.tan, 4),
    "asin": (mpmath.asin, 3),
    "acos": (mpmath.acos, 3),
    "atan": (mpmath.atan, 2),
    "asinh": (mpmath.asinh, 3),
    "acosh": (mpmath.acosh, 3),
    "atanh": (mpmath.atanh, 3),
}


def spread(name, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    reach = np.log(float(limits.max))
    sizes = np.exp(rng.uniform(np.log(float(limits.smallest_subnormal)), reach, 150))
    near_zeros = np.pi / 2 * np.round(np.exp(rng.uniform(0, 25, 100)))
    x = np.concatenate(
        [rng.uniform(-1, 1, 300), rng.normal(0, 4, 300), rng.uniform(-1.2, 1, 200) * reach]
    )
    x = np.concatenate(
        [x, rng.uniform(0, 1.03, 100) * np.sqrt(reach), sizes, -sizes, near_zeros]
    ).astype(dtype)
    inside = dict.fromkeys(("asin", "acos", "atanh"), (-1, 1)) | dict.fromkeys(
        ("sinh", "cosh"), (-reach, reach)
    )
    inside |= dict.fromkeys(("sin", "cos", "tan", "atan", "asinh"), (-np.inf, np.inf))
    inside |= {"log": (0, np.inf), "log1p": (-1, np.inf), "acosh": (1, np.inf)}
    low, high = inside.get(name, (-1e4, reach))
    return x[(low < x) & (x < high)]


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_maths_is_within_a_few_ulps(name, dtype, target):
    (function, allowed), x = EXACT[name], spread(name, dtype)
    with mpmath.workprec(100):
        exact = [function(mpmath.mpf(float(value))) for value in x]
        ulps = [
            float(abs(float(found) - value) / float(np.spacing(dtype.type(abs(value)))))
            for found, value in zip(
                [*native(name, x), *native(name, x, quick=True)], exact * 2, strict=True
            )
        ]
    assert np.max(ulps) <= allowed, x[np.argmax(ulps) % x.size]


def around(centre, dtype, count=200):
    """The floats nearest to a positive number."""
    integer = f"i{dtype.itemsize}"
    return (np.array(centre, dtype).view(integer) + np.arange(-count, count, dtype=integer)).view(
        dtype
    )


def edges(dtype):
    """Arguments of both signs, crowded near 0 and where functions saturate or overflow."""
    limits = np.finfo(dtype)
    overflow = np.log(float(limits.max))
    underflow = -np.log(float(limits.smallest_subnormal))
    centres = [1, np.pi / 2, np.pi, overflow, overflow + np.log(2)]
    parts = [
        [0, limits.smallest_subnormal, limits.max],
        np.geomspace(limits.eps / 8, 1, 6000),
        np.linspace(1, 40, 3000),
        np.linspace(underflow - 1, underflow + 3, 101),
        np.linspace(underflow / 2, underflow / 2 + 2, 101),
        *(around(centre, dtype) for centre in centres),
    ]
    x = np.concatenate(parts).astype(dtype)
    return np.concatenate([x, -x])


# What holds in mathematics, of an argument and its result, and is still true after rounding.
BOUNDS = {
    "exp": lambda x, y: y >= np.maximum(1 + x, 0),
    "expm1": lambda x, y: y >= np.maximum(x, -1),
    "log": lambda x, y: y <= x - 1,
    "log1p": lambda x, y: y <= x,
    "sin": lambda x, y: abs(y) <= np.minimum(abs(x), 1),
    "cos": lambda x, y: abs(y) <= 1,
    "tanh": lambda x, y: abs(y) <= np.minimum(abs(x), 1),
    "sech_squared": lambda x, y: (y >= 0) & (y <= 1),
    "sigmoid": lambda x, y: (y >= 0) & (y <= 1) & np.where(x < 0, y <= 0.5, y >= 0.5),
    "erf": lambda x, y: abs(y) <= 1,
    "erfc": lambda x, y: (y >= 0) & (y <= 2) & np.where(x < 0, y >= 1, y <= 1),
    "sinh": lambda x, y: abs(y) >= abs(x),
    "cosh": lambda x, y: y >= 1,
    "tan": lambda x, y: (abs(y) >= abs(x)) | (abs(x) > 1.5),
    "asin": lambda x, y: (abs(y) >= abs(x)) & (abs(y) <= np.pi / 2),
    "acos": lambda x, y: (y >= 0) & (y <= np.pi),
    "atan": lambda x, y: abs(y) <= np.minimum(abs(x), np.pi / 2),
    "asinh": lambda x, y: abs(y) <= abs(x),
    "acosh": lambda x, y: y >= 0,
    "atanh": lambda x, y: abs(y) >= abs(x),
}
# The limits that a function only approaches. A logarithm of the distance to one is common.
ASYMPTOTES = {
    "exp": [0],
    "expm1": [-1],
    "tanh": [-1, 1],
    "sech_squared": [0],
    "sigmoid": [0, 1],
    "erf": [-1, 1],
    "erfc": [0, 2],
}


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_maths_keeps_within_its_bounds(name, dtype, target):
    x = edges(dtype)
    expected = prim.ops()[name].run([x], {})
    found = native(name, x)
    assert_array_equal(native(name, x, quick=True), found)
    finite = np.isfinite(expected)
    assert_array_equal(x[finite & ~(np.isfinite(found) & BOUNDS[name](x, found))], [])
    for limit in ASYMPTOTES.get(name, []):
        assert_array_equal(x[(found == limit) & (expected != limit)], [])
    is_exact = np.isin(x, [0, 1]) & np.isin(expected, [0, 0.5, 1])
    assert_array_equal(found[is_exact], expected[is_exact])


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("exponent", [-1.5, -2, -3, -7.5, -16])
def test_a_negative_power_reaches_the_subnormal_numbers(exponent, dtype):
    limits = np.finfo(dtype)
    results = np.geomspace(2 * float(limits.smallest_subnormal), float(limits.max) / 2, 2000)
    x = (results ** (1 / exponent)).astype(dtype)
    np.testing.assert_allclose(
        native("power", x, exponent=exponent),
        x.astype(float64) ** exponent,
        rtol=(4 - exponent) * limits.eps,
        atol=limits.smallest_subnormal,
    )


def test_tanh_and_its_slope_share_one_division():
    module = Module()
    b = module.function("kernel", [POINTER])
    x = b.load(b.arguments[0], float32, 8)
    b.store(lower(b, prim.tanh, [x], {}) + lower(b, prim.sech_squared, [x], {}), b.arguments[0])
    assert str(module).count("fdiv") == 1


@pytest.mark.parametrize("foreign", ["avx512", "aarch64"])
def test_every_rule_compiles_for_other_processors(foreign):
    with use_target(foreign) as target:
        for name in REGISTERED:
            for op, dtypes, attrs in applications(name, [float32, int64]):
                code = compile_module(source(op, dtypes, attrs, target.lanes(float32))[0])
                assert code.address("kernel") if target.runs_here() else code.size
