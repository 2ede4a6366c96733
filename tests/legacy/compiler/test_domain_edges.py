"""Compiled code rounds as eager code does, so what is finite at a domain's edge stays finite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework.compiler.tiles import Tiling
from prim.kernel_tables import LARGE

compiled = fw.jit.to_static(full_graph=True)
modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def differences(r, x, square):
    """Formulas that are exactly 0 in NumPy where `r == x` and `square == r * r`."""
    return [
        r * r - x * x,
        r**2 - x**2,
        square - r * x,
        -(r * x) + square,
        r * (x + 1) - (r + 1) * x,
        (2 * r) * (2 * x) - 4 * square,
        (x * x + r * r) / 2 - ((x + r) / 2) ** 2,
        1 - r * x / square,
        r / x - 1,
    ]


@modes
def test_the_height_of_a_dome_on_its_rim(mode):
    radius = fw.linspace(0.1, 2, 8000)
    assert_array_equal(mode(lambda r, x: fw.sqrt(r * r - x * x))(radius, radius.clone()).numpy(), 0)


@dtypes
@pytest.mark.parametrize("size", [50, 8000])
def test_equal_products_cancel_in_loops(size, dtype):
    r = fw.linspace(0.1, 2, size, dtype)
    for difference in compiled(differences)(r, r.clone(), r * r):
        assert_array_equal(difference.numpy(), 0)


@dtypes
def test_equal_products_cancel_between_the_layers_of_a_tile(dtype):
    first, last = fw.rand([2, 9], dtype), fw.rand([9, 3], dtype)

    @compiled
    def network(x, one):
        h = fw.tanh(x @ first)
        roots = [fw.sqrt(y @ last) for y in differences(h, h * one, h * one * h)]
        return sum(roots).sum()

    arguments = fw.rand([200, 2], dtype), fw.ones([], dtype)
    assert network.explain(*arguments).of(Tiling.TILED)
    assert float(network(*arguments)) == 0


def test_equal_products_cancel_in_a_sum_and_in_a_gradient():
    @compiled
    def both(r, x, t):
        total = (r * r * t - x * x * t).sum()
        return total, fw.grad(total, t)[0]

    r = fw.linspace(0.1, 2, 8000)
    t = fw.to_tensor(np.ones(8000, "float32"), stop_gradient=False)
    for result in both(r, r.clone(), t):
        assert_array_equal(result.numpy(), 0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_arithmetic_gives_numpys_bits_over_the_whole_range(dtype):
    def formulas(a, b, c):
        return [a * b + c, a - b * c, a / b * c, a / 3, a * 1e4 * 1e-4, (a + b) - a, -a * b - c]

    rng = np.random.default_rng(0)
    limits = np.finfo(dtype)
    exponents = rng.integers(limits.minexp - limits.nmant, limits.maxexp, (3, 4000))
    arrays = np.ldexp(rng.uniform(-1, 1, (3, 4000)), exponents).astype(dtype)
    found = compiled(formulas)(*map(fw.to_tensor, arrays))
    with np.errstate(all="ignore"):
        for result, expected in zip(found, formulas(*arrays), strict=True):
            assert_array_equal(result.numpy(), expected)


@dtypes
@pytest.mark.parametrize("function", [fw.cos, fw.exp, fw.log, fw.tanh, lambda x: x**3])
def test_a_function_of_a_constant_rounds_as_that_of_an_argument(function, dtype):
    angles = np.linspace(0.1, 3, 300, dtype=dtype)
    speed = compiled(lambda x: fw.sqrt(function(x) - function(fw.to_tensor(angles))))
    assert_array_equal(speed(fw.to_tensor(angles)).numpy(), 0)


@modes
@dtypes
def test_functions_of_functions_stay_in_their_domains(mode, dtype):
    def compositions(x):
        return [
            fw.acosh(fw.cosh(x)),
            fw.log(1 - fw.tanh(x) ** 2),
            fw.acos(fw.grad(fw.tanh(x), x)[0]),
            fw.sqrt(x - fw.tanh(x)),
            fw.sqrt(x - fw.log1p(x)),
            fw.log(1 - fw.sigmoid(x)),
            fw.log1p(fw.expm1(-x)),
        ]

    x = fw.to_tensor(np.geomspace(1e-12, 9, LARGE, dtype=dtype), stop_gradient=False)
    for result in mode(compositions)(x):
        assert np.isfinite(result.numpy()).all()


@modes
def test_gravity_at_the_orbit_of_pluto(mode):
    metres = np.array([4.4e12, 7.4e12, 1e13], "float32")
    found = mode(lambda r: 1.3e20 * r**-3)(fw.to_tensor(metres))
    assert_allclose(found.numpy(), 1.3e20 / metres.astype("float64") ** 3, rtol=1e-5)
