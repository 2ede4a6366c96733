"""Runs a table of launches in one native call, each on the thread pool."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from framework.compiler.cpu.calling_convention import (
    ARRAY_DATA_OFFSET,
    LIST_ITEMS_OFFSET,
    Kernel,
    Launch,
)
from framework.compiler.cpu.code_cache import KernelKey, MachineCode, compile_for_host
from framework.compiler.cpu.threads import parallel_address
from framework.compiler.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.llvm.jit import compile_module, register_symbols
from framework.compiler.llvm.target import use_target
from framework.compiler.resizing import Unsized, computed
from framework.core.atomic import NativeCall
from prim.dtypes import int64

# The fields of an entry in a table. The kernel's record fills the rest of it.
_ADDRESS, _PARTS, _LENGTH, _RECORD = range(4)


class LaunchTable(NamedTuple):
    """Launches as the driver reads them, for one thread count. `addresses` has one for each.

    The `entries` and the `code` are held so that the addresses stay valid.
    """

    addresses: list[int]
    workspace_bytes: int
    entries: np.ndarray
    code: Unsized


def launch_table(
    launches: Sequence[Launch], code: Mapping[KernelKey, MachineCode], threads: int, workspace: int
) -> LaunchTable:
    """Write the table for launches that may use the scratch from byte `workspace` on."""
    integers: list[int] = []
    starts = []
    workspace_bytes = []
    for launch in launches:
        arguments = launch.arguments(threads, workspace)
        starts.append(len(integers))
        integers += _entry(code[KernelKey.of(launch.kernel)], arguments.parts, arguments.record)
        workspace_bytes.append(arguments.workspace_bytes)
    entries = computed(_as_array, *integers)
    first = computed(attrgetter("ctypes.data"), entries)
    addresses = [first + int64.itemsize * start for start in starts]
    return LaunchTable(addresses, computed(max, 0, *workspace_bytes), entries, Unsized(code))


def _as_array(*integers: int) -> np.ndarray:
    return np.array(integers, int64)


def prepare_call(
    kernel: Kernel, parts: int, integers: Sequence[int], arrays: Sequence[np.ndarray]
) -> NativeCall:
    """Prepare one launch, whose record holds `integers` and then a pointer to each array."""
    record = list(integers)
    for slot, array in enumerate(arrays):
        assert array.flags.c_contiguous
        record += (slot, 0)
    code = compile_for_host(kernel)
    entry = _entry(code, parts, record)
    table: Any = (ctypes.c_int64 * len(entry))(*entry)
    table.keeps_alive = code
    return driver(), table, 1, list(arrays)


def _entry(code: MachineCode, parts: int, record: Sequence[int]) -> list[int]:
    return [code.address, parts, _RECORD + len(record), *record]


@functools.cache
def driver() -> Callable[[int, int, list[Any]], None]:
    """Return the native function `drive(first_entry, count, arrays)`.

    It releases the GIL. Python handles a signal only after the last launch has finished, or between
    two steps of a loop.
    """
    _check_object_layout()
    register_symbols(ctypes.pythonapi, ("PyEval_SaveThread", "PyEval_RestoreThread"))
    with use_target("host"):
        compiled = compile_module(_driver_source())
    # Only with this prototype does ctypes raise what a signal's handler has raised.
    prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.py_object)
    function = prototype(compiled.address("drive"))
    vars(function)["keeps_alive"] = compiled
    return function


def _driver_source() -> str:
    module = Module()
    b = module.function("drive", [POINTER, int64, POINTER])
    table, count, arrays = b.arguments
    items = b.load(b.offset(arrays, LIST_ITEMS_OFFSET), POINTER)
    thread = b.effectful_call("PyEval_SaveThread", [], POINTER)
    emit_launches(b, table, count, items)
    b.call("PyEval_RestoreThread", thread)
    return str(module)


def emit_launches(b: Builder, table: Register, count: Register, items: Register) -> None:
    """Emit a loop that runs `count` entries of a table, on the arrays that `items` points to."""
    frame = b.stack(2 * POINTER.itemsize)
    b.store(items, b.offset(frame, 1, POINTER))
    parallel = b.constant(parallel_address(), POINTER)
    with b.loop(0, count, carried=[table]) as loop:
        (entry,) = loop.values
        b.store(b.offset(entry, _RECORD, int64), frame)
        b.call(parallel, b.field(entry, _ADDRESS), frame, b.field(entry, _PARTS, int64))
        loop.next = [b.offset(entry, b.field(entry, _LENGTH, int64), int64)]


def _check_object_layout() -> None:
    def word(address: int) -> int:
        return ctypes.c_size_t.from_address(address).value

    array = np.zeros(1)
    probe = [array]
    finds_items = word(word(id(probe) + LIST_ITEMS_OFFSET)) == id(array)
    if not (finds_items and word(id(array) + ARRAY_DATA_OFFSET) == array.ctypes.data):
        raise RuntimeError(
            "Compiled code needs a 64-bit CPython; use Executor(compile=False) on this interpreter."
        )
