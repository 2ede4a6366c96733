"""The checker can fail: each test plants one fault and expects it to be named."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.programs import fetch_plan
from framework.testing import check_vjp
from framework.testing.registry_check import check_registered
from prim.families import Composite, Elementwise, LinearOp

X = np.array([[0.3, -1.2, 0.8], [1.7, 0.5, -0.4], [-0.9, 1.1, 0.2]])


def unary(kernel, slope):
    """An op that stays out of the registry."""
    return Elementwise("planted", doc="", kernel=kernel, partials=[lambda x, _out: slope(x)])


def test_a_rule_that_is_wrong_at_order_1():
    wrong = unary(np.sin, lambda x: -prim.cos(x))
    message = (
        r"order 1, argument 1, prim off: eager and finite differences disagree"
        r".*element \[\d, \d\].* gives"
    )
    with pytest.raises(AssertionError, match=message):
        check_vjp(lambda a, b: a * wrong(b), [X, X])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rule_that_is_wrong_only_at_order_3(dtype):
    second = unary(lambda x: -np.sin(x), prim.cos)
    op = unary(np.sin, unary(np.cos, second))
    check_vjp(op, [X.astype(dtype)], order=2)
    with pytest.raises(AssertionError, match=r"order 3, argument 0.*disagree"):
        check_vjp(op, [X.astype(dtype)], order=4)


def test_a_transposed_rule():
    def product(transpose):
        return LinearOp(
            "planted", doc="", kernel=lambda x: X @ x, infer=lambda x: x, transpose=transpose
        )

    check_vjp(product(lambda g, _x: prim.matmul(X.T, g)), [X])
    with pytest.raises(AssertionError, match=r"order 1.*disagree"):
        check_vjp(product(lambda g, _x: prim.matmul(X, g)), [X])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e3)])
def test_an_error_of_a_thousandth_at_any_scale(scale, offset):
    wrong = unary(np.sin, lambda x: 1.001 * prim.cos(x))
    with pytest.raises(AssertionError, match=r"order 1.*disagree"):
        check_vjp(lambda x: wrong(x) * scale + offset, [X])
    check_vjp(lambda x: fw.sin(x) * scale + offset, [X])


def test_one_wrong_element_of_a_large_input_is_located():
    x = np.random.default_rng(0).uniform(-1, 1, (40, 50))
    x[17, 33] = 3
    wrong = unary(np.sin, lambda x: prim.cos(x) * prim.select(x > 2, 1.01, prim.exp(0 * x)))
    with pytest.raises(AssertionError, match=r"order 1.*disagree.*element \[17, 33\]"):
        check_vjp(wrong, [x])


def test_a_fault_in_the_compiler_alone(monkeypatch):
    class Faulty(fetch_plan.CompiledGraph):
        def __call__(self, arrays, place):
            *lower, highest = super().__call__(arrays, place)
            return [*lower, highest * 1.001]

    monkeypatch.setattr(fetch_plan, "CompiledGraph", Faulty)
    with pytest.raises(AssertionError, match=r"order 3, argument 0.*compiled and eager disagree"):
        check_vjp(fw.tanh, [X], order=3)


def composite(body, kernel=None, vjp=None):
    return Composite("planted", body, kernel=kernel, fused_vjp=vjp, multiple=False)


def test_a_fused_rule_that_is_zero_for_a_cotangent_of_ones():
    def doubled(g, out, _x):
        return 2 * out * (g - prim.reduce_sum(g * out, -1, keepdims=True))

    with pytest.raises(
        AssertionError, match=r"order 1, argument 0, prim off: eager \(no create_graph\)"
    ):
        check_vjp(composite(prim.softmax, vjp=doubled), [X])


def test_a_fused_kernel_that_differs_from_its_decomposition():
    op = composite(
        prim.sin, kernel=lambda x: np.sin(x) + 0.01, vjp=lambda g, _out, x: g * prim.cos(x)
    )
    with pytest.raises(AssertionError, match=r"order 0, forward output 0"):
        check_vjp(op, [X])


def test_a_fault_with_prim_on_alone():
    with pytest.raises(AssertionError, match=r"order 1, argument 0, prim on"):
        check_vjp(
            lambda x: unary(np.sin, prim.sin if prim.is_eager_enabled() else prim.cos)(x), [X]
        )


def test_a_missing_gradient():
    with pytest.raises(AssertionError, match=r"order 1, argument 1.*eager gives 0.0 and finite"):
        check_vjp(lambda a, b: a * b.detach(), [X, X])


def test_nan_fails_even_where_all_sides_have_it():
    with pytest.raises(AssertionError, match=r"order 0.*NaN at element \[0, 1\]"):
        check_vjp(fw.log, [X])
    with pytest.raises(AssertionError, match=r"order 1.*NaN"):
        check_vjp(unary(np.sin, prim.sqrt), [X])


def test_an_atol_of_zero_is_not_the_default():
    wrong = unary(np.sin, lambda x: prim.cos(x) + 1e-7)
    check_vjp(wrong, [X], order=1, rtol=1e-9)
    with pytest.raises(AssertionError, match="atol=0,"):
        check_vjp(wrong, [X], order=1, atol=0, rtol=1e-9)


def test_an_op_without_samples(monkeypatch):
    monkeypatch.setattr(prim.sin, "samples", ())
    with pytest.raises(AssertionError, match="no samples"):
        check_registered("sin", 1)
