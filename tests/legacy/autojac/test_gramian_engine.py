import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework import nn
from framework.autojac import Engine, chunks
from framework.compiler.cpu import scratch


class Net(nn.Layer):
    def __init__(self, width=4):
        super().__init__()
        self.a = nn.Linear(width, width)
        self.b = nn.Linear(width, width)
        rng = np.random.default_rng(0)
        for parameter in self.parameters():
            parameter.set_value(rng.normal(0, width**-0.5, parameter.shape))


@pytest.fixture(autouse=True)
def double_precision():
    fw.set_default_dtype("float64")
    yield
    fw.set_default_dtype("float32")


def hooked(net, x):
    h = net.a(x)
    h.register_hook(lambda g: -2 * g)
    return (net.b(h) + fw.sin(net.b(x))).sum(1)


def attention(net, x):
    tokens = net.a(fw.concat([x, x * x], 1).reshape([-1, 2, 4]))
    return (prim.softmax(tokens @ tokens.transpose([0, 2, 1])) @ net.b(tokens)).mean([1, 2])


LOSSES = {
    "plain": lambda net, x: net.b(fw.tanh(net.a(x)))[:, 0] ** 2,
    "reused": lambda net, x: net.a(fw.tanh(net.a(x)) + x @ net.a.weight.T).sum(1),
    "derived weight": lambda net, x: fw.tanh(x @ (net.a.weight * net.b.weight) * net.a.bias).max(1),
    "composites": lambda net, x: prim.log_softmax(net.b(prim.relu(net.a(x))))[:, 1:2],
    "masked": lambda net, x: net.b(
        fw.where(x > 0, fw.sqrt(x * fw.exp(net.a(x))), 1 / net.a(x))
    ).sum(1),
    "looked up": lambda net, x: (
        net.a.weight[np.array([0, 3, 3, 1])] * net.b(x)[:, np.array([1, 1, 0, 2])]
    ).sum(1),
    "transposed": lambda net, x: fw.sin(net.a.weight @ x.T + net.b.bias[:, None]).sum(0),
    "penalised": lambda net, x: net.a(x).sum(1) + (net.a.weight**2).sum(),
    "batch statistics": lambda net, x: net.b(fw.tanh(net.a(x) - net.a(x * x).mean(0))).sum(1),
    "rows against rows": lambda net, x: fw.tanh(net.a(x) @ net.b(x).T).sum(1),
    "rows beside columns": lambda net, x: fw.tanh(net.a(x) * net.b(x).T + net.a(x).T).sum(1),
    "reversed rows": lambda net, x: (net.a(x) * net.b(x)[::-1]).sum(1),
    "regrouped": lambda net, x: fw.tanh(net.a(x)).reshape([2, 4, 2]).sum([0, 2]),
    "matrix": lambda net, x: fw.tanh(net.a(x))[:, :2],
    "running sum": lambda net, x: fw.tanh(net.b(fw.cumsum(net.a(x), 1))).sum(1),
    "running sum of rows": lambda net, x: fw.tanh(net.b(fw.cumsum(net.a(x), 0))).sum(1),
    "windows": lambda net, x: fw.sin(
        prim.avg_pool(
            net.a(x).unsqueeze(2), window=(2,), stride=(1,), padding=((0, 0),), exclusive=False
        )
    ).sum([1, 2]),
    "windows of rows": lambda net, x: fw.sin(
        prim.avg_pool(net.a(x), window=(2,), stride=(1,), padding=((1, 0),), exclusive=False)
    ).sum(1),
    "hooked": hooked,
    "attention": attention,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_gramian_is_that_of_one_gradient_for_each_loss(name, compiled):
    # As many rows as features, so that shapes alone cannot tell the axes apart.
    net = Net()
    x = fw.to_tensor(np.random.default_rng(1).normal(size=(4, 4)))
    rows = []
    for loss in LOSSES[name](net, x).flatten():
        gradients = fw.grad(loss + 0 * sum(p.sum() for p in net.parameters()), net.parameters())
        rows.append(np.concatenate([g.numpy().ravel() for g in gradients]))

    def gramian(x):
        return Engine(net, net.a, batch_dim=0).compute_gramian(LOSSES[name](net, x))

    found = (fw.jit.to_static(gramian, full_graph=True) if compiled else gramian)(x)
    assert found.stop_gradient and np.isfinite(rows).all()
    assert_allclose(found.numpy(), np.array(rows) @ np.array(rows).T, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["plain", "reused", "composites", "masked", "running sum", "windows"]
)
def test_no_per_sample_gradient_of_a_weight_is_made(name):
    net = Net(200)
    x = fw.to_tensor(np.random.default_rng(1).normal(size=(50, 200)))
    losses = LOSSES[name](net, x)
    one_jacobian = 50 * 200 * 200 * 8
    tracemalloc.start()
    Engine(net, batch_dim=0).compute_gramian(losses)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < one_jacobian / 5


def gramian_function(net, losses, mode):
    def gramian(x):
        return Engine(net, batch_dim=0).compute_gramian(losses(net, x))

    if mode == "eager":
        return gramian
    spec = [fw.static.InputSpec([None, net.a.weight.shape[0]], "float64")]
    return fw.jit.to_static(gramian, full_graph=True, input_spec=spec if mode == "open" else None)


def burgers(net, x):
    x = x.detach()
    x.stop_gradient = False
    u = fw.tanh(net.b(fw.tanh(net.a(x)))).sum(1)
    slopes = fw.grad(u, x, create_graph=True)[0]
    curvature = fw.grad(slopes[:, 0], x, create_graph=True)[0][:, 0]
    return slopes[:, 1] + u * slopes[:, 0] - 0.01 * curvature


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "eager") for name in LOSSES]
    + [(name, "compiled") for name in ("reused", "masked", "batch statistics", "hooked")]
    + [(name, "open") for name in ("reused", "batch statistics")],
)
def test_chunks_give_the_same_gramian(name, mode, monkeypatch):
    net = Net()
    rows = 4 if name in ("looked up", "rows beside columns", "regrouped") else 7
    x = fw.to_tensor(np.random.default_rng(1).normal(size=(rows, 4)))
    whole = gramian_function(net, LOSSES[name], "eager")(x).numpy()
    budgets = {"eager": [(100, 1), (700, 400), (700, 3000)], "compiled": [(700, 400)]}
    for jacobian_bytes, chunk_bytes in budgets.get(mode, [(100_000, 200_000)]):
        monkeypatch.setattr(chunks, "JACOBIAN_BYTES", jacobian_bytes)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
        found = gramian_function(net, LOSSES[name], mode)(x)
        assert_allclose(found.numpy(), whole, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("losses", "width", "mode"),
    [
        (burgers, 64, "eager"),
        (burgers, 64, "compiled"),
        (LOSSES["derived weight"], 64, "eager"),
        (LOSSES["batch statistics"], 16, "eager"),
        (LOSSES["batch statistics"], 16, "compiled"),
        (hooked, 16, "eager"),
    ],
)
def test_working_memory_is_bounded(losses, width, mode, monkeypatch):
    monkeypatch.setattr(chunks, "JACOBIAN_BYTES", 2**21)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**20)
    gramian = gramian_function(Net(width), losses, mode)
    x = fw.to_tensor(np.random.default_rng(1).normal(size=(400, width)))
    gramian(x)
    scratch._spare_scratch.clear()
    tracemalloc.start()
    gramian(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * 2**20


def test_frozen_parameters_and_other_layers_have_no_share():
    net = Net()
    x = np.random.default_rng(1).normal(size=(3, 4))
    net.a.bias.stop_gradient = True
    losses = (net.a(fw.to_tensor(x)) + net.b(fw.to_tensor(x)))[:, 0]
    assert_allclose(Engine(net.a, batch_dim=None).compute_gramian(losses).numpy(), x @ x.T)
    with pytest.raises(ValueError, match="stop_gradient"):
        Engine(net, batch_dim=0).compute_gramian(losses.detach())
    with pytest.raises(ValueError, match="batch_dim is 1"):
        Engine(net, batch_dim=1).compute_gramian(losses)


class Doubled(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Custom(nn.Layer):
    def forward(self, x):
        return Doubled.apply(x)


LAYERS = {
    "convolution": lambda: (
        [nn.Conv1D(2, 3, 2), nn.Tanh(), nn.Conv1D(3, 2, 2)],
        fw.randn([3, 2, 5]),
    ),
    "layer norm": lambda: ([nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU()], fw.randn([3, 3])),
    "batch norm": lambda: ([nn.Linear(3, 3), nn.BatchNorm1D(3), nn.Tanh()], fw.randn([3, 3])),
    "embedding": lambda: (
        [nn.Embedding(5, 3, sparse=True), nn.Tanh()],
        fw.to_tensor([[0, 1], [1, 4], [1, 1]]),
    ),
    "PyLayer": lambda: ([nn.Linear(3, 3), Custom(), nn.Linear(3, 3)], fw.randn([3, 3])),
    "compiled part": lambda: (
        [nn.Linear(3, 3), fw.jit.to_static(nn.Linear(3, 3)), nn.Tanh()],
        fw.randn([3, 3]),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_library_layers(name, compiled):
    fw.seed(0)
    layers, x = LAYERS[name]()
    net = nn.Sequential(*layers)
    trainable = [p for p in net.parameters() if not p.stop_gradient]

    def losses():
        return fw.sin(net(x)).flatten(1).sum(1)

    def gramian():
        return Engine(net, batch_dim=0).compute_gramian(losses())

    rows = np.array(
        [np.concatenate([g.numpy().ravel() for g in fw.grad(loss, trainable)]) for loss in losses()]
    )
    found = (fw.jit.to_static(gramian, full_graph=True) if compiled else gramian)()
    assert_allclose(found.numpy(), rows @ rows.T, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("through_jac", [False, True])
def test_losses_from_before_a_trace_are_not_taken_for_constants(through_jac):
    net = Net()
    x = fw.randn([3, 4])

    def measure(losses):
        if through_jac:
            return fw.autojac.jac(losses, net.a.weight)[0]
        return Engine(net, batch_dim=0).compute_gramian(losses)

    losses = net.a(x).sum(1)
    with pytest.warns(UserWarning, match="before the trace began"):
        assert_allclose(fw.jit.to_static(measure)(losses).numpy(), measure(losses).numpy())
