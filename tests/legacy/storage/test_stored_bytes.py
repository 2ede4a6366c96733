"""What other programs see of a file: its arrays' names, and its bytes."""

import hashlib
import io
import itertools
import os
import subprocess
import sys

import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import framework as fw
from framework.static import InputSpec


def tied_net():
    """Layers 0 and 1 share a weight, and layer 2 is layer 0 again."""
    fw.seed(0)
    first = fw.nn.Linear(3, 3)
    second = fw.nn.Linear(3, 3)
    second.weight = first.weight
    return fw.nn.Sequential(first, second, first)


def state_bytes(state):
    fw.save(state, stream := io.BytesIO())
    return stream.getvalue()


def model_bytes(function, *shapes):
    fw.jit.save(function, stream := io.BytesIO(), [InputSpec(shape) for shape in shapes])
    return stream.getvalue()


@pytest.mark.parametrize(
    ("prefix", "save"),
    [
        ("", lambda net: state_bytes(net.state_dict())),
        ("net.", lambda net: state_bytes({"all": net.parameters(), "net": net.state_dict()})),
        ("", lambda net: model_bytes(net, [None, 3])),
        ("", lambda net: model_bytes(net.forward, [None, 3])),
        ("", lambda net: model_bytes(fw.jit.to_static(net), [None, 3])),
    ],
)
def test_other_readers_find_a_tied_weight_under_each_name(prefix, save):
    net = tied_net()
    arrays = safetensors.numpy.load(save(net))
    assert len(net.state_dict()) == 6
    for key, tensor in net.state_dict().items():
        assert_array_equal(arrays[prefix + key], tensor.numpy(), strict=True)


def test_ties_come_back():
    net = tied_net()
    content = state_bytes(net.state_dict())
    state = fw.load(io.BytesIO(content))
    assert state["0.weight"] is state["1.weight"] is state["2.weight"]
    assert state["0.bias"] is state["2.bias"] is not state["1.bias"]
    assert state_bytes(state) == content
    layer = fw.jit.load(io.BytesIO(model_bytes(net, [None, 3])))
    assert list(layer.state_dict()) == ["0.weight", "0.bias", "1.bias"]


def mix_sizes(x, y):
    return (x + y).reshape([-1]), fw.concat([x.flatten(), y.flatten()])[:5], x[:, None] * y


@pytest.mark.parametrize("made_before", range(96, 100))
def test_a_model_does_not_depend_on_the_names_of_its_sizes(made_before, monkeypatch):
    contents = []
    for start in (1000, made_before):
        monkeypatch.setattr("prim.dims._variable_numbers", itertools.count(start))
        contents.append(model_bytes(mix_sizes, [None, None], [None, None]))
    assert contents[0] == contents[1]


def digests():
    """Save in every way, twice."""
    net = tied_net()
    optimizer = fw.optimizer.AdamW(fw.optimizer.lr.StepDecay(0.1, 2), parameters=net.parameters())
    net(fw.ones([2, 3])).sum().backward()
    optimizer.step()
    empty = {name: fw.zeros([0]) for name in "dcbaé"}
    state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), **empty}

    def residual(x):
        u = fw.static.nn.cond(x.sum() > 0, lambda: net(x), lambda: net[1](x))
        _, rows = fw.func.scan(lambda total, row: (net(total) + row, total), fw.ones([3]), u)
        return fw.grad(fw.tanh(rows).mean(), x)

    program = fw.static.Program()
    with fw.static.program_guard(program):
        x = fw.static.data("x", [None, 3])
        y = net(x)
    for _ in range(2):
        fw.static.save_inference_model(stream := io.BytesIO(), [x], [y])
        models = [model_bytes(function, [None, 3]) for function in (net, residual)]
        for content in (state_bytes(state), stream.getvalue(), *models):
            yield hashlib.sha256(content).hexdigest()


def test_saving_again_gives_the_same_bytes(pytestconfig):
    first, second = (
        subprocess.check_output(
            [sys.executable, __file__],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(pytestconfig.rootpath)},
        ).split()
        for seed in "12"
    )
    assert len(set(first)) == 4
    assert first == second == 2 * first[:4]


if __name__ == "__main__":
    print(*digests())
