"""NumPy's settings for our own arithmetic: no floating-point warnings, and our own allocator.

NumPy keeps both in context variables, so the host program's settings are never touched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

import numpy as np

# Running a kernel in a copy of this context costs a twentieth of what `np.errstate` does.
KERNEL_CONTEXT = Context()
KERNEL_CONTEXT.run(np.seterr, all="ignore")
((_ERROR_STATE, _QUIET),) = KERNEL_CONTEXT.items()

# NumPy's variable for the allocator, and ours to put in it. Stand-ins until a backend has one.
_allocator: tuple[ContextVar[Any], object] = ContextVar("allocator", default=None), None


def set_kernel_allocator(variable: ContextVar[Any], allocator: object) -> None:
    """Have kernels and rules take their arrays from `allocator`, a value for NumPy's `variable`."""
    global _allocator
    KERNEL_CONTEXT.run(variable.set, allocator)
    _allocator = variable, allocator


class KernelSettings:
    """A block with the kernels' settings, for rules, which need the caller's context besides."""

    __slots__ = ("_allocator_token", "_error_token")

    def __enter__(self) -> None:
        variable, allocator = _allocator
        self._allocator_token = variable.set(allocator)
        self._error_token = _ERROR_STATE.set(_QUIET)

    def __exit__(self, *_: object) -> None:
        _ERROR_STATE.reset(self._error_token)
        self._allocator_token.var.reset(self._allocator_token)


@contextmanager
def numpy_allocator() -> Iterator[None]:
    """Go back to NumPy's own allocator, for the user's code that a rule calls."""
    variable, _ = _allocator
    token = variable.set(Context().run(variable.get))
    try:
        yield
    finally:
        variable.reset(token)
