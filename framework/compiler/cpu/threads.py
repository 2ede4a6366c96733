"""How many threads generated code uses, and the pool that runs it on them."""

import ctypes
import operator
import os
from pathlib import Path

from framework.compiler.llvm.builder import POINTER, Module
from framework.compiler.llvm.jit import compile_module, lock, register_symbols
from framework.compiler.llvm.target import host_target, use_target
from framework.core.cpu_quota import cpu_quota
from prim.dtypes import int32, int64

MAX_THREADS = 1024

_POSIX_SYMBOLS = (
    *(f"pthread_mutex_{verb}" for verb in ("init", "lock", "unlock")),
    *(f"pthread_cond_{verb}" for verb in ("init", "wait", "broadcast")),
    "pthread_create",
    "sched_yield",
)


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota() or MAX_THREADS)


_count = min(_default_count(), MAX_THREADS)
_parallel_address: int | None = None


def get_num_threads() -> int:
    return _count


def set_num_threads(count: int) -> None:
    global _count
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(
            f"set_num_threads: the count must be from 1 to {MAX_THREADS}, but it is {count}."
        )
    _count = operator.index(count)


def parallel_address() -> int:
    """Start the pool if need be, and return the address of its one entry point.

    That is `void parallel(ptr kernel, ptr frame, i64 parts)`, which calls the kernel once for each
    part. Parts may run in any order, or on one thread, so none may wait for another.
    """
    global _parallel_address
    with lock:
        if _parallel_address is None:
            _parallel_address = _start_pool()
        return _parallel_address


def _start_pool() -> int:
    with use_target("host"):
        source = _threaded_source() if os.name == "posix" else _serial_source()
        # Its time goes in atomics and waits, which optimising would not shorten.
        code = compile_module(source, quick=True)
    # Workers may still spin in this code while the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    if os.name == "posix":
        initialise = ctypes.CFUNCTYPE(None)(code.address("initialise"))
        initialise()
        os.register_at_fork(after_in_child=initialise)
    return code.address("parallel")


def _threaded_source() -> str:
    register_symbols(ctypes.CDLL(None), _POSIX_SYMBOLS)
    module = Module()
    b = module.function("pause", [])
    if host_target().is_x86:
        b.call("llvm.x86.sse2.pause")
    elif host_target().triple.startswith(("aarch64", "arm64")):
        b.call("llvm.aarch64.hint", b.constant(1, int32))
    pool = Path(__file__).parent / "pool.ll"
    return f"{pool.read_text()}\n{module}"


def _serial_source() -> str:
    """Write a `parallel` in which the caller runs every part, for systems without POSIX threads."""
    module = Module()
    b = module.function("parallel", [POINTER, POINTER, int64])
    kernel, frame, parts = b.arguments
    with b.loop(0, parts) as loop:
        b.call(kernel, frame, loop.index, parts)
    return str(module)
