"""Scopes: separate sets of values for the tensors that startup Programs initialise.

A tensor always holds its value in the current scope. The other scopes keep theirs aside.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.levels import innermost
from framework.core.tensor import Tensor, staged_overwrite, stored
from framework.core.unset import is_unset, unset_array
from prim.operand import recording
from prim.value import Value

# By id, since `==` on tensors compares their elements.
_SCOPED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def mark_scoped(tensor: Tensor) -> None:
    """Give a tensor a value of its own in each scope."""
    _SCOPED[id(tensor)] = tensor


class Scope:
    """One set of values for the parameters and optimizer state that were made in static mode."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, Value] = {}
        self._added: dict[str, ScopeVariable] = {}

    def find_var(self, name: str) -> "ScopeVariable | None":
        """Return the variable of that name, or None if it has no value in this scope."""
        with scope_guard(self):
            named = [x for x in _named(name) if not is_unset(innermost(stored(x)))]
        return ScopeVariable(self, named[-1]) if named else self._added.get(name)

    def var(self, name: str) -> "ScopeVariable":
        """Return the variable of that name, after adding it if there is none."""
        if named := _named(name):
            return self.find_var(name) or ScopeVariable(self, named[-1])
        return self._added.setdefault(name, ScopeVariable(self, None))


class ScopeVariable:
    """A named value in one scope. Read it with `np.array`."""

    def __init__(self, scope: Scope, tensor: Tensor | None) -> None:
        self._scope = scope
        self._tensor = tensor
        self._array = np.empty(0)

    def get_tensor(self) -> "ScopeVariable":
        """Return the variable itself, as it can hold nothing but a tensor."""
        return self

    def set(self, array: Any, place: Any = None) -> None:
        """Replace the value. A parameter keeps its shape, dtype and place."""
        if self._tensor is None:
            self._array = np.array(array)
            return
        with scope_guard(self._scope), recording(None):
            self._tensor.set_value(array)

    def shape(self) -> list[int]:
        """Return the sizes of the value."""
        return list(np.array(self).shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with scope_guard(self._scope), recording(None):
            return np.array(self._array if self._tensor is None else self._tensor, dtype)


_current = Scope()


def global_scope() -> Scope:
    """Return the current scope, which all threads share."""
    return _current


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the current one for a block. A new scope needs a run of the startup Program."""
    if not isinstance(scope, Scope):
        raise TypeError(f"scope_guard: expected a Scope, got a {type(scope).__name__}.")
    outer = _current
    _switch_to(scope)
    try:
        yield
    finally:
        _switch_to(outer)


def _switch_to(scope: Scope) -> None:
    global _current
    if scope is _current:
        return
    kept = {tensor: innermost(stored(tensor)) for tensor in list(_SCOPED.values())}
    with recording(None):
        writes = [
            staged_overwrite(tensor, scope._kept.get(tensor, unset_array(old.shape, old.dtype)))
            for tensor, old in kept.items()
        ]
    set_atomically([*writes, (_current, "_kept", kept), (scope, "_kept", {})])
    _current = scope


def _named(name: str) -> list[Tensor]:
    return [tensor for tensor in list(_SCOPED.values()) if tensor.name == name]
