"""What the backend reports: native kernels, the true reason for each fallback, and bodies."""

import inspect

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler import CompiledGraph, compiler_options
from framework.compiler.cpu.reasons import Fallback, Native
from framework.compiler.decisions import Explanation
from framework.compiler.fusion.op_calls import Bodies
from framework.compiler.native.reasons import Lowered
from framework.compiler.tiles import Tiling
from framework.core.graph import trace
from framework.optimizer.functional import sparse_adagrad
from framework.profiler import Profiler
from prim.shapes import type_of


def explain(function, *arrays):
    return fw.jit.to_static(function).explain(*map(fw.to_tensor, arrays))


def outcomes(decisions):
    return [(decision.reason, decision.op) for decision in decisions]


def is_at(decision, function, text):
    """Whether the decision names the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (k for k, line in enumerate(lines, first) if text in line)
    return decision.line.endswith(f"test_explain_execution.py:{number}")


def inside(decision):
    return Explanation(decision.inside)


def test_a_fallback_names_its_op_and_the_users_line():
    def step(x):
        y = fw.exp(x)
        z = fw.linalg.cholesky(y @ y.T)
        return z + 1

    explanation = explain(step, np.eye(3))
    (decision,) = explanation.of(Fallback)
    assert outcomes([decision]) == [(Fallback.NO_LOWERING, "cholesky")]
    assert is_at(decision, step, "cholesky")
    assert explanation.of(Native.SUMMARY)[0].facts["calls"] == 2


WINDOWS = {"sizes": (200,), "stride": (1,), "dilation": (1,), "padding": (0,)}


@pytest.mark.parametrize(
    ("function", "x", "reason", "op"),
    [
        (prim.exp, np.ones(3, "float16"), Fallback.FLOAT16, "exp"),
        (prim.exp, np.ones((3, 0)), Fallback.EMPTY, "exp"),
        (lambda x: x @ x, np.ones((2, 2), "int64"), Fallback.UNSUPPORTED_OPERANDS, "matmul"),
        (lambda x: prim.pow(x, x), np.ones(2, "int64"), Fallback.UNSUPPORTED_OPERANDS, "pow"),
        (lambda x: prim.gather(x, np.arange(2)), np.ones((4, 99)), Fallback.SMALL_GATHER, "gather"),
        (
            lambda x: prim.gather(x, np.arange(2), np.arange(2)),
            np.ones((4, 4)),
            Fallback.NO_LOWERING,
            "gather",
        ),
        (
            lambda x: prim.gather(prim.transpose(x, perm=(1, 0)), np.arange(999) % 64),
            np.arange(4096.0).reshape(64, 64),
            Fallback.STRIDED_TABLE,
            "gather",
        ),
        (
            lambda x: prim.overlap_add(x, **WINDOWS),
            np.ones((2, 150, 1)),
            Fallback.LARGE_WINDOWS,
            "overlap_add",
        ),
    ],
)
def test_each_fallback_has_its_own_reason(function, x, reason, op):
    compiled = CompiledGraph(trace(lambda x: [function(x)], [type_of(x)]))
    # With it, only a gather from a large table is left to these kernels.
    with compiler_options(disable=["native"]):
        assert outcomes(compiled.explain([x]).of(Fallback)) == [(reason, op)]
        np.testing.assert_array_equal(compiled([x])[0], function(x), strict=True)


def test_ops_after_a_size_that_depends_on_data_say_so():
    explanation = explain(lambda x: fw.exp(x[x > 0]), np.ones(4))
    assert (Fallback.DYNAMIC_SIZE, "exp") in outcomes(explanation.of(Fallback))
    assert "exp" not in [decision.op for decision in explanation.of(Fallback.NO_LOWERING)]


def test_row_tiles_run_in_the_same_native_call_as_the_update():
    net = fw.nn.Sequential(fw.nn.Linear(2, 20), fw.nn.Tanh(), fw.nn.Linear(20, 1))
    optimizer = fw.optimizer.Adam(parameters=net.parameters())

    @fw.jit.to_static
    def step(x):
        (net(x) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    x = fw.randn([300, 2])
    step(x)
    explanation = step.explain(x)
    assert not explanation.of(Fallback)
    assert explanation.of(Native.SUMMARY)[0].facts["calls"] == 1
    (kernel,) = explanation.of(Native.TILE_KERNEL)
    assert kernel.facts["rows"] == 300
    assert 0 < kernel.facts["loops"] < kernel.facts["fused_ops"]
    with Profiler() as profiler:
        step(x)
    assert ("kernel", "row_tiles: 300 rows") in [event[:2] for event in profiler.events]


def test_row_kernels_are_no_fallbacks():
    table = fw.ones([20_000, 64])
    moment = fw.ones([20_000, 64])

    def step(indices):
        sparse_adagrad(table, moment, indices, 2 * table[indices], -0.1)

    explanation = explain(step, np.arange(2000))
    assert not explanation.of(Fallback)
    assert {d.op for d in explanation.of(Native.ROW_KERNEL)} == {"gather", "sparse_adagrad"}


def test_the_bodies_of_a_loop_and_of_a_branch_in_it_are_explained():
    def step(x):
        def body(count, y):
            y = fw.static.nn.cond(y.sum() > 0, lambda: fw.linalg.cholesky(y), lambda: y * 2)
            return count + 1, y

        return fw.static.nn.while_loop(lambda count, y: count < 3, body, [fw.zeros([]), x])[1]

    explanation = explain(step, np.eye(3))
    assert not explanation.of(Fallback)
    loop = explanation.of(Bodies.COMPILED)
    assert {decision.op for decision in loop} == {"while_loop"}
    assert all(is_at(decision, step, "while_loop") for decision in loop)
    branches = [branch for decision in loop for branch in inside(decision).of(Bodies.COMPILED)]
    assert [branch.op for branch in branches] == ["cond", "cond"]
    (fallback,) = (d for branch in branches for d in inside(branch).of(Fallback))
    assert outcomes([fallback]) == [(Fallback.NO_LOWERING, "cholesky")]
    assert is_at(fallback, step, "cholesky")


def test_a_scans_body_is_explained_for_the_shapes_that_it_gets():
    net = fw.nn.Sequential(fw.nn.Linear(3, 16), fw.nn.Tanh(), fw.nn.Linear(16, 3))

    def step(state, times):
        with fw.no_grad():
            return fw.func.scan(lambda y, t: (y + t * net(y), t), state, times)[0]

    compiled = fw.jit.to_static(step, input_spec=[fw.static.InputSpec([None, 3]), None])
    for rows in (100, 200):
        (body,) = compiled.explain(fw.ones([rows, 3]), fw.ones([5])).of(Lowered.LOOP)
        assert body.op == "scan"
        assert [d.facts["rows"] for d in inside(body).of(Tiling.TILED)] == [rows]


def test_a_body_whose_sizes_depend_on_data_is_not_guessed_at():
    def step(x):
        y = x[x > 0]
        return fw.static.nn.cond(x.sum() > 0, lambda: y * 2, lambda: y * 3).sum()

    explanation = explain(step, np.ones(4))
    assert (
        outcomes(explanation.of(Bodies.COMPILED, Bodies.DYNAMIC)) == [(Bodies.DYNAMIC, "cond")] * 2
    )


def test_a_recomputed_block_is_a_compiled_body():
    def step(x):
        y = fw.recompute(lambda x: fw.sin(x) * x, x)
        return y.detach(), fw.grad(y, x)[0]

    x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
    explanation = fw.jit.to_static(step).explain(x)
    assert not explanation.of(Fallback)
    assert explanation.of(Bodies.COMPILED)
    assert not any(inside(body).of(Fallback) for body in explanation.of(Bodies.COMPILED))


def test_a_layer_that_reads_elements_is_reported_as_python():
    class Doubling(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return fw.to_tensor(2 * x.numpy())

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    explanation = explain(Doubling.apply, np.ones(3))
    assert [decision.reason for decision in explanation.of(Fallback)] == [Fallback.CALLS_PYTHON]
