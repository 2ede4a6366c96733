"""Engines stack by wrapping values. The wrapper of the highest level handles an op first.

Arrays and symbols are at level 0, and the tape behind `stop_gradient` and `backward` is at
`BASE_TAPE`. Each function transform takes a fresh level above all before it.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from prim.errors import user_line
from prim.operand import Operand
from prim.value import Value

BASE_TAPE = 1
_levels = itertools.count(BASE_TAPE + 1)


class Level(int):
    """A transform's level. `ended` names the transform once it has returned."""

    ended: str | None = None
    # Names a transform that takes derivatives at this level, while it runs.
    differentiating: str | None = None
    # For a transform's tape: each tensor that `stop_gradient = False` put on it, with its values
    # before and after.
    enrolled: list[tuple[Any, Value, Value]] | None = None


class EscapedValueError(RuntimeError):
    """A value made inside a function transform was used after the transform returned."""


def new_level() -> Level:
    """Return a level above every one in use."""
    return Level(next(_levels))


class Wrapper(Operand):
    """A value of a lower level, `inner`, with what one engine adds to it."""

    __slots__ = ("inner", "level")
    inner: Value
    level: int
    is_batch = is_tape = False

    def check_readable(self) -> None:
        """Raise unless the elements of `inner` are the elements of this value."""


def refuse_escaped(value: Wrapper) -> None:
    """Raise if the transform that made `value` has returned."""
    if transform := getattr(value.level, "ended", None):
        raise EscapedValueError(
            f"A tensor made inside {transform} is used after {transform} returned "
            f"(at {user_line()}). It escaped through a global, a list or a layer's state; "
            "return it from the function instead."
        )


def layers(value: Value) -> Iterator[Wrapper]:
    """Yield the wrappers around a value, outermost first."""
    while isinstance(value, Wrapper):
        yield value
        value = value.inner


def refuse_batch(new: Value, old: Value) -> None:
    """Raise if state that all the examples of a `vmap` share would get a value for each of them."""
    if _batch_levels(new) - _batch_levels(old):
        raise RuntimeError(
            "Inside vmap, a tensor that all examples share cannot be given a value for each "
            f"(at {user_line()}). Return the value instead. "
            "For a batch norm layer, call eval() first."
        )


def _batch_levels(value: Value) -> set[int]:
    return {layer.level for layer in layers(value) if layer.is_batch}


def differentiating(value: Value, paused_up_to: int = 0) -> str | None:
    """Name the running transform whose derivative `value` carries. A paused tape carries none."""
    for layer in layers(value):
        name = getattr(layer.level, "differentiating", None)
        if name and not (layer.level <= paused_up_to and layer.is_tape):
            return name
    return None


def innermost(value: Value) -> Value:
    """Return the array or symbol inside all the wrappers."""
    while isinstance(value, Wrapper):
        value = value.inner
    return value
