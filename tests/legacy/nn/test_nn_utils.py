import copy
import math
import pickle

import numpy as np
import pytest

import framework as fw
from framework import nn
from framework.nn import utils

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


def with_gradient(gradient):
    param = fw.to_tensor(np.zeros_like(gradient), stop_gradient=False)
    param.grad = fw.to_tensor(gradient)
    return param


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e30])
def test_clip_grad_norm_scales_all_gradients_together(order, scale):
    gradients = [X * np.float32(scale), np.float32(-4 * scale), np.zeros((0, 2), "float32")]
    params = [with_gradient(gradient) for gradient in gradients]
    norm = np.linalg.norm(np.concatenate(gradients, axis=None).astype("float64"), order)
    assert float(utils.clip_grad_norm_(iter(params), 0.5, order)) == pytest.approx(norm, rel=1e-6)
    for param, gradient in zip(params, gradients, strict=True):
        np.testing.assert_allclose(
            param.grad.numpy(), gradient * min(1, 0.5 / (norm + 1e-6)), rtol=1e-6
        )


def test_a_norm_that_is_not_finite_can_be_refused():
    param = with_gradient(np.array([1.0, np.inf]))
    with pytest.raises(RuntimeError, match="inf"):
        utils.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad.tolist() == [1.0, np.inf]


@pytest.mark.parametrize("clip", [utils.clip_grad_norm_, utils.clip_grad_value_])
def test_clipping_does_not_revive_a_cleared_gradient(clip):
    param = with_gradient(X)
    param.set_value(X)
    param.clear_grad()
    clip([param], 1.0)
    fw.optimizer.SGD(0.1, [param], weight_decay=1.0).step()
    np.testing.assert_array_equal(param.numpy(), X)


@pytest.mark.parametrize(
    "mode", [lambda step: step, fw.jit.to_static(full_graph=True)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize(
    ("clip", "first", "last"),
    [
        (lambda params: utils.clip_grad_value_(params, 2.0), 2, 1),
        (lambda params: utils.clip_grad_norm_(params, 2.0, 1), 3 / 4, 1 / 4),
        (lambda params: utils.clip_grad_norm_(params, 2.0, math.inf), 2, 2 / 3),
    ],
)
def test_a_sparse_gradient_is_clipped_by_its_totals_and_stays_sparse(mode, clip, first, last):
    table = nn.Embedding(3, 2, sparse=True, weight_attr=nn.initializer.Constant(1.0))
    # Lazily, the decay reaches only the rows of a gradient that is still sparse.
    optimizer = fw.optimizer.AdamW(0.1, parameters=table.parameters(), lazy_mode=True)

    @mode
    def step(ids):
        table(ids).sum().backward()
        clip(table.parameters())
        optimizer.step()

    step(fw.to_tensor([0, 2, 0, 0]))
    np.testing.assert_allclose(
        table.weight.grad.numpy(), [[first] * 2, [0, 0], [last] * 2], rtol=1e-5
    )
    assert table.weight[1].tolist() == [1, 1]


def test_parameters_go_to_a_vector_and_back():
    params = [*nn.Linear(3, 2).parameters(), fw.create_parameter([])]
    utils.vector_to_parameters(np.arange(9.0), params)
    assert [param.tolist() for param in params] == [[[0, 1], [2, 3], [4, 5]], [6, 7], 8]
    (utils.parameters_to_vector(params) ** 2).sum().backward()
    assert params[1].grad.tolist() == [12, 14]
    with pytest.raises(ValueError, match=r"\[9\].*\[8\]"):
        utils.vector_to_parameters(fw.zeros([8]), params)
    assert utils.parameters_to_vector(params).tolist() == list(range(9))


@pytest.mark.parametrize(("dim", "summed"), [(0, 1), (1, 0), (-2, 1), (None, None), (-1, None)])
def test_weight_norm_splits_length_from_direction(dim, summed):
    layer = nn.Linear(3, 2)
    before = layer.weight.numpy()
    utils.weight_norm(layer, dim=dim)
    assert list(layer.state_dict()) == ["bias", "weight_v", "weight_g"]
    np.testing.assert_allclose(
        layer.weight_g.numpy(), np.linalg.norm(before, axis=summed), rtol=1e-6
    )
    layer.weight_v.set_value(layer.weight_v * 7)
    layer.weight_g.set_value(layer.weight_g * 2)
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        np.testing.assert_allclose(same(fw.to_tensor(X)).numpy(), 2 * X @ before, atol=1e-5)
    assert type(utils.remove_weight_norm(layer)) is nn.Linear
    np.testing.assert_allclose(layer.state_dict()["weight"].numpy(), 2 * before, rtol=1e-6)


def test_weight_norm_trains_alike_in_every_mode():
    def built():
        layer = utils.weight_norm(nn.Linear(3, 2, nn.initializer.Assign(X[:3, :2])), dim=1)
        return layer, fw.optimizer.SGD(0.1, layer.parameters())

    def losses(mode):
        layer, optimizer = built()

        @mode
        def step(x):
            loss = (layer(x) ** 2).mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return [float(step(fw.to_tensor(X))) for _ in range(3)]

    eager = losses(lambda step: step)
    assert eager[2] < eager[0] == pytest.approx(((X @ X[:3, :2]) ** 2).mean(), rel=1e-5)
    assert losses(fw.jit.to_static(full_graph=True)) == pytest.approx(eager, rel=1e-5)
    program, startup, executor = fw.static.Program(), fw.static.Program(), fw.static.Executor()
    with fw.static.program_guard(program, startup):
        layer, optimizer = built()
        loss = (layer(fw.static.data("x", [None, 3])) ** 2).mean()
        optimizer.minimize(loss)
    executor.run(startup)
    assert [float(executor.run(program, {"x": X}, [loss])[0]) for _ in range(3)] == pytest.approx(
        eager, rel=1e-5
    )


def test_a_compiled_layer_follows_weight_norm_being_added_and_removed():
    layer, x = nn.Linear(3, 2, bias_attr=False), fw.to_tensor(X)
    compiled = fw.jit.to_static(lambda x: layer(x), full_graph=True)
    first = compiled(x).numpy()
    utils.weight_norm(layer).weight_g.set_value(layer.weight_g * 2)
    np.testing.assert_allclose(compiled(x).numpy(), 2 * first, atol=1e-5)
    utils.remove_weight_norm(layer).weight.set_value(layer.weight * 2)
    np.testing.assert_allclose(compiled(x).numpy(), 4 * first, atol=1e-5)


def test_weight_norm_refuses_by_name():
    with pytest.raises(ValueError, match="dim 2"):
        utils.weight_norm(nn.Linear(3, 2), dim=2)
    with pytest.raises(ValueError, match="already"):
        utils.weight_norm(utils.weight_norm(nn.Linear(3, 2)))
    with pytest.raises(ValueError, match="no normalised weight"):
        utils.remove_weight_norm(nn.Linear(3, 2))
