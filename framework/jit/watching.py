"""Follows the user's code, instruction by instruction, while it is traced, to learn which Python values it reads."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable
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
from framework.core.parameter import Parameter
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from framework.jit.accesses import ATTRIBUTE, COMPUTED, GLOBAL, NAMED, Access, accesses
from framework.jit.guards import CONTAINERS, MISSING, Location, PythonGuards, contents, is_small
from framework.jit.provenance import Outside
from prim.errors import NotConcreteError

_LIBRARIES = sys.stdlib_module_names | {
    "framework",
    "prim",
    "numpy",
    "scipy",
    "llvmlite",
    "networkx",
    "_pytest",
}
# Built-in layers keep their settings in attributes, as users' own do.
_LAYERS = "framework.nn"
# An optimizer reads its scheduler afresh on every call, but a rate that the user's code asks for is a Python value.
_SCHEDULERS = "framework.optimizer.lr"
# A call of one of these does not depend on what the container holds.
_BLIND_METHODS = frozenset({"append", "extend", "add", "clear", "shape", "dtype", "ndim", "size"})
_PROBE = compile("lambda: settings['rate']", "<probe>", "eval").co_consts[0]


class _Read(NamedTuple):
    location: Location
    first: Any
    only_updates: bool


class Watcher:
    """Run the function through `call`, then ask for the `guards`."""

    def __init__(self) -> None:
        self._reads: dict[tuple[int, Any], _Read] = {}
        self._containers: dict[int, tuple[Any, str]] = {}
        self._outside = Outside()
        self._is_interrupted = False
        self._unwinding: dict[int, str] = {}
        # The message of a `NotConcreteError` that the function caught. It then went on as no real call would.
        self.swallowed: str | None = None
        # Layers that looked through all their attributes, as they do to find sublayers and parameters.
        self._listed: dict[int, Any] = {}
        self._computed: set[Access] = set()
        self._objects: dict[int, Any] = {}
        # Random generators from outside primgrad that the function can reach, and where each stood at first.
        self.generators: dict[Any, bytes] = {
            source: random_position(source) for source in (np.random, random)
        }
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)
        self._functions: set[FunctionType] = set()
        self._codes: set[CodeType] = set()

    def call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._outside.add((function, *args, *kwargs.values()))
        self._learn_cells(function)
        debugger = sys.gettrace()
        sys._getframe().f_trace_opcodes = (
            True  # Python 3.12 reports instructions only if asked before `settrace`.
        )
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(debugger)

    def take_back_symbols(self) -> str | None:
        """Restore each outside location that was read and then given a symbolic tensor, and name one of them."""
        name = None
        for key, (location, first, _) in list(self._reads.items()):
            if (
                location.owner in self._outside
                and holds_symbols(location.read())
                and not holds_symbols(first)
            ):
                location.write(first)
                name = location.name
                if first is not None and first is not MISSING:
                    del self._reads[key]  # It will hold another tensor after every call.
        return name

    def guards(self) -> PythonGuards:
        """Guards on all that was read, except the function's own scratch values and counters that it only updated."""
        self._follow_computed()
        expected = [
            (location, first)
            for location, first, only_updates in self._reads.values()
            if location.read() is first
            or (location.owner in self._outside and not (only_updates or holds_symbols(first)))
        ]
        containers = [pair for pair in self._containers.values() if is_small(pair[0])]
        for layer in self._listed.values():
            name = type(layer).__name__
            members = {
                key: x
                for key, x in vars(layer).items()
                if x is None or callable(x) or isinstance(x, Parameter)
            }
            expected += [
                (Location(vars(layer), key, True, f"{name}.{key}"), x) for key, x in members.items()
            ]
            containers.append((vars(layer).keys(), name))
        return PythonGuards(expected, containers)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._is_interrupted:
            return None
        if _is_cleanup(frame.f_code):
            self._is_interrupted = True
            return self._on_cleanup
        module = frame.f_globals.get("__name__") or ""
        if _is_library(module):
            is_asked = (
                module == _SCHEDULERS
                and getattr(frame.f_back, "f_trace", None) == self._on_instruction
            )
            is_method = "self" in frame.f_code.co_varnames[:1] + frame.f_code.co_freevars
            if not (is_method and (is_asked or module.startswith(_LAYERS))):
                return None
        else:
            if frame.f_code not in self._codes:
                self._learn_code(frame.f_code)
            for argument in frame.f_locals.values():
                self._meet(argument)
        frame.f_trace = (
            self._on_instruction
        )  # From Python 3.13, a frame without one ignores the next line.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_instruction

    def _on_cleanup(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_interrupted = event != "return"
        return self._on_cleanup

    def _on_instruction(self, frame: FrameType, event: str, result: Any) -> Any:
        access = accesses(frame.f_code).get(frame.f_lasti) if event == "opcode" else None
        if event == "exception" and isinstance(result[1], NotConcreteError):
            self._unwinding[id(frame)] = str(result[1])
        elif event == "return":
            self._meet(result)
            obstacle = self._unwinding.pop(id(frame), None)
            if obstacle and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                self.swallowed = obstacle
        elif access is not None and (
            access.name == "self" or not _is_library(frame.f_globals.get("__name__") or "")
        ):
            if access.steps and access.steps[-1][0] == NAMED:
                named = (ATTRIBUTE, str(frame.f_locals.get(access.steps[-1][1])))
                access = access._replace(steps=(*access.steps[:-1], named))
            if access.scope == COMPUTED:
                self._computed.add(access)
            else:
                self._follow(
                    access,
                    self._root(frame, access),
                    _is_library(frame.f_globals.get("__name__") or ""),
                )
        return self._on_instruction

    def _meet(self, value: Any) -> None:
        if (
            isinstance(value, np.random.Generator | np.random.RandomState)
            or type(value) is random.Random
        ):
            self.generators[value] = self.generators.get(value) or random_position(value)
        elif type(value).__module__ != "builtins" and not isinstance(
            value, Tensor | np.ndarray | np.generic
        ):
            self._objects[id(value)] = value

    def _follow_computed(self) -> None:
        """The owner of such an attribute is unknown, so it is guarded on every object met that has it."""
        for access in list(self._computed):
            for owner in list(self._objects.values()):
                if inspect.getattr_static(owner, access.steps[0][1], MISSING) is not MISSING:
                    self._follow(access, owner)

    def _root(self, frame: FrameType, access: Access) -> Any:
        name, updates = access.name, access.updates and not access.steps
        if access.scope == GLOBAL:
            self._outside.add_alone(frame.f_globals)
            return self._note(Location(frame.f_globals, name, True, name), updates)
        value = frame.f_locals.get(name, MISSING)
        if name in frame.f_code.co_freevars:
            for cell in self._cells[name]:
                if (location := Location(cell, "cell_contents", False, name)).read() is value:
                    self._note(location, updates)
        return value

    def _follow(self, access: Access, value: Any, by_layer: bool = False) -> None:
        name = access.name
        for k, (kind, key) in enumerate(access.steps, 1):
            if (kind, key) == (ATTRIBUTE, "__class__"):
                value = type(value)
                continue
            if (kind, key) == (ATTRIBUTE, "__dict__") and isinstance(
                getattr(value, key, None), dict
            ):
                if by_layer:
                    self._listed[id(value)] = value
                    return
                value = vars(value)
                break
            if (
                kind == ATTRIBUTE
                and isinstance(value, CONTAINERS)
                and key not in getattr(value, "__dict__", ())
            ):
                if key in _BLIND_METHODS:
                    return
                break
            if not (
                _is_stored_attribute(value, key)
                if kind == ATTRIBUTE
                else _is_stored_item(value, key)
            ):
                if kind == ATTRIBUTE:
                    self._learn_cells(found := inspect.getattr_static(value, key, None))
                    self._outside.add(found if value in self._outside else None)
                    if (
                        isinstance(found, property)
                        and access.steps[k:]
                        and access.steps[k][0] == ATTRIBUTE
                    ):
                        self._computed.add(
                            access._replace(name=f"{name}.{key}", steps=access.steps[k:])
                        )
                break
            name += f".{key}" if kind == ATTRIBUTE else f"[{key!r}]"
            location = Location(value, key, kind != ATTRIBUTE, name)
            value = self._note(location, access.updates and k == len(access.steps))
        self._learn_cells(value)
        self._note_contents(value, name)

    def _note(self, location: Location, updates: bool) -> Any:
        value = location.read()
        if value is not MISSING or not location.is_item:
            key = id(location.owner), location.key
            read = self._reads.get(key) or _Read(location, value, updates)
            self._reads[key] = read._replace(only_updates=read.only_updates and updates)
            if location.owner in self._outside:
                self._outside.add(value)
        return value

    def _note_contents(self, value: Any, name: str) -> None:
        self._meet(value)
        if (
            isinstance(value, (*CONTAINERS, tuple))
            and id(value) not in self._containers
            and is_small(value)
        ):
            if not isinstance(value, tuple):
                self._containers[id(value)] = value, name
            if not isinstance(value, np.ndarray):
                for item in value.values() if isinstance(value, dict) else value:
                    self._note_contents(item, name)

    def _learn_cells(self, function: Any) -> None:
        """A frame shows the values of its free variables, but only its function has their cells."""
        while isinstance(function, MethodType | functools.partial):
            function = function.__func__ if isinstance(function, MethodType) else function.func
        if isinstance(function, FunctionType) and function not in self._functions:
            self._functions.add(function)
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                self._cells[name].append(cell)

    def _learn_code(self, code: CodeType) -> None:
        """A function that no watched code named is looked for on the heap. Those nested in it share its cells."""
        is_known = any(function.__code__ is code for function in self._functions)
        if set(code.co_freevars) - {"__class__"} and not is_known:
            for referrer in gc.get_referrers(code):
                self._outside.add(referrer if isinstance(referrer, FunctionType) else None)
                self._learn_cells(referrer)
        pending = [code]
        while pending:
            self._codes.add(code := pending.pop())
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def can_watch() -> bool:
    """Whether reads are seen. They are not at a debugger's prompt, nor in a Python whose bytecode we cannot follow."""
    watcher, settings = Watcher(), {"rate": 1}
    watcher.call(FunctionType(_PROBE, {"settings": settings}), [], {})
    guards = watcher.guards()
    settings["rate"] = 2
    return guards.changed() is not None


@functools.lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    # A user's `test.py` or `code.py` shares its name with a standard module, but not its directory.
    file = getattr(sys.modules.get(module), "__file__", None)
    if package in sys.stdlib_module_names and file is not None:
        return file.startswith(functools.__file__.removesuffix("functools.py"))
    return package in _LIBRARIES


def _is_cleanup(code: CodeType) -> bool:
    """Whether the collector runs this code, at a moment of its own choosing, and not the traced function."""
    return code.co_name == "__del__" or any(
        getattr(callback, "__code__", None) is code for callback in gc.callbacks
    )


def _is_stored_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute gives something that is kept, as opposed to running a method or a property."""
    if (
        isinstance(owner, Tensor)
        or owner is MISSING
        or (isinstance(owner, ModuleType) and _is_library(owner.__name__))
    ):
        return False
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING:
        location = Location(owner, name, False, name)
        return location.read() is location.read()
    is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
    is_field = isinstance(found, MemberDescriptorType) or name in getattr(
        type(owner), "_fields", ()
    )
    return is_own or is_field or not hasattr(type(found), "__get__")


def _is_stored_item(owner: Any, key: Any) -> bool:
    if isinstance(owner, list | tuple):
        return type(key) is int
    return isinstance(owner, dict) and not isinstance(key, slice) and key in owner


def holds_symbols(value: Any) -> bool:
    """Whether this is a symbolic tensor, or a small container with one among its own items."""
    items = (
        contents(value) if isinstance(value, tuple | list | dict) and is_small(value) else [value]
    )
    return any(isinstance(item, Tensor) and type(innermost(item._held)) is Symbol for item in items)


def random_position(generator: Any) -> bytes:
    """Something that changes whenever a generator outside primgrad is drawn from."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(
        generator.getstate()
        if hasattr(generator, "getstate")
        else generator.get_state(legacy=False)
    )
