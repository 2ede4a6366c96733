"""Derivatives of branches and loops: against finite differences, and traced against unrolled."""

import numpy as np
import pytest

import framework as fw
from framework.func import scan
from framework.static.nn import cond, while_loop


def branching(x, w):
    return cond(x.sum() > 0, lambda: fw.sin(x * w), lambda: x * x) + cond(
        x.sum() < 0, lambda: w, lambda: x * x * w
    )


def recurrent(x, w):
    def step(carry, row):
        a, b = carry
        return (fw.tanh(b * row), a + w.sum()), a * row

    (a, _), ys = scan(step, (fw.ones([], x.dtype), w[0]), x, reverse=True)
    return ys + a


def looping(x, w):
    return while_loop(
        lambda k, v: k < 3, lambda k, v: (k + 1, fw.sin(v) * w), [0, x], max_iterations=4
    )[1]


def shrinking(x, w):
    return while_loop(
        lambda v: (v * v).sum() > 0.1, lambda v: fw.sin(v) * w, [x], max_iterations=3
    )[0]


X, W = np.array([0.7, -0.3]), np.array([0.5, 0.9])


@pytest.mark.parametrize("function, order", [(branching, 3), (recurrent, 3), (looping, 2)])
def test_reverse_mode_in_both_engines(function, order):
    fw.testing.check_vjp(function, [fw.to_tensor(X), fw.to_tensor(W)], order=order)


TRANSFORMS = {
    "hessian": lambda f, x, w: fw.func.hessian(lambda w: f(x, w).sum())(w),
    "grad of jvp": lambda f, x, w: fw.func.grad(
        lambda w: fw.func.jvp(lambda x: f(x, w), [x], [w])[1].sum()
    )(w),
    "jet": lambda f, x, w: fw.func.jet(f, [x, w], [[w, x, x], [x, w, w]])[1][2],
    "grad of vmap": lambda f, x, w: fw.func.grad(
        lambda w: fw.func.vmap(lambda x: f(x, w))(fw.stack([x, -x, x / 9])).sum()
    )(w),
    "vmap over a closure": lambda f, x, w: fw.func.vmap(lambda w: f(x, w))(fw.stack([w, w / 9])),
}


@pytest.mark.parametrize("function", [branching, recurrent, looping, shrinking])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_the_ops_agree_with_python_control_flow(function, name):
    with fw.static.program_guard(program := fw.static.Program()):
        result = TRANSFORMS[name](
            function, fw.static.data("x", [2], "float64"), fw.static.data("w", [2], "float64")
        )
    (found,) = fw.static.Executor(compile=False).run(program, {"x": X, "w": W}, [result])
    x, w = fw.to_tensor(X), fw.to_tensor(W)
    if name == "grad of vmap":
        expected = fw.func.grad(lambda w: sum(function(row, w).sum() for row in (x, -x, x / 9)))(w)
    elif name == "vmap over a closure":
        expected = fw.stack([function(x, w), function(x, w / 9)])
    else:
        expected = TRANSFORMS[name](function, x, w)
    np.testing.assert_allclose(found, expected.numpy(), rtol=1e-10, atol=1e-13)
