"""The switches that make composites decompose as they are applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_eager = ContextVar("prim_eager", default=False)
_static = ContextVar("prim_static", default=False)


def is_eager_enabled() -> bool:
    """Tell whether composites decompose in eager code, in this thread."""
    return _eager.get()


def is_static_enabled() -> bool:
    """Tell whether composites decompose as they are added to a Program, in this thread."""
    return _static.get()


def set_eager_enabled(enabled: bool) -> None:
    """Set the eager switch alone."""
    _eager.set(bool(enabled))


def set_static_enabled(enabled: bool) -> None:
    """Set the static switch alone."""
    _static.set(bool(enabled))


@contextmanager
def prim_guard(enabled: bool = True) -> Iterator[None]:
    """Decompose composites into primitives as they are applied, inside a `with` block.

    Values and derivatives are the same either way. The eager and the static switch are both set,
    for this thread, and both are restored afterwards.

    Args:
        enabled: False keeps composites whole, even inside another guard.

    Example:
        >>> def op_types(decompose):
        ...     program = fw.static.Program()
        ...     with fw.static.program_guard(program), prim.prim_guard(decompose):
        ...         fw.nn.functional.softmax(fw.static.data("x", [3]))
        ...     return [op.type for op in program.ops]
        >>> op_types(False)
        ['softmax']
        >>> "exp" in op_types(True)
        True
    """
    eager = _eager.set(bool(enabled))
    static = _static.set(bool(enabled))
    try:
        yield
    finally:
        _eager.reset(eager)
        _static.reset(static)


@contextmanager
def prim_scope(enabled: bool = True) -> Iterator[None]:
    """Decorate a function so that each call runs under `prim_guard`."""
    with prim_guard(enabled):
        yield
