import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import autojac
from framework.autojac import transforms as t
from framework.autojac.aggregation import Constant, Mean, TrimmedMean, UPGrad

X = np.array([0.5, -1.0, 2.0])


def leaf(data=X):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=False)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return (
        (lambda f: f)
        if request.param == "eager"
        else lambda f: fw.jit.to_static(f, full_graph=True)
    )


@pytest.mark.parametrize("chunk", [None, 1, 3, 9])
def test_jac_has_a_row_for_each_element(mode, chunk):
    x = leaf()
    s = leaf(3.0)
    unused = leaf([1.0])
    jac = mode(
        lambda: autojac.jac(
            [s * fw.sin(x), (x * x).sum()], [x, s, unused, x], parallel_chunk_size=chunk
        )
    )
    dx, ds, zeros, again = (j.numpy() for j in jac())
    assert_allclose(dx, np.vstack([3 * np.diag(np.cos(X)), 2 * X]))
    assert_allclose(ds, [*np.sin(X), 0])
    assert_array_equal(zeros, np.zeros((4, 1)))
    assert_array_equal(again, dx)


def test_given_rows_are_pulled_back_as_constants():
    x = leaf()
    rows = leaf([[1, 2, 3], [0, 0, 1]])
    (found,) = autojac.jac(x * x, x, jac_outputs=rows)
    assert found.stop_gradient
    assert_allclose(found.numpy(), rows.numpy() * 2 * X)


def test_backward_accumulates_jac_and_jac_to_grad_consumes_it(mode):
    x = leaf()
    backward = mode(lambda: autojac.backward([x.sum(), (x * x).sum()]))
    for _ in range(3):
        backward()
    assert x.grad is None
    assert_allclose(x.jac.numpy(), 3 * np.array([np.ones(3), 2 * X]))
    aggregator = Constant([1.0, 0.5])
    weights = mode(lambda: autojac.jac_to_grad([x], aggregator))()
    assert_array_equal(weights.numpy(), [1, 0.5])
    assert_allclose(x.grad.numpy(), 3 + 3 * X)
    assert x.jac is None


def test_each_argument_gets_its_own_jac(mode):
    first = leaf()
    second = leaf(2 * X)
    backward = mode(lambda x: autojac.backward(x * x))
    for x in (first, second, first):
        backward(x)
    assert_allclose([first.jac.numpy(), second.jac.numpy()], [np.diag(4 * X)] * 2)


@pytest.mark.parametrize("aggregator", [UPGrad(), TrimmedMean(1)], ids=repr)
def test_jac_to_grad_aggregates_the_joined_jacobian(aggregator):
    joined = np.random.default_rng(0).normal(size=(3, 5))
    a = leaf(np.zeros((2, 2)))
    b = leaf(0.0)
    a.jac = joined[:, :4].reshape(3, 2, 2)
    b.jac = joined[:, 4]
    weights = autojac.jac_to_grad([a, b], aggregator, retain_jac=True)
    assert (weights is None) == isinstance(aggregator, TrimmedMean)
    assert_allclose([*a.grad.numpy().ravel(), b.grad.item()], aggregator(joined).numpy())
    assert a.jac is not None


def test_mtl_backward_splits_heads_from_the_trunk(mode):
    trunk = leaf()
    first = leaf(2.0)
    second = leaf(-1.0)
    both = leaf(5.0)

    @mode
    def step():
        features = trunk * trunk
        autojac.mtl_backward(
            [(features * first).sum() + both, features[0] * second * both], features
        )

    step()
    assert_allclose(trunk.jac.numpy(), [4 * X, [-5, 0, 0]])
    assert_allclose([first.grad.item(), second.grad.item(), both.grad.item()], [5.25, 1.25, 0.75])
    assert trunk.grad is None and first.jac is None


def test_a_static_program_descends_with_a_run_time_batch():
    layer = fw.nn.Linear(2, 1, bias_attr=False)
    x = np.array([[1, 2], [-3, 1], [0, 2]], "float32")
    fw.enable_static()
    try:
        with fw.static.program_guard(program := fw.static.Program()):
            losses = layer(fw.static.data("x", [None, 2]))[:, 0]
            update = UPGrad()(autojac.jac(losses, layer.weight)[0][:, :, 0])
            gramian = autojac.Engine(layer, batch_dim=0).compute_gramian(losses)
    finally:
        fw.disable_static()
    for rows in (x, x[:2], x[:1]):
        found = fw.static.Executor().run(program, {"x": rows}, [update, gramian])
        assert_allclose(found[0], UPGrad()(rows).numpy(), rtol=1e-5)
        assert_allclose(found[1], rows @ rows.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: autojac.backward([]), "is empty"),
        (lambda x, y: autojac.backward([y, y]), "one tensor twice"),
        (lambda x, y: autojac.backward(y, parallel_chunk_size=0), "chunk size"),
        (lambda x, y: autojac.backward(y, jac_tensors=[y, y]), "2 entries for 1"),
        (lambda x, y: autojac.backward(y, jac_tensors=fw.ones([2, 4])), "one more axis"),
        (lambda x, y: autojac.backward(y * 2, inputs=[x, y]), "no leaf"),
        (lambda x, y: autojac.mtl_backward([y * 2], y), "must be a scalar"),
        (lambda x, y: autojac.mtl_backward([y.sum()], y, tasks_params=[]), "0 entries for 1"),
        (lambda x, y: autojac.mtl_backward([(y * x).sum()], y), "both shared and task-specific"),
        (lambda x, y: autojac.mtl_backward([y.sum()], [y, y * 2]), "computed from another"),
        (lambda x, y: autojac.jac_to_grad([x], Mean()), "has no .jac"),
    ],
)
def test_bad_calls_are_named_and_change_nothing(call, message):
    x = leaf()
    with pytest.raises(ValueError, match=message):
        call(x, x * x)
    assert x.grad is None and x.jac is None


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_accumulating_k_times_gives_k_times_the_value(shape):
    key = leaf(np.zeros(shape))
    entries = {key: fw.full(shape, 1.5, "float64")}
    for k in range(1, 5):
        assert t.Accumulate()(entries) == {}
        assert_array_equal(key.grad.numpy(), np.full(shape, 1.5 * k), strict=True)
    assert t.Accumulate().check_keys({key}) == set()


def test_accumulate_refuses_before_it_changes_anything():
    x = leaf()
    ones = fw.ones([3], "float64")
    inner = x * 2
    for key, value, message in [
        (x.detach(), ones, "stop_gradient"),
        (inner, ones, "no leaf"),
        (leaf(1), ones, "cannot"),
    ]:
        with pytest.raises(ValueError, match=message):
            t.Accumulate()({x: ones, key: value})
        assert x.grad is None
    inner.retain_grads()
    t.Accumulate()({inner: ones})
    assert_array_equal(inner.grad.numpy(), np.ones(3))


def test_transforms_compose_into_a_descent_step():
    x = leaf()
    y = x * x
    step = (
        t.Accumulate()
        << t.Aggregate(Mean(), [x])
        << t.Jac([y], [x], None)
        << t.Diagonalize([y])
        << t.Init([y])
    )
    assert step.check_keys(set()) == set()
    step({})
    assert_allclose(x.grad.numpy(), 2 * X / 3)


def test_stack_fills_missing_keys_and_no_outputs_give_zeros():
    a = leaf(1.0)
    b = leaf()
    stacked = t.Stack([t.Init([a]), t.Init([a]) | t.Init([b])])({})
    assert_array_equal(stacked[a].numpy(), [1, 1])
    assert_array_equal(stacked[b].numpy(), [[0, 0, 0], [1, 1, 1]])
    assert_array_equal(t.Grad([], [b])({})[b].numpy(), np.zeros(3))
    assert t.Jac([], [b], None)({})[b].shape == [0, 3]


def test_check_keys_follows_each_transforms_rule():
    a = leaf()
    b = leaf()
    assert (t.Select([a]) | t.Grad([a], [b]) << t.Select([a])).check_keys({a, b}) == {a, b}
    assert t.Stack([t.Select([a]), t.Select([b])]).check_keys({a, b}) == {a, b}
    refused = [
        t.Init([a]),
        t.Select([b]),
        t.Diagonalize([a, b]),
        t.Jac([b], [a], 1),
        t.Aggregate(Mean(), [b]),
    ]
    for transform in [*refused, t.Select([a]) | t.Select([a]), t.Select([a]) << t.Accumulate()]:
        with pytest.raises(t.RequirementError):
            transform.check_keys({a})


@pytest.mark.parametrize("mistake", [UPGrad, UPGrad().weighting, "UPGrad"])
def test_what_is_no_aggregator_is_refused(mistake):
    x = leaf()
    autojac.backward(x * x)
    with pytest.raises(TypeError, match="must be an Aggregator instance"):
        autojac.jac_to_grad([x], mistake)
