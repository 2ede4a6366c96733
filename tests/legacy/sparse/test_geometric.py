"""Segment reductions and message passing, against loops over the rows."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework import geometric, static
from prim import DTypeError, ShapeError

RNG = np.random.default_rng(0)
REDUCTIONS = ["sum", "mean", "max", "min"]
MESSAGES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
SRC = np.array([0, 1, 2, 0, 2, 2])
DST = np.array([3, 0, 3, 0, 3, 3], "int32")


def segment(reduction):
    return getattr(geometric, f"segment_{reduction}")


def by_loop(reduction, rows, ids, count):
    out = np.zeros((count, *rows.shape[1:]), rows.dtype)
    for k in set(ids.tolist()):
        out[k] = getattr(np, reduction)(rows[ids == k], axis=0)
    return out


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0,)])
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_segments(reduction, shape, dtype):
    rows = RNG.uniform(-9, 9, (6, *shape)).astype(dtype)
    for ids in (DST, np.sort(DST)):
        assert_allclose(
            segment(reduction)(rows, ids), by_loop(reduction, rows, ids, 4), strict=True
        )
    assert segment(reduction)(rows[:0], DST[:0]).shape == [0, *shape]


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_extremes_keep_nan_and_infinity_and_ties_share_the_gradient(reduction):
    rows = np.array([np.nan, 1, np.inf, np.inf, -np.inf, 2, 5, 5])
    ids = np.repeat(np.arange(4), 2)
    x = fw.to_tensor(rows, stop_gradient=False)
    out = segment(reduction)(x, ids)
    assert_array_equal(out, by_loop(reduction, rows, ids, 4))
    out[3].backward()
    assert x.grad.tolist() == [0, 0, 0, 0, 0, 0, 0.5, 0.5]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_messages(reduction):
    x, y = RNG.normal(size=(4, 3)), RNG.normal(size=(6, 2, 1))
    for size, count in [(None, 4), (0, 4), (7, 7), (fw.to_tensor([5]), 5)]:
        out = geometric.send_u_recv(x, SRC, DST, reduction, size)
        assert_allclose(out, by_loop(reduction, x[SRC], DST, count))
    for name, combine in MESSAGES.items():
        out = geometric.send_ue_recv(x, y, SRC, DST, name, reduction)
        assert_allclose(out, by_loop(reduction, combine(x[SRC, None], y), DST, 4))
        assert_allclose(geometric.send_uv(x, y, SRC, DST, name), combine(x[SRC, None], y[DST]))
    assert_array_equal(geometric.send_u_recv(x, [], [], reduction), np.zeros((4, 3)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_derivatives_in_every_mode(reduction):
    def layer(x, y):
        received = geometric.send_ue_recv(x, y, SRC, DST, "mul", reduction)
        return segment(reduction)(geometric.send_u_recv(fw.tanh(received), DST, SRC), [0, 0, 2, 1])

    fw.testing.check_vjp(layer, [RNG.normal(size=(4, 2)), RNG.normal(size=6)], order=2)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_ids_decide_the_number_of_segments_on_each_run(reduction):
    def results(rows, ids):
        out = segment(reduction)(rows, ids)
        sent = geometric.send_u_recv(rows, ids * 0, ids, out_size=ids.max() + 2)
        return [out, sent, *fw.grad(out.sum(), rows)]

    program = static.Program()
    with static.program_guard(program):
        rows = static.data("rows", [-1, 2], "float64")
        rows.stop_gradient = False
        fetched = results(rows, static.data("ids", [-1], "int64"))
    compiled = fw.jit.to_static(results)
    for ids in map(np.array, ([0, 0, 1], [0, 7, 7], [2])):
        rows = RNG.normal(size=(len(ids), 2))
        tensors = fw.to_tensor(rows, stop_gradient=False), fw.to_tensor(ids)
        expected = results(*tensors)
        assert_allclose(expected[0], by_loop(reduction, rows, ids, ids.max() + 1))
        for got in (
            static.Executor().run(program, {"rows": rows, "ids": ids}, fetched),
            compiled(*tensors),
        ):
            for a, b in zip(got, expected, strict=True):
                assert_allclose(a, b, strict=True)
    with pytest.raises(IndexError):
        static.Executor().run(
            program, {"rows": np.ones((2, 2)), "ids": np.array([-1, 1])}, fetched[0]
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_vmap(reduction):
    xs = RNG.normal(size=(2, 6, 3))
    out = fw.func.vmap(segment(reduction), (0, None))(xs, DST)
    assert_allclose(out, [by_loop(reduction, x, DST, 4) for x in xs])
    out = fw.func.vmap(lambda x, dst: geometric.send_u_recv(x, SRC, dst, reduction))(
        xs, np.array([DST, SRC])
    )
    assert_allclose(
        out, [by_loop(reduction, x[SRC], dst, 6) for x, dst in zip(xs, [DST, SRC], strict=True)]
    )


def test_bad_input():
    x = fw.ones([3, 2])
    with pytest.raises(IndexError, match="segment_ids holds -1"):
        geometric.segment_sum(x, [-1, 0, 1])
    with pytest.raises(ShapeError, match="2 segment ids for 3 rows"):
        geometric.segment_sum(x, [0, 1])
    with pytest.raises(DTypeError, match="must be integers"):
        geometric.segment_sum(x, [0.0, 1.0, 1.0])
    with pytest.raises(IndexError, match="dst_index holds 2, which is out of range for size 2"):
        geometric.send_u_recv(x, [0], [2], out_size=2)
    with pytest.raises(ShapeError, match="1 edges but dst_index has 2"):
        geometric.send_uv(x, x, [0], [0, 1])
    with pytest.raises(ShapeError, match="y has 3 rows for 1 edges"):
        geometric.send_ue_recv(x, x, [0], [0])
    with pytest.raises(ValueError, match="reduce_op must be one of"):
        geometric.send_u_recv(x, [0], [0], "prod")
