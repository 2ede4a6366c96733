"""A function that would be traced again and again stops, and runs deferred."""

import types
import warnings

import pytest

import framework as fw
from framework.jit import function as function_module
from framework.jit import to_static
from framework.jit.obstacles import CallMode, TraceObstacle
from framework.jit.trace_cache import PAYS_OFF, STORM

pytestmark = pytest.mark.filterwarnings("error")
ONE = fw.ones([])


class Rate:
    def __init__(self, value):
        self.value = value


@pytest.fixture
def attempts(monkeypatch):
    made = []
    trace = function_module.try_tracing
    monkeypatch.setattr(function_module, "try_tracing", lambda *a: made.append(1) or trace(*a))
    return made


def changing_number():
    f = to_static(lambda x, epoch: x * epoch)
    return lambda k: f(ONE, k)


def changing_guard():
    state = types.SimpleNamespace()
    f = to_static(lambda x: x * state.epoch)
    return lambda k: setattr(state, "epoch", k) or f(ONE)


def growing_batch():
    f = to_static(lambda x: x.sum())
    return lambda k: f(fw.ones([k]))


def new_objects():
    f = to_static(lambda x, rate: x * rate.value)
    return lambda k: f(ONE, Rate(k))


@pytest.mark.parametrize("make", [changing_number, changing_guard, growing_batch, new_objects])
def test_a_storm_ends_with_one_warning(make, attempts):
    call = make()
    with pytest.warns(UserWarning, match="again and again") as warned:
        assert [float(call(k)) for k in range(1, 40)] == list(range(1, 40))
    assert len(attempts) == STORM and [w.filename for w in warned] == [__file__]


def test_sizes_in_turn_keep_the_traces_that_they_have(attempts):
    f = to_static(lambda x: x.sum())
    sizes = list(range(1, 18))
    with pytest.warns(UserWarning, match="changed shape"):
        assert [float(f(fw.ones([n]))) for n in sizes * 3] == sizes * 3
    assert len(attempts) == STORM
    assert not f.explain(fw.ones([1])).of(CallMode)
    assert f.explain(fw.ones([17])).of(TraceObstacle.STORM)


def test_another_kind_of_call_is_still_traced_in_a_storm():
    f = to_static(lambda x, k: x * k)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for k in range(2 * STORM):
            f(ONE, k)
    assert not f.explain(ONE, ONE * 2).of(CallMode)
    assert not f.explain(ONE.astype("float64"), 100).of(CallMode)


def test_traces_that_pay_for_themselves_are_no_storm(attempts):
    call = changing_guard()
    for epoch in range(2 * STORM):
        assert {float(call(epoch)) for _ in range(PAYS_OFF)} == {epoch}
    assert len(attempts) == 2 * STORM


def test_many_objects_each_get_a_trace(attempts):
    f = to_static(lambda x, rate: x * rate.value)
    rates = [Rate(k) for k in range(2 * STORM)]
    assert [float(f(ONE, rate)) for rate in rates * 2] == list(range(2 * STORM)) * 2
    assert len(attempts) == 2 * STORM
