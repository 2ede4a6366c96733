import copy
import itertools

import numpy as np
import pytest
from scipy.special import expit

import framework as fw
from framework import nn
from tests.deferring import always_deferring

KINDS = {
    "tanh": (nn.SimpleRNN, {}),
    "relu": (nn.SimpleRNN, {"activation": "relu"}),
    "gru": (nn.GRU, {}),
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
}


@pytest.fixture(autouse=True)
def float64():
    fw.set_default_dtype("float64")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def make(kind, *args, **options):
    layer_type, own = KINDS[kind]
    return layer_type(2, 3, *args, **own, **options)


def textbook_step(kind, weights, x, h, c):
    from_x = weights["weight_ih"] @ x + weights["bias_ih"]
    from_h = weights["weight_hh"] @ h + weights["bias_hh"]
    if kind in ("tanh", "relu"):
        return np.tanh(from_x + from_h) if kind == "tanh" else np.maximum(from_x + from_h, 0), c
    if kind == "gru":
        reset, update, _ = np.split(expit(from_x + from_h), 3)
        return update * h + (1 - update) * np.tanh(from_x[6:] + reset * from_h[6:]), c
    i, f, g, o = np.split(from_x + from_h, 4)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(c) @ weights.get("weight_ho", np.eye(3)), c


def textbook(kind, net, sequence, h, c):
    """Run one unpadded sequence, and leave the last states in `h` and `c`."""
    rows = itertools.count()
    for layer in net:
        halves = []
        for cell, way in zip(layer.children(), (1, -1), strict=False):
            weights = {key: value.numpy() for key, value in cell.state_dict().items()}
            row = next(rows)
            outputs = []
            for x in sequence[::way]:
                h[row], c[row] = textbook_step(kind, weights, x, h[row], c[row])
                outputs.append(h[row].copy())
            halves.append(np.reshape(outputs, (-1, h.shape[1]))[::way])
        sequence = np.concatenate(halves, 1)
    return sequence


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("direction", ["forward", "bidirect"])
@pytest.mark.parametrize(("time_major", "lengths"), [(False, None), (True, [4, 2, 0])])
def test_values_follow_the_equations(kind, direction, time_major, lengths):
    net = make(kind, 2, direction, time_major)
    rows = 2 * net.num_directions
    x, h, c = normal(3, 4, 2), normal(rows, 3, net.proj_size or 3), normal(rows, 3, 3) / 2
    if lengths is None:
        h, c, states = 0 * h, 0 * c, None
    else:
        states = [fw.to_tensor(h), fw.to_tensor(c)] if type(net) is nn.LSTM else fw.to_tensor(h)
    y, last = net(fw.to_tensor(x.swapaxes(0, 1) if time_major else x), states, lengths)
    y = y.numpy().swapaxes(0, 1) if time_major else y.numpy()
    for k, length in enumerate(lengths or [4] * 3):
        expected = textbook(kind, net, x[k, :length], h[:, k], c[:, k])
        np.testing.assert_allclose(y[k, :length], expected, atol=1e-12)
        assert net.proj_size or not y[k, length:].any()
    for found, expected in zip(fw.tree.leaves(last), (h, c), strict=False):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-12)
    assert isinstance(last, tuple) == (type(net) is nn.LSTM)


@pytest.mark.parametrize(
    ("kind", "direction", "order"),
    [("tanh", "forward", 3), ("gru", "forward", 2), ("lstm", "bidirect", 1)],
)
def test_derivatives_in_every_mode(kind, direction, order):
    net = make(kind, 1, direction)
    name = "weight_hh_l0" if direction == "forward" else "weight_hh_l0_reverse"

    def run(x, h, weight):
        states = (h, h) if kind == "lstm" else h
        return fw.tree.leaves(fw.func.functional_call(net, {name: weight}, (x, states, [3, 1])))

    args = [normal(2, 3, 2), normal(net.num_directions, 2, 3), getattr(net, name).numpy()]
    fw.testing.check_vjp(run, args, order=order)


def test_one_program_takes_any_batch_and_length(tmp_path):
    net = make("lstm", 2, "bidirect")
    specs = [fw.static.InputSpec([None, None, 2], "float64"), fw.static.InputSpec([None], "int64")]

    class Padded(nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, lengths):
            return self.net(x, sequence_length=lengths)[0]

    fw.jit.save(Padded(), str(tmp_path / "lstm"), input_spec=specs)
    loaded = fw.jit.load(str(tmp_path / "lstm"))
    for x, lengths in ((normal(2, 3, 2), [3, 1]), (normal(1, 5, 2), [4])):
        args = fw.to_tensor(x), fw.to_tensor(lengths)
        np.testing.assert_allclose(loaded(*args).numpy(), Padded()(*args).numpy(), atol=1e-12)


def test_compiled_training_matches_eager_with_dropout():
    def losses(wrap):
        fw.seed(1)
        net = make("gru", 2, dropout=0.5)
        optimizer = fw.optimizer.SGD(0.1, parameters=net.parameters())

        def step(x):
            loss = (net(x)[0] - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        step = wrap(step)
        return [step(fw.to_tensor(normal(2, 3, 2))).item() for _ in range(3)]

    expected = losses(lambda step: step)
    np.testing.assert_allclose(losses(fw.jit.to_static), expected, rtol=1e-10)
    with always_deferring():
        np.testing.assert_allclose(losses(lambda step: step), expected, rtol=1e-10)


def test_dropout_lies_between_layers_and_only_in_training():
    x = fw.to_tensor(normal(2, 3, 2))
    net = make("gru", 2, dropout=1.0)
    y, last = net(x)
    np.testing.assert_array_equal(y.numpy(), net[1](fw.zeros([2, 3, 3]))[0].numpy())
    np.testing.assert_array_equal(last[0].numpy(), net[0](x)[1].numpy())
    np.testing.assert_array_equal(net.eval()(x)[0].numpy(), net[1](net[0](x)[0])[0].numpy())


def test_padding_reaches_no_gradient():
    net = make("lstm", 1, "bidirect")
    x = normal(1, 3, 2)
    expected = fw.grad(net(fw.to_tensor(x[:, :2]))[0].sum(), net.parameters())
    x[:, 2] = np.nan
    found = fw.grad(net(fw.to_tensor(x), None, [2])[0].sum(), net.parameters())
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-12)


class RunningSum(nn.RNNCellBase):
    state_shape = {"total": [2], "steps": [-1]}  # noqa: RUF012
    state_dtype = ("float64", "int64")

    def forward(self, inputs, states, gain=1.0):
        total = states["total"] + gain * inputs[0] * inputs[1]
        return {"y": total}, {"total": total, "steps": states["steps"] + 1}


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static])
def test_a_users_cell_with_nests_and_keywords(wrap):
    x = normal(2, 4, 2)
    pair = (fw.to_tensor(x), fw.to_tensor(x))
    y, last = wrap(nn.RNN(RunningSum(), is_reverse=True))(pair, gain=3.0)
    np.testing.assert_allclose(y["y"].numpy(), 3 * np.cumsum(x[:, ::-1] ** 2, 1)[:, ::-1])
    y, (ahead, back) = wrap(nn.BiRNN(RunningSum(), RunningSum()))(pair, None, fw.to_tensor([4, 1]))
    assert y["y"].shape == [2, 4, 4] and last["steps"].tolist() == [4, 4]
    assert ahead["steps"].tolist() == back["steps"].tolist() == [4, 1]


def test_a_cell_alone_with_hooks_or_overridden():
    class Doubled(nn.LSTMCell):
        def forward(self, inputs, states=None):
            return super().forward(2 * inputs, states)

    x = fw.to_tensor(normal(2, 3, 2))
    cell = nn.LSTMCell(2, 3, proj_size=2)
    doubled = Doubled(2, 3, proj_size=2)
    doubled.set_state_dict(cell.state_dict())
    expected = nn.RNN(cell)(2 * x)[0].numpy()
    np.testing.assert_allclose(cell(2 * x[:, 0])[0].numpy(), expected[:, 0], atol=1e-12)
    np.testing.assert_allclose(nn.RNN(doubled)(x)[0].numpy(), expected, atol=1e-12)
    cell.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], inputs[1]))
    np.testing.assert_allclose(nn.RNN(cell)(x)[0].numpy(), expected, atol=1e-12)


def test_no_steps_leave_the_states():
    h = fw.to_tensor(normal(1, 2, 3))
    y, last = make("gru")(fw.zeros([2, 0, 2]), h)
    assert y.shape == [2, 0, 3] and last.tolist() == h.tolist()


def test_each_parameter_has_paddles_two_names():
    net = make("gru", 1, "bidirect")
    kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
    flat = [f"{kind}_l0{suffix}" for suffix in ("", "_reverse") for kind in kinds]
    nested = [f"0.cell_{way}.{kind}" for way in ("fw", "bw") for kind in kinds]
    assert list(net.state_dict()) == flat + nested
    assert [name for name, _ in net.named_parameters()] == flat
    net.set_state_dict({**net.state_dict(), "bias_ih_l0": np.ones(9)})
    assert net[0].cell_fw.bias_ih.tolist() == [1] * 9
    twin = copy.deepcopy(net)
    twin.bias_hh_l0 = fw.create_parameter([9])
    assert twin[0].cell_fw.bias_hh is twin.bias_hh_l0 is not net[0].cell_fw.bias_hh


def test_a_state_with_paddles_misplaced_flat_names_loads():
    source, net = (make("projected", 2) for _ in range(2))
    state = source.state_dict()
    state["weight_ih_l1"] = state["0.cell.weight_ho"]
    state["weight_hh_l1"] = state["1.cell.weight_ih"]
    net.set_state_dict(state)
    x = fw.to_tensor(normal(2, 3, 2))
    assert net(x)[0].tolist() == source(x)[0].tolist()
    with pytest.raises(ValueError, match="weight_ih_l1"):
        net.load_state_dict({"weight_ih_l1": state["weight_ih_l1"]}, strict=False)


def test_a_bias_that_is_left_out_stays_zero():
    cell = nn.GRUCell(2, 3, bias_ih_attr=False)
    assert cell.bias_ih.stop_gradient and cell.bias_ih.tolist() == [0] * 9
    assert 0 < cell.bias_hh.abs().max() <= 3**-0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.GRU(2, 3, direction="backward"), "direction"),
        (lambda x: nn.GRU(2, 0), "hidden_size"),
        (lambda x: nn.GRU(2, 3, 0), "num_layers"),
        (lambda x: nn.GRU(2, 3, dropout=2), "dropout"),
        (lambda x: nn.LSTM(2, 3, proj_size=3), "proj_size"),
        (lambda x: nn.SimpleRNN(2, 3, activation="gelu"), "activation"),
        (lambda x: nn.GRU(5, 3)(x), "input_size 5"),
        (lambda x: nn.GRU(2, 3)(x[0]), "3 dimensions"),
        (lambda x: nn.GRU(2, 3)(x.astype("float32")), "float64 weights"),
        (lambda x: nn.GRU(2, 3)(x, fw.zeros([2, 4, 3])), r"\[1, 4, size\]"),
        (lambda x: nn.LSTM(2, 3)(x, fw.zeros([1, 4, 3])), "takes 2 state"),
        (lambda x: nn.GRU(2, 3)(x, None, [1, 2]), "4 examples"),
        (lambda x: nn.GRU(2, 3)(x, None, [1.0] * 4), "integers"),
        (lambda x: nn.utils.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), "on the cell"),
        (lambda x: nn.BiRNN(nn.GRUCell(2, 3), nn.GRUCell(1, 3)), "one input_size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(fw.zeros([4, 3, 2]))
