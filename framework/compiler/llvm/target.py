"""The processor that code is generated for."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from prim.dtypes import DType


@dataclass(frozen=True)
class Target:
    """What LLVM needs to know of a processor, and what decides the shape of a loop on it."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_gpu(self) -> bool:
        """Whether each thread has one lane, no C library, and memory that must be read aligned."""
        return self.triple.startswith("nvptx")

    def lanes(self, dtype: DType) -> int:
        """Return how many elements of `dtype` fill a vector register."""
        return 1 if self.is_gpu else self.vector_bytes // dtype.itemsize

    def runs_here(self) -> bool:
        """Tell whether this process can execute code for this target."""
        host = host_target()
        return self.triple == host.triple and self._enabled() <= host._enabled()

    def _enabled(self) -> set[str]:
        return {feature for feature in self.features.split(",") if feature.startswith("+")}


# The driver compiles PTX for the GPU at hand, so code for the oldest serves them all.
NVPTX = Target("nvptx64-nvidia-cuda", "sm_70", "+ptx81", 8, vector_registers=255, has_fma=True)


@functools.cache
def host_target() -> Target:
    """Describe the processor that this process runs on."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    cpu = llvm.get_host_cpu_name()
    try:
        flags = llvm.get_host_cpu_features()
        features = flags.flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        flags = {}
        features = ""
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, vector_bytes=16, vector_registers=32, has_fma=True)
    if all(flags.get(f"avx512{part}") for part in ("f", "dq", "bw", "vl")):
        return Target(triple, cpu, features, vector_bytes=64, vector_registers=32, has_fma=True)
    vector_bytes = 32 if flags.get("avx2") else 16
    has_fma = bool(flags.get("fma"))
    return Target(triple, cpu, features, vector_bytes, vector_registers=16, has_fma=has_fma)


def named_target(name: str) -> Target:
    """Return the target "host", "sse2", "avx2", "avx512" or "aarch64". It need not run here."""
    host = host_target()
    x86 = host.triple if host.is_x86 else "x86_64-unknown-linux-gnu"
    targets = {
        "host": host,
        "sse2": Target(x86, "x86-64", "+sse2", 16, 16, has_fma=False),
        "avx2": Target(x86, "x86-64-v3", "+avx2,+fma", 32, 16, has_fma=True),
        "avx512": Target(
            x86, "x86-64-v4", "+avx512f,+avx512dq,+avx512bw,+avx512vl", 64, 32, has_fma=True
        ),
        "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, has_fma=True),
    }
    if name not in targets:
        raise ValueError(f"{name!r} is not a known target; choose from {', '.join(targets)}.")
    return targets[name]


_CHOSEN: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target:
    """Return the target that this thread is generating code for."""
    return _CHOSEN.get() or host_target()


@contextmanager
def use_target(target: Target | str) -> Iterator[Target]:
    """Generate code for another target within a block."""
    chosen = named_target(target) if isinstance(target, str) else target
    token = _CHOSEN.set(chosen)
    try:
        yield chosen
    finally:
        _CHOSEN.reset(token)
