"""The switches that make composites decompose as they are applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_eager = ContextVar("prim_eager", default=False)
_static = ContextVar("prim_static", default=False)


def is_eager_enabled() -> bool:
    """Whether composites decompose in eager code, in this thread."""
    return _eager.get()


def is_static_enabled() -> bool:
    """Whether composites decompose as they are added to a Program, in this thread."""
    return _static.get()


def set_eager_enabled(enabled: bool) -> None:
    """Set the eager switch alone."""
    _eager.set(bool(enabled))


def set_static_enabled(enabled: bool) -> None:
    """Set the static switch alone."""
    _static.set(bool(enabled))


@contextmanager
def prim_guard(enabled: bool = True) -> Iterator[None]:
    """Set both switches for a block, and restore both afterwards."""
    eager, static = _eager.set(bool(enabled)), _static.set(bool(enabled))
    try:
        yield
    finally:
        _eager.reset(eager)
        _static.reset(static)


@contextmanager
def prim_scope(enabled: bool = True) -> Iterator[None]:
    """Decorator that runs each call of a function under `prim_guard`."""
    with prim_guard(enabled):
        yield
