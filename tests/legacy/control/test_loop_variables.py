"""What a step of a loop is handed means the same in eager and in traced code."""

import numpy as np
import pytest

import framework as fw
from framework.static.nn import while_loop

MODES = pytest.mark.parametrize(
    "mode", [lambda f: f, fw.jit.to_static(full_graph=True)], ids=["eager", "traced"]
)


def variable(value):
    return fw.to_tensor(value, stop_gradient=False)


@MODES
def test_a_step_assigns_to_items_of_a_loop_variable(mode):
    def multiples(x):
        def fill(k, table):
            table[k] = x * k
            return k + 1, table

        return while_loop(lambda k, _: k < 3, fill, [0, fw.zeros([3])], max_iterations=4)[1]

    x = variable(2.0)
    table = mode(multiples)(x)
    assert table.tolist() == [0.0, 2.0, 4.0] and float(fw.grad(table, x)[0]) == 3.0


@MODES
def test_a_gradient_with_respect_to_a_carried_value_is_partial(mode):
    def step(carry, _):
        q, p = carry
        return (q, q * p), fw.grad(q * q * p, q)[0]

    slopes = mode(lambda q: fw.func.scan(step, (q, 2 * q), length=2)[1])(variable(3.0))
    assert slopes.tolist() == [2 * 3 * 6, 2 * 3 * 18]


@MODES
def test_a_gradient_with_respect_to_a_weight_that_stays_within_its_step(mode):
    w = variable(2.0)

    def step(total, x):
        return total + x, fw.grad(total * w * w, w)[0]

    assert mode(lambda xs: fw.func.scan(step, 1.0, xs)[1])(fw.to_tensor([2.0, 5.0])).tolist() == [
        4.0,
        12.0,
    ]


@pytest.mark.parametrize(("start", "factor", "slopes"), [(0, 1, [1, 4, 12]), (1, 0, [4, 4, 4])])
def test_a_gradient_through_earlier_steps_is_not_traced(start, factor, slopes):
    w = variable(2.0)

    @fw.jit.to_static
    def f():
        def step(c, _):
            return c * w if factor else c, fw.grad(c * w, w)[0]

        return fw.func.scan(step, w if start else 1.0, length=3)[1]

    with pytest.warns(UserWarning, match="may pass through earlier steps"):
        np.testing.assert_array_equal(f(), slopes)
