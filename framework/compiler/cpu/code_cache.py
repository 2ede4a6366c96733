"""Compiles kernels, and keeps the machine code of those used lately."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from framework.compiler.cpu.calling_convention import Kernel, Launch
from framework.compiler.llvm.builder import Module
from framework.compiler.llvm.jit import CompiledModule, compile_module, lock
from framework.compiler.llvm.target import Target, current_target, host_target, use_target
from framework.core.lru_cache import LRUCache

# A kernel that runs fewer instructions in a call takes microseconds however it is compiled.
WORTH_OPTIMISING = 5000
_LAUNCH_WORK = 50
_KERNELS_KEPT = 1024


class MachineCode(NamedTuple):
    """A kernel's address, which is valid while the module is held."""

    address: int
    module: CompiledModule


class KernelKey(NamedTuple):
    """Most kernels are named tuples, which are equal if their fields are, whatever their types."""

    kind: type
    kernel: Kernel

    @staticmethod
    def of(kernel: Kernel) -> "KernelKey":
        return KernelKey(type(kernel), kernel)


# The flag says whether the code was compiled quickly. Such code may round differently.
_cache: LRUCache[tuple[Target, bool, KernelKey], MachineCode] = LRUCache(_KERNELS_KEPT)


def compile_launches(launches: Iterable[Launch]) -> dict[KernelKey, MachineCode]:
    """Return code for each launch's kernel, optimised only if it runs long enough to matter."""
    work: Counter[KernelKey] = Counter()
    for launch in launches:
        work[KernelKey.of(launch.kernel)] += launch.work + _LAUNCH_WORK
    light = [key for key, total in work.items() if total < WORTH_OPTIMISING]
    heavy = [key for key, total in work.items() if total >= WORTH_OPTIMISING]
    return _compile(light, quick=True) | _compile(heavy, quick=False)


def compile_for_host(kernel: Kernel) -> MachineCode:
    """Return optimised code for one kernel on this processor, whatever the current target is."""
    key = KernelKey.of(kernel)
    code = _cache.get((host_target(), False, key))
    if code is not None:
        return code
    with use_target("host"):
        return _compile([key], quick=False)[key]


def _compile(keys: Sequence[KernelKey], quick: bool) -> dict[KernelKey, MachineCode]:
    """Look the kernels up, and compile those that are missing together, as one module."""
    target = current_target()
    found: dict[KernelKey, MachineCode] = {}
    missing: dict[str, KernelKey] = {}
    with lock:
        for number, key in enumerate(keys):
            if (code := _cache.get((target, quick, key))) is None:
                missing[f"kernel{number}"] = key
            else:
                found[key] = code
        if not missing:
            return found
        module = Module()
        for name, key in missing.items():
            key.kernel.emit(module, name)
        compiled = compile_module(str(module), quick)
        for name, key in missing.items():
            code = MachineCode(compiled.address(name), compiled)
            found[key] = _cache.put((target, quick, key), code)
    return found
