"""Compiles kernels, and keeps those that were used lately loaded."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from framework.compiler.cuda.launches import Frame, Kernel
from framework.compiler.llvm.builder import Module
from framework.compiler.llvm.jit import compile_to_ptx
from framework.compiler.llvm.target import NVPTX, use_target
from framework.compiler.timeline import Span
from framework.core.cuda_driver import Device
from framework.core.lru_cache import LRUCache

_KERNELS_KEPT = 4096


class Signature(NamedTuple):
    """All that decides a kernel's code: also which views it looks up, and how many integers."""

    kernel: Kernel
    is_indirect: tuple[bool, ...]
    integers: int


_loaded: LRUCache[tuple[Device, Signature], Any] = LRUCache(_KERNELS_KEPT)


def load_kernels(device: Device, signatures: Iterable[Signature]) -> dict[Signature, Any]:
    """Look kernels up, and compile those that are missing together, as one module."""
    found = {signature: _loaded.get((device, signature)) for signature in signatures}
    missing = [signature for signature, function in found.items() if function is None]
    if not missing:
        return found
    names = [f"kernel{number}" for number in range(len(missing))]
    module = Module()
    with use_target(NVPTX):
        for name, (kernel, is_indirect, integers) in zip(names, missing, strict=True):
            kernel.emit(Frame(module, name, is_indirect, integers))
    ptx = compile_to_ptx(str(module))
    with Span("compile", "PTX"):
        functions = device.load(ptx, names)
    for signature, function in zip(missing, functions, strict=True):
        found[signature] = _loaded.put((device, signature), function)
    return found
