"""The thread pool, and the lifetime of compiled code."""

import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
from framework.compiler.cpu.llvm import engine
from framework.compiler.cpu.llvm.builder import POINTER, Module
from framework.compiler.cpu.llvm.engine import compilation_count, compile_module
from framework.compiler.cpu.llvm.target import current_target, use_target
from framework.compiler.cpu.threads import run_parallel
from prim.dtypes import int64


def counter(increment=1):
    """Code in which each part adds to its own slot."""
    module = Module()
    b = module.function("count", [POINTER, int64, int64])
    slot = b.offset(b.arguments[0], b.arguments[1], int64)
    b.store(b.load(slot, int64) + increment, slot)
    return compile_module(str(module))


def counted(parts, calls):
    code, slots = counter(), np.zeros(parts + 1, int64)
    for _ in range(calls):
        run_parallel(code.address("count"), slots.ctypes.data, parts)
    return slots.tolist()


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_every_part_runs_once_whether_workers_spin_or_sleep(parts):
    assert counted(parts, 2000) == [2000] * parts + [0]
    time.sleep(0.05)
    assert counted(parts, 1) == [1] * parts + [0]


def test_many_callers_share_the_pool():
    with ThreadPoolExecutor(8) as callers:
        assert (
            list(callers.map(lambda _: counted(3, 1000), range(8))) == [[1000, 1000, 1000, 0]] * 8
        )


def test_idle_workers_sleep():
    counted(3, 1)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_computes_and_compiles():
    counted(3, 10)
    if (child := os.fork()) == 0:
        os._exit(0 if counted(3, 100) == [100, 100, 100, 0] and counter(77).address("count") else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_code_is_cached_within_a_bound_and_then_freed(monkeypatch):
    monkeypatch.setattr(engine, "CACHE_SIZE", 2)
    monkeypatch.setattr(engine, "_cache", type(engine._cache)())
    before = compilation_count()
    first = weakref.ref(counter(101))
    assert counter(101) is first()
    assert compilation_count() == before + 1
    counter(102), counter(103)
    assert first() is None


def test_foreign_code_refuses_to_run():
    with use_target("aarch64" if current_target().is_x86 else "sse2"):
        code = counter()
    with pytest.raises(RuntimeError, match="another processor"):
        run_parallel(code.address("count"), 0, 1)


def test_the_thread_count_is_checked_and_follows_the_environment():
    with pytest.raises(ValueError, match="from 1 to"):
        fw.set_num_threads(0)
    with pytest.raises(TypeError):
        fw.set_num_threads(1.5)
    script = "import framework as fw; print(fw.get_num_threads())"
    environment = {**os.environ, "OMP_NUM_THREADS": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()
        == "7"
    )
