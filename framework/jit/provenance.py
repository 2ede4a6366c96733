"""Tells the user's code from libraries, and what a traced function found from what it made."""

import functools
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from framework.core.tensor import Tensor
from framework.jit.guards import contents, is_small

_LIBRARIES = sys.stdlib_module_names | {
    "framework",
    "prim",
    "numpy",
    "scipy",
    "llvmlite",
    "networkx",
    "_pytest",
}


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Say whether these are the globals of a module whose reads need no guards."""
    return _is_library_name(namespace.get("__name__") or "")


@functools.lru_cache(maxsize=1024)
def _is_library_name(module: str) -> bool:
    package = module.partition(".")[0]
    # A user's `test.py` or `code.py` has the name of a standard module, but not its directory.
    file = getattr(sys.modules.get(module), "__file__", None)
    if package in sys.stdlib_module_names and file is not None:
        return file.startswith(functools.__file__.removesuffix("functools.py"))
    return package in _LIBRARIES


class OutsideObjects:
    """The objects that are known to outlive the call. Globals are added as they are read."""

    def __init__(self) -> None:
        self._by_id: dict[int, Any] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._by_id

    def add(self, value: Any) -> None:
        """Add an object, and its items and attributes at every depth."""
        pending = [value]
        while pending:
            if (value := pending.pop()) not in self:
                self._by_id[id(value)] = value
                pending += _parts(value)

    def add_alone(self, value: Any) -> None:
        """Add an object without what it holds."""
        self._by_id[id(value)] = value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        return contents(value) if is_small(value) else ()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__closure__, value.__defaults__
    is_opaque = isinstance(value, type | ModuleType | Tensor) or not type(value).__dictoffset__
    return () if is_opaque else [vars(value)]
