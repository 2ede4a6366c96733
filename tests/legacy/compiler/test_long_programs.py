"""Long chains and many parameters: the compiler's work is linear, and its results are eager mode's.

Work is counted, not timed. LLVM's own time grows faster than the length of a function.
"""

import cProfile
import gc
import pstats

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import nn
from framework.compiler.cpu import code_cache
from framework.compiler.llvm.jit import compile_module
from framework.core.lru_cache import LRUCache
from tests.changing_sizes import without_plans

compiled = fw.jit.to_static(full_graph=True)


def chain(links, rows):
    """With many rows it runs in tiles, and with one as fused loops."""
    fw.seed(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype="float64")
    x = fw.rand([rows, 2], "float64")

    def step():
        u = net(x)
        for _ in range(links):
            u = u + 0.01 * fw.sin(u)
        return fw.grad((u**2).mean(), net.parameters())

    return step


def training(layers, rows):
    fw.seed(0)
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).to(dtype="float64")
    optimizer = fw.optimizer.Adam(1e-2, parameters=net.parameters())
    x = fw.rand([rows, 4], "float64")

    def step():
        u = x
        for layer in net:
            u = u + 0.1 * fw.tanh(layer(u))
        (u**2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        return [param * 1 for param in net.parameters()]

    return step


programs = pytest.mark.parametrize(("make", "length"), [(chain, 100), (training, 30)])
batches = pytest.mark.parametrize("rows", [1, 300])


@programs
@batches
def test_results_are_those_of_eager_mode(make, length, rows):
    eager = make(2 * length, rows)
    native = compiled(make(2 * length, rows))
    for _ in range(2):
        for found, expected in zip(native(), eager(), strict=True):
            assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9, atol=1e-12)


@programs
@batches
def test_python_work_is_linear(make, length, rows):
    def calls(length):
        step = compiled(make(length, rows))
        with cProfile.Profile() as profile:
            step()
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(4 * length) < 4.4 * calls(length)


@programs
@batches
def test_no_generated_function_grows_with_the_program(make, length, rows, monkeypatch):
    def longest_function(length):
        texts = []

        def noting(text, quick):
            texts.append(text)
            return compile_module(text, quick)

        monkeypatch.setattr(code_cache, "_cache", LRUCache(1024))
        monkeypatch.setattr(code_cache, "compile_module", noting)
        with without_plans():
            compiled(make(length, rows))()
        return max(body.count("\n") for text in texts for body in text.split("\ndefine "))

    assert longest_function(6 * length) < 1.5 * longest_function(2 * length)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_found(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        compiled(fw.sin)(np.ones(3))
        with pytest.raises(ZeroDivisionError):
            compiled(lambda: 1 / 0)()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
