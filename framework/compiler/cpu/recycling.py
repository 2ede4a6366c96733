"""Reuses the memory of our own arrays, through a NumPy allocator (NEP 49) that only kernels have.

A step frees its arrays all at once. The C allocator would give them back to the system, and the
next step would fault in each page that it writes, which costs more than the arithmetic.
"""

import ctypes
import mmap
import os
from contextvars import Context
from pathlib import Path
from string import Template

from numpy._core._multiarray_umath import _ARRAY_API

from framework.compiler.llvm.jit import compile_module, lock, register_symbols
from framework.compiler.llvm.target import use_target
from prim.kernel_context import set_kernel_allocator

# The freed bytes that are kept at first, and at most, once the program has asked for them again.
FIRST_ALLOWANCE = 64 * 2**20
LARGEST_ALLOWANCE = 512 * 2**20
LARGEST_KEPT = 128 * 2**20

_C_SYMBOLS = ("calloc", "free", "memset", "mmap", "munmap", "madvise")
_SET_HANDLER = 304  # The place of `PyDataMem_SetHandler` in NumPy's C API.

_is_started = False


def start_recycling() -> None:
    """Give kernels the recycling allocator, unless they have it, or the system is not POSIX."""
    global _is_started
    with lock:
        if _is_started or os.name != "posix":
            return
        register_symbols(ctypes.CDLL(None), _C_SYMBOLS)
        with use_target("host"):
            code = compile_module(_source(), quick=True)
        # Arrays are still being freed while the interpreter shuts down, so this code never is.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        context = Context()
        context.run(_set_handler, code.address("handler"), code.address("capsule_name"))
        ((variable, allocator),) = context.items()
        set_kernel_allocator(variable, allocator)
        _is_started = True


def _source() -> str:
    # As NumPy does, ask for huge pages unless its switch is off.
    wants_huge_pages = os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"
    huge_advice = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
    source = (Path(__file__).parent / "recycling.ll").read_text()
    return Template(source).substitute(
        FIRST_ALLOWANCE=FIRST_ALLOWANCE,
        LARGEST_ALLOWANCE=LARGEST_ALLOWANCE,
        LARGEST_KEPT=LARGEST_KEPT,
        PAGE_SIZE=mmap.PAGESIZE,
        READ_WRITE=mmap.PROT_READ | mmap.PROT_WRITE,
        PRIVATE_ANONYMOUS=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
        HUGE_ADVICE=huge_advice if wants_huge_pages else mmap.MADV_NORMAL,
        DONTNEED=mmap.MADV_DONTNEED,
    )


def _set_handler(handler: int, capsule_name: int) -> None:
    """Set NumPy's allocator in the current context. Only its C API can."""
    pointer = ctypes.c_void_p
    python_object = ctypes.py_object
    new_capsule = ctypes.PYFUNCTYPE(python_object, pointer, pointer, pointer)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), python_object, pointer)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    numpy_api = open_capsule(_ARRAY_API, None)
    set_handler = ctypes.PYFUNCTYPE(python_object, python_object)(numpy_api[_SET_HANDLER])
    set_handler(new_capsule(handler, capsule_name, None))
