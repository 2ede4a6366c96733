"""Inside a transform, nothing makes a constant of a differentiated value unless it is asked to."""

import copy
import math

import numpy as np
import pytest

import framework as fw
from framework import func

SLOPES = {
    "grad": func.grad,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (1.0,))[1],
    "jet": lambda f: lambda x: func.jet(f, (x,), ([1.0, 0.0],))[1][0],
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "compiled": lambda f: fw.jit.to_static(func.grad(f)),
}
LOSSES = {
    "float": float,
    "math": math.sin,
    "item": lambda x: x.item(),
    "numpy": lambda x: x.numpy(),
    "tolist": lambda x: x.tolist(),
    "asarray": np.asarray,
    "deepcopy": copy.deepcopy,
    "to_tensor": fw.to_tensor,
    "list": lambda x: fw.to_tensor([x, 2 * x]).sum(),
    "full": lambda x: fw.full([2], x).sum(),
    "linspace": lambda x: fw.linspace(0, x, 3).sum(),
}


@pytest.mark.parametrize("slope", SLOPES.values(), ids=SLOPES)
@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_losing_a_derivative_is_an_error(slope, lose):
    with pytest.raises(TypeError, match=r"would lose its derivative \(at .*\.py:\d+\)"):
        slope(lambda x: x * lose(x))(fw.to_tensor(2.5))


@pytest.mark.parametrize("name", ["grad", "jvp", "jet"])
def test_printing_branching_and_detaching_work(name):
    def f(x):
        assert f"{x:.1f}" == "2.5"
        assert "2.5" in repr(x)
        fw.testing.assert_tree_all_finite(x)
        flagged = x * 1
        flagged.stop_gradient = True
        return x * (int(x) + x.detach().item() + flagged) if x and x > 0 else x

    assert SLOPES[name](f)(fw.to_tensor(2.5)).item() == 2 + 2.5 + 2.5


def test_no_grad_allows_reading_only_where_it_cuts_the_derivative():
    def f(x):
        with fw.no_grad():
            scale = x.item()
        return x * scale

    assert func.grad(f)(3.0).item() == 3
    with pytest.raises(TypeError, match="would lose its derivative"):
        func.jvp(f, (3.0,), (1.0,))


def test_an_outer_derivative_is_not_lost_inside_another_transform():
    with pytest.raises(TypeError, match="jacfwd"):
        func.jacfwd(lambda x: func.vmap(lambda y: y * float(x))(fw.ones([2])))(3.0)


def test_a_compiled_pylayer_may_read_in_backward_at_second_order():
    class HalfSquare(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return fw.to_tensor(np.maximum(x.numpy(), 0) ** 2)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensor()
            return grad * 2 * x * fw.to_tensor(x.numpy() > 0)

    fw.testing.check_vjp(HalfSquare.apply, [np.array([-1.0, 2.0])], order=2)


@pytest.mark.parametrize("jacobian", [fw.func.jacfwd, fw.func.jacrev])
@pytest.mark.parametrize("wrapper", [lambda f: f, fw.jit.to_static])
def test_setting_stop_gradient_cuts_every_mode(jacobian, wrapper):
    def product(x):
        factor = x * 1
        factor.stop_gradient = True
        return factor * x

    assert jacobian(wrapper(product))(fw.to_tensor(2.0)).item() == 2


@pytest.mark.parametrize("slope", SLOPES.values(), ids=SLOPES)
def test_a_list_given_as_an_operand_keeps_its_derivatives(slope):
    assert slope(lambda x: x * fw.sum([x, 2 * x]))(fw.to_tensor(2.5)).item() == 15
