"""Switches for the compiler's passes, for finding faults and measuring what each pass is worth."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

PASSES = ("simplify", "taylor", "collapse", "reorder", "tiles", "hoist", "chunks", "native")


class Options(NamedTuple):
    disabled: frozenset[str] = frozenset()
    verify: bool = False


_DEFAULT = Options()
_current = ContextVar("compiler_options", default=_DEFAULT)


def current_options() -> Options:
    return _current.get()


@contextmanager
def compiler_options(disable: Iterable[str] = (), verify: bool | None = None) -> Iterator[None]:
    """Switch some passes off inside a block, or verify the graph after each pass.

    The passes are "simplify", "taylor", "collapse", "reorder", "tiles", "hoist", "chunks" and
    "native".
    """
    disabled = frozenset([disable] if isinstance(disable, str) else disable)
    if unknown := sorted(disabled.difference(PASSES)):
        raise ValueError(
            f"compiler_options: no pass is named {unknown[0]!r}; choose from {', '.join(PASSES)}."
        )
    token = _current.set(Options(disabled, _current.get().verify if verify is None else verify))
    try:
        yield
    finally:
        _current.reset(token)
