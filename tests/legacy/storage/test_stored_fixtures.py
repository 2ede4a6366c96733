"""Files that released versions wrote. They never change: a new format version adds new ones."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw

FIXTURES = Path(__file__).parent / "fixtures"


def test_state_of_version_1():
    state = fw.load(FIXTURES / "state-v1.pdparams")
    weight, steps = state.pop("weight"), state.pop("steps")
    assert (weight.tolist(), weight.dtype, weight.name, weight.trainable) == (
        [[1, -2], [0.5, 4]],
        fw.float32,
        "w",
        True,
    )
    assert (steps.tolist(), steps.dtype, steps.stop_gradient) == (7, fw.int64, True)
    assert state.pop("tied") is weight
    expected = {
        "array": np.array([1, 2], "uint32"),
        "plain": [
            None,
            True,
            3,
            0.1,
            float("-inf"),
            "é",
            (1, 2),
            b"\x00\xff",
            np.float16(1.5),
            fw.float64,
        ],
        0: OrderedDict(b=1, a=2),
    }
    assert repr(state) == repr(expected)


def test_a_model_of_version_1_with_a_weight_that_is_stored_once_and_used_twice():
    layer = fw.jit.load(FIXTURES / "tied-v1")
    assert list(layer.state_dict()) == ["0.weight"]
    assert layer(fw.eye(2)).tolist() == [[7, 10], [15, 22]]


def test_inference_model_of_version_1():
    """The model gives u = tanh(x @ w), its gradient, and its mean second derivative along x[:, 0].

    Here w = [[1], [-2]].
    """
    program, feeds, fetches = fw.static.load_inference_model(FIXTURES / "inference-v1")
    x = np.array([[0.5, 0.1], [-1, 0.2], [0, 0.3]])
    u, slope, curvature = fw.static.Executor().run(program, {"x": x}, fetches)
    expected = np.tanh(x @ [[1], [-2]])
    assert feeds == ["x"]
    assert_allclose(u, expected)
    assert_allclose(slope, (1 - expected**2) * [1, -2])
    assert_allclose(curvature, np.mean(-2 * expected * (1 - expected**2)))


@pytest.mark.parametrize("x", [np.array([1.5, 2.0, 0.25]), np.array([-1.5, 0.5])])
def test_layer_of_version_1(x):
    """The model has a branch, a scan, a while loop, a recomputed sine and a random draw.

    It also has a floor whose derivative is declared to be 3.
    """
    layer, tensor = fw.jit.load(FIXTURES / "layer-v1"), fw.to_tensor(x, stop_gradient=False)
    fw.seed(5)
    results = layer(tensor)
    fw.seed(5)
    expected = {
        "branch": 2 * x if x.sum() > 0 else -x,
        "running": np.cumsum(x),
        "doubled": x * 2 ** np.ceil(np.log2(10 / abs(x).sum())),
        "custom": np.floor(x) + np.sin(x),
        "noise": fw.rand([len(x)], "float64").numpy(),
    }
    assert (list(results), list(layer.state_dict())) == (list(expected), ["scale"])
    for key, value in expected.items():
        assert_allclose(results[key].numpy(), value)
    assert_allclose(fw.grad(results["custom"], tensor)[0].numpy(), 3 + np.cos(x))
