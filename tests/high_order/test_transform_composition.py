import functools
import itertools
import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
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


def test_jet_to_order_twelve():
    value, terms = jet(function, (POINT,), ([1.0] + [0.0] * 11,))
    assert_allclose(
        [float(value), *map(float, terms)], [exact(order) for order in range(13)], rtol=1e-9
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_jet_through_a_scan(compiled):
    def terms(x):
        def fourth_power(x):
            return fw.func.scan(lambda carry, _: (carry * x, carry), x, fw.zeros([3]))[0]

        return jet(fourth_power, (x,), ([1.0, 0.0, 0.0, 0.0],))[1]

    found = (fw.jit.to_static(terms, full_graph=True) if compiled else terms)(np.array(2.0))
    assert [float(term) for term in found] == [32, 48, 48, 24]


def test_jet_of_trees():
    series = [[{"a": 1.0, "b": 0.0}, {"a": 0.0, "b": 2.0}, {"a": 0.0, "b": 0.0}]]
    _, terms = jet(lambda p: {"product": p["a"] * p["b"]}, [{"a": 0.0, "b": 0.0}], series)
    assert [float(term) for term in terms["product"]] == [0, 0, 6]


def test_the_cost_of_jet_is_polynomial_in_the_order(monkeypatch):
    counter, run = itertools.count(), prim.op.Op.run
    monkeypatch.setattr(prim.op.Op, "run", lambda *args: (next(counter), run(*args))[1])

    def kernels(order):
        before = next(counter)
        jet(lambda x: function(x) ** x + fw.log(x), (POINT,), ([1.0] * order,))
        return next(counter) - before

    assert math.log2(kernels(20) / kernels(10)) < 4


def test_jet_of_a_long_chain_does_not_recurse_along_it():
    def chain(x):
        for _ in range(2000):
            x = x * 1.0001
        return x * x

    assert float(jet(chain, (POINT,), ([1.0, 0.0],))[1][1]) == pytest.approx(2 * 1.0001**4000)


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
