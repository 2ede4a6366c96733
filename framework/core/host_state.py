"""Reading Python state, such as a learning rate or a mode, from code that may be recorded."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from framework.core.program import Guard, StrictGuard, current_program
from prim.dtypes import DType
from prim.shapes import type_of
from prim.value import Value

T = TypeVar("T")


def host_value(read: Callable[[], Any], dtype: DType) -> Value:
    """Read a number or array, such as a learning rate, that a Program reads anew on every run."""
    now = np.asarray(read(), dtype)
    program = current_program()
    if program is None:
        return now
    return program.capture(lambda: host_value(read, dtype), type_of(now))


def guarded(what: str, read: Callable[[], T], strict: bool = False) -> T:
    """Return `read()`, and make any Program being recorded hold only while that stays the same.

    `what` describes the value in messages. With `strict`, a static Program refuses to run once the
    value has changed.
    """
    answer = read()
    program = current_program()
    while program is not None:
        program.guards.append((StrictGuard if strict else Guard)(what, read, answer))
        program = program.parent
    return answer
