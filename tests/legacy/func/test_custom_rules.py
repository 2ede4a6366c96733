"""`custom_jvp` and `custom_vjp`, against derivatives worked out by hand."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.func import custom_jvp, custom_vjp, grad, hessian, jacfwd, jet, jvp, scan, vmap

X = np.array([0.3, -0.7, 1.1])
SIGMOID = 1 / (1 + np.exp(-X))


@custom_jvp
def softplus(x):
    return fw.log(1 + fw.exp(x))


@softplus.defjvp
def softplus_jvp(primals, tangents):
    return softplus(*primals), fw.sigmoid(*primals) * tangents[0]


@custom_vjp
def scaled_sine(x, y):
    return fw.sin(x) * y


scaled_sine.defvjp(
    lambda x, y: (scaled_sine(x, y), (fw.cos(x) * y, fw.sin(x))),
    lambda saved, g: (saved[0] * g, saved[1] * g),
)


def summed(f):
    return lambda *args: f(*args).sum()


def test_a_forward_rule_serves_both_modes_where_the_function_itself_overflows(call):
    far = np.array([800.0, 0.0])
    assert_allclose(call(grad(summed(softplus)), far), [1, 0.5])
    assert_allclose(call(lambda x: jvp(softplus, (x,), (x + 1,))[1], far), [801, 0.5])


@pytest.mark.parametrize("outer", [grad, jacfwd])
@pytest.mark.parametrize("inner", [grad, jacfwd])
def test_higher_orders_differentiate_a_forward_rule(call, outer, inner):
    assert_allclose(call(vmap(outer(inner(softplus))), X), SIGMOID * (1 - SIGMOID))
    assert_allclose(call(outer(inner(softplus)), X[0]), (SIGMOID * (1 - SIGMOID))[0])


def test_taylor_mode_through_a_forward_rule(call):
    terms = call(lambda x: jet(softplus, (x,), ([fw.ones_like(x), None, None],))[1], X)
    assert_allclose(terms[2], SIGMOID * (1 - SIGMOID) * (1 - 2 * SIGMOID))


def test_higher_orders_differentiate_the_residuals_of_a_reverse_rule(call):
    assert_allclose(call(vmap(grad(grad(scaled_sine))), X, 2 * X), -np.sin(X) * 2 * X)
    assert_allclose(call(grad(grad(scaled_sine), 1), X[0], X[1]), np.cos(X[0]))


def test_a_rule_that_is_not_the_derivative_is_obeyed_on_the_tape(call):
    @partial(custom_vjp, nondiff_argnums=(0,))
    def clipped(limit, x):
        return x

    clipped.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (g.clip(-limit, limit),))

    def slope(x):
        x.stop_gradient = False
        return fw.grad((clipped(1.0, x=x) ** 2).sum(), x)[0]

    assert_allclose(call(slope, X), [0.6, -1, 1])


def test_an_implicit_derivative_runs_its_solver_once():
    solves = []

    @custom_vjp
    def root(a):
        solves.append(a)
        return fw.to_tensor(np.sqrt(a.numpy()))

    root.defvjp(lambda a: (y := root(a), y), lambda y, g: (g / (2 * y),))
    assert_allclose(grad(grad(root))(fw.to_tensor(4.0, "float64")), -1 / 32)
    assert len(solves) == 1


def test_trees_numbers_and_integers_as_arguments(call):
    @custom_jvp
    def f(p, scale, count):
        return {"y": p["a"] * p["b"] * scale, "n": count + 1}

    @f.defjvp
    def _(primals, tangents):
        (p, scale, _), (dp, _, _) = primals, tangents
        return f(*primals), {"y": 10 * (dp["a"] * p["b"] + p["a"] * dp["b"]) * scale, "n": None}

    found = call(grad(lambda p: f(p, 0.1, fw.to_tensor(2))["y"].sum()), {"a": X, "b": 2 * X})
    assert_allclose([found["a"], found["b"]], [2 * X, X])


def test_a_rule_for_each_argument(call):
    @custom_jvp
    def f(x, y):
        return x * y

    f.defjvps(lambda dx, out, x, y: 2 * dx * out / x, None)
    assert_allclose(call(grad(summed(f), (0, 1)), X, X + 2), [2 * (X + 2), 0 * X])


def test_inside_a_scan_and_a_hessian(call):
    twice = lambda x: scan(lambda h, _: (softplus(h), None), x, length=2)[0].sum()  # noqa: E731
    outer = (1 + np.exp(X)) / (2 + np.exp(X))
    assert_allclose(call(grad(twice), X), outer * SIGMOID)
    assert_allclose(call(hessian(summed(softplus)), X), np.diag(SIGMOID * (1 - SIGMOID)))


def test_as_a_method():
    class Scaler:
        factor = 3.0

        @partial(custom_jvp, nondiff_argnums=(0,))
        def scale(self, x):
            return x

        scale.defjvp(lambda self, primals, tangents: (primals[0], self.factor * tangents[0]))

    assert float(grad(Scaler().scale)(1.0)) == 3


def closing_over(w, x):
    f = custom_jvp(lambda x: x * w)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * w))
    return f(x).sum()


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_closing_over_a_differentiated_value_is_an_error_and_not_a_zero(call, transform):
    with pytest.raises(TypeError, match="closes over a tensor that needs a derivative"):
        call(transform(closing_over), X, X)
    assert_allclose(call(transform(closing_over, 1), X, X), X)


def with_rule(fwd, bwd):
    f = custom_vjp(fw.sin)
    f.defvjp(fwd, bwd)
    return grad(summed(f))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (custom_jvp(fw.sin), RuntimeError, "no rule yet: call defjvp"),
        (with_rule(fw.sin, None), TypeError, "must return a pair"),
        (with_rule(lambda x: (x, x), lambda x, g: g), TypeError, "a tuple with a cotangent"),
        (with_rule(lambda x: (x, x), lambda x, g: (g[:1],)), ValueError, "returned shape"),
        (with_rule(lambda x: (x, fw.rand([3])), lambda r, g: (g,)), RuntimeError, "random"),
        (jacfwd(lambda x: scaled_sine(x, x)), NotImplementedError, "no forward derivative"),
    ],
)
def test_misuse_is_named(function, error, message):
    with pytest.raises(error, match=message):
        function(fw.to_tensor(X))
