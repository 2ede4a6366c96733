"""How many threads compiled code uses, and the pool that runs it on them."""

import ctypes
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from framework.compiler.cpu.llvm.builder import POINTER, Module
from framework.compiler.cpu.llvm.engine import compile_module, lock, register_symbols
from framework.compiler.cpu.llvm.target import host_target, use_target
from prim.dtypes import int32, int64

MAX_THREADS = 1024

_POSIX_SYMBOLS = (
    *(f"pthread_mutex_{verb}" for verb in ("init", "lock", "unlock")),
    *(f"pthread_cond_{verb}" for verb in ("init", "wait", "broadcast")),
    "pthread_create",
    "sched_yield",
)


def _default_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    return min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        MAX_THREADS,
    )


_count = _default_count()


def get_num_threads() -> int:
    """The threads that generated code uses: at first `OMP_NUM_THREADS`, or the cores this process may use."""
    return _count


def set_num_threads(count: int) -> None:
    """Set the threads that generated code uses, in the whole process. One count always gives the same bits."""
    global _count
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(
            f"set_num_threads: the count must be from 1 to {MAX_THREADS}, but it is {count}."
        )
    _count = operator.index(count)


def run_parallel(address: int, arguments: Any, parts: int) -> None:
    """Call the native `void f(ptr arguments, i64 part, i64 parts)` for each part, without the GIL.

    Parts may run in any order, or on one thread, so none may wait for another. Python handles a
    signal only after the last has finished.
    """
    if not address:
        raise RuntimeError("This code was compiled for another processor, and cannot run here.")
    _pool().parallel(address, arguments, parts)


def parallel_address() -> int:
    """The native form of `run_parallel`, `void (ptr f, ptr arguments, i64 parts)`, for generated code."""
    return _pool().address


class _Pool(NamedTuple):
    address: int
    parallel: Callable[[int, Any, int], None]


_pools: list[_Pool] = []


def _pool() -> _Pool:
    # Threads that race here get the same compiled module, but it must be initialised only once.
    if not _pools:
        with lock:
            if not _pools:
                _pools.append(_start_pool())
    return _pools[0]


def _start_pool() -> _Pool:
    with use_target("host"):
        code = compile_module(_threaded_source() if os.name == "posix" else _serial_source())
    # Workers may still be spinning in this code while the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    if os.name == "posix":
        initialise = ctypes.CFUNCTYPE(None)(code.address("initialise"))
        initialise()
        os.register_at_fork(after_in_child=initialise)
    address = code.address("parallel")
    return _Pool(
        address, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(address)
    )


def _threaded_source() -> str:
    register_symbols(ctypes.CDLL(None), _POSIX_SYMBOLS)
    module = Module()
    b = module.function("pause", [])
    if host_target().is_x86:
        b.call("llvm.x86.sse2.pause")
    elif host_target().triple.startswith(("aarch64", "arm64")):
        b.call("llvm.aarch64.hint", b.constant(1, int32))
    return f"{(Path(__file__).parent / 'llvm' / 'pool.ll').read_text()}\n{module}"


def _serial_source() -> str:
    """Without POSIX threads, the caller runs every part."""
    module = Module()
    b = module.function("parallel", [POINTER, POINTER, int64])
    function, arguments, parts = b.arguments
    with b.loop(0, parts) as loop:
        b.call(function, arguments, loop.index, parts)
    return str(module)
