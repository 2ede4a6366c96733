"""The profiler's events, totals and trace."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.profiler import Event, Profiler, RecordEvent
from prim.families.general import Primitive
from prim.observers import OBSERVERS
from tests.pinn_cases import kuramoto, make


def calls(profiler, category):
    return {total.name: total.calls for total in profiler.totals() if total.category == category}


def test_eager_ops_are_counted_only_while_it_runs():
    x = fw.ones([3])
    with Profiler() as outer:
        fw.tanh(x)
        with pytest.raises(ZeroDivisionError), Profiler() as inner:
            fw.tanh(fw.exp(x))
            raise ZeroDivisionError
        fw.tanh(x)
    fw.tanh(x)
    assert calls(outer, "op") == {"tanh": 3, "exp": 1}
    assert calls(inner, "op") == {"tanh": 1, "exp": 1}
    assert not OBSERVERS


@pytest.mark.parametrize("size", [(), (3,), (2**16,)])
def test_backward_arithmetic_is_counted(size):
    x = fw.to_tensor(np.full(size, 0.5), stop_gradient=False)
    y = fw.exp(x) * x
    with Profiler() as first:
        y.backward(fw.ones_like(y), retain_graph=True)
    with Profiler() as second:
        y.backward(fw.ones_like(y))
    # Two products for `*` and one for `exp`; the two ways to `x` are added, and then to `.grad`.
    assert [calls(first, "op")[name] for name in ("multiply", "add")] == [3, 1]
    assert [calls(second, "op")[name] for name in ("multiply", "add")] == [3, 2]
    np.testing.assert_allclose(x.grad.numpy(), np.full(size, 3 * np.exp(0.5)))


def test_the_arithmetic_of_composites_and_forward_rules_is_counted():
    x = fw.to_tensor([0.5, 1.0])
    with Profiler() as composite:
        fw.nn.functional.softmax(x)
    assert {"subtract": 1, "exp": 1, "divide": 1}.items() <= calls(composite, "op").items()
    with Profiler() as forward:
        fw.func.jvp(lambda x: x * x, (x,), (x,))
    assert {"multiply": 3, "add": 1}.items() <= calls(forward, "op").items()


def test_every_thread_is_seen():
    x = fw.ones([3])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fw.exp, x).result()  # The thread is older than the profiler.
        with Profiler() as profiler:
            pool.submit(fw.exp, x).result()
            fw.exp(x)
    assert len({event.thread for event in profiler.events if event.name == "exp"}) == 2


@pytest.mark.parametrize("rows", [5, 5000])
def test_profiling_keeps_the_bits(rows):
    def step():
        fw.seed(0)
        net = fw.nn.Sequential(fw.nn.Linear(2, 16), fw.nn.Tanh(), fw.nn.LayerNorm(16), fw.nn.ReLU())
        x = fw.randn([rows, 2])
        x.stop_gradient = False
        u = fw.nn.functional.log_softmax(net(x))
        (first,) = fw.grad(fw.where(u < -3, fw.sqrt(-3 - u), u), x, create_graph=True)
        (first**2).mean().backward()
        _, tangent = fw.func.jvp(net, (x.detach(),), (first.detach(),))
        return [tangent, x.grad, *(parameter.grad for parameter in net.parameters())]

    expected = step()
    with Profiler():
        found = step()
    for observed, unobserved in zip(found, expected, strict=True):
        assert type(observed.value) is type(unobserved.value)
        np.testing.assert_array_equal(observed.numpy(), unobserved.numpy(), strict=True)


def test_a_rule_written_in_numpy_still_works():
    def vjp(cotangent, out, x):
        result = np.cos(x.T).T
        result *= cotangent.sum()
        return result

    total_sine = Primitive(
        "total_sine",
        doc="",
        kernel=lambda x: np.sin(x).sum(),
        infer=lambda x: prim.Type((), x.dtype),
        vjp=vjp,
    )
    x = fw.to_tensor([[0.5, 1.0]], "float64", stop_gradient=False)
    with Profiler() as profiler:
        (2 * total_sine(x)).backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * np.cos([[0.5, 1.0]]))
    assert calls(profiler, "op")["cos"] == 1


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


@pytest.mark.parametrize("depth", [2, 40], ids=["unrolled", "from a table"])
def test_a_tiled_step_is_broken_into_products_weight_gradients_and_loops(depth):
    step = make(kuramoto, [2, *[16] * depth, 1], rows=500)
    expected = step.compiled()
    with fw.profiler.Profiler() as profiler:
        found = step.compiled()
    events = {event.name: event for event in profiler.events}
    whole = events["row_tiles: 500 rows"]
    for name in ("products", "weight gradients", "loops"):
        part = events[f"row_tiles: {name}"]
        assert whole.start_ns <= part.start_ns < part.end_ns <= whole.end_ns
    assert all((x == y).all() for x, y in zip(found, expected, strict=True))
