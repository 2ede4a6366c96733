import copy
import pickle

import numpy as np
import pytest

import framework as fw
from framework import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([1], default_initializer=nn.initializer.Constant(2.0))
        self.body = nn.Sequential(
            nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Dropout(0.5), nn.Linear(4, 2, bias_attr=False)
        )
        self.register_buffer("offset", fw.ones([2]))
        self.register_buffer("scratch", fw.ones([2]), persistable=False)

    def forward(self, x):
        return self.body(x) * self.scale + self.offset


def snapshot(layer):
    return {key: tensor.numpy() for key, tensor in layer.state_dict().items()}


def test_state_dict_keys_are_attribute_paths():
    body = ["0.weight", "0.bias", "1.weight", "1.bias", "1._mean", "1._variance", "3.weight"]
    assert list(Net().state_dict()) == ["scale", "offset", *(f"body.{key}" for key in body)]
    assert [name for name, _ in Net().named_buffers()] == ["offset", "scratch"]


def test_a_shared_layer_counts_once_but_is_saved_under_each_path():
    shared = nn.Linear(2, 2)
    net = nn.Sequential(shared, nn.Tanh(), shared)
    shared.owner = net
    assert len(net) == 3 and len(net.parameters()) == 2 and len(net.sublayers()) == 2
    assert list(net.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_set_state_dict_copies_values_and_reports_keys():
    source, target = Net(), Net()
    state = {**snapshot(source), "extra": 1}
    del state["scale"]
    with pytest.warns(UserWarning, match="scale"):
        assert target.set_state_dict(state) == (["scale"], ["extra"])
    state["body.0.weight"][:] = 0
    np.testing.assert_equal(snapshot(target), snapshot(source))
    assert target.body[0].weight.trainable and not target.body[1]._mean.trainable


def test_a_wrong_shape_names_the_key_and_changes_nothing():
    net = Net()
    before = snapshot(net)
    with pytest.raises(ValueError, match=r"body\.3\.weight.*\[4, 2\].*\[2, 4\]"):
        net.set_state_dict({**snapshot(Net()), "body.3.weight": np.zeros((2, 4))})
    np.testing.assert_equal(snapshot(net), before)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_computes_the_same_and_trains_apart(duplicate):
    net, x = Net().eval(), fw.randn([5, 3])
    net(x).sum().backward()
    net.clear_gradients(False)
    twin = duplicate(net)
    np.testing.assert_array_equal(twin(x), net(x))
    twin(x).sum().backward()
    assert twin.scale.grad is not None and net.scale.grad is None


def test_hooks_replace_inputs_and_outputs_until_removed():
    layer = nn.Identity()
    handles = [
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
        layer.register_forward_post_hook(lambda _, inputs, output: output * 10),
    ]
    assert layer(1) == 20
    handles[0].remove()
    assert layer(1) == 10


def test_modes_reach_sublayers():
    net = Net()
    assert net.eval() is net and not any(
        layer.training for layer in net.sublayers(include_self=True)
    )
    assert net.train().body[2].training


def test_careless_assignments_are_refused():
    class Forgetful(nn.Layer):
        def __init__(self):
            self.linear = nn.Linear(1, 1)

    with pytest.raises(ValueError, match="super"):
        Forgetful()
    net = Net()
    with pytest.raises(TypeError, match="set_value"):
        net.scale = net.scale * 2
    with pytest.raises(TypeError, match="Sequential holds Layers"):
        nn.Sequential(nn.Linear(1, 1), nn.ReLU)
    with pytest.raises(TypeError, match="LeakyReLU"):
        nn.LeakyReLU(slope=0.1)


def test_conversion_keeps_parameters_trainable():
    net = Net()
    net(fw.randn([4, 3])).sum().backward()
    net.to(dtype="float64")(fw.randn([4, 3], "float64")).sum().backward()
    assert net.scale.grad.dtype == net.offset.dtype == fw.float64
    assert not net.body[1]._mean.trainable


def test_param_attr_reaches_the_parameter_and_the_optimizer():
    attr = fw.ParamAttr(
        name="w", initializer=nn.initializer.Assign([[1.0], [2.0]]), learning_rate=0.5
    )
    layer = nn.Linear(2, 1, attr, fw.ParamAttr(trainable=False))
    layer(fw.ones([1, 2])).backward()
    fw.optimizer.SGD(1.0, layer.parameters()).step()
    assert (layer.weight.name, layer.weight.tolist(), layer.bias.tolist()) == (
        "w",
        [[0.5], [1.5]],
        [0.0],
    )


init = nn.initializer


def test_a_static_program_trains_statistics_and_its_test_clone_uses_them():
    main, startup = fw.static.Program(), fw.static.Program()
    with fw.static.program_guard(main, startup):
        norm = nn.BatchNorm1D(2, momentum=0.5)
        init.Constant(3.0)(norm.weight)
        y = nn.Dropout(0.5)(norm(fw.static.data("x", [None, 2])))
    test, executor = main.clone(for_test=True), fw.static.Executor()
    executor.run(startup)
    x = np.random.default_rng(0).normal(2, 3, (200, 2)).astype("float32")
    assert 0.4 < (executor.run(main, {"x": x}, [y])[0] == 0).mean() < 0.6
    expected = 3 * (x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2 + 1e-5)
    for _ in range(2):
        np.testing.assert_allclose(executor.run(test, {"x": x}, [y])[0], expected, atol=1e-5)


def test_a_compiled_layer_follows_its_mode():
    net, x = Net(), fw.randn([8, 3])
    compiled = fw.jit.to_static(lambda x: net(x), full_graph=True)
    assert not np.array_equal(compiled(x), compiled(x))
    assert net.body[1]._mean.numpy().all()
    net.eval()
    np.testing.assert_allclose(compiled(x), net(x), atol=1e-5)


def test_torch_habits_work_or_say_what_to_write():
    assert nn.Linear(2, 3, bias=False).bias is None and nn.Conv2D(1, 1, 1, bias=False).bias is None
    assert nn.Softmax(dim=0)(fw.ones([2, 1])).tolist() == [[0.5], [0.5]]
    with pytest.raises(TypeError, match="bias_attr=False"):
        nn.Linear(2, 3, False)
    for name, ours in (("ConvTranspose2d", "Conv2DTranspose"), ("BatchNorm2d", "BatchNorm2D")):
        with pytest.raises(AttributeError, match=f"write nn.{ours}"):
            getattr(nn, name)


def test_a_state_that_lacks_keys_never_loads_silently():
    layer, state = nn.Linear(1, 1), {"bias": np.ones(1, "float32")}
    with pytest.raises(RuntimeError, match=r"\['weight'\] are missing"):
        layer.load_state_dict(state)
    assert layer.bias.item() == 0
    with pytest.warns(UserWarning, match="weight"):
        layer.set_state_dict(state)
    assert layer.bias.item() == 1
    assert layer.load_state_dict(state, strict=False) == (["weight"], [])


def test_hooks_may_go_first_take_keywords_and_outlast_an_error():
    class Scale(nn.Layer):
        def forward(self, x, by=1):
            return x / by

    layer, seen = Scale(), []
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    layer.register_forward_pre_hook(
        lambda _, inputs, kwargs: ((inputs[0] * 3,), {"by": kwargs["by"] * 2}),
        prepend=True,
        with_kwargs=True,
    )
    layer.register_forward_post_hook(lambda *_: seen.append("plain"))
    layer.register_forward_post_hook(
        lambda _, inputs, kwargs, y: seen.append((kwargs, y)), with_kwargs=True, always_call=True
    )
    assert layer(5, by=2) == 4
    with pytest.raises(ZeroDivisionError):
        layer(5, by=0)
    assert seen == ["plain", ({"by": 4}, 4), ({"by": 0}, None)]


def test_paddles_member_tables_can_be_edited():
    net = Net()
    del net._parameters["scale"]
    net.scale = 3.0
    net._buffers["offset"] = fw.zeros([2])
    net.body._sub_layers["2"] = nn.Tanh()
    assert "scale" not in net.state_dict() and net.state_dict()["offset"].tolist() == [0, 0]
    assert type(net.body[2]) is nn.Tanh
    with pytest.raises(KeyError):
        del net._parameters["offset"]


def test_members_by_path_and_with_repeats():
    net = Net()
    net.again = net.body[0]
    assert net.get_sublayer("again") is net.get_sublayer("body.0") is net.body[0]
    assert net.get_parameter("again.bias") is net.body[0].bias
    assert net.get_buffer("scratch") is net.to_static_state_dict()["scratch"] is net.scratch
    assert [name for name, _ in net.named_sublayers(remove_duplicate=False)][-1] == "again"
    assert [name for name, _ in net.named_sublayers("", False, set(net.body))] == ["body"]
    with pytest.raises(AttributeError, match="no parameter 'offset'"):
        net.get_parameter("offset")
    assert all(parameter.stop_gradient for parameter in net.requires_grad_(False).parameters())


def test_state_dict_options():
    layer, state = nn.Linear(1, 1), {"kept": 0}
    assert layer.state_dict(state, True, "a.", keep_vars=False) is state
    assert list(state) == ["kept", "a.weight", "a.bias"] and state["a.bias"].stop_gradient
    layer.set_state_dict({layer.weight.name: [[2.0]], layer.bias.name: [3.0]}, False)
    assert layer(fw.ones([1, 1])).item() == 5


def test_containers_grow_and_shrink():
    first, second, third = nn.Tanh(), nn.ReLU(), nn.Sigmoid()
    layers = same = nn.LayerList([first])
    layers += nn.LayerList([second]) + [third]  # noqa: RUF005
    assert layers is same and layers.pop(1) is second and list(layers) == [first, third]
    named = nn.Sequential(("a", first), ("b", second), ("c", third))
    named["b"] = first
    del named["a"]
    assert list(named.named_children()) == [("b", first), ("c", third)]
    table = nn.ParameterDict({"w": fw.create_parameter([1])})
    table.update([("v", fw.create_parameter([2]))])
    assert list(table) == list(table.state_dict()) == ["w", "v"] and table["v"].shape == [2]
    with pytest.raises(TypeError, match="Parameter"):
        table["u"] = fw.ones([1])
