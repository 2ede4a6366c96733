"""`prune`, `Replay`, `map_nodes` and `Graph.fingerprint`, on which every pass is built."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prim
from framework.core.graph import trace
from framework.core.pruning import prune
from framework.core.replay import Replay, evaluate
from framework.core.rewriting import map_nodes
from prim.dims import Dim
from prim.dtypes import float32, float64
from prim.families.general import Primitive
from prim.layout import full
from prim.shapes import Type

VECTOR = Type((3,), float64)
X = np.array([0.5, -1.0, 2.0])

holder = Primitive("holder", doc="", kernel=lambda x, **_: x, infer=lambda x, **_: x)
noisy = Primitive("noisy", doc="", kernel=lambda x: x, infer=lambda x: x)
noisy.effectful = True
above = Primitive(
    "above",
    doc="",
    kernel=lambda x, *, limit: x[x > limit],
    infer=lambda x, *, limit: Type((Dim.fresh(),), x.dtype),
)


def names(graph):
    return [node.type for node in graph.nodes]


def with_dead_code(x):
    prim.exp(prim.cos(x))
    return [prim.sin(x)]


def test_prune_removes_dead_code_and_leaves_the_original():
    graph = trace(with_dead_code, [VECTOR])
    assert names(prune(graph)) == ["sin"]
    assert names(graph) == ["cos", "exp", "sin"]


def test_prune_takes_other_outputs():
    graph = trace(with_dead_code, [VECTOR])
    part = prune(graph, graph.nodes[1].outputs)
    assert names(part) == ["cos", "exp"]
    assert_allclose(evaluate(part, [X])[0], np.exp(np.cos(X)))


@pytest.mark.parametrize("nested", [False, True])
def test_prune_keeps_effects_and_their_operands_unless_told_not_to(nested):
    body = trace(lambda x: [noisy(x)], [VECTOR])

    def function(x):
        holder(prim.cos(x), body=body) if nested else noisy(prim.cos(x))
        return [prim.sin(x)]

    graph = trace(function, [VECTOR])
    assert names(prune(graph)) == ["cos", "holder" if nested else "noisy", "sin"]
    assert names(prune(graph, keep_effects=False)) == ["sin"]


@pytest.mark.parametrize("choose", [lambda x: prim.nonzero(x > 0), lambda x: above(x, limit=0)])
def test_prune_keeps_a_node_that_is_needed_only_for_a_size(choose):
    graph = trace(lambda x: [full(choose(x).shape[:1], 7, float64)], [VECTOR])
    assert_array_equal(evaluate(prune(graph), [X])[0], [7.0, 7.0])


def test_prune_drops_a_node_that_only_repeats_a_size():
    def function(x):
        full(x.shape, 1, float64)
        return [full(x.shape, 2, float64)]

    graph = prune(trace(function, [Type((Dim.fresh(),), float64)]))
    assert names(graph) == ["constant", "broadcast_to"]


def test_replay_fills_symbolic_sizes_into_attributes():
    rows = Dim.fresh()
    graph = trace(lambda x: [prim.reshape(x, shape=(2 * rows,))], [Type((rows, 2), float64)])
    for count in (0, 1, 3):
        x = np.arange(2.0 * count).reshape(count, 2)
        assert_array_equal(Replay(graph, [x]).run()[0], x.ravel())


def test_replay_refuses_the_wrong_number_of_inputs():
    with pytest.raises(ValueError, match="longer"):
        Replay(trace(with_dead_code, [VECTOR]), [X, X])


def test_evaluate_frees_a_value_after_its_last_use():
    seen = []

    def look(x):
        seen.append(weakref.ref(x))
        return np.full_like(x, sum(ref() is not None for ref in seen))

    count_alive = Primitive("count_alive", doc="", kernel=look, infer=lambda x: x)
    graph = trace(lambda x: [count_alive(count_alive(count_alive(prim.sin(x))))], [VECTOR])
    assert evaluate(graph, [X])[0].tolist() == [1, 1, 1]


def test_map_nodes_replaces_keeps_and_prunes():
    def visit(node, replay):
        if node.op is prim.exp:
            return [prim.sqrt(prim.abs(replay.values[graph.inputs[0]]))]
        return None

    graph = trace(lambda x: [prim.sin(prim.exp(prim.cos(x)))], [VECTOR])
    mapped = map_nodes(graph, visit)
    assert names(mapped) == ["abs", "sqrt", "sin"]
    assert_allclose(evaluate(mapped, [X])[0], np.sin(np.sqrt(np.abs(X))))
    assert names(graph) == ["cos", "exp", "sin"]


def test_a_replacement_has_the_line_of_the_node_that_it_replaces():
    graph = trace(lambda x: [prim.sin(prim.cos(x))], [VECTOR])
    for node, line in zip(graph.nodes, ["model.py:1", "model.py:2"], strict=True):
        node.line = line
    mapped = map_nodes(graph, lambda node, replay: [-replay.apply(node)[0]])
    assert [node.line for node in mapped.nodes] == ["model.py:1"] * 2 + ["model.py:2"] * 2


def test_notes_follow_a_graph_into_its_copies():
    graph = trace(with_dead_code, [VECTOR])
    graph.notes["traced twice"] = None
    for copy in (prune(graph), map_nodes(graph, lambda *_: None)):
        assert list(copy.notes) == ["traced twice"]


def fingerprint(function, types=(VECTOR, VECTOR)):
    return trace(function, types).fingerprint()


def test_equal_graphs_have_one_fingerprint_whatever_their_lines():
    def function(x, y):
        body = trace(lambda z: [z * X.copy()], [VECTOR])
        return [holder(x - y, body=body, first=1, second=(2.0, None))]

    first = fingerprint(function)
    second = fingerprint(function)
    assert first == second and hash(first) == hash(second)


def test_a_fingerprint_tells_ops_wiring_outputs_and_types_apart():
    found = [
        fingerprint(lambda x, y: [x - y]),
        fingerprint(lambda x, y: [y - x]),
        fingerprint(lambda x, y: [x + y]),
        fingerprint(lambda x, y: [x - y, x]),
        fingerprint(lambda x, y: [x - y, y]),
        fingerprint(lambda x, y: [x - y], [Type((3,), float32)] * 2),
        fingerprint(lambda x, y: [x - y], [Type((4,), float64)] * 2),
    ]
    assert [found.count(key) for key in found] == [1] * len(found)


def test_a_fingerprint_tells_attributes_apart_that_python_calls_equal():
    arrays = [np.zeros(2), -np.zeros(2), np.zeros((2, 1)), np.zeros(2, "int64")]
    bodies = [trace(lambda x, op=op: [op(x)], [VECTOR]) for op in (prim.sin, prim.cos)]
    values = [0.0, -0.0, 1, 1.0, True, "1.0", (1,), (1.0,), None, float64, "float64", {}, {}]
    found = [
        fingerprint(lambda x, _, value=value: [holder(x, value=value)])
        for value in [*values, *arrays, *bodies]
    ]
    assert [found.count(key) for key in found] == [1] * len(found)
