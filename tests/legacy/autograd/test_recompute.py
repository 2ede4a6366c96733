"""`recompute` gives the same gradients and keeps fewer values."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import framework as fw
from framework.compiler import specialisation


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else fw.jit.to_static(full_graph=True)


def tensor(data, grad=True):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


def test_recompute_gives_the_same_gradients_draws_and_statistics(mode):
    def run(call):
        fw.seed(0)
        net = fw.nn.Sequential(
            fw.nn.Linear(3, 3), fw.nn.Dropout(0.5), fw.nn.BatchNorm1D(3), fw.nn.Tanh()
        )
        mode(lambda x: (call(net, x) ** 3).sum().backward())(fw.randn([6, 3]))
        return [net[0].weight.grad, *net.state_dict().values(), fw.rand([1])]

    for found, expected in zip(run(fw.recompute), run(lambda net, x: net(x)), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-3, atol=1e-5)


def test_recompute_keeps_no_intermediate_values():
    def chain(x):
        for _ in range(20):
            x = fw.sin(x)
        return x

    x = tensor(np.ones(100_000))
    tracemalloc.start()
    try:
        y = fw.recompute(chain, x)
        assert tracemalloc.get_traced_memory()[0] < 3 * 800_000
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(fw.grad(y, x)[0].numpy(), fw.grad(chain(x), x)[0].numpy())


def test_recompute_calls_a_function_that_needs_values():
    x = tensor(3.0)
    assert fw.grad(fw.recompute(lambda x: x * x if x > 0 else x, x), x)[0].tolist() == 6.0


def test_equal_eager_calls_compile_once_and_a_changed_number_is_seen():
    def scaled(scale):
        x = fw.to_tensor([0.5, 1.0], stop_gradient=False)
        return fw.recompute(lambda x: fw.exp(x) * scale, x)

    scaled(2.0)
    with mock.patch.object(specialisation, "optimise", wraps=specialisation.optimise) as passes:
        np.testing.assert_allclose(scaled(2.0), 2 * np.exp([0.5, 1.0]), rtol=1e-6)
        assert passes.call_count == 0
        np.testing.assert_allclose(scaled(3.0), 3 * np.exp([0.5, 1.0]), rtol=1e-6)
        assert passes.call_count == 1
