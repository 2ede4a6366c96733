import numpy as np
import pytest

import framework as fw
import prim
from framework.programs import fetch_plan
from framework.testing import check_vjp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3))


def test_shapes_outputs_integers_lists_and_keywords():
    def func(rows, pair, index, power, *, scale):
        picked = (rows @ pair[0])[index] * pair[1]
        return {"values": picked**power * scale, "signs": picked > 0, "total": rows.sum()}

    args = [X, [RNG.normal(size=(3, 4)), fw.to_tensor(np.float64(0.7))], np.array([1, 1, 0]), 3]
    check_vjp(func, args, {"scale": 0.5}, order=3)


def test_a_size_that_the_data_decide():
    check_vjp(lambda x: x[x > 0] ** 3 / x[x > 0].mean(), [X], order=3)


def test_argnums_leaves_the_other_arguments_constant():
    check_vjp(lambda a, b: a * b.detach(), [X, X], argnums=0)
    check_vjp(lambda a, b: a.detach() * b, [X, X], argnums=[-1])


@pytest.mark.parametrize("shape", [(), (0, 2), (30, 20)])
def test_scalar_empty_and_large_inputs(shape):
    check_vjp(lambda x: fw.tanh(x) * x.sum(), [np.asarray(RNG.normal(size=shape))], order=3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "func",
    [
        lambda x: prim.softmax(x).sum(-1) - 1,
        lambda x: fw.log(fw.exp(x)),
        lambda x: fw.sin(x) ** 2 + fw.cos(x) ** 2,
    ],
)
def test_derivatives_that_cancel_to_rounding(func, dtype):
    check_vjp(func, [X.astype(dtype)], order=4)


def test_float32_parameters_and_casts_are_differenced_in_float64():
    layer = fw.nn.Linear(3, 4)
    check_vjp(lambda x: fw.tanh(layer(x.astype("float32"))), [X], order=4)
    assert layer.weight.dtype == fw.float32
    assert layer.weight.grad is None


def test_half_precision_saturation_and_masks():
    check_vjp(fw.sin, [X.astype("float16")])
    check_vjp(fw.tanh, [np.array([15.0, -30.0])], order=3)
    check_vjp(lambda x: prim.softmax(x + np.array([0, -np.inf, 0])), [X], order=3)


def test_random_draws_are_frozen_and_the_caller_is_left_alone():
    x = fw.to_tensor(X, "float32")
    calls = fw.zeros([])

    def func(x):
        calls.overwrite((calls + 1).value)
        return fw.sin(x * fw.randn(x.shape) * float(np.random.rand())) * calls

    ours = fw.get_rng_state()
    numpys = np.random.get_state()[1:3]
    with fw.static.program_guard(program := fw.static.Program()), fw.no_grad(), prim.prim_guard():
        check_vjp(func, [x], order=3)
        assert (fw.in_dynamic_mode(), fw.is_grad_enabled(), prim.is_eager_enabled()) == (
            False,
            False,
            True,
        )
    assert (program.ops, fw.get_rng_state(), calls.item()) == ([], ours, 0)
    np.testing.assert_equal(np.random.get_state()[1:3], numpys)
    assert x.stop_gradient


@pytest.mark.parametrize(
    ("func", "x", "cause"),
    [
        (prim.relu, np.array([1.0, 0.0]), "kink"),
        (fw.abs, np.array([3e-6]), "kink"),
        (prim.relu, np.append(np.linspace(1, 2, 99), 0), "kink"),
        (fw.exp, np.array([800.0]), "overflow"),
        (fw.log, np.array([1e-6]), "undefined"),
        (lambda x: fw.sin(1e7 * x), X, "ill-condition"),
        (lambda x: fw.sin(x) + 1e12, X, "ill-condition"),
        (lambda x: (fw.sin(x) + 1e9) - 1e9, X, "ill-condition"),
    ],
)
def test_unreliable_differences_are_not_blamed_on_the_rule(func, x, cause):
    with pytest.raises(AssertionError, match="unreliable") as caught:
        check_vjp(func, [x])
    assert cause in str(caught.value)
    assert "disagree" not in str(caught.value)


def test_a_check_compiles_once_for_each_prim_setting(monkeypatch):
    built = []
    executable = fetch_plan.CompiledGraph
    monkeypatch.setattr(
        fetch_plan, "CompiledGraph", lambda graph: built.append(graph) or executable(graph)
    )
    check_vjp(prim.silu, [X], order=4)
    assert len(built) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 0}, "order"),
        ({"eps": 0}, "eps"),
        ({"atol": float("nan")}, "atol"),
        ({"argnums": 2}, "2 arguments"),
        ({"argnums": 1}, "no floating"),
        ({"argnums": []}, "no floating"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        check_vjp(lambda x, index: x[index], [X, np.array([0])], **options)


def test_an_argument_that_is_read_from_elsewhere_is_refused():
    layer = fw.nn.Linear(3, 1)
    with pytest.raises(ValueError, match="ignores argument 0"):
        check_vjp(lambda _: layer(fw.ones([1, 3])), [layer.weight])


@pytest.mark.parametrize("through_numpy", [False, True])
def test_a_users_layer_is_checked_through_its_backward(through_numpy):
    def layer(factor):
        class Exp(fw.autograd.PyLayer):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return fw.to_tensor(np.exp(x.numpy())) if through_numpy else fw.exp(x)

            @staticmethod
            def backward(ctx, g):
                return factor * g * fw.exp(ctx.saved_tensor()[0])

        return Exp.apply

    check_vjp(layer(1), [X.astype("float32")], order=3)
    with pytest.raises(AssertionError, match=r"order 1.*disagree"):
        check_vjp(layer(1.01), [X.astype("float32")])


def test_branches_and_loops_in_float32():
    def func(x):
        y = fw.static.nn.cond(x.sum() > 0, lambda: fw.sin(x), lambda: x * x)
        return fw.func.scan(lambda carry, row: (fw.tanh(carry + row), carry * row), fw.ones([3]), y)

    check_vjp(func, [X.astype("float32")])
