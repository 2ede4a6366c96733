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

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector register."""
        return self.vector_bytes // dtype.itemsize

    def runs_here(self) -> bool:
        """Whether this process can execute the code."""
        host = host_target()
        return self.triple == host.triple and self._enabled() <= host._enabled()

    def _enabled(self) -> set[str]:
        return {feature for feature in self.features.split(",") if feature.startswith("+")}


@functools.cache
def host_target() -> Target:
    """The processor that this process runs on."""
    import llvmlite.binding as llvm

    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        found = llvm.get_host_cpu_features()
        features = found.flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        found, features = {}, ""
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 16, 32, has_fma=True)
    if all(found.get(f"avx512{part}") for part in ("f", "dq", "bw", "vl")):
        return Target(triple, cpu, features, 64, 32, has_fma=True)
    return Target(
        triple, cpu, features, 32 if found.get("avx2") else 16, 16, bool(found.get("fma"))
    )


def named_target(name: str) -> Target:
    """One of "host", "sse2", "avx2", "avx512" and "aarch64". It need not run here."""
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
    """The target of code generated now, in this thread."""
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
