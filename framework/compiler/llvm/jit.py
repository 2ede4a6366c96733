"""Turns LLVM assembly into machine code, and owns that code.

No mid-level pass runs: the text is already vectorised and free of repeats, and the passes would
take longer than code generation itself.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.compiler.llvm.target import NVPTX, Target, current_target
from framework.compiler.timeline import Span

# What LLVM calls for an instruction that the target lacks, and what we call for rare arguments.
_MATHS_SYMBOLS = ("sin", "cos", "pow", "log2", "log10", "fmod", "floor", "rint")

lock = threading.RLock()
_compilations = 0

if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through another thread's compilation.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class CompiledModule:
    """Machine code, which is freed with this object. Hold it for as long as an address is in use.

    `size` is the length of its object file in bytes.
    """

    def __init__(self, text: str, target: Target, quick: bool) -> None:
        llvm = _binding()
        with _parsed(text, target) as module:
            code = _code_generator(target, quick).emit_object(module)
        self.size = len(code)
        self._engine = None
        if target.runs_here():
            # An engine that only loads code is small. One that generates any keeps a megabyte.
            empty = llvm.parse_assembly("")
            empty.triple = target.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(target, quick=True))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Return where the function `name` starts. Code for another processor has address 0."""
        if self._engine is None:
            return 0
        with lock:
            address = self._engine.get_function_address(name)
        if not address:
            raise KeyError(f"The module defines no function {name!r}.")
        return int(address)


def compile_module(text: str, quick: bool = False) -> CompiledModule:
    """Compile for the current target. Kernels come here through `code_cache`.

    `quick` compiles several times faster, to code that is several times slower.
    """
    global _compilations
    with lock, Span("compile", "LLVM"):
        compiled = CompiledModule(text, current_target(), quick)
        _compilations += 1
    return compiled


def compile_to_ptx(text: str) -> str:
    """Compile for NVIDIA's GPUs, to the assembly that their driver takes."""
    global _compilations
    with lock, Span("compile", "LLVM"), _parsed(text, NVPTX) as module:
        _compilations += 1
        return str(_code_generator(NVPTX, False).emit_assembly(module))


def compilation_count() -> int:
    """Count the modules that this process has compiled."""
    return _compilations


def register_symbols(library: ctypes.CDLL, names: tuple[str, ...]) -> None:
    """Let generated code call these functions of a C library."""
    import llvmlite.binding as llvm

    for name in names:
        llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)


@functools.cache
def _binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The interpreter links the maths library, so on POSIX the process itself has its symbols.
    c_library = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
    maths = [name + suffix for name in _MATHS_SYMBOLS for suffix in ("", "f")]
    register_symbols(c_library, ("memcpy", "timespec_get", *maths))
    return llvm


def _machine(target: Target, quick: bool) -> Any:
    family = _binding().Target.from_triple(target.triple)
    if target.is_gpu:
        return family.create_target_machine(target.cpu, target.features, codemodel="default")
    return family.create_target_machine(
        cpu=target.cpu, features=target.features, opt=0 if quick else 2, jit=True
    )


_code_generator = functools.lru_cache(maxsize=8)(_machine)


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[Any]:
    # A context never frees its constants, so each module gets its own.
    with _binding().create_context() as context, _binding().parse_assembly(text, context) as module:
        module.triple = target.triple
        module.verify()
        yield module
