"""The thread pool, and the lifetime of compiled code."""

import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import framework as fw
from framework.compiler.cpu import code_cache
from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.driver import prepare_call
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.llvm.target import current_target, use_target
from framework.core.lru_cache import LRUCache
from prim.dtypes import int64


@dataclass(frozen=True)
class Counter:
    """A kernel in which each part adds to its own slot."""

    increment: int

    def emit(self, module, name):
        record = RecordReader(module, name)
        b = record.builder
        slot = b.offset(record.pointer(), record.part, int64)
        b.store(b.load(slot, int64) + self.increment, slot)


def counted(parts, calls, increment=1):
    slots = np.zeros(parts + 1, int64)
    drive, *arguments = prepare_call(Counter(increment), parts, [], [slots])
    for _ in range(calls):
        drive(*arguments)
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
        os._exit(0 if counted(3, 100, increment=77) == [7700, 7700, 7700, 0] else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_code_is_cached_within_a_bound_and_then_freed(monkeypatch):
    monkeypatch.setattr(code_cache, "_cache", LRUCache(2))
    counted(1, 1)
    before = compilation_count()
    first = weakref.ref(code_cache.compile_for_host(Counter(101)).module)
    assert code_cache.compile_for_host(Counter(101)).module is first()
    assert compilation_count() == before + 1
    counted(1, 1, increment=102)
    counted(1, 1, increment=103)
    assert first() is None


def test_a_prepared_call_keeps_its_code_when_the_cache_drops_it(monkeypatch):
    monkeypatch.setattr(code_cache, "_cache", LRUCache(1))
    slots = np.zeros(1, int64)
    drive, *arguments = prepare_call(Counter(5), 1, [], [slots])
    module = weakref.ref(code_cache.compile_for_host(Counter(5)).module)
    counted(1, 1)
    assert module() is not None
    drive(*arguments)
    assert slots[0] == 5


def test_threads_that_want_one_kernel_compile_it_once():
    counted(1, 1)
    before = compilation_count()
    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(lambda _: counted(1, 1, increment=31), range(8))) == [[31, 0]] * 8
    assert compilation_count() == before + 1


def test_a_single_call_runs_here_while_code_is_generated_for_another_processor():
    with use_target("aarch64" if current_target().is_x86 else "sse2"):
        assert counted(2, 1, increment=9) == [9, 9, 0]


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
