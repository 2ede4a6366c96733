"""How operands reach a tile kernel and sums leave it, on regions written out by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.cpu.executable import CPUExecutable
from framework.compiler.cpu.tiles import launches
from framework.compiler.tiles.region import Region, StepKind, TileStep, row_tiles
from framework.core.graph import trace
from prim.dtypes import bool_, float32, float64
from prim.shapes import Type, type_of

rng = np.random.default_rng(0)
INNER = 12
OUTER = 30

# Each makes an [INNER, OUTER] matrix out of a larger one.
MATRICES = {
    "window": lambda a: prim.reshape(prim.slice_axis(flat(a), **every(1, 360)), shape=(12, 30)),
    "reversed": lambda a: prim.reshape(prim.slice_axis(flat(a), **every(-2, 360)), shape=(12, 30)),
    "transposed": lambda a: prim.transpose(corner(a, 30, 12), perm=(1, 0)),
    "repeated row": lambda a: prim.broadcast_to(corner(a, 1, 30), shape=(12, 30)),
    "computed": lambda a: corner(a, 12, 30) * 2,
}


def flat(a):
    return prim.reshape(a, shape=(a.shape[0] * a.shape[1],))


def every(step, size):
    return {"axis": 0, "start": 800, "size": size, "step": step}


def corner(a, rows, columns):
    a = prim.slice_axis(a, axis=0, start=1, size=rows, step=1)
    return prim.slice_axis(a, axis=1, start=2, size=columns, step=1)


def whole(*shape, dtype):
    """Small whole numbers, whose sums and products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def masked_layer(x, weights, mask):
    """`y = where(mask, x @ weights, 0)`, the total of its rows, and `x.T @ y`."""
    dtype = x.dtype
    steps = (
        TileStep(StepKind.LOAD, INNER, dtype, slot=0),
        TileStep(StepKind.UNIFORM, INNER * OUTER, dtype, slot=1),
        TileStep(StepKind.UNIFORM, OUTER, bool_, slot=2),
        TileStep(StepKind.UNIFORM, 1, dtype, slot=3),
        TileStep(StepKind.PRODUCT, OUTER, dtype, (0, 1)),
        TileStep(StepKind.MAP, OUTER, dtype, (2, 4, 3), prim.where),
        TileStep(StepKind.STORE, OUTER, dtype, (5,), slot=0),
        TileStep(StepKind.TOTAL, OUTER, dtype, (5,), slot=1),
        TileStep(StepKind.CONTRACT, INNER * OUTER, dtype, (0, 5), slot=2),
    )
    rows = x.shape[0]
    types = tuple(Type(shape, dtype) for shape in [(rows, OUTER), (OUTER,), (INNER, OUTER)])
    zero = np.zeros((), dtype)
    return row_tiles(x, weights, mask, zero, region=Region(dtype, steps), rows=rows, types=types)


def expected(x, weights, mask):
    y = np.where(mask, x @ weights, 0)
    return y, y.sum(0), x.T @ y


@pytest.fixture(autouse=True)
def three_threads():
    before = fw.get_num_threads()
    fw.set_num_threads(3)
    yield
    fw.set_num_threads(before)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("matrix", MATRICES)
def test_operands_in_any_layout(matrix, dtype):
    def operands(columns, source, flags):
        mask = prim.slice_axis(flags, axis=0, start=0, size=OUTER, step=2)
        return prim.transpose(columns, perm=(1, 0)), MATRICES[matrix](source), mask

    arrays = [whole(INNER, 101, dtype=dtype), whole(40, 40, dtype=dtype), rng.random(60) < 0.5]
    graph = trace(lambda *inputs: masked_layer(*operands(*inputs)), map(type_of, arrays))
    results = CPUExecutable(graph)(arrays)
    for found, wanted in zip(results, expected(*operands(*arrays)), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize(("inner", "outer"), [(128, 128), (67, 131), (3001, 3), (2, 4999)])
@pytest.mark.parametrize("by_columns", [False, True])
def test_weights_in_panels_may_also_be_read_as_they_are(inner, outer, by_columns, dtype):
    steps = (
        TileStep(StepKind.LOAD, inner, dtype, slot=0),
        TileStep(StepKind.LOAD, 1, dtype, slot=1),
        TileStep(StepKind.UNIFORM, inner * outer, dtype, slot=2),
        TileStep(StepKind.PRODUCT, outer, dtype, (0, 2)),
        TileStep(StepKind.MAP, inner * outer, dtype, (1, 2), prim.multiply),
        TileStep(StepKind.STORE, outer, dtype, (3,), slot=0),
        TileStep(StepKind.TOTAL, inner * outer, dtype, (4,), slot=1),
    )
    types = (Type((50, outer), dtype), Type((inner, outer), dtype))

    def layer(x, scales, stored):
        weights = prim.transpose(stored, perm=(1, 0)) if by_columns else stored
        return row_tiles(x, scales, weights, region=Region(dtype, steps), rows=50, types=types)

    x, scales, w = (whole(*shape, dtype=dtype) for shape in [(50, inner), (50, 1), (inner, outer)])
    arrays = [x, scales, w.T.copy() if by_columns else w]
    product, total = CPUExecutable(trace(layer, map(type_of, arrays)))(arrays)
    np.testing.assert_array_equal(product, x @ w)
    np.testing.assert_array_equal(total, scales.sum() * w)


@pytest.mark.parametrize("chunks", [[0, 0.5, 0.5, 1], [0, 0, 1, 1]], ids=["middle", "ends"])
def test_a_chunk_may_be_empty_or_span_several_flushes(chunks, monkeypatch):
    arrays = [
        whole(10_001, INNER, dtype=float32),
        whole(INNER, OUTER, dtype=float32),
        rng.random(OUTER) < 0.5,
    ]
    graph = trace(masked_layer, map(type_of, arrays))
    # This leaves other totals in the scratch memory.
    CPUExecutable(graph)(arrays)
    monkeypatch.setattr(
        launches, "_chunk_bounds", lambda tiles, _: [int(x * tiles) for x in chunks]
    )
    for found, wanted in zip(CPUExecutable(graph)(arrays), expected(*arrays), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_two_dtypes_and_a_packed_product_share_one_call():
    def function(x, weights, mask):
        y, _, _ = masked_layer(x, weights, mask)
        wide = prim.cast(y @ prim.transpose(weights, perm=(1, 0)), dtype=float64)
        return masked_layer(wide, prim.cast(weights, dtype=float64), mask)

    x = whole(5000, INNER, dtype=float32)
    weights = whole(INNER, OUTER, dtype=float32)
    mask = rng.random(OUTER) < 0.5
    results = CPUExecutable(trace(function, map(type_of, (x, weights, mask))))([x, weights, mask])
    wide = (expected(x, weights, mask)[0] @ weights.T).astype(float64)
    for found, wanted in zip(results, expected(wide, weights, mask), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_overlapping_calls_get_the_bits_of_a_lone_call():
    def draw():
        x = rng.normal(size=(20_000, INNER)).astype(float32)
        return [x, rng.normal(size=(INNER, OUTER)).astype(float32), rng.random(OUTER) < 0.5]

    calls = [draw() for _ in range(4)]
    executable = CPUExecutable(trace(masked_layer, map(type_of, calls[0])))
    alone = [[result.tobytes() for result in executable(arrays)] for arrays in calls]
    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(executable, calls * 5))
    assert [[result.tobytes() for result in results] for results in together] == alone * 5
