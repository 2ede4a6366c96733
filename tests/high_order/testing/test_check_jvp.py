import numpy as np
import pytest

import framework as fw
import prim
from framework.testing import check_jvp
from prim.families import Elementwise

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3))
W = RNG.normal(size=(3, 2))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_right_derivatives_pass(dtype):
    def f(x, p, *, axis):
        return (
            fw.nn.functional.softmax(fw.tanh(x @ p["w"]), axis),
            fw.nn.functional.dropout(x**2),
            x > 0,
        )

    check_jvp(f, (X.astype(dtype), {"w": W.astype(dtype)}), {"axis": 0}, order=3)


@pytest.mark.parametrize(
    ("slope", "message"),
    [
        (lambda x, _: 3.001 * x * x, "order 1, output 0, along argument 1"),
        (lambda x, _: 3 * x * prim.stop_gradient(x), "order 2"),
        (lambda x, _: x * np.nan, "NaN"),
    ],
)
def test_a_wrong_rule_is_caught_at_its_order(slope, message):
    cube = Elementwise("cube", doc="", kernel=lambda x: x**3, partials=[slope])
    with pytest.raises(AssertionError, match=message):
        check_jvp(lambda a, b: a + cube(b), (X, X))
    check_jvp(lambda a, b: a + cube(b), (X, X), argnums=0)


def test_a_check_of_nothing_is_refused():
    for function, x in ((fw.abs, np.arange(3)), (fw.argmax, X)):
        with pytest.raises(ValueError, match="no floating"):
            check_jvp(function, (x,))


def test_the_function_may_take_gradients_and_its_state_is_left_alone():
    norm = fw.nn.BatchNorm1D(3)
    before = {name: x.numpy() for name, x in norm.state_dict().items()}
    points = RNG.normal(size=(6, 3)).astype("float32")
    check_jvp(lambda x: fw.grad(fw.sin(norm(x)), x, create_graph=True)[0], [points], order=1)
    fw.testing.assert_trees_all_equal(before, dict(norm.state_dict()))


def test_an_argument_that_is_read_from_elsewhere_is_refused():
    w = fw.to_tensor(W)
    with pytest.raises(ValueError, match="ignores argument 0"):
        check_jvp(lambda _: fw.sin(w), [w])
