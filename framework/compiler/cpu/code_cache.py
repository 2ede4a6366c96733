"""Compiles kernels, and keeps the machine code of those used lately."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from framework.compiler.cpu.calling_convention import Kernel, Launch
from framework.compiler.cpu.llvm.builder import Module
from framework.compiler.cpu.llvm.jit import CompiledModule, compile_module, lock
from framework.compiler.cpu.llvm.target import Target, current_target, host_target, use_target
from framework.core.lru_cache import LRUCache

# A kernel that runs fewer instructions in a call takes microseconds however it is compiled.
WORTH_OPTIMISING = 5000
_LAUNCH_WORK = 50
_KERNELS_KEPT = 1024


class MachineCode(NamedTuple):
    """A kernel's address, which is valid while the module is held."""

    address: int
    module: CompiledModule


# The flag says whether the code was compiled quickly. Such code may round differently.
_cache: LRUCache[tuple[Target, bool, Kernel], MachineCode] = LRUCache(_KERNELS_KEPT)


def compile_launches(launches: Iterable[Launch]) -> dict[Kernel, MachineCode]:
    """Return code for each launch's kernel, optimised only if it runs long enough to matter."""
    work: Counter[Kernel] = Counter()
    for launch in launches:
        work[launch.kernel] += launch.work + _LAUNCH_WORK
    light = [kernel for kernel, total in work.items() if total < WORTH_OPTIMISING]
    heavy = [kernel for kernel, total in work.items() if total >= WORTH_OPTIMISING]
    return _compile(light, quick=True) | _compile(heavy, quick=False)


def compile_for_host(kernel: Kernel) -> MachineCode:
    """Return optimised code for one kernel on this processor, whatever the current target is."""
    code = _cache.get((host_target(), False, kernel))
    if code is not None:
        return code
    with use_target("host"):
        return _compile([kernel], quick=False)[kernel]


def _compile(kernels: Sequence[Kernel], quick: bool) -> dict[Kernel, MachineCode]:
    """Look the kernels up, and compile those that are missing together, as one module."""
    target = current_target()
    found: dict[Kernel, MachineCode] = {}
    missing: dict[str, Kernel] = {}
    with lock:
        for number, kernel in enumerate(kernels):
            if (code := _cache.get((target, quick, kernel))) is None:
                missing[f"kernel{number}"] = kernel
            else:
                found[kernel] = code
        if not missing:
            return found
        module = Module()
        for name, kernel in missing.items():
            kernel.emit(module, name)
        compiled = compile_module(str(module), quick)
        for name, kernel in missing.items():
            code = MachineCode(compiled.address(name), compiled)
            found[kernel] = _cache.put((target, quick, kernel), code)
    return found
