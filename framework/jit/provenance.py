"""Tells the objects that a traced function found around it from those that it made for itself."""

import functools
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from framework.core.tensor import Tensor
from framework.jit.guards import contents, is_small


class Outside:
    """Objects known to outlive the call, with their items and attributes. Globals are added as they are read."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._known

    def add(self, value: Any) -> None:
        pending = [value]
        while pending:
            if (value := pending.pop()) not in self:
                self._known[id(value)] = value
                pending += _parts(value)

    def add_alone(self, value: Any) -> None:
        """Add an object without what it holds."""
        self._known[id(value)] = value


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
