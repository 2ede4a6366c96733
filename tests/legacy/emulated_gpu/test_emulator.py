"""The emulated GPU shows the faults that it is there to show, and has CuPy's signatures."""

import inspect
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

import framework as fw
from framework.compiler.cuda import stages
from framework.compiler.cuda.code_cache import Signature, load_kernels
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import download, upload
from prim.dtypes import int64
from tests.emulated_gpu.cupy import modules_for
from tests.emulated_gpu.machine import Machine
from tests.emulated_gpu.ptxas import assemble


@dataclass(frozen=True)
class Planted:
    body: object

    def emit(self, frame):
        out = frame.array(int64)
        with frame.item() as item:
            self.body(frame, out, item)


def run(body, count=100):
    out = upload(np.zeros(100, int64), fw.CUDAPlace(0))
    signature = Signature(Planted(body), (False,), 1)
    kernel = load_kernels(DEVICES[0], [signature])[signature]
    DEVICES[0].launch(kernel, (2,), 64, [out.address, count], 0)
    return download(out)


def test_a_race_between_threads_shows(device):
    def count_on(frame, out, item):
        out.store(item, out.load(frame.builder.maximum(item - 1, 0)) + 1)

    assert len({run(count_on).tobytes() for _ in range(4)}) == 4


def test_a_write_past_the_end_shows(device):
    def fill(_frame, out, item):
        out.store(item, item)

    assert run(fill).tolist() == list(range(100))
    run(fill, count=101)
    with pytest.raises(AssertionError, match="a write outside"):
        device.drain()


def test_a_barrier_that_some_threads_miss_shows(device):
    with pytest.raises(AssertionError, match="barrier"):
        run(lambda frame, _out, _item: frame.barrier())


def test_a_missing_edge_in_a_graph_shows(device, monkeypatch):
    def without_waits(footprints):
        return ((1 + k % 8, []) for k, _ in enumerate(footprints))

    monkeypatch.setattr(stages, "assign_lanes", without_waits)
    function = fw.jit.to_static(lambda x: fw.tanh(fw.tanh(x @ x) @ x) @ x)
    x = fw.rand([20, 20]).cuda() / 20
    results = [function(x * scale).numpy() for scale in (1, 2) * 5]
    assert not all(np.allclose(replayed, results[0]) for replayed in results[2::2])


def test_ptxas_refuses_what_is_not_ptx():
    header = ".version 8.1\n.target sm_70\n.address_size 64\n"
    assert assemble([header + ".visible .entry kernel0() { ret; }"]) == [0, 0]
    with pytest.raises(AssertionError, match="sine"):
        assemble([header + ".visible .entry kernel0() { sine; }"])


def members(path, stand_in):
    """Yield the dotted name of all that a stand-in offers, with the member."""
    for name, member in vars(stand_in).items():
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member)):
            yield f"{path}.{name}", member
            if isinstance(member, SimpleNamespace | type):
                yield from members(f"{path}.{name}", member)


def parameter_names(function):
    """Read a signature, or else the one that Cython writes at the start of a docstring."""
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except ValueError:
        listed = function.__doc__.partition("(")[2].partition(")")[0].split(", ")
        return [x.partition("=")[0].split()[-1] for x in listed if x not in ("", "self")]


def test_every_name_and_parameter_is_cupy_s():
    real = SimpleNamespace(cupy=pytest.importorskip("cupy"), cupyx=pytest.importorskip("cupyx"))
    compared = 0
    for path, member in members("", SimpleNamespace(**modules_for(Machine()))):
        original = attrgetter(path[1:])(real)
        if isinstance(member, int):
            assert member == original, path
        elif inspect.isfunction(member) and "__" not in path:
            theirs = parameter_names(original)
            ours = inspect.getfullargspec(inspect.unwrap(member))
            by_position = [name for name in ours.args if name != "self"]
            assert by_position == theirs[: len(by_position)], path
            assert set(ours.kwonlyargs) <= set(theirs), path
            compared += 1
    assert compared > 15
