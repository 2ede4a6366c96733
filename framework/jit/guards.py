"""The Python values that a trace read, and a quick check that none has changed."""

from __future__ import annotations

import functools
import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from framework.core.constants import interned

MISSING: Any = object()
LRU_CACHE: Any = type(functools.cache(int))
# The mutable types whose contents can be copied, compared and put back. Subtypes come first.
CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray, np.ndarray, LRU_CACHE)
_SMALL_ARRAY = 2**16
_PLAIN = (bool, int, float, complex, str, bytes, range, np.number, np.bool_)


class Location(NamedTuple):
    """A place that holds one value: `reader(owner, key, MISSING)`. `name` is how code spells it."""

    reader: Callable[[Any, Any, Any], Any]
    owner: Any
    key: Any
    name: str
    # If `owner` is the dict of a class, that class, through which it must be written.
    cls: type | None = None

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.reader, id(self.owner), self.key

    def read(self) -> Any:
        try:
            return self.reader(self.owner, self.key, MISSING)
        except ValueError:  # An empty cell.
            return MISSING

    def write(self, value: Any) -> None:
        owner = self.owner
        if self.read() is value:
            return
        if self.cls is not None:
            owner = self.cls
            put, remove = type.__setattr__, type.__delattr__
        elif self.reader in (dict.get, list_item):
            base = container_type(owner)
            put, remove = base.__setitem__, base.__delitem__
        else:
            put, remove = object.__setattr__, object.__delattr__
        if value is MISSING:
            remove(owner, self.key)
        else:
            put(owner, self.key, value)


def list_item(items: list[Any], index: int, default: Any) -> Any:
    """Read an item as `dict.get` does. The index is not negative."""
    return list.__getitem__(items, index) if index < list.__len__(items) else default


def native_attribute(owner: Any, name: str, default: Any) -> Any:
    """Do `getattr` past any `__getattr__` or `__getattribute__` of the owner's class."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return default


def same(a: Any, b: Any) -> bool:
    """Say whether the two are one object, or plain values that no computation tells apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    is_plain = isinstance(a, _PLAIN) and type(a).__module__ in ("builtins", "numpy")
    return is_plain and bool(a == b or a != a) and repr(a) == repr(b)


def container_type(value: Any) -> Any:
    """Return the one of `CONTAINERS` that this is an instance of, or None."""
    return next((base for base in CONTAINERS if issubclass(type(value), base)), None)


def contents(container: Any, base: Any) -> tuple[Any, ...]:
    """Return what a container of type `base` holds now, one level deep. No user code runs."""
    if base is np.ndarray:
        if container.nbytes <= _SMALL_ARRAY or container.itemsize not in (1, 2, 4, 8):
            return container.shape, container.dtype, container.tobytes()
        # Traces share one copy, with each other and with their graphs.
        return container.shape, container.dtype, interned(np.array(container, order="C"))
    if base is LRU_CACHE:
        # Its keys and results, in an order that a hit does not change.
        held = gc.get_referents(container)
        held += [x for table in held if type(table) is dict for x in table.values()]
        return tuple(sorted(held, key=id))
    if issubclass(base, dict):
        return (*base.keys(container), *base.values(container))
    return tuple(base.__iter__(container))


def has_contents(container: Any, base: Any, expected: tuple[Any, ...]) -> bool:
    """Say whether a container holds what `contents` once gave."""
    if base is np.ndarray:
        shape, dtype, data = expected
        if container.shape != shape or container.dtype != dtype:
            return False
        if type(data) is bytes:
            return container.tobytes() == data
        bits = f"u{dtype.itemsize}"
        return bool((container.view(bits) == data.view(bits)).all())
    now = contents(container, base)
    return len(now) == len(expected) and (all(map(is_, now, expected)) or same(now, expected))


def restore_contents(container: Any, base: Any, held: tuple[Any, ...]) -> None:
    """Make a container hold what `contents` once gave."""
    if base is LRU_CACHE or has_contents(container, base, held):
        return
    if base is np.ndarray:
        shape, dtype, data = held
        np.copyto(container, np.frombuffer(data, dtype).reshape(shape))
        return
    base.clear(container)
    if issubclass(base, dict):
        count = len(held) // 2
        for key, value in zip(held[:count], held[count:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, held)


class PythonGuards:
    """Holds while each location has its expected value, and each container today's contents."""

    def __init__(
        self,
        expected: Iterable[tuple[Location, Any]] = (),
        containers: Iterable[tuple[Any, str]] = (),
    ) -> None:
        by_reader: dict[Any, list[tuple[Location, Any]]] = defaultdict(list)
        # Those that give a new object at each read, such as an array's shape, come last.
        computed: list[tuple[Location, Any]] = []
        for location, value in expected:
            is_stored = location.read() is value
            (by_reader[location.reader] if is_stored else computed).append((location, value))
        pairs = [pair for group in (*by_reader.values(), computed) for pair in group]
        self._computed = computed
        self._locations = [location for location, _ in pairs]
        self._values = [value for _, value in pairs]
        # Owners and keys apart, so that `map` reads them all without a loop in Python.
        self._groups = [
            (reader, [x.owner for x, _ in group], [x.key for x, _ in group], repeat(MISSING))
            for reader, group in by_reader.items()
        ]
        self._containers = []
        for container, name in containers:
            base = container_type(container)
            self._containers.append((container, base, contents(container, base), name))
        # Most are a layer's empty tables of hooks.
        self._empty = [x for x, base, held, _ in self._containers if type(x) is base and not held]
        self._filled = [row[:3] for row in self._containers if type(row[0]) is not row[1] or row[2]]
        # The location that failed last. It is asked first, so that a miss costs next to nothing.
        self._suspect: int | None = None

    def hold(self) -> bool:
        """Say whether nothing has changed."""
        if (k := self._suspect) is not None:
            if not same(self._locations[k].read(), self._values[k]):
                return False
            self._suspect = None
        if not self._all_identical() and self._changed_location() is not None:
            return False
        for location, value in self._computed:
            if not same(location.read(), value):
                return False
        for row in self._filled:
            if not has_contents(*row):
                return False
        return not any(self._empty)

    def changed(self) -> str | None:
        """Name something that has changed, in a phrase, or return None."""
        if (k := self._changed_location()) is not None:
            location = self._locations[k]
            old, new = self._values[k], location.read()
            is_shown = isinstance(old, _PLAIN) and isinstance(new, _PLAIN)
            return f"`{location.name}` changed" + (f" from {old!r} to {new!r}" if is_shown else "")
        for container, base, expected, name in self._containers:
            if not has_contents(container, base, expected):
                return f"the contents of `{name}` changed"
        return None

    def _all_identical(self) -> bool:
        now: list[Any] = []
        try:
            for group in self._groups:
                now += map(*group)
        except ValueError:
            return False
        return all(map(is_, now, self._values))

    def _changed_location(self) -> int | None:
        for k, location in enumerate(self._locations):
            if not same(now := location.read(), self._values[k]):
                self._suspect = k
                return k
            self._values[k] = now  # An equal number, which the quick check will know next time.
        return None
