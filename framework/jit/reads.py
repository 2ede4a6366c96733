"""The Python state that a traced function read, from which its guards are made."""

from __future__ import annotations

import functools
import gc
import inspect
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from framework.core.levels import innermost
from framework.core.lost_writes import peek_stored
from framework.core.parameter import Parameter
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from framework.jit.accesses import ATTRIBUTE, COMPUTED, GLOBAL, NAMED, StateAccess
from framework.jit.guards import CONTAINERS, MISSING, Location, PythonGuards, contents, is_small
from framework.jit.provenance import OutsideObjects, is_library

# Members of a container whose use does not depend on what it holds.
_CONTENT_FREE = frozenset({"append", "extend", "add", "clear", "shape", "dtype", "ndim", "size"})


class Read(NamedTuple):
    """A location, its value and the user's line when first read, and whether it only is updated."""

    location: Location
    first: Any
    line: str | None
    only_updates: bool


class ReadLog:
    """Resolves each access that a `Watcher` reports to the locations that it reads."""

    def __init__(self) -> None:
        self._reads: dict[tuple[int, Any], Read] = {}
        self._containers: dict[int, tuple[Any, str]] = {}
        self._outside = OutsideObjects()
        # Layers that looked through all their attributes, as they do to find their parameters.
        self._listed_layers: dict[int, Any] = {}
        self._computed_accesses: set[StateAccess] = set()
        self._objects: dict[int, Any] = {}
        # Random generators from outside primgrad that the function can reach, with their states.
        self._generators = {source: _generator_state(source) for source in (np.random, random)}
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)
        self._functions: set[FunctionType] = set()
        self._codes: set[CodeType] = set()
        self._line: str | None = None

    def begin(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Note the function and its arguments, which outlive the call."""
        self._outside.add((function, *arguments))
        self._learn_cells(function)

    def enter(self, frame: FrameType) -> None:
        """Note a call of the user's code."""
        if frame.f_code not in self._codes:
            self._learn_code(frame.f_code)
        for argument in frame.f_locals.values():
            self.meet(argument)

    def meet(self, value: Any) -> None:
        """Note an object that the function has in hand, and so may draw or read from."""
        is_generator = isinstance(value, np.random.Generator | np.random.RandomState)
        if is_generator or type(value) is random.Random:
            if value not in self._generators:
                self._generators[value] = _generator_state(value)
        elif type(value).__module__ != "builtins" and not isinstance(
            value, Tensor | np.ndarray | np.generic
        ):
            self._objects[id(value)] = value

    def add(self, access: StateAccess, frame: FrameType, in_library: bool) -> None:
        """Note the access that `frame` is about to make."""
        if not in_library:
            self._line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if access.steps and access.steps[-1][0] == NAMED:
            name = str(frame.f_locals.get(access.steps[-1][1]))
            access = access._replace(steps=(*access.steps[:-1], (ATTRIBUTE, name)))
        if access.scope == COMPUTED:
            self._computed_accesses.add(access)
        else:
            self._follow(access, self._root(frame, access), in_library)

    def undo_symbolic_stores(self) -> Read | None:
        """Restore each outside location that was read and then given a symbolic tensor.

        Returns the read of one of them.
        """
        undone = None
        for key, read in list(self._reads.items()):
            location = read.location
            if (
                location.owner in self._outside
                and holds_symbols(location.read())
                and not holds_symbols(read.first)
            ):
                location.write(read.first)
                undone = read
                if read.first is not None and read.first is not MISSING:
                    del self._reads[key]  # It will hold another tensor after every call.
        return undone

    def used_generators(self) -> list[Any]:
        """List the random generators from outside primgrad that the function drew from."""
        return [x for x, start in self._generators.items() if _generator_state(x) != start]

    def guards(self) -> PythonGuards:
        """Guard all that was read, but the function's scratch values and mere counters."""
        self._follow_computed_accesses()
        expected = [
            (location, first)
            for location, first, _, only_updates in self._reads.values()
            if location.read() is first
            or (location.owner in self._outside and not (only_updates or holds_symbols(first)))
        ]
        containers = [pair for pair in self._containers.values() if is_small(pair[0])]
        for layer in self._listed_layers.values():
            name = type(layer).__name__
            for key, member in vars(layer).items():
                if member is None or callable(member) or isinstance(member, Parameter):
                    expected.append((Location(vars(layer), key, True, f"{name}.{key}"), member))
            containers.append((vars(layer).keys(), name))
        return PythonGuards(expected, containers)

    def _follow_computed_accesses(self) -> None:
        # The owner of such an attribute is unknown, so it is guarded on every object that has it.
        for access in list(self._computed_accesses):
            for owner in list(self._objects.values()):
                if inspect.getattr_static(owner, access.steps[0][1], MISSING) is not MISSING:
                    self._follow(access, owner)

    def _root(self, frame: FrameType, access: StateAccess) -> Any:
        """Read the variable that an access begins with."""
        name = access.name
        updates = access.updates and not access.steps
        if access.scope == GLOBAL:
            self._outside.add_alone(frame.f_globals)
            return self._read(Location(frame.f_globals, name, True, name), updates)
        value = frame.f_locals.get(name, MISSING)
        if name in frame.f_code.co_freevars:
            for cell in self._cells[name]:
                location = Location(cell, "cell_contents", False, name)
                if location.read() is value:
                    self._read(location, updates)
        return value

    def _follow(self, access: StateAccess, value: Any, in_library: bool = False) -> None:
        """Read along the steps of an access, from `value`, for as long as they run no code."""
        name = access.name
        for done, (kind, key) in enumerate(access.steps, 1):
            if kind != ATTRIBUTE:
                if not _is_stored_item(value, key):
                    break
            elif key == "__class__":
                value = type(value)
                continue
            elif key == "__dict__" and isinstance(getattr(value, key, None), dict):
                if in_library:
                    self._listed_layers[id(value)] = value
                    return
                value = vars(value)
                break
            elif isinstance(value, CONTAINERS) and key not in getattr(value, "__dict__", ()):
                if key in _CONTENT_FREE:
                    return
                break
            elif not _is_stored_attribute(value, key):
                rest = access._replace(name=f"{name}.{key}", steps=access.steps[done:])
                self._note_descriptor(value, key, rest)
                break
            name += f".{key}" if kind == ATTRIBUTE else f"[{key!r}]"
            location = Location(value, key, kind != ATTRIBUTE, name)
            value = self._read(location, access.updates and done == len(access.steps))
        self._learn_cells(value)
        self._note_contents(value, name)

    def _note_descriptor(self, owner: Any, key: str, rest: StateAccess) -> None:
        """Note a method or a property. `rest` is what the access goes on to read from it."""
        descriptor = inspect.getattr_static(owner, key, None)
        self._learn_cells(descriptor)
        self._outside.add(descriptor if owner in self._outside else None)
        if isinstance(descriptor, property) and rest.steps and rest.steps[0][0] == ATTRIBUTE:
            self._computed_accesses.add(rest)

    def _read(self, location: Location, updates: bool) -> Any:
        value = location.read()
        if value is not MISSING or not location.is_item:
            key = id(location.owner), location.key
            read = self._reads.get(key) or Read(location, value, self._line, updates)
            self._reads[key] = read._replace(only_updates=read.only_updates and updates)
            if location.owner in self._outside:
                self._outside.add(value)
        return value

    def _note_contents(self, value: Any, name: str) -> None:
        self.meet(value)
        is_new = isinstance(value, (*CONTAINERS, tuple)) and id(value) not in self._containers
        if not (is_new and is_small(value)):
            return
        if not isinstance(value, tuple):
            self._containers[id(value)] = value, name
        if not isinstance(value, np.ndarray):
            for item in value.values() if isinstance(value, dict) else value:
                self._note_contents(item, name)

    def _learn_cells(self, function: Any) -> None:
        # A frame shows the values of its free variables, but only its function has their cells.
        while isinstance(function, MethodType | functools.partial):
            function = function.__func__ if isinstance(function, MethodType) else function.func
        if isinstance(function, FunctionType) and function not in self._functions:
            self._functions.add(function)
            cells = function.__closure__ or ()
            for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
                self._cells[name].append(cell)

    def _learn_code(self, code: CodeType) -> None:
        """Find the function that runs `code`, on the heap if no watched code named it."""
        is_known = any(function.__code__ is code for function in self._functions)
        if set(code.co_freevars) - {"__class__"} and not is_known:
            for referrer in gc.get_referrers(code):
                self._outside.add(referrer if isinstance(referrer, FunctionType) else None)
                self._learn_cells(referrer)
        # The functions nested in it share its cells.
        pending = [code]
        while pending:
            code = pending.pop()
            self._codes.add(code)
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def holds_symbols(value: Any) -> bool:
    """Say whether this is a symbolic tensor, or a small container with one among its own items."""
    is_container = isinstance(value, tuple | list | dict) and is_small(value)
    items = contents(value) if is_container else [value]
    return any(isinstance(x, Tensor) and type(innermost(peek_stored(x))) is Symbol for x in items)


def _is_stored_attribute(owner: Any, name: str) -> bool:
    """Say whether the attribute is a kept value, and not a method or a property."""
    if isinstance(owner, Tensor) or owner is MISSING:
        return False
    if isinstance(owner, ModuleType) and is_library(vars(owner)):
        return False
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING:
        location = Location(owner, name, False, name)
        return location.read() is location.read()
    is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
    is_slot = isinstance(found, MemberDescriptorType)
    is_field = name in getattr(type(owner), "_fields", ())
    return is_own or is_slot or is_field or not hasattr(type(found), "__get__")


def _is_stored_item(owner: Any, key: Any) -> bool:
    if isinstance(owner, list | tuple):
        return type(key) is int
    return isinstance(owner, dict) and not isinstance(key, slice) and key in owner


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator.get_state(legacy=False))
