"""The tile pass gives plain data, and generates no code."""

import pickle

import pytest

import framework as fw
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.options import Options
from framework.compiler.pipeline import optimise
from framework.compiler.tiles.region import row_tiles
from prim.shapes import type_of
from tests.pinn_cases import kuramoto, make


def activation(z):
    h = fw.tanh(z).cumsum(1)[:, ::-1] ** 3
    return fw.index_select(h, fw.argsort(z.detach()[0]), 1).astype("float32").astype("float64")


def planned(act=activation, rows=53):
    step = make(lambda params, x: kuramoto(params, x, act), [2, 9, 1], rows)
    return optimise(step.graph, [type_of(array) for array in step.arrays], Options()).graph


def regions(graph):
    found = [node.attrs["region"] for node in graph.nodes if node.op is row_tiles]
    assert found
    return found


def test_planning_compiles_nothing():
    before = compilation_count()
    regions(planned(lambda z: fw.atan(z) * fw.erf(z)))
    assert compilation_count() == before


def test_a_region_survives_pickling():
    for region in regions(planned()):
        copy = pickle.loads(pickle.dumps(region))
        assert copy == region
        assert hash(copy) == hash(region)


def test_a_region_cannot_be_changed():
    region = regions(planned())[0]
    with pytest.raises(AttributeError):
        region.steps = ()


def test_regions_are_equal_for_equal_work_on_any_number_of_rows():
    assert regions(planned(rows=53)) == regions(planned(rows=200))
    assert regions(planned(lambda z: z**3)) != regions(planned(lambda z: z**5))


def test_planning_twice_gives_graphs_with_one_fingerprint():
    assert planned().fingerprint() == planned().fingerprint()


def test_every_node_keeps_a_line():
    graph = planned()
    assert all(node.line for node in graph.nodes)
