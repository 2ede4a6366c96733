"""Training steps on a GPU: they give the CPU's numbers, and a compiled one is one CUDA graph."""

from contextlib import nullcontext

import numpy as np
import pytest

import framework as fw
from benchmarks import pinn
from framework import nn, static
from framework.compiler.cuda import code_cache, stages
from framework.compiler.cuda.reasons import OnDevice, OnHost
from framework.compiler.passes.reasons import GradientReason
from framework.compiler.passes.stacking import Stacked
from framework.core.lru_cache import LRUCache
from framework.core.tensor import held_array
from framework.optimizer import functional
from tests.deferring import always_deferring
from tests.emulated_gpu.ptxas import assemble
from tests.places import agree_on_both, assert_on_gpu_and_close, in_place

PINNS = ["burgers", "ks", "plate", "poisson10"]


def pinn_step(problem, dtype, points=211):
    """Make the benchmark's step, which draws nothing, and return it with its points and weights."""
    residual, widths, _, _ = pinn.PROBLEMS[problem]
    arrays, x = pinn.start(widths, points, dtype)
    params = [fw.to_tensor(array, stop_gradient=False) for array in arrays]
    optimizer = fw.optimizer.Adam(pinn.RATE, epsilon=pinn.EPSILON, parameters=params)

    def gradient(y, x):
        return fw.grad(y, x, create_graph=True)[0]

    @fw.jit.to_static(full_graph=True)
    def step(x):
        x = x.detach()
        x.stop_gradient = False
        loss = pinn.nested_loss(residual, params, x, fw.tanh, gradient)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.detach()

    return step, fw.to_tensor(x), params


@pytest.mark.parametrize("problem", PINNS)
def test_a_compiled_pinn_trains_as_on_the_cpu(problem):
    def train():
        step, x, params = pinn_step(problem, "float64")
        start = [param.detach() for param in params]
        losses = [step(x) for _ in range(4)] + [step(x[:count]) for count in (97, 130, 53)]
        return losses, [param - first for param, first in zip(params, start, strict=True)]

    agree_on_both(train, 1e-9)


@pytest.mark.parametrize("problem", PINNS)
def test_a_pinn_step_is_one_graph_that_copies_nothing_back_and_does_not_spill(
    problem, calls, monkeypatch
):
    modules = []
    compile_to_ptx = code_cache.compile_to_ptx
    monkeypatch.setattr(code_cache, "_loaded", LRUCache(4096))
    monkeypatch.setattr(
        code_cache, "compile_to_ptx", lambda ir: modules.append(compile_to_ptx(ir)) or modules[-1]
    )
    with in_place("gpu"):
        step, x, params = pinn_step(problem, "float32", pinn.PROBLEMS[problem][2])
    for _ in range(3):
        step(x)
    calls.clear()
    step(x)
    # The one upload is the table of the addresses of its arguments and results.
    assert calls == {"replay": 1, "write": 1}

    explanation = step.explain(x)
    (summary,) = explanation.of(OnDevice, OnHost)
    assert summary.facts["graphs"] == 1
    assert explanation.of(GradientReason.FORWARD)
    # The streams of a layer share a product forwards, one backwards, and one for the weight.
    layers = len(params) // 2
    assert len(explanation.of(Stacked.SUM)) >= layers - 2
    assert summary.facts["products"] <= 4 * layers
    spills = assemble(modules, optimise=True)
    assert spills and not any(spills)
    assert not any(".local" in ptx for ptx in modules)


def test_launches_that_share_scratch_take_turns(monkeypatch):
    monkeypatch.setattr(stages, "_UNSHARED_BYTES", 0)

    def train():
        step, x, params = pinn_step("burgers", "float64", points=700)
        return [step(x) for _ in range(6)], params

    agree_on_both(train, 1e-10)


def test_a_replay_leaves_earlier_results_alone():
    function = fw.jit.to_static(lambda x, w: [fw.tanh(x @ w) @ w, x.T, x])
    w = fw.randn([12, 12], "float64")
    inputs = [fw.randn([21, 12], "float64") for _ in range(4)]
    found = [function(x.cuda(), w.cuda()) for x in inputs]
    assert_on_gpu_and_close(found, [function(x, w) for x in inputs], 1e-13)


def test_derivatives_that_leave_the_range_of_taylor_mode_are_still_right():
    def fourth(x):
        y = fw.sin(x * 1e-12) * 1e30
        for _ in range(4):
            y = fw.grad(y, x, create_graph=True)[0]
        return y.detach()

    x = fw.to_tensor([[3e11], [1e12]], place="gpu", stop_gradient=False)
    expected = np.sin(x.numpy().astype("float64") * 1e-12) * 1e-18
    np.testing.assert_allclose(fw.jit.to_static(fourth)(x).numpy(), expected, rtol=1e-5)


OPTIMIZERS = {
    "SGD": {},
    "Momentum": {"use_nesterov": True},
    "Adam": {"grad_clip": nn.ClipGradByGlobalNorm(0.1)},
    "AdamW": {},
    "RMSProp": {},
    "Adagrad": {"weight_decay": 0.01},
}
MODES = {
    "eager": (lambda f: f, nullcontext),
    "to_static": (fw.jit.to_static, nullcontext),
    "auto_compile": (lambda f: f, lambda: always_deferring(from_run=2)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_a_schedule_and_points_drawn_in_the_step(name, mode):
    fw.set_default_dtype("float64")
    wrap, block = MODES[mode]

    def train():
        net = nn.Sequential(nn.Linear(2, 13), nn.Tanh(), nn.Linear(13, 13), nn.Linear(13, 1))
        schedule = fw.optimizer.lr.ExponentialDecay(0.05, 0.8)
        optimizer = getattr(fw.optimizer, name)(
            schedule, parameters=net.parameters(), **OPTIMIZERS[name]
        )

        @wrap
        def step():
            x = fw.rand([37, 2], requires_grad=True)
            loss = (fw.grad(net(x), x, create_graph=True)[0] - x).square().mean() + net(x).mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        with block():
            losses = [(step(), schedule.step())[0] for _ in range(4)]
        return losses, net.parameters()

    agree_on_both(train, 1e-10)


def test_auto_compile_replays_a_graph_and_keeps_the_places_apart(calls):
    weights = [fw.eye(9, device=place, requires_grad=True) for place in ("gpu", "cpu")]
    with always_deferring():
        for _ in range(4):
            calls.clear()
            losses = [fw.tanh(w @ w / 9).sum() for w in weights]
            slopes = [fw.grad(loss, w)[0] for loss, w in zip(losses, weights, strict=True)]
            assert_on_gpu_and_close(slopes[0], slopes[1], 1e-5)
            assert slopes[1].place == fw.CPUPlace()
    assert calls["replay"] == 1 and not calls["launch"]


def test_a_step_is_traced_once_though_its_state_starts_on_the_host():
    net = nn.Linear(2, 1).cuda()
    adam = fw.optimizer.Adam(parameters=net.parameters())

    def step(x):
        net(x + fw.rand_like(x)).sum().backward()
        adam.step()
        adam.clear_grad()

    compiled = fw.jit.to_static(fw.testing.assert_max_traces(step, n=1), full_graph=True)
    for _ in range(3):
        compiled(fw.rand([5, 2]).cuda())
    assert {x.place for x in adam._state[net.weight].values()} == {fw.CUDAPlace(0)}


def test_lbfgs():
    def fit():
        x = fw.to_tensor([-1.2, 1.0], "float64", stop_gradient=False)
        optimizer = fw.optimizer.LBFGS(parameters=[x], max_iter=8, line_search_fn="strong_wolfe")

        def closure():
            loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
            loss.backward()
            return loss

        optimizer.step(closure)
        return x

    agree_on_both(fit, 1e-9)


def test_an_optimizer_s_state_follows_a_layer_that_moves():
    def train(places):
        fw.seed(0)
        layer = nn.Linear(3, 2).double()
        optimizer = fw.optimizer.Adam(0.1, parameters=layer.parameters())
        for place in places:
            layer.to(place)
            layer(fw.ones([1, 3], "float64", device=place)).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return layer.parameters()

    assert_on_gpu_and_close(train(["cpu", "gpu", "cpu", "gpu"]), train(["cpu"] * 4), 1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("row_wise", [False, True])
def test_sparse_adagrad_takes_repeated_indices_in_turn_and_writes_in_place(row_wise, dtype):
    update = functional.row_wise_sparse_adagrad if row_wise else functional.sparse_adagrad
    addresses = []

    def train():
        table = fw.rand([300, 5], dtype)
        moment = fw.rand([300] if row_wise else [300, 5], dtype)
        for _ in range(3):
            indices = fw.randint(40, shape=[7, 19])
            update(table, moment, indices, fw.rand([7, 19, 5]), -0.1, weight_decay=0.01)
            addresses.append(getattr(held_array(table), "address", None))
        before = table.numpy()
        with pytest.raises(IndexError, match="300"):
            update(table, moment, [1, 300], fw.ones([2, 5]), -0.1)
        np.testing.assert_array_equal(table.numpy(), before)
        return table, moment

    # Only the mean over a row is summed in another order.
    agree_on_both(train, np.finfo(dtype).eps * 2 if row_wise else 0)
    assert addresses[-1] == addresses[-2] is not None


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static], ids=["eager", "compiled"])
def test_a_sparse_embedding(wrap):
    def train():
        table = nn.Embedding(50, 4, sparse=True).double()
        optimizer = fw.optimizer.Adagrad(0.1, parameters=table.parameters())

        @wrap
        def step(ids):
            table(ids).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        for _ in range(3):
            step(fw.randint(9, shape=[21]))
        return table.weight

    agree_on_both(train, 1e-12)


@pytest.mark.parametrize("compile", [True, False])
def test_a_static_program_runs_in_its_executor_s_place(compile):
    def train(place):
        fw.seed(0)
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            x = static.data("x", [None, 3])
            net = nn.Sequential(nn.Linear(3, 11), nn.BatchNorm1D(11), nn.Dropout(0.2))
            loss = (net(x) - 1).square().mean()
            fw.optimizer.Adam(0.01).minimize(loss)
        executor = static.Executor(place, compile)
        executor.run(startup)
        feeds = [{"x": np.random.default_rng(rows).random((rows, 3))} for rows in (9, 9, 9, 14)]
        losses = [executor.run(main, feed, loss, return_numpy=False)[0] for feed in feeds]
        assert type(executor.run(main, feeds[0], loss)[0]) is np.ndarray
        net(fw.ones([2, 3], device=place) + fw.eye(2, 3, device=place)).square().sum().backward()
        return losses, net[0].weight, net[0].weight.grad, net.buffers()

    fw.set_default_dtype("float64")
    assert_on_gpu_and_close(train(fw.CUDAPlace(0)), train(fw.CPUPlace()), 1e-8)


def test_explain_lists_an_op_that_visits_the_host_and_running_it_warns():
    function = fw.jit.to_static(lambda x: fw.lgamma(x * 2) + 1)
    x = fw.to_tensor([1.5, 2.5], place="gpu")
    (visit,) = function.explain(x).of(OnHost.NO_KERNEL)
    assert visit.op == "lgamma" and __file__ in visit.line
    with pytest.warns(RuntimeWarning, match="lgamma .* copied to the host"):
        np.testing.assert_allclose(function(x).numpy(), np.log([2, 24]) + 1, rtol=1e-6)


def test_the_profiler_times_each_launch():
    function = fw.jit.to_static(lambda x: fw.tanh(x @ x))
    x = fw.ones([20, 20]).cuda()
    function(x), function(x)
    with fw.profiler.Profiler() as profiler:
        function(x)
    assert "cuBLAS" in profiler.table()


@pytest.mark.parametrize("name", ["SSBroyden", "LevenbergMarquardt"])
def test_a_dense_second_order_method(name):
    def fit():
        x = fw.to_tensor([-1.2, 1.0], "float64", stop_gradient=False)
        target = fw.ones([], "float64")
        optimizer = getattr(fw.optimizer, name)([x], max_iter=3)

        def residuals():
            return fw.stack([target - x[0], 10 * (x[1] - x[0] ** 2)])

        def closure():
            (loss := residuals().square().sum()).backward()
            return loss

        return optimizer.step(closure if name == "SSBroyden" else residuals), x

    agree_on_both(fit, 1e-9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["SOAP", "Muon"])
def test_a_preconditioned_method(name, mode):
    wrap, block = MODES[mode]
    options = {"precondition_frequency": 2} if name == "SOAP" else {}

    def train():
        weight = fw.randn([4, 4], "float64", requires_grad=True)
        optimizer = getattr(fw.optimizer, name)(0.1, parameters=[weight], **options)

        @wrap
        def step():
            (weight - fw.randn([4, 4], "float64")).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        with block():
            for _ in range(5):
                step()
        return weight

    agree_on_both(train, 1e-9)
