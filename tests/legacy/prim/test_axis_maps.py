"""Every axis map that an op declares is true, and a false one is caught."""

import itertools

import numpy as np
import pytest

import framework as fw
import prim
from framework.core.graph import trace
from framework.core.replay import Replay
from framework.testing.axis_map_check import check_axis_map
from framework.testing.registry_check import check_registered
from prim.dims import Dim
from prim.shapes import type_of
from tests.registry import library_ops

PRIMITIVES = [name for name in library_ops() if prim.is_primitive(name)]
# No axis of these results follows an operand's.
WITHOUT_AXES = {"constant", "dynamic_iota", "iota", "nonzero", "size_value"}
_numbers = itertools.count()


def test_every_primitive_of_prim_declares_its_axes():
    undeclared = set()
    for name in PRIMITIVES:
        op = prim.ops()[name]
        if op is getattr(prim, name, None):
            sample = op.samples[0]
            types = [type_of(x) for x in sample.draw(np.random.default_rng(0))]
            if op.axis_map(types, sample.attrs) is None:
                undeclared.add(name)
    assert undeclared == WITHOUT_AXES


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name not in WITHOUT_AXES])
def test_the_declared_map_holds_on_each_sample_and_on_a_batch_of_them(name):
    op = prim.ops()[name]
    rng = np.random.default_rng(0)
    claims = 0
    for sample in op.samples:
        claims += check_axis_map(op, sample.draw(rng), sample.attrs)
        # What the batching rule applies has a leading axis, which the samples may lack.
        examples = [sample.draw(rng) for _ in range(3)]
        stacks = [np.stack(arrays) for arrays in zip(*examples, strict=True)]
        claims += _check_batched(op, stacks, sample.attrs)
    assert claims or op is not getattr(prim, name, None)


def _check_batched(op, stacks, attrs):

    def batched(*xs):
        results = op.batch(xs, (True,) * len(xs), attrs)
        return results if op.multiple else [results]

    claims = []

    def check(node, replay):
        if node.op is op:
            claims.append(check_axis_map(op, replay.operands(node), node.attrs))

    Replay(trace(batched, map(type_of, stacks)), stacks).run(check)
    return sum(claims)


def _f64(*shape):
    return prim.Type(shape, np.dtype("float64"))


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "expected"),
    [
        (prim.cumprod, [(4, 3)], {"axis": 1}, ((0,), (None,))),
        (prim.argmax, [(4, 3, 2)], {"axis": -2}, ((0,), (2,))),
        (prim.det, [(4, 3, 3)], {}, ((0,),)),
        (prim.eigh, [(4, 3, 3)], {}, (((0,), (None,)), ((0,), (None,), (None,)))),
        (prim.solve, [(3, 3), (4, 3, 2)], {}, ((None, 0), (None, None), (None, 2))),
        (prim.sum_to, [(5, 4, 3)], {"shape": (4, 1)}, ((1,), (None,))),
    ],
)
def test_maps_claim_all_that_they_can(op, shapes, attrs, expected):
    assert op.axis_map([_f64(*shape) for shape in shapes], attrs) == expected


def test_a_size_that_only_the_feed_settles_is_not_claimed():
    rows = Dim.fresh()
    other = Dim.fresh()
    assert prim.sum_to.axis_map([_f64(rows, 3)], {"shape": (other, 3)}) == ((None,), (1,))
    assert prim.solve.axis_map([_f64(rows, 3, 3), _f64(other, 3, 1)], {})[0] == (None, None)


@pytest.mark.parametrize("updates", [(4, 2), (2,), ()], ids=["whole", "one row", "one number"])
def test_scatter_add_with_shared_indices_keeps_examples_apart(updates):
    stack = np.random.default_rng(0).normal(size=(5, *updates))
    index = np.array([2, 0, 2, -1])
    expected = np.zeros((5, 3, 2))
    for table, example in zip(expected, stack, strict=True):
        np.add.at(table, index, example)

    def batched(stack, index):
        return [prim.scatter_add.batch((stack, index), (True, False), {"shape": (3, 2)})]

    np.testing.assert_allclose(batched(stack, index)[0], expected)
    graph = trace(batched, [type_of(stack), type_of(index)])
    (node,) = [node for node in graph.nodes if node.op is prim.scatter_add]
    assert node.op.axis_map([type_of(x) for x in node.inputs], node.attrs)[-1][0] == len(updates)


def user_op(numpy, axis_map, infer=lambda x, *_, **attrs: x, **rules):
    name = f"axis_test_{next(_numbers)}"
    return prim.register_primitive(name, numpy=numpy, infer=infer, axis_map=axis_map, **rules)


@pytest.mark.parametrize("declared", [(0, None), [-2, None], ((0,), (None,)), ((0,), None)])
def test_short_forms_are_normalised(declared):
    op = user_op(np.sort, lambda x: declared)
    assert op.axis_map([_f64(4, 3)], {}) == ((0,), (None,))


def test_a_user_may_decline_for_some_types():
    assert user_op(np.sort, lambda x: None).axis_map([_f64(4)], {}) is None


@pytest.mark.parametrize(
    ("shapes", "declared", "cause"),
    [
        ([(4, 3)], (0,), r"an entry for each axis of the float64\[4, 3\]"),
        ([(4,)], 0, "must be a tuple"),
        ([(4, 3)], (2, None), "axis 2 is out of range for operand 0"),
        ([(4, 3)], (-3, None), "axis -3 is out of range"),
        ([(4, 3)], (1, None), "result axis 0 has size 4 and axis 1 of operand 0 has size 3"),
        ([(3, 3)], (0, -2), "axis 0 of operand 0 is followed twice"),
        ([(4, 3)], (0.0, None), "0.0 is neither an axis nor None"),
        ([(4, 3)], (True, None), "True is neither"),
        ([(4, 3), (3,)], (0, None), "each of 2 operands"),
    ],
)
def test_a_malformed_map_names_the_op_and_the_cause(shapes, declared, cause):
    op = user_op(lambda x, *_: x, lambda *_: declared)
    with pytest.raises(ValueError, match=rf"{op.name}\(.*axis_map gives .*{cause}"):
        op.axis_map([_f64(*shape) for shape in shapes], {})


def test_a_map_that_is_no_function_is_refused_and_registers_nothing():
    with pytest.raises(TypeError, match="axis_map must be a function"):
        prim.register_primitive("axis_tuple", numpy=np.sort, infer=lambda x: x, axis_map=(0, None))
    assert "axis_tuple" not in prim.ops()


X = np.random.default_rng(1).normal(size=(4, 3))
FALSE_CLAIMS = {
    "mixes rows": lambda x: x - x.mean(0),
    "reverses rows": lambda x: x[::-1],
    "shifts rows": lambda x: np.roll(x, 1, 0),
    "reads earlier rows": lambda x: x.cumsum(0),
    "reads the row's number": lambda x: x * np.arange(len(x))[:, None],
    "reads the number of rows": lambda x: x / len(x),
    "has no derivative across rows": lambda x: x.argsort(0).astype(x.dtype),
}


@pytest.mark.parametrize("kernel", FALSE_CLAIMS.values(), ids=FALSE_CLAIMS)
def test_a_false_map_is_caught_by_every_check(kernel):
    rules = {"vjp": lambda g, out, x: g, "jvp": lambda tangents, out, x: tangents[0]}
    op = user_op(kernel, lambda x: (0, None), samples=[prim.Sample((4, 3))], **rules)
    message = f"axis_map of {op.name} is false: axis 0 of the result does not follow axis 0"
    for check in (
        lambda: fw.testing.check_op(op, kernel, [X]),
        lambda: fw.testing.check_vjp(op, [X]),
        lambda: fw.testing.check_jvp(op, [X]),
        lambda: check_registered(op.name, order=1),
    ):
        with pytest.raises(AssertionError, match=message):
            check()


def test_a_false_map_is_caught_on_a_single_row():
    op = user_op(lambda x: x / x.sum(0), lambda x: (0, 1))
    with pytest.raises(AssertionError, match="is false: axis 0"):
        fw.testing.check_op(op, op, [X[:1]])


def test_an_operand_left_out_of_a_claim_is_caught():
    op = user_op(lambda x, y: x * y, lambda x, y: ((0, None), None))
    with pytest.raises(AssertionError, match="is false: axis 0"):
        fw.testing.check_op(op, op, [X, X + 1])


@pytest.mark.parametrize("rule", ["vjp", "jvp"])
def test_a_rule_that_mixes_rows_is_caught_although_the_values_do_not(rule):
    rules = {
        "vjp": lambda g, out, x: prim.cumsum(g, axis=0),
        "jvp": lambda tangents, out, x: prim.cumsum(tangents[0], axis=0),
    }
    op = user_op(lambda x: x, lambda x: (0, None), **{rule: rules[rule]})
    with pytest.raises(AssertionError, match=f"Its {rule} links slice 0 to slice 1"):
        fw.testing.check_op(op, op, [X])


def test_true_maps_pass_with_attributes_and_python_numbers():
    op = user_op(lambda x, c, *, axis: np.sort(x, axis) * c, lambda x, c, axis: ((0, None), None))
    fw.testing.check_op(op, lambda x, c, axis: np.sort(x, axis) * c, [X, 2.0], {"axis": 1})
    fw.testing.check_vjp(prim.reduce_sum, [X], {"axis": -1})
