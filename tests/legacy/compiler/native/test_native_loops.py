"""Loops that do not return to Python between their steps."""

import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.compiler import compiler_options
from framework.compiler.cpu.reasons import Native
from framework.compiler.fusion.op_calls import Bodies
from framework.compiler.native.reasons import Lowered
from framework.compiler.passes.reasons import GradientReason
from framework.compiler.tiles import Tiling
from framework.func import checkpoint, grad, scan
from framework.static.nn import while_loop
from tests.pinn_cases import check, derivatives_of, make, mean_square, mlp

X = np.array([0.3, -0.7, 1.1])


def calls(explanation):
    return explanation.of(Native.SUMMARY)[0].facts["calls"]


def run(function, *arrays):
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    assert calls(step.explain(*tensors)) == 1 and step.explain(*tensors).of(Lowered.LOOP)
    return fw.tree.map(np.asarray, step(*tensors))


def inside(step, reason):
    loops = step.explain().of(Lowered.LOOP)
    return [[x for x in loop.inside if x.reason is reason] for loop in loops]


def trajectory(field, x):
    def advance(y, dt):
        y = y + dt * field(y + dt / 2 * field(y))
        return y, y

    return scan(advance, x, fw.full([6], 0.1, x.dtype))[1]


def test_a_neural_ode_is_two_loops_of_tiles_with_no_second_forward_pass():
    step = make(lambda params, x: mean_square(trajectory(lambda y: mlp(params, y), x)), [3, 16, 3])
    check(step)
    assert calls(step.explain()) == 1
    assert list(map(len, inside(step, Tiling.TILED))) == [1, 1]


@pytest.mark.parametrize("wrap", [lambda f: f, checkpoint], ids=["plain", "checkpoint"])
def test_a_gradient_in_the_body(wrap):
    def loss(params, x):
        force = wrap(grad(lambda y: mlp(params, y).sum()))
        return mean_square(trajectory(force, x))

    step = make(loss, [2, 8, 8, 1])
    check(step, Lowered.LOOP)
    assert calls(step.explain()) == 1


def test_second_derivatives_in_the_body_go_forward():
    def loss(params, x):
        def residual(total, t):
            points = x + t
            return total + mean_square(derivatives_of(mlp(params, points), points)(0, 0)), None

        return scan(residual, fw.zeros([], x.dtype), fw.to_tensor(X))[0]

    step = make(loss, [2, 8, 8, 1])
    check(step)
    assert calls(step.explain()) == 1 and all(inside(step, GradientReason.FORWARD))


def test_a_while_loop_and_its_gradient():
    def root(a):
        unsettled = lambda x: (abs(x * x - a) > 1e-13).any()  # noqa: E731
        return while_loop(unsettled, lambda x: (x + a / x) / 2, [a], max_iterations=30)[0]

    value, slope = run(lambda a: (root(a), grad(lambda a: root(a).sum())(a)), X + 2)
    assert_allclose(value, np.sqrt(X + 2))
    assert_allclose(slope, 0.5 / np.sqrt(X + 2))


@pytest.mark.parametrize(("limit", "count"), [(None, 7), (3, 3), (7, 7)])
@pytest.mark.parametrize("start", [0, 9])
def test_a_while_loop_takes_just_the_steps_that_it_should(limit, count, start):
    def f(k):
        return while_loop(lambda k: k < 7, lambda k: k + 1, [k], max_iterations=limit)[0]

    assert run(f, start) == max(count, start)


@pytest.mark.parametrize("reverse", [False, True])
def test_carried_values_that_swap_and_results_that_are_operands(reverse):
    def f(a, b, xs):
        return scan(lambda c, x: ((c[1], c[0]), (x, c[0], c[0], b.T)), (a, b), xs, reverse=reverse)

    a = np.arange(4.0).reshape(2, 2)
    (first, second), (same, ys, again, constant) = run(f, a, -a, X)
    assert_allclose([first, second], [-a, a])
    assert_allclose(same, X)
    assert_allclose([ys, again], [[a, -a, a]] * 2)
    assert_allclose(constant, [-a.T] * 3)


def test_an_index_that_leaves_its_range_ends_the_loop_with_its_error():
    def search(x):
        return while_loop(lambda k: x[k] < 5, lambda k: k + 1, [0])[0]

    assert run(search, [1.0, 2.0, 7.0]) == 2
    with pytest.raises(IndexError):
        run(search, [1.0, 2.0, 3.0])


def test_a_loop_that_takes_no_step_raises_nothing_of_its_body():
    def f(x, i):
        return while_loop(lambda y: y > 0, lambda y: y - x[i], [x[0]])[0]

    assert run(f, [-1.0, 2.0], 9) == -1


def test_a_body_with_an_op_of_numpys_stays_in_python():
    step = fw.jit.to_static(lambda x: scan(lambda h, _: (fw.sort(-h), None), x, length=3)[0])
    assert_allclose(step(fw.to_tensor(X)), np.sort(-X))
    assert step.explain(fw.to_tensor(X)).of(Bodies.COMPILED)


def test_the_pass_can_be_switched_off():
    step = fw.jit.to_static(lambda x: scan(lambda h, x: (h + x, h), x[0], x)[1])
    with compiler_options(disable=["native"]):
        assert_allclose(step(fw.to_tensor(X)), [0.3, 0.6, -0.1])
        assert not step.explain(fw.to_tensor(X)).of(Lowered.LOOP)


def test_ctrl_c_ends_an_endless_loop_and_changes_nothing():
    total = fw.zeros([])

    @fw.jit.to_static(full_graph=True)
    def step(x):
        def endless(h, _):
            return while_loop(lambda h: h > 0, lambda h: h * 1.5, [h])[0], None

        total.add_(scan(endless, x, length=4)[0])

    step(fw.to_tensor(-1.0))
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        step(fw.to_tensor(1.0))
    step(fw.to_tensor(-1.0))
    assert float(total) == -2


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_last_carry_that_nothing_uses_takes_no_masks_and_no_zeros(length, reverse):
    def total(h, xs):
        # The last step takes the root of 0, whose slope is infinite.
        return scan(lambda h, x: (fw.sqrt(h * x), h * h), h, xs, reverse=reverse)[1].sum()

    xs = np.linspace(2, 0, length) if length > 1 else np.zeros(1)
    arrays = (np.float64(1.5), xs[::-1].copy() if reverse else xs)
    expected = grad(total, (0, 1))(*map(fw.to_tensor, arrays))
    for found, reference in zip(run(grad(total, (0, 1)), *arrays), expected, strict=True):
        assert np.isfinite(found).all()
        assert_allclose(found, reference)
    explanation = fw.jit.to_static(grad(total)).explain(*map(fw.to_tensor, arrays))
    assert len(explanation.of(Lowered.LOOP)) == (2 if length == 1 else 3)
