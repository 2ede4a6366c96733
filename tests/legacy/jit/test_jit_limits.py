"""Threads, processes, interrupts and memory."""

import gc
import multiprocessing
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
from framework.jit.trace import Trace
from framework.jit.trace_cache import PAYS_OFF, SIGNATURES_KEPT
from tests.interrupts import interrupt_at


@fw.jit.to_static
def energy(x):
    return (fw.tanh(x) ** 2).sum()


def energy_of(size):
    return float(energy(np.full(size, 0.5)))


COMMIT_PATH = ("jit/trace", "core/state_update", "programs/random_update")


def trainer():
    fw.seed(0)
    net = fw.nn.Linear(2, 2)
    opt = fw.optimizer.Adam(0.1, parameters=net.parameters())

    @fw.jit.to_static
    def step(x):
        loss = (net(x) ** 2).mean()
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    return net, step


def test_eight_threads_share_one_trace():
    traces = []

    @fw.jit.to_static
    def f(x):
        traces.append(None)
        return fw.sin(x) * x

    def work(seed):
        for array in np.random.default_rng(seed).normal(size=(30, 5)):
            x = fw.to_tensor(array, stop_gradient=False)
            np.testing.assert_allclose(
                fw.grad(f(x), x)[0].numpy(), np.sin(array) + array * np.cos(array), atol=1e-12
            )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(traces) == 1


def drawing_program():
    with fw.static.program_guard(program := fw.static.Program()):
        number = fw.rand([], "float64")
    return lambda: fw.static.Executor().run(program, {}, number)[0]


@pytest.mark.parametrize(
    "make", [lambda: fw.jit.to_static(lambda: fw.rand([], "float64")), drawing_program]
)
def test_threads_never_share_random_draws(make):
    draw, interval = make(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(lambda _: float(draw()), range(400)))) == 400
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()]
)
def test_child_processes_run_and_compile(method):
    sizes = [300_000, 7]
    energy_of(sizes[0])
    with multiprocessing.get_context(method).Pool(1) as pool:
        layer = fw.jit.to_static(fw.nn.Tanh())
        assert float(pool.apply_async(layer, [fw.zeros([])]).get(60)) == 0.0
        if method == "fork":  # A spawned child cannot import this file.
            found = pool.map_async(energy_of, sizes).get(60)
            np.testing.assert_allclose(found, np.tanh(0.5) ** 2 * np.array(sizes))


def test_an_interrupt_at_any_line_leaves_a_whole_step():
    x = fw.to_tensor([[1.0, 2.0]])
    (net, step), (reference, reference_step) = trainer(), trainer()
    step(x), reference_step(x)
    point, is_interrupted = 0, True
    while is_interrupted:
        point += 1
        before = net.weight.numpy()
        is_interrupted = interrupt_at(point, COMMIT_PATH, lambda: step(x))
        if not np.array_equal(net.weight.numpy(), before):
            reference_step(x)
        for mine, theirs in zip(net.parameters(), reference.parameters(), strict=True):
            np.testing.assert_array_equal(mine.numpy(), theirs.numpy())
    assert point > 20


def test_memory_is_flat_over_steps_without_the_collector():
    (_, step), x = trainer(), fw.ones([4, 2])
    step(x)
    gc.disable()
    tracemalloc.start()
    try:
        used = []
        # The first round may fill Python's lists of spare tuples, which keep 2,000 each.
        for _ in range(2):
            for _ in range(2000):
                step(x)
            used.append(tracemalloc.get_traced_memory()[0])
        assert used[1] - used[0] < 10_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_neither_a_trace_nor_a_logged_loss_keeps_arrays():
    (net, step), x = trainer(), fw.ones([4, 2]) * 2
    arrays = [weakref.ref(x.value), weakref.ref(net.weight.value.inner)]
    loss = step(x)
    del x
    gc.collect()
    assert [array() for array in arrays] == [None, None] and float(loss) > 0


def test_old_shapes_are_forgotten():
    def traces():
        gc.collect()
        return sum(type(x) is Trace for x in gc.get_objects())

    f, before = fw.jit.to_static(lambda x: x), traces()
    for size in range(2 * SIGNATURES_KEPT):
        x = fw.zeros([size])
        for _ in range(PAYS_OFF):
            f(x)
    assert traces() - before == SIGNATURES_KEPT


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork"
)
@pytest.mark.parametrize("busy_in", ["next_key", "cut_graph"])
def test_a_fork_while_another_thread_draws_or_builds_a_backward_pass(busy_in):
    def work():
        x = fw.to_tensor(1.0, stop_gradient=False)
        fw.grad(fw.jit.to_static(lambda x: x * x)(x) * fw.rand([]), x)

    inside, forked = threading.Event(), threading.Event()

    def pause(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_name == busy_in and not inside.is_set():
            inside.set()
            forked.wait(0.5)  # A fork that waits for this thread must not wait for ever.

    thread = threading.Thread(target=lambda: (sys.setprofile(pause), work()))
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    work()
    thread.start()
    assert inside.wait(30)
    child.start()
    forked.set()
    child.join(20)
    thread.join()
    assert child.exitcode == 0
