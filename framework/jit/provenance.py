"""Tells whose code a frame runs, and what a traced function made from what it found."""

import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from framework.core.levels import innermost
from framework.core.lost_writes import peek_stored
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from framework.core.tree_node import TreeNode
from prim.dims import Dim

_OWN_PACKAGES = frozenset({"framework", "prim"})
_LIBRARIES = sys.stdlib_module_names | _OWN_PACKAGES | {"numpy", "scipy", "llvmlite", "networkx"}
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Say whether these are the globals of primgrad, of what it builds on, or of Python itself."""
    name = namespace.get("__name__") or ""
    # The namespace of an `eval` may be a copy of a module's.
    return (
        is_library_name(name) and getattr(sys.modules.get(name), "__dict__", namespace) is namespace
    )


def is_own(module: Any) -> bool:
    """Say whether this names one of primgrad's modules."""
    return isinstance(module, str) and module.partition(".")[0] in _OWN_PACKAGES


@functools.lru_cache(maxsize=1024)
def is_library_name(module: str) -> bool:
    """Do `is_library` by the name of a module."""
    package = module.partition(".")[0]
    # A user's `test.py` or `code.py` has the name of a standard module, but not its directory.
    file = getattr(sys.modules.get(module), "__file__", None)
    if package in sys.stdlib_module_names and file is not None:
        return file.startswith(functools.__file__.removesuffix("functools.py"))
    # The methods of a named tuple have a namespace of their own.
    return package in _LIBRARIES or module.startswith("namedtuple_")


def running_line() -> str | None:
    """Return `file:line` of the innermost frame that runs the user's code."""
    frame: Any = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals):
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


class MadeObjects:
    """The objects that the call is known to have made. Any other counts as outside state."""

    def __init__(self) -> None:
        # Each is kept alive, so that no other object takes its id.
        self._by_id: dict[int, Any] = {}
        # But a generator must close as soon as it is dropped.
        self._generators: set[weakref.ref[Any]] = set()
        self._open: list[weakref.ref[Any]] = []

    def __contains__(self, value: Any) -> bool:
        if type(value) is GeneratorType:
            return weakref.ref(value) in self._generators
        return id(value) in self._by_id

    def close_generators(self, failure: type[BaseException]) -> None:
        """End the suspended generators, whose `finally` blocks would otherwise run at any time.

        Any `Exception` or `failure` that they raise is dropped.
        """
        while self._open:
            if (generator := self._open.pop()()) is not None:
                with suppress(failure, Exception):
                    generator.close()

    def add_alone(self, value: Any) -> None:
        """Add an object without its parts."""
        self._by_id[id(value)] = value

    def add(self, value: Any) -> None:
        """Add an object, and every part of it that nothing else refers to."""
        pending = [value]
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind in _ATOMS or issubclass(kind, Tensor) or value in self:
                continue
            parts = gc.get_referents(value)
            # One reference is the owner's, one is in `parts`, and one is the argument.
            counts = list(map(sys.getrefcount, parts))
            pending += [part for part, count in zip(parts, counts, strict=True) if count == 3]
            if kind is GeneratorType:
                self._generators.add(weakref.ref(value))
                self._open.append(weakref.ref(value))
            else:
                self._by_id[id(value)] = value


def is_symbolic(value: Any) -> bool:
    """Say whether this is a tensor that a trace computes."""
    if issubclass(type(value), TreeNode):
        return holds_symbols(vars(value))
    return issubclass(type(value), Tensor) and type(innermost(peek_stored(value))) is Symbol


def holds_symbols(value: Any, stand_ins: Iterable[Tensor] = ()) -> bool:
    """Say whether this value leads to a symbolic tensor or size, or to one of `stand_ins`."""
    wanted = set(map(id, stand_ins))
    seen = set()
    pending = [value]
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in seen or issubclass(kind, type | ModuleType):
            continue
        seen.add(id(value))
        if id(value) in wanted or is_symbolic(value) or issubclass(kind, Dim):
            return True
        if kind is FunctionType:
            pending += [value.__closure__, value.__defaults__]
        elif not issubclass(kind, Tensor) and not kind.__module__.startswith("framework.jit"):
            pending += gc.get_referents(value)
    return False
