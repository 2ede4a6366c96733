"""The warning that a tensor gives when it is read after a write to its view did not reach it.

Until then the tensor has a subclass of its type, so that reading any other tensor costs nothing.
"""

import warnings
from functools import cache
from typing import Any

from framework.core.tensor import Tensor
from prim.errors import user_line
from prim.value import Value


class _WarnsWhenRead:
    """Takes over `_held`, through which every engine reaches a tensor's value."""

    __slots__ = ()

    @property
    def _held(self: Any) -> Value:
        _warn(self)
        return self._held

    @_held.setter
    def _held(self: Any, value: Value) -> None:
        take_lost_write(self)
        self._held = value

    def _peek(self: Any) -> Value:
        # The type and the flags are the same whether or not the write arrived.
        line = take_lost_write(self)
        try:
            return self._peek()
        finally:
            note_lost_write(self, line)

    def __repr__(self: Any) -> str:
        _warn(self)
        return repr(self)

    def __reduce__(self: Any) -> Any:
        _warn(self)
        return self.__reduce__()


@cache
def _warning_class(plain: type) -> type[Tensor]:
    return type(plain.__name__, (_WarnsWhenRead, plain), {"__slots__": ()})


def note_lost_write(source: Tensor, line: str | None) -> None:
    """Make the next read of `source` warn of the write at `line`, unless one is noted already."""
    if line is not None and not isinstance(source, _WarnsWhenRead):
        vars(source)["_lost_write"] = line
        plain: type = type(source)
        source.__class__ = _warning_class(plain)


def take_lost_write(source: Tensor) -> str | None:
    """Forget the write that `source` would warn of, and return its line."""
    kind = type(source)
    if not issubclass(kind, _WarnsWhenRead):
        return None
    source.__class__ = kind.__bases__[1]
    return vars(source).pop("_lost_write", None)


def peek_stored(tensor: Tensor) -> Value:
    """Return `stored(tensor)`, without counting that as a read."""
    if isinstance(tensor, _WarnsWhenRead):
        return super(_WarnsWhenRead, tensor)._held  # type: ignore[misc]
    return tensor._held


def _warn(source: Tensor) -> None:
    written_at = take_lost_write(source)
    read_at = user_line()
    filename, _, number = read_at.rpartition(":")
    warnings.warn_explicit(
        f"The tensor read at {read_at} does not have the change made at {written_at} to its "
        "detach(), reshape, transpose or other view. In Paddle it would. To change it, write "
        "through x.data or x[key], or call fw.compat.install_as_paddle(). To change only the "
        "result, clone() that first.",
        UserWarning,
        filename,
        int(number),
        registry=_SHOWN,
    )


# What Python's default filter has shown, so that a loop warns once.
_SHOWN: dict[Any, Any] = {}
