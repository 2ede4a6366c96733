"""Spectral norms, against the singular value decomposition."""

import copy
import pickle

import numpy as np
import pytest

import framework as fw
from framework import nn
from tests.legacy.nn.test_nn_windows import draw


def normalised_linear(**options):
    fw.seed(1)
    return nn.utils.spectral_norm(nn.Linear(3, 4), **options).double()


def test_the_layer_has_the_value_and_the_gradient_of_the_exact_norm():
    fw.seed(0)
    weight = fw.to_tensor(draw(2, 3, 4), stop_gradient=False)
    layer = nn.SpectralNorm(weight.shape, 1, 200, dtype="float64")
    found = layer(weight)
    exact = weight / fw.linalg.svd(weight.transpose([1, 0, 2]).reshape([3, 8]))[1][0]
    np.testing.assert_allclose(found, exact)
    np.testing.assert_allclose(fw.grad(found.sin(), weight), fw.grad(exact.sin(), weight))
    with pytest.raises(ValueError, match=r"shape \[2, 3, 4\]"):
        layer(draw(4, 3, 2))


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: nn.Linear(3, 4), (2, 3), 1),
        (lambda: nn.Conv2D(2, 3, 2), (1, 2, 3, 3), 0),
        (lambda: nn.Conv3DTranspose(2, 3, 2), (1, 2, 1, 1, 1), 1),
    ],
)
def test_calls_in_training_converge_on_the_largest_singular_value(make, shape, axis):
    fw.seed(0)
    layer = make().double()
    weight = layer.weight.numpy()
    nn.utils.spectral_norm(layer, n_power_iterations=50)
    assert list(layer.state_dict()) == ["bias", "weight_orig", "weight_u", "weight_v"]
    assert len(layer.parameters()) == 2
    for _ in range(4):
        layer(draw(*shape))
    matrix = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
    np.testing.assert_allclose(layer.weight, weight / np.linalg.norm(matrix, 2))


def test_a_call_takes_one_step_in_training_and_none_in_evaluation():
    layer = normalised_linear()
    x = draw(2, 3)
    weight = layer.weight_orig.numpy()
    v = weight @ layer.weight_u.numpy()
    v /= np.linalg.norm(v)
    sigma = np.linalg.norm(v @ weight)
    u = v @ weight / sigma
    for _ in range(2):
        y = layer(x)
        np.testing.assert_allclose(y, x @ weight / sigma)
        expected = (x.sum(0)[:, None] - y.numpy().sum() * np.outer(v, u)) / sigma
        np.testing.assert_allclose(*fw.grad(y, layer.weight_orig), expected)
        layer.eval()


@pytest.mark.parametrize(
    "compile", [lambda step: fw.jit.to_static(step, full_graph=True), fw.jit.auto_compile]
)
def test_compiled_training_matches_eager(compile):
    def train(wrap):
        layer = normalised_linear()
        optimizer = fw.optimizer.SGD(0.1, parameters=layer.parameters())

        def step(x):
            layer(layer(x)[:, :3]).sin().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        step = wrap(step)
        for k in range(5):
            layer.train(k != 3)
            step(fw.to_tensor(draw(2, 3)))
        return np.concatenate([tensor.numpy().ravel() for tensor in layer.state_dict().values()])

    np.testing.assert_allclose(train(compile), train(lambda step: step))


def test_a_program_iterates_and_its_test_clone_does_not():
    x = draw(2, 3).astype("float32")
    main = fw.static.Program()
    startup = fw.static.Program()
    with fw.static.program_guard(main, startup):
        layer = nn.utils.spectral_norm(nn.Linear(3, 4))
        y = layer(fw.static.data("x", [None, 3]))
    executor = fw.static.Executor()
    executor.run(startup)
    twin = copy.deepcopy(layer)
    for program in (main, main, main.clone(for_test=True)):
        twin.train(program is main)
        np.testing.assert_allclose(*executor.run(program, {"x": x}, [y]), twin(x), atol=1e-5)
    np.testing.assert_allclose(layer.weight_u, twin.weight_u, atol=1e-6)


def test_it_combines_with_a_weight_norm_and_pickles():
    layer = normalised_linear()
    layer.bias.set_value(draw(4))
    nn.utils.weight_norm(layer, "bias")
    twin = pickle.loads(pickle.dumps(layer))
    np.testing.assert_array_equal(twin(draw(2, 3)), layer(draw(2, 3)))
    assert isinstance(twin, nn.Linear)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "gain"}, "no parameter"),
        ({"n_power_iterations": 0}, "positive"),
        ({"dim": 2}, "2"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    layer = nn.Linear(3, 4)
    with pytest.raises((ValueError, IndexError), match=message):
        nn.utils.spectral_norm(layer, **options)
    assert list(layer.state_dict()) == ["weight", "bias"]
