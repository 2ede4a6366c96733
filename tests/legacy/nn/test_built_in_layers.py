"""Containers, and the options of built-in layers."""

import pytest

import framework as fw
from framework import nn


def test_containers_behave_like_lists_and_dicts():
    a, b, c = (nn.Linear(1, 1) for _ in range(3))
    layers = nn.LayerList([a]).append(c)
    layers.insert(1, b)
    assert list(layers[:-1]) == [a, b] and layers[-1] is c
    del layers[0]
    assert [name for name, _ in layers.named_children()] == ["0", "1"] and layers[0] is b
    assert nn.Sequential(("first", a), ("second", b))["second"] is b
    assert list(nn.LayerDict({"train": a}).state_dict()) == ["train.weight", "train.bias"]
    assert nn.ParameterList([a.weight, b.bias]).parameters()[1] is b.bias


init = nn.initializer


def test_a_compiled_function_follows_changes_to_a_container():
    layers, factors = nn.Sequential(nn.LeakyReLU(0.5)), nn.ParameterList()
    compiled = fw.jit.to_static(lambda x: layers(x) + sum(factors), full_graph=True)
    results = [compiled(-fw.ones([])).item()]
    for change in (
        lambda: layers.append(nn.LeakyReLU(0.5)),
        lambda: layers.__setitem__(0, nn.ReLU()),
        lambda: factors.append(fw.create_parameter([], default_initializer=init.Constant(3))),
        lambda: factors.__setitem__(
            0, fw.create_parameter([], default_initializer=init.Constant(4))
        ),
    ):
        change()
        results.append(compiled(-fw.ones([])).item())
    assert results == [-0.5, -0.25, 0, 3, 4]


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(2), nn.BatchNorm1D(2), nn.GroupNorm(1, 2), nn.PReLU()], ids=repr
)
def test_scales_take_the_dtype_of_the_input_and_gradients_keep_their_own(layer):
    y = layer(fw.randn([3, 2], "float16"))
    y.backward()
    assert y.dtype == fw.float16 and layer.parameters()[0].grad.dtype == fw.float32


def test_torchs_spellings_of_layer_options():
    x = fw.ones([20, 50])
    assert nn.ReLU(inplace=True)(-x).sum() == 0
    # Read as an axis, the flag would drop whole rows or columns.
    for flag in (False, True):
        kept = nn.Dropout(0.5, flag)(x).numpy()
        assert kept.std(0).all() and kept.std(1).all()
    assert list(nn.LayerNorm(3, bias=False).state_dict()) == ["weight"]
    assert (
        nn.LayerNorm(3, elementwise_affine=False).parameters()
        == nn.GroupNorm(1, 2, affine=False).parameters()
        == []
    )

    layer = nn.Linear(50, 1)
    layer(x).sum().backward()
    layer.zero_grad(set_to_none=True)
    assert layer.weight.grad is None
    assert layer.double().weight.dtype == "float64"
    assert layer.float().weight.dtype == "float32"
    assert layer.to(fw.float16).weight.dtype == "float16"
