import functools
import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.func import grad, hessian, hvp, jacfwd, jacrev, jet, jvp, laplacian, vjp, vmap

POINT = np.float64(0.3)


def function(x):
    return fw.tanh(x) * fw.exp(fw.sin(x)) / fw.sqrt(2 + x * x)


def exact(order):
    with mpmath.workdps(60):
        formula = lambda x: mpmath.tanh(x) * mpmath.exp(mpmath.sin(x)) / mpmath.sqrt(2 + x * x)  # noqa: E731
        return float(mpmath.diff(formula, mpmath.mpf(POINT), order))


def by_tape(f):
    def derivative(x):
        x = x * 1
        x.stop_gradient = False
        return fw.grad(f(x), x, create_graph=True)[0]

    return derivative


# Each turns a scalar function into its derivative of the given order.
STEPS = {
    "grad": (1, grad),
    "jvp": (1, lambda f: lambda x: jvp(f, (x,), (1.0,))[1]),
    "vjp": (1, lambda f: lambda x: vjp(f, x)[1](1.0)[0]),
    "jacfwd": (1, jacfwd),
    "jacrev": (1, jacrev),
    "tape": (1, by_tape),
    "jet": (2, lambda f: lambda x: jet(f, (x,), ([1.0, 0.0],))[1][1]),
    "vmap": (0, lambda f: lambda x: vmap(f)(x + fw.to_tensor(np.array([1.0, 0.0])))[1]),
}


@pytest.mark.parametrize(("outer", "middle"), list(itertools.product(STEPS, repeat=2)))
def test_any_three_transforms_compose(outer, middle):
    for inner in STEPS:
        composed, order = function, 0
        for name in (inner, middle, outer):
            composed, order = STEPS[name][1](composed), order + STEPS[name][0]
        assert float(composed(fw.to_tensor(POINT))) == pytest.approx(exact(order), rel=1e-10), inner


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product(["grad", "jvp", "jacfwd"], repeat=2))
)
def test_nested_perturbations_are_not_confused(outer, inner):
    d_outer, d_inner = STEPS[outer][1], STEPS[inner][1]
    assert (
        float(d_outer(lambda x: x * d_inner(lambda y: x + y)(fw.to_tensor(1.0)))(fw.to_tensor(1.0)))
        == 1
    )


def test_hessian_hvp_and_laplacian():
    rng = np.random.default_rng(0)
    a, x, v = rng.normal(size=(3, 4)), rng.normal(size=3), rng.normal(size=3)
    expected = -(a * np.sin(x @ a)) @ a.T

    def f(x):
        return fw.sin(x @ fw.to_tensor(a)).sum()

    assert_allclose(hessian(f)(x), expected)
    assert_allclose(hvp(f, (x,), (v,)), expected @ v)
    assert_allclose(laplacian(f)(x), np.trace(expected))
    assert_allclose(laplacian(laplacian(f))(x), (np.sin(x @ a) * (a**2).sum(0) ** 2).sum())
    assert_allclose(hessian(lambda p: p["x"] ** 2 * p["y"])({"x": 3.0, "y": 5.0})["x"]["y"], 6)
    assert_allclose(laplacian(lambda x, y: x**2 * y**3, (0, 1))(2.0, 3.0), 2 * 27 + 4 * 18)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("other", ["grad", "jet", "tape", "vmap"])
def test_compiling_at_any_depth(name, other):
    (order, step), (other_order, other_step) = STEPS[name], STEPS[other]
    compiled = functools.partial(fw.jit.to_static, full_graph=True)
    for composed in (
        compiled(step(other_step(function))),
        step(compiled(other_step(function))),
        step(other_step(compiled(function))),
    ):
        assert float(composed(fw.to_tensor(POINT))) == pytest.approx(
            exact(order + other_order), rel=1e-10
        )


def test_transforms_of_the_seed_of_a_compiled_gradient():
    def products(x, seed):
        x.stop_gradient = False
        y = fw.sin(x)

        def pulled(v):
            return fw.grad(y, x, v * v, create_graph=True)[0]

        return (
            jvp(pulled, (seed,), (seed,))[1],
            jet(pulled, (seed,), ([seed, None],))[1][1],
            vmap(pulled)(seed[None])[0],
        )

    x, seed = np.array([0.1, 0.7]), np.array([2.0, 3.0])
    for run in (products, fw.jit.to_static(products, full_graph=True)):
        assert_allclose(
            fw.stack(run(fw.to_tensor(x), fw.to_tensor(seed))),
            np.outer([2, 2, 1], seed**2 * np.cos(x)),
        )
