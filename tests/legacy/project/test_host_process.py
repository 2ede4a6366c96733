"""What primgrad does to the process that imports it: little, and within bounds."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and forks")

PRELUDE = """
import resource
import numpy as np

def resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
"""


def in_new_process(source):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PRELUDE + source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-1500:]


@pytest.mark.parametrize("size", [1, 4_000_000])
def test_the_hosts_freed_arrays_go_back_to_the_system(size):
    in_new_process(f"""
import framework as fw
x = fw.ones([{size}])
x.stop_gradient = False
(x * x).sum().backward()
start = resident_mb()
arrays, last = [np.ones(2_000_000) for _ in range(20)], np.ones(2_000_000)
del arrays
assert resident_mb() - start < 100, resident_mb() - start
""")


def test_our_freed_arrays_are_kept_within_bounds():
    in_new_process("""
import framework as fw
from framework.compiler.cpu import recycling

recycling.FIRST_ALLOWANCE, recycling.LARGEST_ALLOWANCE = 8 * 2**20, 32 * 2**20
operands = [fw.ones([size]) * 2 for size in (25_000, 1_000_000, 70_000, 300_000)]
start = resident_mb()

def kept_after_a_burst(x):
    tensors = [x * 2 for _ in range(25_000_000 // x.shape[0])]
    assert resident_mb() - start > 80
    del tensors
    return resident_mb() - start

# Only a size that comes again earns more room.
assert max(map(kept_after_a_burst, operands[:2])) < 8 + 10
assert 20 < max(map(kept_after_a_burst, operands)) < 32 + 10
""")


def test_a_repeated_step_faults_in_no_pages():
    in_new_process("""
import framework as fw

def step(x):
    def chain(y):
        for _ in range(30):
            y = fw.nn.functional.softplus(y * x)
        return y

    fw.grad(fw.grad(chain(x), x, create_graph=True), x)
    fw.func.jvp(chain, (x,), (x,))

for size in (5_000, 30_000, 70_000):
    x = fw.to_tensor(np.ones(size, "float32"), stop_gradient=False)
    for _ in range(3):
        step(x)
    start = faults()
    step(x)
    assert faults() - start < 300, (size, faults() - start)
""")


def test_process_wide_settings_are_left_alone():
    in_new_process("""
import gc, os, random, signal, sys, threading, warnings
import scipy.linalg, scipy.optimize, scipy.special  # They add warning filters of their own.
from numpy._core.multiarray import get_handler_name
from threadpoolctl import threadpool_info

def settings():
    return {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "BLAS": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "denormals": (np.float64(5e-324) * 2).hex(),
        "NumPy": (np.geterr(), np.get_printoptions(), get_handler_name()),
        "draws": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "hooks": (sys.gettrace(), sys.getprofile(), sys.excepthook, threading.excepthook),
        "limits": (sys.getrecursionlimit(), sys.getswitchinterval(), os.sched_getaffinity(0)),
    }

before = settings()
import framework as fw

net = fw.nn.Sequential(fw.nn.Linear(2, 64), fw.nn.Tanh(), fw.nn.Linear(64, 1))
optimizer = fw.optimizer.Adam(parameters=net.parameters())

def step(x):
    net(x).square().mean().backward()
    optimizer.step()

step(fw.rand([2000, 2]))
fw.jit.to_static(step, full_graph=True)(fw.rand([2000, 2]))
with fw.autograd.detect_anomaly():
    step(fw.rand([3, 2]))
fw.linalg.inv(fw.eye(3))
assert [name for name, now in settings().items() if now != before[name]] == []
""")


def test_forked_children_share_a_stream_until_they_are_seeded():
    in_new_process("""
import multiprocessing
import framework as fw

draw = fw.jit.to_static(lambda: fw.rand([5000]))
draw()

def work(seed):
    if seed is not None:
        fw.seed(seed)
    return float(draw().sum())

def in_children(seeds):
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        return pool.map(work, seeds, chunksize=1)

assert len(set(in_children([None] * 3))) == 1
assert len(set(in_children([0, 1, 2]))) == 3
""")


def test_arrays_may_be_freed_while_the_interpreter_exits():
    in_new_process("""
import builtins, threading
import framework as fw

x = fw.ones([70_000]) * 2
builtins.cycle = [x * 3, np.from_dlpack(x * 4)]
builtins.cycle.append(builtins.cycle)

def work():
    while True:
        x * 2

threading.Thread(target=work, daemon=True).start()
""")
