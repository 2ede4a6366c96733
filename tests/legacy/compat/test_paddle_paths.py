import importlib.util
import sys
from types import ModuleType

import numpy as np
import pytest

import framework as fw
import prim


def test_every_form_of_import_gives_our_objects(paddle):
    import paddle.nn.functional as F
    from paddle.base import core
    from paddle.optimizer.lr import StepDecay

    assert (
        F.relu is fw.nn.functional.relu
        and StepDecay is fw.optimizer.lr.StepDecay
        and paddle.Tensor is fw.Tensor
    )
    assert core is paddle.framework.core and importlib.util.find_spec("paddle") is not None
    fw.compat.install_as_paddle()
    assert sys.modules["paddle"] is paddle and fw.__version__ != paddle.__version__


def test_names_that_paddle_also_keeps_at_deeper_paths(paddle):
    from paddle.autograd import PyLayer, no_grad
    from paddle.nn.layer.layers import Layer
    from paddle.tensor import sin

    assert (PyLayer, no_grad, Layer, sin) == (fw.autograd.PyLayer, fw.no_grad, fw.nn.Layer, fw.sin)
    assert paddle.autograd.grad is fw.grad and paddle.autograd.enable_grad is fw.enable_grad


def test_submodules_are_found_at_any_depth_but_only_the_public_ones(paddle):
    from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

    ours = fw.distributed.fleet.utils.hybrid_parallel_util
    assert fused_allreduce_gradients is ours.fused_allreduce_gradients
    assert not {"paddle.distributed.group", "paddle.func"} & sys.modules.keys()


def test_non_static_only_allows_a_trace_but_not_a_program(paddle):
    double = paddle.base.framework.non_static_only(lambda x: 2 * x)
    assert double(fw.ones([])).item() == fw.jit.to_static(double)(fw.ones([])).item() == 2
    with fw.static.program_guard(fw.static.Program()), pytest.raises(RuntimeError, match="static"):
        double(fw.static.data("x", [2]))


def test_a_name_that_we_lack_says_so(paddle):
    for module, name in ((paddle, "Model"), (paddle.vision, "datasets")):
        with pytest.raises(
            AttributeError, match=f"{module.__name__}.{name} is not provided by primgrad"
        ):
            getattr(module, name)


def test_it_refuses_to_replace_the_real_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", ModuleType("paddle"))
    with pytest.raises(RuntimeError, match="already imported"):
        fw.compat.install_as_paddle()


def test_the_prim_switches_are_separate(paddle):
    core = paddle.base.core
    core._set_prim_backward_enabled(True)
    assert prim.is_static_enabled() and not (
        core._is_fwd_prim_enabled() or core._is_eager_prim_enabled()
    )
    core._set_prim_forward_enabled(True)
    assert core._is_all_prim_enabled() and paddle.incubate.autograd.prim_enabled()
    paddle.incubate.autograd.disable_prim()
    core.set_prim_eager_enabled(True)
    assert prim.is_eager_enabled() and not prim.is_static_enabled()


def test_a_legacy_program_with_an_eager_block_inside(paddle):
    from paddle import base

    program = base.Program()
    with base.program_guard(program, base.Program()):
        x = paddle.static.data("x", [2], "float64")
        x.stop_gradient = False
        second = base.gradients(base.gradients(paddle.sin(x), x), x)
        with base.dygraph.guard(base.CPUPlace()):
            _, slope = paddle.incubate.autograd.jvp(
                paddle.cos, base.dygraph.to_variable(np.array([1.0, 2.0]))
            )
            expected = slope.numpy()
    np.testing.assert_allclose(base.Executor().run(program, {"x": [1.0, 2.0]}, second)[0], expected)


def test_asking_for_the_gradient_of_integers_does_nothing(paddle):
    indices = paddle.to_tensor([1, 0], stop_gradient=False)
    table = paddle.to_tensor([2.0, 3.0], stop_gradient=False)
    table[indices].prod().backward()
    assert (indices.stop_gradient, indices.grad, table.grad.tolist()) == (True, None, [3, 2])
