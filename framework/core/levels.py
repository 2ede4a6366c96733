"""Engines stack by wrapping values. The wrapper of the highest level handles an op first.

Arrays and symbols are at level 0, and the tape behind `stop_gradient` and `backward` is at
`BASE_TAPE`. Each function transform takes a fresh level above all before it.
"""

import itertools
from collections.abc import Iterator

from prim.operand import Operand, Value

BASE_TAPE = 1
_levels = itertools.count(BASE_TAPE + 1)


def new_level() -> int:
    """A level above every one in use."""
    return next(_levels)


class Wrapper(Operand):
    """A value of a lower level, `inner`, with what one engine adds to it."""

    __slots__ = ("inner", "level")
    inner: Value
    level: int


def layers(value: Value) -> Iterator[Wrapper]:
    """The wrappers around a value, outermost first."""
    while isinstance(value, Wrapper):
        yield value
        value = value.inner


def innermost(value: Value) -> Value:
    """The array or symbol inside all the wrappers."""
    while isinstance(value, Wrapper):
        value = value.inner
    return value
