"""The Python values that a trace read, and a quick check that none has changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import repeat
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np

MISSING = object()
CONTAINERS = (list, dict, set, deque, np.ndarray)
_PLAIN = (bool, int, float, complex, str, bytes, range, np.generic)
# Larger containers are guarded by identity alone: comparing them would cost more than most steps.
MAX_ITEMS = 1024
MAX_BYTES = 2**18


class Location(NamedTuple):
    """An attribute of `owner`, or an item if `is_item`. `name` is how the code spells it.

    A closure variable is the attribute `cell_contents` of its cell.
    """

    owner: Any
    key: Any
    is_item: bool
    name: str

    def read(self) -> Any:
        try:
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def write(self, value: Any) -> None:
        if self.is_item:
            self.owner[self.key] = value
        elif value is MISSING:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)


def same(a: Any, b: Any) -> bool:
    """Say whether the two are one object, or plain values that no computation tells apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, _PLAIN) and repr(a) == repr(b)


def contents(container: Any) -> tuple[Any, ...]:
    """Return what a container holds now, one level deep."""
    if isinstance(container, np.ndarray):
        return (container.tobytes(),)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def is_small(container: Any) -> bool:
    """Say whether a container's contents are guarded."""
    if isinstance(container, np.ndarray):
        return container.nbytes <= MAX_BYTES
    return len(container) <= MAX_ITEMS


class PythonGuards:
    """Holds while each location has its expected value, and each container today's contents."""

    def __init__(
        self, expected: Iterable[tuple[Location, Any]], containers: Iterable[tuple[Any, str]]
    ) -> None:
        self._expected = sorted(expected, key=lambda pair: pair[0].is_item)
        attributes = [location for location, _ in self._expected if not location.is_item]
        items = [location for location, _ in self._expected if location.is_item]
        # Owners and keys apart, so that `map` reads them all without a loop in Python.
        self._attributes = [x.owner for x in attributes], [x.key for x in attributes]
        self._items = [x.owner for x in items], [x.key for x in items]
        self._values = [value for _, value in self._expected]
        self._containers = [
            (container, name, contents(container)) for container, name in containers
        ]

    def changed(self) -> str | None:
        """Name something that has changed, in a phrase, or return None."""
        if not self._all_identical():
            for location, expected in self._expected:
                if not same(now := location.read(), expected):
                    values = f" from {expected!r} to {now!r}" if isinstance(now, _PLAIN) else ""
                    return f"`{location.name}` changed{values}"
        for container, name, expected in self._containers:
            if (expected or len(container)) and not _same_contents(container, expected):
                return f"the contents of `{name}` changed"
        return None

    def _all_identical(self) -> bool:
        try:
            now = [*map(getattr, *self._attributes, repeat(MISSING)), *map(getitem, *self._items)]
        except (LookupError, ValueError):
            return False
        return all(map(is_, now, self._values))


def _same_contents(container: Any, expected: tuple[Any, ...]) -> bool:
    now = contents(container)
    if isinstance(container, np.ndarray):
        return now == expected
    return len(now) == len(expected) and (all(map(is_, now, expected)) or same(now, expected))
