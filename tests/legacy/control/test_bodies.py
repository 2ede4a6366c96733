"""What the compiler is told about the graphs inside ops: their input types and the user's lines."""

import gc
import inspect
import weakref

import numpy as np
import pytest

import framework as fw
from framework.calculus.gradient_op import expand_gradients
from framework.compiler.cpu.reasons import Fallback
from framework.compiler.decisions import Explanation
from framework.compiler.fusion.op_calls import Bodies
from framework.core.bodies import OpWithBodies
from framework.core.pruning import prune
from framework.static.nn import cond, while_loop
from prim.shapes import type_of


def sine(x):
    return fw.sin(x)


SINE_LINE = f"{__file__}:{inspect.getsourcelines(sine)[1] + 1}"

HOLDERS = {
    "cond": lambda x: cond(x.sum() > 0, lambda: sine(x), lambda: x * 2),
    "scan": lambda x: fw.func.scan(lambda c, row: (sine(c) * row, c), x[0], x)[1],
    "while_loop": lambda x: while_loop(lambda y: y.sum() > 1, sine, [x], max_iterations=3)[0],
    "recompute": lambda x: fw.recompute(sine, x),
    "pmap": lambda x: fw.parallel.pmap(sine)(x[:1]),
}
TRANSFORMS = {
    "plain": lambda f: f,
    "vjp": lambda f: fw.func.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: fw.func.jvp(f, (x,), (x,))[1],
    "batch": lambda f: lambda x: fw.func.vmap(f)(fw.stack([x, x * 2])),
}


def nodes_within(graph):
    """Yield the nodes at every depth, and check the types that each op gives for its bodies."""
    for node in expand_gradients(graph).nodes:
        yield node
        if isinstance(node.op, OpWithBodies):
            for body in node.op.bodies([type_of(x) for x in node.inputs], node.attrs):
                assert list(body.types) == [type_of(x) for x in body.graph.inputs]
                yield from nodes_within(body.graph)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_derived_bodies_keep_the_user_s_lines(holder, transform):
    program = fw.static.Program()
    with fw.static.program_guard(program):
        x = fw.static.data("x", [3, 2])
        y = TRANSFORMS[transform](HOLDERS[holder])(x)
    primitives = fw.static.decompose(program)
    nodes = list(nodes_within(prune(primitives, primitives.fetched(y))))
    assert all(node.line and node.line.startswith(__file__) for node in nodes)
    trigonometry = [node for node in nodes if node.type in ("sin", "cos")]
    assert {node.line for node in trigonometry} == {SINE_LINE}
    assert ("cos" in {node.type for node in trigonometry}) == (transform in ("vjp", "jvp"))


def sorted_sine(x):
    return fw.sort(sine(x))


@pytest.mark.parametrize("holder", ["cond", "scan"])
def test_explain_looks_inside_bodies(holder):
    def function(x):
        if holder == "cond":
            return cond(x.sum() > 0, lambda: sorted_sine(x), lambda: x)
        return fw.func.scan(lambda carry, _: (sorted_sine(carry), None), x, length=3)[0]

    explanation = fw.jit.to_static(function).explain(fw.ones([5]))
    assert not explanation.of(Fallback)
    bodies = explanation.of(Bodies.COMPILED)
    assert {body.op for body in bodies} == {holder}
    assert all(body.line.startswith(__file__) for body in bodies)
    fallbacks = [d for body in bodies for d in Explanation(body.inside).of(Fallback.NO_LOWERING)]
    assert {d.line for d in fallbacks} == {f"{__file__}:{sorted_sine.__code__.co_firstlineno + 1}"}


def test_a_body_and_its_code_are_freed_with_the_program():
    program = fw.static.Program()
    with fw.static.program_guard(program):
        y = HOLDERS["scan"](fw.static.data("x", [3, 2]))
    fw.static.Executor().run(program, {"x": np.ones((3, 2), "float32")}, [y])
    (body,) = [weakref.ref(op.attrs["body"]) for op in program.ops if op.type == "scan"]
    del program, y
    gc.collect()
    assert body() is None
