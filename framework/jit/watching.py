"""Follows the user's code, instruction by instruction, while it is traced, to learn which Python values it reads."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from framework.core import tree
from framework.core.graph import Symbol
from framework.core.levels import innermost
from framework.core.tensor import Tensor
from framework.jit.accesses import ATTRIBUTE, GLOBAL, NAMED, Access, accesses
from framework.jit.guards import CONTAINERS, MISSING, Location, PythonGuards, is_small

_LIBRARIES = sys.stdlib_module_names | {"framework", "prim", "numpy", "scipy", "llvmlite", "networkx", "_pytest"}
# Built-in layers keep their settings in attributes, as users' own do.
_LAYERS = "framework.nn"
# A call of one of these does not depend on what the container holds.
_BLIND_METHODS = frozenset({"append", "extend", "add", "clear", "shape", "dtype", "ndim", "size"})


@dataclass
class _Read:
    location: Location
    first: Any
    only_updates: bool


class Watcher:
    """Run the function through `call`, then ask for the `guards`."""

    def __init__(self) -> None:
        self._reads: dict[tuple[int, Any], _Read] = {}
        self._containers: dict[int, tuple[Any, str]] = {}
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)
        self._functions: set[FunctionType] = set()
        self._codes: set[CodeType] = set()

    def call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._learn_cells(function)
        debugger = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if asked before `settrace`.
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(debugger)

    def take_back_symbols(self) -> str | None:
        """Restore each location that was read and then given a symbolic tensor, and name one of them."""
        name = None
        for key, read in list(self._reads.items()):
            if _is_symbolic(read.location.read()) and not _is_symbolic(read.first):
                read.location.write(read.first)
                name = read.location.name
                if read.first is not None and read.first is not MISSING:
                    del self._reads[key]  # It will hold another tensor after every call.
        return name

    def guards(self) -> PythonGuards:
        """Guards on all that was read, except counters, which the function only updated."""
        expected = [
            (read.location, read.first)
            for read in self._reads.values()
            if not (read.only_updates and read.location.read() is not read.first) and not _is_symbolic(read.first)
        ]
        return PythonGuards(expected, [pair for pair in self._containers.values() if is_small(pair[0])])

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        module = frame.f_globals.get("__name__") or ""
        if _is_library(module):
            if not (module.startswith(_LAYERS) and "self" in frame.f_code.co_varnames[:1] + frame.f_code.co_freevars):
                return None
        elif frame.f_code not in self._codes:
            self._learn_code(frame.f_code)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        access = accesses(frame.f_code).get(frame.f_lasti) if event == "opcode" else None
        if access is not None and (access.name == "self" or not _is_library(frame.f_globals.get("__name__") or "")):
            if access.steps and access.steps[-1][0] == NAMED:
                named = (ATTRIBUTE, str(frame.f_locals.get(access.steps[-1][1])))
                access = access._replace(steps=(*access.steps[:-1], named))
            self._follow(access, self._root(frame, access))
        return self._on_instruction

    def _root(self, frame: FrameType, access: Access) -> Any:
        name, updates = access.name, access.updates and not access.steps
        if access.scope == GLOBAL:
            return self._note(Location(frame.f_globals, name, True, name), updates)
        value = frame.f_locals.get(name, MISSING)
        if name in frame.f_code.co_freevars:
            for cell in self._cells[name]:
                if (location := Location(cell, "cell_contents", False, name)).read() is value:
                    self._note(location, updates)
        return value

    def _follow(self, access: Access, value: Any) -> None:
        name = access.name
        for k, (kind, key) in enumerate(access.steps, 1):
            if kind == ATTRIBUTE and isinstance(value, CONTAINERS) and key not in getattr(value, "__dict__", ()):
                if key in _BLIND_METHODS:
                    return
                break
            if not (_is_stored_attribute(value, key) if kind == ATTRIBUTE else _is_stored_item(value, key)):
                if kind == ATTRIBUTE:
                    self._learn_cells(inspect.getattr_static(value, key, None))
                break
            name += f".{key}" if kind == ATTRIBUTE else f"[{key!r}]"
            location = Location(value, key, kind != ATTRIBUTE, name)
            value = self._note(location, access.updates and k == len(access.steps))
        self._learn_cells(value)
        self._note_contents(value, name)

    def _note(self, location: Location, updates: bool) -> Any:
        value = location.read()
        if value is not MISSING or not location.is_item:
            read = self._reads.setdefault((id(location.owner), location.key), _Read(location, value, updates))
            read.only_updates &= updates
        return value

    def _note_contents(self, value: Any, name: str) -> None:
        if isinstance(value, (*CONTAINERS, tuple)) and id(value) not in self._containers and is_small(value):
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
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._cells[name].append(cell)

    def _learn_code(self, code: CodeType) -> None:
        """A function that no watched code named is looked for on the heap. Those nested in it share its cells."""
        is_known = any(function.__code__ is code for function in self._functions)
        if set(code.co_freevars) - {"__class__"} and not is_known:
            for referrer in gc.get_referrers(code):
                self._learn_cells(referrer)
        pending = [code]
        while pending:
            self._codes.add(code := pending.pop())
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    # A user's `test.py` or `code.py` shares its name with a standard module, but not its directory.
    file = getattr(sys.modules.get(module), "__file__", None)
    if package in sys.stdlib_module_names and file is not None:
        return file.startswith(functools.__file__.removesuffix("functools.py"))
    return package in _LIBRARIES


def _is_stored_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute gives something that is kept, as opposed to running a method or a property."""
    if isinstance(owner, Tensor) or owner is MISSING or (isinstance(owner, ModuleType) and _is_library(owner.__name__)):
        return False
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING:
        location = Location(owner, name, False, name)
        return location.read() is location.read()
    is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
    is_field = isinstance(found, MemberDescriptorType) or name in getattr(type(owner), "_fields", ())
    return is_own or is_field or not hasattr(type(found), "__get__")


def _is_stored_item(owner: Any, key: Any) -> bool:
    if isinstance(owner, list | tuple):
        return type(key) is int
    return isinstance(owner, dict) and not isinstance(key, slice) and key in owner


def _is_symbolic(value: Any) -> bool:
    leaves = tree.flatten(value)[0] if isinstance(value, tuple) else [value]
    return any(isinstance(leaf, Tensor) and type(innermost(leaf._held)) is Symbol for leaf in leaves)
