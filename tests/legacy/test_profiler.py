"""The profiler's events, totals and trace."""

import json

import numpy as np
import pytest

import framework as fw
from framework.profiler import Event, Profiler, RecordEvent
from prim.op import Op


def calls(profiler, category):
    return {total.name: total.calls for total in profiler.totals() if total.category == category}


def test_eager_ops_are_counted_only_while_it_runs():
    x, untimed = fw.ones([3]), Op.run
    with Profiler() as outer:
        fw.tanh(x)
        with pytest.raises(ZeroDivisionError), Profiler() as inner:
            fw.tanh(fw.exp(x))
            raise ZeroDivisionError
        fw.tanh(x)
    fw.tanh(x)
    assert calls(outer, "op") == {"tanh": 3, "exp": 1}
    assert calls(inner, "op") == {"tanh": 1, "exp": 1}
    assert Op.run is untimed


def test_compiled_kernels_are_named_and_give_the_same_result():
    compiled, x = fw.jit.to_static(lambda x: fw.tanh(x @ x) + x), fw.randn([8, 8])
    expected = compiled(x).numpy()
    with Profiler() as profiler:
        results = [compiled(x).numpy() for _ in range(2)]
    np.testing.assert_array_equal(results, [expected] * 2)
    assert calls(profiler, "kernel") == {"matmul [8, 8] @ [8, 8]": 2, "loop [64]: tanh add": 2}


def test_self_time_leaves_out_nested_events_of_the_same_thread():
    profiler, ms = Profiler(), 10**6
    spans = [("a", 0, 10, 1), ("b", 1, 4, 1), ("c", 2, 3, 1), ("b", 5, 9, 1), ("c", 2, 6, 2)]
    profiler.events = [
        Event("user", name, start * ms, end * ms, thread) for name, start, end, thread in spans
    ]
    assert [total[1:] for total in profiler.totals()] == [
        ("b", 2, 6, 7),
        ("c", 2, 5, 5),
        ("a", 1, 3, 10),
    ]
    _, first, rest = profiler.table("total_ms", limit=1).splitlines()
    assert first.split() == ["3.000", "21.4%", "10.000", "1", "10000.0", "user", "a"]
    assert rest == "and 2 more"


def test_the_chrome_trace_nests_events(tmp_path):
    x = fw.ones([3])
    with Profiler() as profiler, RecordEvent('my "step"'):
        fw.exp(x)
    profiler.export(tmp_path / "é trace.json")
    op, step = json.loads((tmp_path / "é trace.json").read_text())["traceEvents"]
    assert (op["name"], step["name"], step["ph"]) == ("exp", 'my "step"', "X")
    assert step["ts"] <= op["ts"] <= op["ts"] + op["dur"] <= step["ts"] + step["dur"]


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="not running"):
        Profiler().stop()
    with Profiler() as profiler, pytest.raises(RuntimeError, match="already running"):
        profiler.start()
    with pytest.raises(ValueError, match="self_ms"):
        profiler.table("time")
    with pytest.raises(RuntimeError, match="before it began"):
        RecordEvent("step").end()
