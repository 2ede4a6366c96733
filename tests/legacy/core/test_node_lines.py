"""Every recorded node carries the user's line, which errors and `explain` quote."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.calculus.gradient_op import expand_gradients
from framework.core.graph import trace
from framework.core.pruning import prune, subgraphs
from framework.core.replay import evaluate
from framework.core.tensor import wrap
from prim.shapes import Type


def marked(x):
    return fw.lgamma(x)


MARKED_LINE = f"{__file__}:{marked.__code__.co_firstlineno + 1}"


class Marked(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return marked(x)

    @staticmethod
    def backward(ctx, g):
        return g


def branch(x):
    return fw.static.nn.cond(x.sum() > 0, lambda: marked(x), lambda: x)


def loop(x):
    return fw.static.nn.while_loop(lambda y: y.sum() < 9, lambda y: [marked(y)], [x])[0]


def scan(x):
    return fw.func.scan(lambda carry, row: (marked(carry + row), carry), x[0], x)[0]


def total(function):
    return lambda x: function(x).sum()


USES = {
    "plain": marked,
    "cond": branch,
    "while": loop,
    "scan": scan,
    "pylayer": Marked.apply,
    "recompute": lambda x: fw.recompute(marked, x),
    "to_static": fw.jit.to_static(marked),
    "grad": fw.func.grad(total(marked)),
    "hessian": fw.func.hessian(total(marked)),
    "jvp": lambda x: fw.func.jvp(marked, (x,), (x,))[1],
    "vmap": fw.func.vmap(marked),
    "vmap of cond": fw.func.vmap(branch),
    "vmap of while": fw.func.vmap(loop),
    "grad of cond": fw.func.grad(total(branch)),
    "grad of scan": fw.func.grad(total(scan)),
    "jvp of scan": lambda x: fw.func.jvp(scan, (x,), (x,))[1],
}


def all_nodes(graph, prepare=lambda graph: graph):
    for node in prepare(graph).nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body, prepare)


def recorded(function):
    with fw.static.program_guard(program := fw.static.Program()):
        x = fw.static.data("x", [3, 2], "float64")
        x.stop_gradient = False
        result = function(x)
    return prune(program, program.fetched(result))


def lines_of(op, graph):
    return {node.line for node in all_nodes(graph) if node.op is op}


@pytest.mark.parametrize("use", USES)
def test_every_node_has_a_line_and_an_op_has_its_own(use):
    graph = recorded(lambda x: USES[use](x) + marked(x).sum())
    assert {str(node.line).rpartition(":")[0] for node in all_nodes(graph)} == {__file__}
    assert lines_of(prim.lgamma, graph) == {MARKED_LINE}


@pytest.mark.parametrize("function", [marked, branch, scan], ids=lambda f: f.__name__)
def test_a_backward_op_has_the_line_of_its_forward_op(function):
    graph = recorded(lambda x: fw.grad(function(x), x)[0])
    derivatives = [node for node in all_nodes(graph, expand_gradients) if "gamma" in node.type]
    assert any(node.type != "lgamma" for node in derivatives)
    assert {node.line for node in derivatives} == {MARKED_LINE}


def test_a_graph_replayed_into_a_program_keeps_its_lines():
    graph = trace(lambda x: [prim.lgamma(x)], [Type((3, 2), np.dtype("float64"))])
    graph.nodes[0].line = "model.py:7"
    program = recorded(lambda x: marked(wrap(evaluate(graph, [x.value])[0])))
    assert lines_of(prim.lgamma, program) == {"model.py:7", MARKED_LINE}
