"""The generated kernels against NumPy, SciPy and mpmath, at sizes that do not fill a block."""

import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.compiler import CompiledGraph
from framework.compiler.llvm.lowering import LOWERINGS
from framework.core.graph import trace
from framework.core.placement import on_host, on_place
from prim.dtypes import REAL, float16, float32, float64
from prim.shapes import type_of
from tests.legacy.compiler.cpu.test_llvm_lowering import REGISTERED, awkward
from tests.places import agree_on_both, in_place

RNG = np.random.default_rng(0)


def on_gpu(op, *arrays, **attrs):
    return on_host(op(*(on_place(x, fw.CUDAPlace()) for x in arrays), **attrs))


def applications(op):
    choices = {
        "logarithm": [{"base": 2}, {"base": 10}],
        "cast": [{"dtype": dtype} for dtype in REAL],
        "power": [{"exponent": e} for e in (0, 2, 7, -1, 0.5, -0.5, 1.5, 0.3, -2.2, 40)],
    }
    is_selection = op.name in ("where", "select")
    for dtype, attrs in itertools.product(REAL, choices.get(op.name, [{}])):
        dtypes = [np.dtype(bool), dtype, dtype] if is_selection else [dtype] * len(op.partials)
        accepts = LOWERINGS[op.name].accepts or (lambda *_: True)
        if (dtype.kind in op.accepts or is_selection or op is prim.cast) and accepts(dtypes, attrs):
            yield dtypes, attrs


@pytest.mark.parametrize("name", REGISTERED)
def test_every_lowering_compiles_for_every_dtype_and_treats_special_values_as_numpy_does(name):
    op = prim.ops()[name]
    for dtypes, attrs in applications(op):
        with np.errstate(all="ignore"):
            arrays = [x.ravel() for x in np.meshgrid(*map(awkward, dtypes))]
        expected = op(*arrays, **attrs)
        if name == "power" and dtypes == [float16]:
            # NumPy's float16 loop alone does not take the exponent 0.5 for a square root.
            with np.errstate(over="ignore"):
                expected = op(arrays[0].astype(float32), **attrs).astype(float16)
        found = on_gpu(op, *arrays, **attrs)
        assert found.dtype == expected.dtype
        if not LOWERINGS[name].approximate or found.dtype.kind != "f":
            assert_array_equal(found, expected, err_msg=f"{dtypes} {attrs}")
            continue
        limits = np.finfo(found.dtype)
        tolerances = {"rtol": 8 * limits.eps, "atol": 2 * limits.smallest_subnormal}
        assert_allclose(found, expected, **tolerances, err_msg=f"{dtypes} {attrs}")


def worst_ulps(found, function, *arrays):
    with mpmath.workprec(1300):
        exact = [function(*map(mpmath.mpf, map(float, xs))) for xs in zip(*arrays, strict=True)]
        units = [float(np.spacing(found.dtype.type(abs(value)))) for value in exact]
        return max(abs(float(x) - y) / unit for x, y, unit in zip(found, exact, units, strict=True))


def over_the_range(dtype, count=400):
    limits = np.finfo(dtype)
    exponents = RNG.integers(limits.minexp - limits.nmant + 1, limits.maxexp, count)
    return np.ldexp(RNG.uniform(0.5, 0.999, count), exponents).astype(dtype)


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize(("name", "allowed"), [("sin", 3), ("cos", 3), ("tan", 6)])
def test_circular_functions_of_huge_angles(name, allowed, dtype):
    # The last is the float64 that lies closest to a multiple of pi / 2.
    hardest = [2.0**16, 2.0**35 + 1, 1e22, *[np.ldexp(6381956970095103, 797)] * (dtype == float64)]
    x = np.concatenate([over_the_range(dtype), np.array(hardest, dtype)])
    x = np.concatenate([x, -x])
    assert worst_ulps(on_gpu(prim.ops()[name], x), getattr(mpmath, name), x) <= allowed


@pytest.mark.parametrize("dtype", [float32, float64])
def test_powers_and_logarithms_need_no_c_library(dtype):
    x = np.concatenate([over_the_range(dtype), RNG.uniform(0.9, 1.1, 200).astype(dtype)])
    # Results over the whole range, where an error in the logarithm is magnified most.
    y = (RNG.uniform(-0.9, 0.9, x.size) * np.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
    assert worst_ulps(on_gpu(prim.pow, x, y), mpmath.power, x, y) <= 1.5
    for base in (2, 10):
        found = on_gpu(prim.logarithm, x, base=base)
        assert worst_ulps(found, lambda z, base=base: mpmath.log(z, base), x) <= 1
        whole = np.arange(11, dtype=dtype)
        powers = np.array([base**k for k in range(11)], dtype)
        assert_array_equal(on_gpu(prim.logarithm, powers, base=base), whole)
        assert_array_equal(on_gpu(prim.pow, np.array(base, dtype), whole), powers)


@pytest.mark.parametrize("dtype", [float32, float64])
def test_a_remainder_is_exact_however_large_the_quotient(dtype):
    x, y = (over_the_range(dtype) * RNG.choice([-1, 1], 400).astype(dtype) for _ in range(2))
    assert_array_equal(on_gpu(prim.remainder, x, y), np.remainder(x, y))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70_001,), (0,)),
        ((3, 5), (1,)),
        ((1031, 77), (1,)),
        ((5, 9001), (1,)),
        ((9001, 21), (0,)),
        ((131, 301), (0,)),
        ((7, 33, 5, 19), (0, 2)),
        ((7, 33, 5, 19), (1, 3)),
    ],
)
def test_reductions(shape, axes):
    whole = RNG.integers(-99, 100, shape)
    for x in (whole, whole.astype(float32), np.asfortranarray(whole.astype(float64))):
        assert_array_equal(on_gpu(prim.reduce_sum, x, axis=axes), x.sum(axes))
    for x in (whole.astype(float16), whole.astype(np.int8), whole > 98):
        assert_array_equal(on_gpu(prim.reduce_max, x, axis=axes), x.max(axes))


def test_more_reductions_in_one_kernel_than_shared_memory_holds():
    x = RNG.normal(size=(700, 3))

    def sums(x):
        terms = list(itertools.accumulate([x] * 30, lambda term, x: prim.tanh(term + x)))
        return [prim.reduce_sum(term, 0) for term in terms]

    found = CompiledGraph(trace(sums, [type_of(x)]))([x], fw.CUDAPlace())
    assert_allclose(list(map(on_host, found)), sums(x), rtol=1e-11)


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: (x.mT + 0).mT,
    "gaps": lambda x: fw.repeat_interleave(x, 2, -1)[..., ::2],
    "padded": lambda x: fw.concat([x, x], -1)[..., : x.shape[-1]],
    "backwards": lambda x: fw.concat([x.flip(0), x.flip(0)])[: len(x)][::-1],
}


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((33, 17), (17, 21)),
        ((9, 2301), (2301, 11)),
        ((3, 10, 12), (3, 12, 9)),
        ((2, 1, 10, 12), (3, 12, 9)),
        ((4, 10, 12), (12, 9)),
        ((10, 12), (4, 12, 9)),
        ((50, 3, 3), (50, 3, 2)),
        ((41, 300), (300, 1)),
        ((1, 300), (300, 41)),
        ((13, 1), (1, 14)),
    ],
)
def test_products_in_any_layout(left, right):
    a, b = (RNG.integers(-3, 4, shape) for shape in (left, right))
    for dtype in ("int64", "float16", "float32"):
        found = fw.to_tensor(a, dtype, "gpu") @ fw.to_tensor(b, dtype, "gpu")
        assert_array_equal(found.numpy(), a @ b)
    x, y = (fw.to_tensor(z, "float64", "gpu") for z in (a, b))
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        assert_array_equal((first(x) @ second(y)).numpy(), a @ b)


def test_tf32_is_off_until_it_is_asked_for():
    a, b = RNG.normal(size=(2, 512, 512)).astype(float32)
    x, y = (fw.to_tensor(z, place="gpu") for z in (a, b))
    exact = a.astype(float64) @ b
    for multiply in (fw.matmul, fw.jit.to_static(fw.matmul)):
        errors = []
        for enabled in (None, True, False):
            if enabled is not None:
                fw.device.cuda.set_tf32(enabled)
            errors.append(np.abs(multiply(x, y).numpy() - exact).max())
        assert errors[0] == errors[2] < 5e-4 and errors[1] > 5e-3


@pytest.mark.parametrize("shape", [(1,), (9,), (3, 65), (4099,)])
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_is_stable_and_puts_nan_above_all(shape, descending):
    x = RNG.integers(-5, 6, shape).astype(float32)
    x[RNG.random(shape) < 0.1] = np.nan
    for axis in range(len(shape)):
        attrs = {"axis": axis, "descending": descending}
        assert_array_equal(on_gpu(prim.argsort, x, **attrs), prim.argsort(x, **attrs))
        assert_array_equal(on_gpu(prim.argmax, x, axis=axis), x.argmax(axis))
    edges = np.sort(x)
    found = on_gpu(prim.searchsorted, edges, x, right=descending)
    assert_array_equal(found, prim.searchsorted(edges, x, right=descending))


@pytest.mark.parametrize("shape", [(256,), (257,), (3, 1000, 2), (70_001,)])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_cumulative_sums(shape, reverse):
    x = RNG.integers(-9, 10, shape).astype(float32)
    attrs = {"axis": int(np.argmax(shape)), "reverse": reverse}
    assert_array_equal(on_gpu(prim.cumsum, x, **attrs), prim.cumsum(x, **attrs))


@pytest.mark.parametrize("dtype", [float16, float32, float64])
@pytest.mark.parametrize("count", [50, 3001])
def test_a_scatter_adds_in_order_and_so_gives_the_cpu_s_bits(count, dtype):
    updates = RNG.normal(size=(count, 3)).astype(dtype)
    rows = RNG.integers(-11, 11, count)
    found = on_gpu(prim.scatter_add, updates, rows, shape=(11, 3))
    assert_array_equal(found, prim.scatter_add(updates, rows, shape=(11, 3)))


def test_sizes_that_depend_on_the_data():
    x = RNG.normal(size=(37, 3, 5))

    def picked():
        y = fw.to_tensor(x)
        return fw.nonzero(y > 1), fw.nonzero(y > 9), fw.jit.to_static(lambda y: y[y > 0] * 2)(y)

    agree_on_both(picked, 0)


def draws():
    return [
        *(fw.rand([3, 1001], dtype) for dtype in ("float16", "float32", "float64")),
        fw.randint(-5, 2**50, [77]),
        fw.randperm(301),
        fw.nn.functional.dropout(fw.ones([515])),
        fw.multinomial(fw.arange(9.0), 40, replacement=True),
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static], ids=["eager", "compiled"])
def test_draws_are_the_cpu_s(wrap):
    function = wrap(draws)
    agree_on_both(lambda: [function(), function(), fw.rand([2])], 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_draws_are_the_cpu_s_but_for_the_rounding_of_a_logarithm_and_a_cosine(dtype):
    fw.seed(3)
    expected = fw.randn([20_001], dtype).numpy()
    fw.seed(3)
    with in_place("gpu"):
        assert_allclose(fw.randn([20_001], dtype).numpy(), expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static], ids=["eager", "compiled"])
def test_errors_that_depend_on_the_data_are_the_cpu_s(wrap):
    x = fw.ones([4, 4]).cuda()
    with pytest.raises(IndexError, match="4"):
        wrap(fw.gather)(x, fw.to_tensor([0, 4], place="gpu"))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        wrap(fw.linalg.solve)(x, x)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        wrap(fw.linalg.cholesky)(-x)
