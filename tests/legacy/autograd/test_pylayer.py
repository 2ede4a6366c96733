"""`PyLayer` at first order."""

import gc
import weakref

import numpy as np
import pytest

import framework as fw
from framework.autograd import PyLayer


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else fw.jit.to_static(full_graph=True)


def tensor(data, grad=True):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


class Reversed(PyLayer):
    """Its backward is not its forward's derivative, so the tests see which of them is used."""

    @staticmethod
    def forward(ctx, x, *, strength):
        assert not fw.is_grad_enabled()
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, g):
        return -ctx.strength * g


class PeakScaled(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.peak = x.numpy().max()
        return fw.to_tensor(x.numpy() * ctx.peak)

    @staticmethod
    def backward(ctx, g):
        return fw.to_tensor(g.numpy() * ctx.peak)


def test_backward_is_honoured_inside_and_outside(mode):
    x = tensor([[1.0], [2.0]])
    assert mode(lambda x: fw.grad(Reversed.apply(x * x, strength=3), x)[0])(x).tolist() == [
        [-6.0],
        [-12.0],
    ]
    mode(lambda x: Reversed.apply(x * x, strength=3))(x).backward()
    assert x.grad.tolist() == [[-6.0], [-12.0]]


def test_numpy_methods_run_on_each_call_s_values(mode):
    f = mode(lambda x: [y := PeakScaled.apply(x), fw.grad(y, x)[0]])
    assert [[r.tolist() for r in f(tensor([1.0, peak]))] for peak in (2.0, 3.0)] == [
        [[2, 4], [2, 2]],
        [[3, 9], [3, 3]],
    ]
    assert mode(fw.func.vmap(PeakScaled.apply))(tensor([[1.0, 2.0], [3.0, 1.0]])).tolist() == [
        [2, 4],
        [9, 3],
    ]


def test_numpy_methods_serve_an_open_batch_size():
    with fw.static.program_guard(program := fw.static.Program()):
        x = fw.static.data("x", [None, 1], "float64")
        x.stop_gradient = False
        (slope,) = fw.static.gradients(PeakScaled.apply(x), x)
    assert fw.static.Executor().run(program, {"x": [[1.0], [5.0]]}, [slope])[0].tolist() == [
        [5.0],
        [5.0],
    ]


def test_several_arguments_results_and_a_closure(mode):
    gain = tensor(1.0, grad=False)

    class Split(PyLayer):
        @staticmethod
        def forward(ctx, x, count, pair):
            doubled, constant = x * 2, x + 1
            ctx.save_for_backward(doubled + pair[0])
            ctx.mark_non_differentiable(constant)
            return doubled, x * 3, constant, count + 1, "text"

        @staticmethod
        def backward(ctx, g, unused, *_):
            return (g + unused) * ctx.saved_tensor()[0] * gain, None, None

    @mode
    def f(x, other):
        doubled, _, constant, count, text = Split.apply(x, fw.to_tensor(1), [other, 5])
        assert constant.stop_gradient and text == "text"
        return count, *fw.grad(doubled, [x, other])

    assert [r.tolist() for r in f(tensor(2.0), tensor(1.0))] == [2, 5.0, 0.0]
    gain.set_value(np.array(10.0))
    assert f(tensor(2.0), tensor(1.0))[1].tolist() == 50.0


def test_a_draw_in_forward_is_seen_by_backward(mode):
    class Noisy(PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = fw.rand([3], "float64")
            return x * ctx.noise

        @staticmethod
        def backward(ctx, g):
            return g * ctx.noise

    f = mode(lambda x: [y := Noisy.apply(x), fw.grad(y, x)[0]])
    (y, slope), (again, _) = f(tensor([1.0] * 3)), f(tensor([1.0] * 3))
    assert y.tolist() == slope.tolist() != again.tolist()


@pytest.mark.parametrize(
    "returned, message", [(lambda g: (g, g), "1, not 2"), (lambda g: g.sum(), r"shape \[\]")]
)
def test_a_wrong_backward_is_named(mode, returned, message):
    class Wrong(PyLayer):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: returned(g))

    with pytest.raises(ValueError, match=f"Wrong.backward.*{message}"):
        mode(lambda x: fw.grad(Wrong.apply(x), x))(tensor([1.0, 2.0]))


def test_forward_mode_needs_a_jvp(mode):
    with pytest.raises(NotImplementedError, match="Reversed has no forward derivative"):
        mode(lambda x: fw.func.jvp(lambda x: Reversed.apply(x, strength=1), [x], [x]))(tensor(1.0))


def test_a_saved_result_makes_no_cycle():
    class Exp(PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := fw.exp(x))
            return y

    gc.disable()
    try:
        array = weakref.ref(Exp.apply(tensor([1.0, 2.0])).value.inner)
        assert array() is None
    finally:
        gc.enable()


class NumpySine(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return fw.to_tensor(np.sin(x.numpy()))

    @staticmethod
    def backward(ctx, change):
        return fw.to_tensor(change.numpy() * np.cos(ctx.saved_tensor()[0].numpy()))

    jvp = backward


@pytest.mark.parametrize(
    "jacobian",
    [
        fw.func.jacrev(NumpySine.apply),
        fw.func.jacfwd(NumpySine.apply),
        lambda x: fw.autojac.jac(NumpySine.apply(x), x)[0],
        lambda x: fw.autograd.jacobian(NumpySine.apply(x), x),
    ],
)
def test_jacobians_through_rules_written_in_numpy(mode, jacobian):
    x = np.array([0.5, 1.0, 2.0])
    np.testing.assert_allclose(
        mode(jacobian)(fw.to_tensor(x, stop_gradient=False)), np.diag(np.cos(x))
    )


def test_a_layer_written_in_numpy_maps_over_any_number_of_rows():
    slopes = fw.func.vmap(fw.func.grad(lambda x: NumpySine.apply(x).sum()))
    compiled = fw.jit.to_static(
        slopes, input_spec=[fw.static.InputSpec([None, 2], "float64")], full_graph=True
    )
    for rows in (0, 3):
        x = np.arange(2.0 * rows).reshape(rows, 2)
        for function in (slopes, compiled):
            np.testing.assert_allclose(function(x).numpy(), np.cos(x), strict=True)


class FirstOnly(PyLayer):
    @staticmethod
    def forward(ctx, x, y):
        return x * y

    @staticmethod
    def backward(ctx, g):
        return g, None


def test_a_gradient_of_none_leaves_grad_unset(mode):
    x, direct, behind, twice = (tensor(2.0) for _ in range(4))

    @mode
    def step():
        y = FirstOnly.apply(x, direct) + FirstOnly.apply(x, fw.sin(behind))
        (y + FirstOnly.apply(x, twice) + 5 * twice).backward()

    step()
    assert (direct.grad, behind.grad) == (None, None)
    assert (x.grad.item(), twice.grad.item()) == (3, 5)


def test_a_gradient_of_none_counts_as_unused_but_one_of_zero_does_not(mode):
    @mode
    def gradients(x, y, z):
        return fw.grad(FirstOnly.apply(x, y) + fw.floor(z), [x, y, z], allow_unused=True)

    found = gradients(tensor(2.0), tensor(3.0), tensor(0.5))
    assert [g if g is None else g.item() for g in found] == [1, None, 0]
