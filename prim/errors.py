"""The errors that ops raise, and the search for the user's line that they quote."""

import os
import sys
from contextvars import ContextVar

_ROOT = os.path.dirname(os.path.dirname(__file__))
_OWN_CODE = (os.path.join(_ROOT, "prim", ""), os.path.join(_ROOT, "framework", ""), "<frozen ")

# While a graph's node is replayed or differentiated: the user's line that first recorded it.
REPLAYED_LINE: ContextVar[str | None] = ContextVar("replayed_line", default=None)


class ShapeError(ValueError):
    """Operands whose shapes an op cannot accept."""


class DTypeError(TypeError, ValueError):
    """Operands whose dtypes an op cannot accept. Paddle raises either base, depending on the op."""


class NotConcreteError(TypeError):
    """Python asked for something that is only known once the Program runs."""

    def __init__(self, message: str) -> None:
        self.line = user_line()
        super().__init__(f"{message} (at {self.line})")


def user_line() -> str:
    """Return `file:line` of the innermost caller outside primgrad."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(_OWN_CODE)
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def source_line() -> str:
    """Return the user's line that an op applied now stems from, even if a graph is replaying it."""
    return REPLAYED_LINE.get() or user_line()
