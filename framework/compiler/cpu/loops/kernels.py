"""What all generated kernels have in common: their arguments, their cache, and the loop that calls them.

A kernel's code depends on the structure of its work. Sizes, strides and addresses come in a record
of integers, so one kernel serves many shapes, steps and plans.
"""

import ctypes
import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from framework.compiler.cpu.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.cpu.llvm.engine import CompiledModule, compile_module, lock
from framework.compiler.cpu.llvm.target import Target, current_target, use_target
from framework.compiler.cpu.loops.views import View
from framework.compiler.cpu.threads import parallel_address
from prim.dtypes import int64

CACHE_SIZE = 1024
# A kernel that runs fewer instructions in a call of its plan takes microseconds however it is compiled.
WORTH_OPTIMISING = 5000
_LAUNCH_WORK = 50

# Kernels find their arrays in a Python list, since asking each array for its address from Python
# would cost more than a small kernel does. These two offsets are part of the C APIs' binary layout.
_LIST_ITEMS = object.__basicsize__ + 8
_ARRAY_DATA = object.__basicsize__


class Kernel(Protocol):
    """A hashable description of code."""

    def emit(self, module: Module, name: str) -> None: ...


class Launch(Protocol):
    """One use of a kernel."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def views(self) -> Sequence[View]:
        """All that it reads or writes."""

    @property
    def work(self) -> int:
        """Roughly how many instructions it runs."""

    @property
    def label(self) -> str: ...

    def arguments(self, threads: int, workspace: int) -> "Arguments":
        """How to call the kernel, which may use the scratch from byte `workspace` on."""


class Arguments(NamedTuple):
    parts: int
    record: list[int]
    workspace_bytes: int = 0


def locate(view: View) -> list[int]:
    """The entries of a record that `RecordReader.pointer` reads."""
    return [view.buffer.slot, view.buffer.start + view.offset * view.dtype.itemsize]


class RecordReader:
    """Starts a kernel's function, and reads its record from front to back."""

    def __init__(self, module: Module, name: str) -> None:
        self.builder = b = module.function(name, [POINTER, int64, int64])
        frame, self.part, self.parts = b.arguments
        self._record, self._arrays, self._position = b.field(frame, 0), b.field(frame, 1), 0

    def integer(self) -> Register:
        self._position += 1
        return self.builder.field(self._record, self._position - 1, int64)

    def integers(self, count: int) -> list[Register]:
        return [self.integer() for _ in range(count)]

    def pointer(self) -> Register:
        b = self.builder
        array = b.load(b.offset(self._arrays, self.integer(), POINTER), POINTER)
        return b.offset(b.load(b.offset(array, _ARRAY_DATA), POINTER), self.integer())

    def share(self, tasks: Register) -> tuple[Register, Register]:
        """This part's range of the tasks."""
        return tasks * self.part // self.parts, tasks * (self.part + 1) // self.parts


class Code(NamedTuple):
    """A kernel's address, valid while the module is held."""

    address: int
    module: CompiledModule


_cache: OrderedDict[tuple[Target, bool, Kernel], Code] = OrderedDict()


def compile_kernels(launches: Iterable[Launch]) -> dict[Kernel, Code]:
    """Code for each launch's kernel."""
    work: Counter[Kernel] = Counter()
    for launch in launches:
        work[launch.kernel] += launch.work + _LAUNCH_WORK
    light = [kernel for kernel, total in work.items() if total < WORTH_OPTIMISING]
    heavy = [kernel for kernel, total in work.items() if total >= WORTH_OPTIMISING]
    return _compile(light, quick=True) | _compile(heavy, quick=False)


def _compile(kernels: Sequence[Kernel], quick: bool) -> dict[Kernel, Code]:
    """Kernels not seen lately are compiled together. Quick code may round differently, so it is cached apart."""
    mode = current_target(), quick
    with lock:
        found = {
            kernel: _cache.pop((*mode, kernel)) for kernel in kernels if (*mode, kernel) in _cache
        }
        names = {kernel: f"kernel{k}" for k, kernel in enumerate(kernels) if kernel not in found}
        if names:
            module = Module()
            for kernel, name in names.items():
                kernel.emit(module, name)
            compiled = compile_module(str(module), quick)
            found |= {
                kernel: Code(compiled.address(name), compiled) for kernel, name in names.items()
            }
        _cache.update({(*mode, kernel): code for kernel, code in found.items()})
        while len(_cache) > CACHE_SIZE:
            _cache.popitem(last=False)
    return found


def table_entry(code: Code, arguments: Arguments) -> list[int]:
    """One launch, as `driver` reads it."""
    return [code.address, arguments.parts, 3 + len(arguments.record), *arguments.record]


@functools.cache
def driver() -> Callable[[int, int, list[Any]], None]:
    """A native function that runs so many consecutive table entries on a list of arrays."""
    _check_object_layout()
    module = Module()
    b: Builder = module.function("drive", [POINTER, int64, POINTER])
    table, count, arrays = b.arguments
    frame = b.stack(16)
    b.store(b.load(b.offset(arrays, _LIST_ITEMS), POINTER), b.offset(frame, 8))
    with b.loop(0, count, carried=[table]) as loop:
        (entry,) = loop.values
        b.store(b.offset(entry, 3, int64), frame)
        b.call(
            b.constant(parallel_address(), POINTER),
            b.field(entry, 0),
            frame,
            b.field(entry, 1, int64),
        )
        loop.next = [b.offset(entry, b.field(entry, 2, int64), int64)]
    with use_target("host"):
        compiled = compile_module(str(module))
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.py_object)(
        compiled.address("drive")
    )
    vars(function)["module"] = compiled
    return function


def _check_object_layout() -> None:
    def word(address: int) -> int:
        return ctypes.c_size_t.from_address(address).value

    probe = [np.zeros(1)]
    if (
        word(word(id(probe) + _LIST_ITEMS)) != id(probe[0])
        or word(id(probe[0]) + _ARRAY_DATA) != probe[0].ctypes.data
    ):
        raise RuntimeError(
            "Compiled code needs a 64-bit CPython; use Executor(compile=False) on this interpreter."
        )
