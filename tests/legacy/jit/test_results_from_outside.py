"""A tensor that was computed before a recording began is no leaf inside it."""

import operator

import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.static.nn import cond

CHANGES = {
    "add_": lambda h, w: h.add_(w * w),
    "copy_": lambda h, w: h.copy_(h + w * w),
    "fill_": lambda h, w: h.fill_(2.0),
    "set_value": lambda h, w: h.set_value(h + w),
    "item": lambda h, w: operator.setitem(h, 0, 3 * w[1]),
    "view": lambda h, w: h[:1].add_(w[:1]),
    "is_leaf": lambda h, w: h if h.is_leaf else h.scale_(2.0),
}
SETTINGS = {
    "plain": lambda change: change(),
    "no_grad": lambda change: fw.no_grad()(change)(),
    "cond": lambda change: cond(fw.ones([]) > 0, lambda: 0 * change(), lambda: fw.zeros([])),
    "scan": lambda change: fw.func.scan(lambda carry, _: (carry, change()), 0.0, length=2),
}


def three_calls(wrap, change, setting, is_argument):
    w = fw.to_tensor([2.0, 3.0], stop_gradient=False)
    h = w * w

    @wrap
    def function(given):
        tensor = given if is_argument else h

        def apply():
            change(tensor, w)
            return fw.ones([])

        setting(apply)
        return (tensor * tensor * w).sum()

    seen = []
    for _ in range(3):
        y = function(h if is_argument else None)
        seen += [y.item(), *fw.grad(y, w)[0].tolist(), h.is_leaf, h.stop_gradient]
    return seen


@pytest.mark.parametrize("is_argument", [False, True], ids=["captured", "argument"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_does_what_it_does_eagerly(change, setting, is_argument):
    case = CHANGES[change], SETTINGS[setting], is_argument
    compiled = three_calls(fw.jit.to_static(full_graph=True), *case)
    assert_allclose(compiled, three_calls(lambda function: function, *case), rtol=1e-6)


def test_a_running_total_keeps_its_gradient_from_call_to_call():
    w = fw.ones([], requires_grad=True)
    total = fw.zeros([])
    add = fw.jit.to_static(lambda x: total.copy_(total + w * x) * 1, full_graph=True)
    slopes = [fw.grad(add(fw.to_tensor(x)), w)[0].item() for x in (1.0, 10.0, 100.0)]
    assert slopes == [1, 11, 111]


def test_a_branch_of_a_program_may_change_a_computed_value():
    program = fw.static.Program()
    with fw.static.program_guard(program):
        x = fw.static.data("x", [])
        x.stop_gradient = False
        h = x * x
        cond(x > 0, lambda: h.copy_(h * x), lambda: h)
        slopes = fw.static.gradients(h, x)
    run = fw.static.Executor().run
    assert [run(program, {"x": x}, slopes)[0] for x in (2.0, -2.0)] == [12, -4]


def test_retain_grads_reaches_the_tensor():
    @fw.jit.to_static
    def square(h):
        h.retain_grads()
        return h * h

    h = 3 * fw.ones([], requires_grad=True)
    with pytest.warns(UserWarning, match="runs deferred"):
        square(h).backward()
    assert h.grad.item() == 6
