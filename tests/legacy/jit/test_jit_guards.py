"""A change to a Python value that a trace read gives a new trace, and no other change does."""

import collections
import cProfile
import dataclasses
import functools
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
from framework.jit.obstacles import CallMode

# These tests count traces by appending to a list.
pytestmark = pytest.mark.filterwarnings("error", "ignore:to_static.* adds to `(traces|causes|log)`")
SCALE = 2.0
ONE = fw.ones([])


def scaled_by_global(x):
    return x * SCALE


def test_a_global_read_by_a_helper(monkeypatch):
    f = fw.jit.to_static(lambda x: scaled_by_global(x))
    assert float(f(ONE)) == 2.0
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert float(f(ONE)) == 3.0


def test_cells_of_the_function_of_nested_code_and_of_an_unnamed_helper():
    a, b, c = 2.0, 3.0, 5.0
    helpers = [functools.partial(lambda x: x * c)]

    @fw.jit.to_static
    def f(x):
        return sum(helper(x * a) * b for helper in helpers)

    assert float(f(ONE)) == 30.0
    a = 1.0
    assert float(f(ONE)) == 15.0
    b = 1.0
    assert float(f(ONE)) == 5.0
    c = 1.0
    assert float(f(ONE)) == 1.0


def test_a_rebound_tensor():
    w = fw.to_tensor(2.0)
    f = fw.jit.to_static(lambda: w * 2)
    assert float(f()) == 4.0
    w = fw.to_tensor(3.0)
    assert float(f()) == 6.0


def test_attributes_items_and_contents():
    @dataclasses.dataclass(slots=True)
    class Settings:
        rate: float

    config = types.SimpleNamespace(
        inner={"a": Settings(1.0)}, terms=[1.0], array=np.zeros(2), options={}
    )

    @fw.jit.to_static
    def f(x):
        return (
            x * config.inner["a"].rate
            + sum(config.terms)
            + fw.to_tensor(config.array).sum()
            + config.options.get("k", 0)
        )

    assert float(f(ONE)) == 2.0
    config.inner["a"].rate = 2.0
    assert float(f(ONE)) == 3.0
    config.terms.append(1.0)
    assert float(f(ONE)) == 4.0
    config.array[1] = 1.0
    assert float(f(ONE)) == 5.0
    config.options["k"] = 1.0
    assert float(f(ONE)) == 6.0


def test_getattr_of_an_attribute_that_appears_later():
    config, name = types.SimpleNamespace(a=1.0), "a"
    f = fw.jit.to_static(lambda x: x * getattr(config, name) + getattr(config, "b", 0.0))
    assert float(f(ONE)) == 1.0
    config.a = 2.0
    assert float(f(ONE)) == 2.0
    config.b = 1.0
    assert float(f(ONE)) == 3.0


@pytest.mark.parametrize(
    "read", [lambda o, k: o.shown.rate, lambda o, k: o.get().rate, lambda o, k: o.all[k].rate]
)
def test_attributes_of_computed_objects(read):
    class Owner:
        def __init__(self):
            self.all = {"a": types.SimpleNamespace(rate=1.0)}

        def get(self):
            return self.all["a"]

        shown = property(get)

    owner = Owner()
    f = fw.jit.to_static(lambda x: x * read(owner, "a"))
    assert float(f(ONE)) == 1.0
    owner.all["a"].rate = 2.0
    assert float(f(ONE)) == 2.0


class Base:
    rate = 1.0


class Derived(Base):
    def inherited(self):
        return super().rate


@pytest.mark.parametrize(
    "read",
    [
        lambda o: sum(item.rate for item in [o]),
        lambda o: (o if o else None).rate,
        lambda o: (o or None).rate,
        lambda o: (alias := o).rate * bool(alias),
        lambda o: o.__class__.rate,
        lambda o: type(o).rate,
        lambda o: o.inherited(),
        lambda o: getattr([o].pop(), "rate", 0),
        lambda o: o.recent[0],
    ],
)
def test_other_ways_to_read(read, monkeypatch):
    owner = Derived()
    owner.recent = collections.deque([1.0])
    f = fw.jit.to_static(lambda x, owner: x * read(owner))
    assert float(f(ONE, owner)) == 1.0
    monkeypatch.setattr(Base, "rate", 2.0)
    owner.recent[0] = 2.0
    assert float(f(ONE, owner)) == 2.0


def test_a_call_from_a_debugger_s_prompt_leaves_no_unguarded_trace():
    rate, results = 1.0, []
    f, before = fw.jit.to_static(lambda x: x * rate), sys.gettrace()
    with pytest.warns(UserWarning, match="does not report what the function reads"):
        sys.settrace(lambda *_: results.append(float(f(ONE))))
        (lambda: None)()
        sys.settrace(before)
    rate = 2.0
    assert [*results, float(f(ONE))] == [1.0, 2.0]
    assert not f.explain(ONE).of(CallMode)


class Stack(fw.nn.Layer):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.activation, self.parts = (
            fw.nn.LeakyReLU(0.5),
            fw.nn.LayerList([fw.nn.Layer(), fw.nn.Layer()]),
        )
        self.parts[0].shift = self.parts[1].shift = 0.0
        self.epoch = self.traces = 0

    def forward(self, x):
        self.traces += 1
        x = self.activation(-x) * self.factor
        return sum([x + part.shift for part in self.parts]) * (1 if self.training else 10)


def test_layer_attributes():
    net = fw.jit.to_static(Stack())
    assert float(net(ONE)) == -1.0
    net.epoch += 1
    assert float(net(ONE)) == -1.0 and net.traces == 1
    net.parts[1].shift = 2.0
    assert float(net(ONE)) == 1.0
    net.factor = 3.0
    assert float(net(ONE)) == -1.0
    net.activation = fw.nn.LeakyReLU(1.0)
    assert float(net(ONE)) == -4.0
    for _ in range(2):
        net.eval()
        assert float(net(ONE)) == -40.0
        net.train()
        assert float(net(ONE)) == -4.0
    assert net.traces == 5


def test_settings_and_hooks_of_built_in_layers():
    dropout = fw.jit.to_static(fw.nn.Sequential(fw.nn.Dropout(0.0)))
    assert float(dropout(fw.ones([4])).sum()) == 4.0
    dropout[0].p = 1.0
    assert float(dropout(fw.ones([4])).sum()) == 0.0
    dropout[0].register_forward_post_hook(lambda layer, inputs, out: out + 2)
    assert float(dropout(fw.ones([4])).sum()) == 8.0


def test_a_replaced_or_added_sublayer():
    net, traces = fw.nn.Sequential(fw.nn.ReLU()), []
    f = fw.jit.to_static(lambda x: traces.append(None) or net(-x))
    net.epoch = 0
    assert float(f(ONE)) == 0.0
    net[0] = fw.nn.LeakyReLU(0.5)
    assert float(f(ONE)) == -0.5
    net.append(fw.nn.LeakyReLU(0.5))
    assert float(f(ONE)) == -0.25
    net.epoch = 1
    assert float(f(ONE)) == -0.25 and len(traces) == 3


def test_counters_and_equal_values_do_not_retrace():
    count, counts, named, log, rate = 0, [0], {"n": 0}, [], 0.1

    @fw.jit.to_static
    def f(x):
        nonlocal count
        count += 1
        counts[0] += 1
        named["n"] = named["n"] + 1
        log.append(x.shape)
        return x * rate

    f(ONE)
    rate = float("0.1")
    log.clear()
    f(ONE), f(ONE)
    assert (count, counts, named, log) == (1, [1], {"n": 1}, [])


def test_the_function_s_own_scratch_state_does_not_retrace():
    traces = []

    @fw.jit.to_static
    def f(x):
        traces.append(None)
        scratch, depth = types.SimpleNamespace(cached=None, stage=1), 1

        def deeper():
            nonlocal depth
            depth += 1
            return depth

        if scratch.cached is None:
            scratch.cached = x * scratch.stage
        scratch.stage = 2
        return scratch.cached * deeper()

    assert [float(f(ONE)), float(f(ONE)), len(traces)] == [2.0, 2.0, 1]


def test_a_sublayer_that_carries_a_tensor_runs_deferred():
    class Sum(fw.nn.Layer):
        total = ONE

        def forward(self, x):
            self.total = self.total + x
            return self.total

    net = fw.jit.to_static(fw.nn.Sequential(Sum()))
    with pytest.warns(UserWarning, match="`self.total` carries"):
        assert [float(net(ONE)) for _ in range(3)] == [2.0, 3.0, 4.0]


def test_what_the_collector_runs_is_not_guarded(monkeypatch):
    traces = []

    def callback(phase, info):
        return SCALE

    f = fw.jit.to_static(lambda x: (traces.append(gc.collect(0)), x * 2)[1])
    gc.callbacks.append(callback)
    try:
        f(ONE)
    finally:
        gc.callbacks.remove(callback)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert float(f(ONE)) == 2.0 and len(traces) == 1


def test_a_counter_that_enters_the_result_stays_right_and_warns():
    step = 0

    @fw.jit.to_static
    def f(x):
        nonlocal step
        step += 1
        return x * step

    with pytest.warns(UserWarning, match="again and again: `step` changed"):
        assert [float(f(ONE)) for _ in range(12)] == list(range(1, 13))


def test_a_counter_read_on_the_line_that_updates_it():
    state = types.SimpleNamespace(step=1)

    @fw.jit.to_static
    def f(x):
        y, state.step = x * state.step, state.step + 1
        return y

    assert [float(f(ONE)) for _ in range(3)] == [1.0, 2.0, 3.0]


def test_a_caught_need_for_a_value_still_runs_deferred():
    @fw.jit.to_static
    def f(x):
        try:
            scale = float(x)
        except Exception:
            scale = 0.0
        return x * scale

    with pytest.warns(UserWarning, match="caught that error"):
        assert float(f(ONE * 3)) == 9.0


def test_a_tensor_carried_in_an_attribute_runs_deferred():
    state = types.SimpleNamespace(total=fw.zeros([]))

    @fw.jit.to_static
    def f(x):
        state.total = state.total + x
        return state.total

    with pytest.warns(UserWarning, match="`state.total` carries a tensor"):
        assert [float(f(ONE)) for _ in range(3)] == [1.0, 2.0, 3.0]


def test_numpy_draws_warn():
    with pytest.warns(UserWarning, match="NumPy's global random generator"):
        fw.jit.to_static(lambda x: x + np.random.randn())(ONE)
    generator = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="a random generator"):
        fw.jit.to_static(lambda x: x + generator.normal())(ONE)


def test_a_frozen_parameter_stops_training():
    layer = fw.nn.Linear(1, 1)
    opt = fw.optimizer.SGD(1.0, parameters=layer.parameters())

    @fw.jit.to_static
    def step():
        layer(fw.ones([1, 1])).sum().backward()
        opt.step()
        opt.clear_grad()

    step()
    layer.bias.stop_gradient = True
    step()
    assert layer.bias.tolist() == [-1.0]


def test_a_rate_that_the_function_asks_a_scheduler_for():
    schedule = fw.optimizer.lr.StepDecay(1.0, 1, 0.5)
    f = fw.jit.to_static(lambda x: x * schedule())
    assert float(f(ONE)) == 1.0
    schedule.step()
    assert float(f(ONE)) == 0.5


def test_a_set_is_an_argument_by_value():
    f, members = fw.jit.to_static(lambda x, members: x * len(members)), {1}
    assert float(f(ONE, members)) == 1.0
    members.add(2)
    assert float(f(ONE, members)) == 2.0


def test_a_change_to_a_container_argument_reaches_the_caller():
    f, losses = fw.jit.to_static(lambda x, losses: losses.update(double=x * 2)), {}
    with pytest.warns(UserWarning, match="changes a list or a dict"):
        f(ONE, losses)
    assert float(losses["double"]) == 2.0


def test_reads_are_seen_while_a_profiler_runs_and_after():
    rate = 1.0

    def scaled(x):
        return x * rate

    before, during, after = (fw.jit.to_static(scaled) for _ in range(3))
    before(ONE)
    with cProfile.Profile():
        during(ONE)
    after(ONE)
    rate = 2.0
    assert [float(f(ONE)) for f in (before, during, after)] == [2.0, 2.0, 2.0]


def test_reads_are_seen_after_another_thread_runs_the_same_code():
    settings = {"rate": 1.0}

    def rate_after(meanwhile):
        meanwhile()
        return settings["rate"]

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(rate_after, int).result()

    f = fw.jit.to_static(lambda x: x * rate_after(in_another_thread))
    with pytest.warns(UserWarning, match="runs deferred"):
        assert float(f(ONE)) == 1.0
    settings["rate"] = 2.0
    assert float(f(ONE)) == 2.0
