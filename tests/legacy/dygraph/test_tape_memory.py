import gc
import sys
import tracemalloc

import numpy as np
import pytest

import framework as fw


@pytest.fixture(autouse=True)
def without_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_chain_of_a_million_ops_is_differentiated_and_freed():
    x = fw.to_tensor(np.ones(1), stop_gradient=False)
    before, y = sys.getallocatedblocks(), x
    for _ in range(1_000_000):
        y = y * 1.000001
    assert sys.getallocatedblocks() > before + 1_000_000
    y.backward()
    del y
    assert sys.getallocatedblocks() < before + 20_000
    assert x.grad.item() == pytest.approx(1.000001**1_000_000, rel=1e-9)


@pytest.mark.parametrize("order", [0, 3])
def test_memory_is_flat_over_a_training_loop(order):
    rng = np.random.default_rng(0)
    w, points = (
        fw.to_tensor(rng.normal(size=(2, 16)), stop_gradient=False),
        rng.normal(size=(500, 2)),
    )

    def step():
        x = fw.to_tensor(points, stop_gradient=False)
        u = fw.tanh(x @ w) * fw.exp(x[:, :1])
        u.retain_grads()
        for _ in range(order):
            (u,) = fw.grad(u, x, create_graph=True)
        (u * u).mean().backward()
        w.set_value(w - 1e-9 * w.grad)
        w.clear_grad()

    step()
    gc.collect()
    tracemalloc.start()
    for _ in range(20):
        step()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert gc.collect() == 0
    assert grown < 2 * 500 * 16 * 8


def test_backward_lets_go_of_saved_arrays_while_the_loss_lives():
    x = fw.to_tensor(np.ones(100_000), stop_gradient=False)
    fw.sin(
        fw.sin(x * 2)
    ).sum().backward()  # The first large ops compile their loops, which are kept.
    x.clear_grad()
    tracemalloc.start()
    loss = fw.sin(fw.sin(fw.sin(x * 2))).sum()
    held, _ = tracemalloc.get_traced_memory()
    loss.backward()
    x.clear_grad()
    left, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held > 3 * 800_000 and left < 100_000
