from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.core.graph import trace
from framework.core.program import BaseProgram
from prim.dtypes import float64

X = np.array([[0.5, -1.0, 2.0], [0.0, 0.3, -0.2]])


def switches():
    return prim.is_eager_enabled(), prim.is_static_enabled()


def test_guards_nest_and_restore_both_switches():
    assert switches() == (False, False)
    with fw.prim_guard():
        assert switches() == (True, True)
        with prim.prim_guard(False):
            prim.set_static_enabled(True)
            assert switches() == (False, True)
        prim.set_eager_enabled(False)
        assert switches() == (False, True)
    assert switches() == (False, False)


def test_a_scope_covers_every_call_and_survives_exceptions():
    @prim.prim_scope()
    def fail():
        raise KeyError(switches())

    for _ in range(2):
        with pytest.raises(KeyError, match="True, True"):
            fail()
        assert switches() == (False, False)


def test_a_guard_holds_for_one_thread():
    with ThreadPoolExecutor(1) as pool:
        # Started first, since a free-threaded Python's new thread inherits its starter's context.
        pool.submit(switches).result()
        with prim.prim_guard():
            assert pool.submit(switches).result() == (False, False)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_tape_holds_a_composite_only_without_the_guard(enabled):
    x = fw.to_tensor(X, stop_gradient=False)
    with prim.prim_guard(enabled):
        y = prim.softmax(x)
    assert y.value.source[0].op.is_primitive is enabled
    p = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    assert_allclose(y.numpy(), p)
    assert_allclose(fw.grad(y[:, 0], x)[0].numpy(), p[:, :1] * (np.eye(3)[0] - p))


@pytest.mark.parametrize("enabled", [False, True])
def test_a_program_holds_composites_only_without_the_guard(enabled):
    with prim.prim_guard(enabled):
        program = trace(
            lambda x: [prim.mean(prim.gelu(prim.softmax(x)))],
            [prim.Type((2, 3), float64)],
            BaseProgram(),
        )
    composites = [node.type for node in program.nodes if not prim.is_primitive(node.type)]
    assert composites == ([] if enabled else ["softmax", "gelu", "mean"])


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="already registered"):
        prim.register_primitive("tanh", numpy=np.tanh, derivative=lambda x, out: 1 - out * out)
    assert prim.ops()["tanh"] is prim.tanh
