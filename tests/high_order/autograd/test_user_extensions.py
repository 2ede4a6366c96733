"""Users' own ops, at higher orders and under transforms. Each computes sinh."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.autograd import PyLayer
from prim import registry

POINTS = np.array([0.3, -0.8, 1.2])


class Sinh(PyLayer):
    @staticmethod
    def forward(ctx, x):
        y = (fw.exp(x) - fw.exp(-x)) / 2
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensor()
        return g * (fw.exp(x) - y)

    jvp = backward


class NumpySinh(Sinh):
    @staticmethod
    def forward(ctx, x):
        y = fw.to_tensor(np.sinh(x.numpy()))
        ctx.save_for_backward(x, y)
        return y


def register_composite():
    return prim.composite(name="user_sinh")(lambda x: (fw.exp(x) - prim.exp(-x)) / 2)


def register_general():
    op = prim.register_primitive(
        "user_sinh",
        numpy=np.sinh,
        infer=lambda x: x,
        vjp=lambda g, out, x: g * (fw.exp(x) - out),
        jvp=lambda tangents, out, x: tangents[0] * (fw.exp(x) - out),
        batch=lambda _, x: op(x),
    )
    return op


KINDS = {
    "rule in fw": lambda: prim.register_primitive(
        "user_sinh", numpy=np.sinh, derivative=lambda x, y: fw.exp(x) - y
    ),
    "rule in prim": lambda: prim.register_primitive(
        "user_sinh", numpy=np.sinh, derivative=lambda x, y: prim.exp(x) - y
    ),
    "general primitive": register_general,
    "composite": register_composite,
    "PyLayer": lambda: Sinh.apply,
    "PyLayer in NumPy": lambda: NumpySinh.apply,
    "recompute": lambda: lambda x: fw.recompute(lambda: (fw.exp(x) - fw.exp(-x)) / 2),
}


@pytest.fixture(params=KINDS)
def sinh(request):
    yield KINDS[request.param]()
    registry._OPS.pop("user_sinh", None)


def test_check_vjp_passes(sinh):
    fw.testing.check_vjp(sinh, [fw.to_tensor(POINTS[:2])], order=3)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, fw.jit.to_static(full_graph=True)], ids=["eager", "jit"]
)
def test_transforms(sinh, wrap):
    def derivatives(x):
        grad, ones, zeros = fw.func.grad, fw.ones_like(x), fw.zeros_like(x)
        return (
            fw.func.jvp(sinh, [x], [ones])[1],
            fw.func.hessian(lambda x: sinh(x).sum())(x).sum(0),
            fw.func.jet(sinh, [x], [[ones, zeros, zeros]])[1][2],
            fw.func.vmap(grad(grad(grad(grad(sinh)))))(x),
        )

    for order, found in enumerate(wrap(derivatives)(fw.to_tensor(POINTS)), 1):
        np.testing.assert_allclose(
            found.numpy(), (np.cosh if order % 2 else np.sinh)(POINTS), rtol=1e-10
        )


def test_check_vjp_catches_a_backward_that_is_wrong_at_second_order():
    class Detached(Sinh):
        @staticmethod
        def backward(ctx, g):
            return g * fw.cosh(ctx.saved_tensor()[0].detach())

    fw.testing.check_vjp(Detached.apply, [fw.to_tensor(POINTS)], order=1)
    with pytest.raises(AssertionError, match="order 2"):
        fw.testing.check_vjp(Detached.apply, [fw.to_tensor(POINTS)], order=2)
