"""A compiled function gives eager mode's answer, whatever Python state it reads or keeps."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import math
import os
import time
import types
import warnings
import weakref

import numpy as np
import pytest

import framework as fw
from framework import nn
from framework.jit import opcodes
from framework.jit import to_static as jit
from framework.jit.obstacles import CallMode, TraceObstacle
from framework.static import InputSpec

pytestmark = pytest.mark.filterwarnings("ignore:to_static")
ONE = fw.ones([])


def same_as_eager(make, calls=4):
    """`make()` gives a function of a tensor, with fresh state."""
    want, got = ([float(f(fw.ones([2]))) for _ in range(calls)] for f in (make(), jit(make())))
    assert got == want


def is_traced(f, *args):
    return not f.explain(*args).of(CallMode)


def test_a_clock_in_an_attribute():
    class Solver:
        t = 1.0

        def step(self, x):
            t = self.t
            self.t = t + 1
            return (x * t).sum()

    same_as_eager(lambda: Solver().step, calls=15)


def test_running_weights_under_variable_keys():
    def make():
        weights = {"pde": fw.ones([]), "edge": fw.ones([])}

        def step(x):
            for name in weights:
                weights[name] = 0.5 * weights[name] + x.sum()
            return weights["pde"] * 1

        return step

    same_as_eager(make)


def test_an_attribute_with_a_built_name():
    settings = argparse.Namespace(w_pde=1.0, w_edge=1.0)
    f = jit(lambda x: sum(getattr(settings, f"w_{term}") * x for term in ("pde", "edge")))
    f(ONE)
    settings.w_edge = 100.0
    assert float(f(ONE)) == 101 and is_traced(f, ONE)


@pytest.mark.parametrize(("rows", "traced"), [(20_000, True), (1_100_000, False)])
def test_many_points_resampled_in_place(rows, traced):
    points = np.zeros((rows, 2))
    f = jit(lambda: fw.to_tensor(points).sum())
    f()
    points[rows // 2, 1] = 1
    assert float(f()) == 1 and is_traced(f) == traced


def test_a_sampler_from_scipy():
    from scipy.stats import qmc

    sampler, twin = (qmc.LatinHypercube(1, rng=0) for _ in range(2))
    f = jit(lambda: fw.to_tensor(sampler.random(4)) * 1)
    assert [f().tolist(), f().tolist()] == [twin.random(4).tolist(), twin.random(4).tolist()]


def test_a_tensor_memoised_on_the_first_call():
    frequencies = functools.cache(lambda: fw.linspace(1, 2, 2))
    f = jit(lambda x: x * frequencies())
    f(fw.ones([4, 2]))
    assert f(fw.ones([3, 2])).tolist() == [[1, 2]] * 3
    assert frequencies().tolist() == [1, 2] and is_traced(f, fw.ones([4, 2]))


def test_filling_a_cache_neither_warns_nor_counts_as_a_trace():
    grids = {}

    def shifted(x):
        if "grid" not in grids:
            grids["grid"] = np.arange(2.0)
        return x + fw.to_tensor(grids["grid"], "float32")

    f = jit(fw.testing.assert_max_traces(shifted, n=1), full_graph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [f(ONE).tolist() for _ in range(3)] == [[1, 2]] * 3
    assert is_traced(f, ONE)


def test_a_method_reloaded_in_a_notebook():
    class Problem:
        def source(self, x):
            return x + 1

    problem = Problem()
    f = jit(lambda x: problem.source(x))
    f(ONE)
    Problem.source.__code__ = (lambda self, x: x + 100).__code__
    assert float(f(ONE)) == 101


def test_a_pylayer_s_replaced_method():
    class Scale(fw.autograd.PyLayer):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, dy: dy * 2)

    f = jit(lambda x: Scale.apply(x))
    assert float(f(ONE)) == 2
    Scale.forward = staticmethod(lambda ctx, x: x * 3)
    assert float(f(ONE)) == 3


@pytest.mark.parametrize("key", [lambda n: n, str, lambda n: (n,), lambda n: f"{[n]}"])
def test_an_open_size_as_a_key(key):
    f = jit(
        lambda x: x.sum() * {key(24): 1.0}.get(key(x.shape[0]), 2.0), input_spec=[InputSpec([None])]
    )
    assert [float(f(fw.ones([n]))) for n in (24, 3)] == [24, 6]


def test_a_skipped_append_warns_once():
    history = []
    f = jit(lambda x: history.append(1) or x * 2)
    with pytest.warns(UserWarning, match="adds to `history`") as warned:
        for _ in range(4):
            f(ONE)
    assert history == [1] and [w.filename for w in warned] == [__file__]


def test_a_decorated_method_lets_its_instances_go():
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(1, 1)

        @jit
        def forward(self, x):
            return self.linear(x)

    net = Net()
    net(fw.ones([1]))
    alive = [weakref.ref(net), weakref.ref(net.linear.weight)]
    del net
    gc.collect()
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_the_time_a_file_and_the_environment(tmp_path, monkeypatch):
    path = tmp_path / "rate"
    from_file = jit(lambda x: x * float(path.read_text()))
    from_environment = jit(lambda x: x * float(os.environ["RATE"]))
    for rate in ("2", "3"):
        path.write_text(rate)
        monkeypatch.setenv("RATE", rate)
        assert float(from_file(ONE)) == float(from_environment(ONE)) == float(rate)
    clock = jit(lambda: fw.to_tensor(time.perf_counter_ns()) + 0)
    assert int(clock()) < int(clock())
    assert clock.explain().of(TraceObstacle.UNKNOWN_CALL)


def test_what_ran_before_a_doubt_or_a_read_of_a_value_happens_once(capsys):
    for stop in (lambda x: print("once"), float):
        state = types.SimpleNamespace(calls=0, log=[], array=np.zeros(1), batches=iter([5.0, 6.0]))

        def step(x, stop=stop, state=state):
            try:
                state.calls += 1
                state.log.append("in")
                state.array += 1
                stop(x)
            finally:
                state.log.append("out")
                scale = next(state.batches)
            return x * scale

        assert float(jit(step)(ONE)) == 5
        assert (state.calls, state.log, state.array.tolist()) == (1, ["in", "out"], [1])
    assert capsys.readouterr().out == "once\n"


def test_a_generator_of_a_trace_that_was_given_up_does_not_finish_later():
    log = []

    def values():
        try:
            yield 2.0
        finally:
            log.append("closed")

    def step(x):
        stream = values()
        return x * next(stream) * (time.time() > 0)

    f = jit(step)
    assert float(f(ONE)) == 2
    gc.collect()
    assert log == ["closed"]


def test_a_function_that_catches_everything_and_tries_again():
    state = types.SimpleNamespace(batches=iter([1.0]))

    @jit
    def step(x):
        while True:
            try:
                return x * next(state.batches)
            except BaseException:
                state.batches = iter([2.0, 3.0])

    assert [float(step(ONE)) for _ in range(4)] == [1, 2, 3, 2]


def test_assignments_are_repeated_by_every_call_but_not_by_explain():
    dropout = nn.Dropout(1.0)

    @jit
    def validate(x):
        dropout.eval()
        return dropout(x)

    assert is_traced(validate, ONE) and dropout.training
    for _ in range(20):
        dropout.train()
        assert float(validate(ONE)) == 1 and not dropout.training
    assert is_traced(validate, ONE)


def test_a_rate_that_the_function_sets_on_a_scheduler():
    weight = fw.create_parameter([1], default_initializer=nn.initializer.Constant(0))
    schedule = fw.optimizer.lr.StepDecay(1.0, 1)
    sgd = fw.optimizer.SGD(schedule, parameters=[weight])

    @jit
    def step():
        schedule.last_lr = 4.0
        weight.sum().backward()
        sgd.step()

    step()
    assert weight.tolist() == [-4]


def test_a_counter_that_only_a_later_call_reads():
    state = types.SimpleNamespace(step=0, is_ramping=False)

    @jit
    def f(x):
        state.step += 1
        return x * state.step if state.is_ramping else x * 1

    f(ONE), f(ONE)
    state.is_ramping = True
    assert float(f(ONE)) == 3


def test_a_gradient_mode_that_the_function_leaves_behind():
    f = jit(lambda: fw.set_grad_enabled(False) and None)
    for _ in range(2):
        with fw.enable_grad():
            f()
            assert not fw.is_grad_enabled()


def test_a_shuffled_loader():
    def make():
        fw.seed(0)
        loader = fw.io.DataLoader(fw.io.TensorDataset([fw.arange(20.0)]), shuffle=True)
        return lambda x: (x * next(iter(loader))[0]).sum()

    want = [float(f(ONE)) for f in [make()] * 3]
    assert [float(f(ONE)) for f in [jit(make())] * 3] == want


def test_a_state_that_the_function_loads():
    layer = nn.Linear(1, 1, bias_attr=False)

    @jit
    def restart(x):
        layer.set_state_dict({"weight": np.full((1, 1), 2.0)})
        return layer(x)

    for _ in range(2):
        assert restart(fw.ones([1])).tolist() == [2]
        layer.weight.set_value(np.zeros((1, 1)))


def test_what_a_callback_writes():
    state = types.SimpleNamespace()

    class Peek(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            state.last = float(x.numpy())
            return x * 1

        backward = staticmethod(lambda ctx, dy: dy)

    f = jit(lambda x: Peek.apply(x) * state.last)
    assert [(float(f(ONE * k)), state.last) for k in (2, 3)] == [(4, 2), (9, 3)]


def test_the_dict_of_a_class_and_the_attributes_of_a_method():
    class Settings:
        rate = 1.0

        def method(self):
            pass

    method = Settings().method
    Settings.method.weight = 1.0
    f = jit(lambda x: x * vars(Settings)["rate"] * method.weight)
    assert float(f(ONE)) == 1
    Settings.rate = 2.0
    assert float(f(ONE)) == 2
    Settings.method.weight = 3.0
    assert float(f(ONE)) == 6 and is_traced(f, ONE)


def test_a_parameter_that_the_function_makes():
    def make():
        fw.seed(1)
        return lambda x: nn.Linear(2, 1)(x).sum()

    want = [float(f(fw.ones([2]))) for f in [make()] * 3]
    np.testing.assert_allclose([float(f(fw.ones([2]))) for f in [jit(make())] * 3], want, rtol=1e-6)


def test_a_layer_that_builds_itself_is_traced_afterwards():
    class Lazy(nn.Layer):
        linear = None

        def forward(self, x):
            if self.linear is None:
                self.linear = nn.Linear(x.shape[0], 1)
            return self.linear(x)

    net, x = jit(Lazy()), fw.ones([2])
    np.testing.assert_allclose([float(net(x)) for _ in range(3)], float(net.linear(x)), rtol=1e-6)
    assert is_traced(net.forward, x)


def test_a_returned_array_or_closure_is_the_caller_s_own():
    f = jit(lambda x: (x * 2, np.zeros(1)))
    f(ONE)[1][0] = 5
    assert f(ONE)[1].tolist() == [0]
    later = jit(lambda x: lambda: x * 2)
    assert [float(later(ONE * k)()) for k in (1, 2)] == [2, 4]


def test_the_identity_and_the_attributes_of_an_argument():
    a, b = fw.ones([]), fw.ones([])
    a.scale, b.scale = 2.0, 3.0
    scales = {a: 2.0, b: 3.0}
    by_id = {id(a): 2.0}
    for read in (
        lambda x: x.scale,
        lambda x: 2.0 if x is a else 3.0,
        lambda x: scales[x],
        lambda x: by_id.get(id(x), 3.0),
    ):
        f = jit(lambda x, read=read: x * read(x))
        assert [float(f(x)) for x in (b, a, b)] == [3, 2, 3]


def test_equal_arguments_that_differ():
    @dataclasses.dataclass(unsafe_hash=True)
    class Term:
        name: str
        weight: float = dataclasses.field(compare=False)

    f = jit(lambda x, term: x * term.weight)
    assert [float(f(ONE, Term("pde", weight))) for weight in (1.0, 2.0)] == [1, 2]


def test_an_argument_that_is_also_changed_by_another_name():
    settings = {"rate": 1.0}

    @jit
    def f(x, given):
        settings["rate"] = 2.0
        return x * given["rate"]

    assert float(f(ONE, settings)) == 2


def test_the_text_of_a_tensor():
    f = jit(lambda x: str(x * 2))
    assert f(ONE) == str(ONE * 2)


def test_an_instruction_that_is_not_known_keeps_the_function_from_being_traced(monkeypatch):
    monkeypatch.setattr(opcodes, "LOCAL", opcodes.LOCAL - {"BUILD_LIST"})
    f = jit(lambda x: fw.stack([x, x]))
    assert f(ONE).tolist() == [1, 1] and f.explain(ONE).of(TraceObstacle.UNKNOWN_STEP)


class Mode(enum.Enum):
    FAST = 2.0


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Pair:
    a: float
    b: list = dataclasses.field(default_factory=list)


PAIR = Pair(2.0)


def with_scratch_objects():
    pair = Pair(1.0)
    pair.b.append(1.0)
    counts = collections.Counter("aab")
    groups = collections.defaultdict(list)
    groups[0].append(counts["a"])
    return pair.b[0] * groups[0][0]


def with_an_import():
    import math
    from operator import add

    return add(math.sqrt(1.0), 1.0)


def with_numpy():
    with np.errstate(all="ignore"):
        table = np.empty(3)
        table[:] = np.linspace(0, 1, 3) + np.r_[1, 1, 1]
        return float(np.linalg.norm(table[2:]) + np.polynomial.legendre.leggauss(1)[0].sum())


def with_an_error_through_a_context():
    @contextlib.contextmanager
    def context():
        yield

    try:
        with context(), fw.no_grad():
            raise KeyError
    except KeyError:
        return 2.0


def with_a_class():
    class Two:
        one = 1.0

        def __call__(self):
            return self.one + math.cos(0)

    return Two()()


def with_a_match():
    match PAIR:
        case Pair(a, b=[]):
            return a


@pytest.mark.parametrize(
    "two",
    [
        with_scratch_objects,
        with_an_import,
        with_numpy,
        with_an_error_through_a_context,
        with_a_class,
        with_a_match,
        lambda: eval("sqrt(n)", {**vars(math), "n": 4}),
        lambda: Mode.FAST.value,
        lambda: Point(1.0, 2.0)._replace(x=0.0).y,
        lambda: dataclasses.replace(PAIR).a,
        lambda: copy.deepcopy(PAIR).a,
        lambda: len(inspect.signature(lambda a, b: 0).parameters),
        lambda: len(inspect.getfullargspec(same_as_eager).args),
        lambda: functools.reduce(max, itertools.chain.from_iterable([[1.0], [2.0]])),
        lambda: sorted({"a": 2.0}.items(), key=lambda item: item[1])[0][1],
        lambda: functools.cache(lambda k: k * 2)(1.0),
        lambda: math.ceil(np.random.default_rng(0).random()) * 2,
        lambda: float(f"{PAIR.a:.1f}".strip()),
        lambda: 2.0 * isinstance({}, collections.abc.Mapping),
    ],
)
def test_pure_python_runs_once(two):
    calls = 0

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        return x * two()

    two()  # A library may fill a cache of its own.
    assert [float(f(ONE)) for _ in range(3)] == [2, 2, 2]
    assert calls == 1, f.explain(ONE)
