"""Taylor mode through `jet`: values at high order, and cost."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.func import jet

POINT = np.float64(0.3)


def function(x):
    return fw.tanh(x) * fw.exp(fw.sin(x)) / fw.sqrt(2 + x * x)


def exact(order):
    with mpmath.workdps(60):
        formula = lambda x: mpmath.tanh(x) * mpmath.exp(mpmath.sin(x)) / mpmath.sqrt(2 + x * x)  # noqa: E731
        return float(mpmath.diff(formula, mpmath.mpf(POINT), order))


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


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_streams_of_tanh_keep_their_digits_where_it_has_rounded_to_one(dtype, compiled):
    points = [-30.0, -12.0, 0.25, 25.0]

    def terms(x):
        ones = fw.ones_like(x)
        return jet(fw.tanh, (x,), ([ones, ones, *[0 * ones] * 4],))[1]

    found = (fw.jit.to_static(terms) if compiled else terms)(fw.to_tensor(points, dtype))
    for order, term in enumerate(found, 1):
        with mpmath.workdps(90):
            expected = [
                float(mpmath.diff(lambda t, x=x: mpmath.tanh(x + t + t * t / 2), 0, order))
                for x in points
            ]
        assert_allclose(term.numpy(), expected, rtol=100 * np.finfo(dtype).eps)


def test_each_substitute_differs_from_its_op_by_a_constant():
    ops = [op for op in prim.ops().values() if getattr(op, "up_to_constant", None)]
    assert ops
    for op in ops:
        for sample in op.samples:
            operands = sample.draw(np.random.default_rng(0))
            assert np.ptp(op(*operands) - op.up_to_constant(*operands)) < 1e-14, op.name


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


@pytest.mark.parametrize("within", [fw.tanh, lambda z: fw.logcumsumexp(z, 0)])
def test_an_eager_laplacian_carries_its_sum_as_one_stream(within):
    rows = []
    weights = np.random.default_rng(0).normal(size=(5, 5))

    def kernel(x):
        rows.append(x.size // 5)
        return x @ weights

    product = prim.families.LinearOp(
        "counted_product",
        doc="",
        kernel=kernel,
        infer=lambda x: x,
        transpose=lambda g, _: g @ weights.T,
        batch=lambda _, x: product(x),
    )
    x = fw.to_tensor(np.linspace(0, 1, 5))
    found = fw.func.laplacian(lambda x: product(within(x * x)))(x)
    assert sum(rows) == 5 + 2
    hessian = fw.func.jacrev(fw.func.jacrev(lambda x: within(x * x) @ fw.to_tensor(weights)))(x)
    assert_allclose(found, np.trace(hessian.numpy(), axis1=1, axis2=2))
