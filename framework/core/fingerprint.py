"""Keys by which equal graphs, and equal attributes of ops, are recognised."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from prim.shapes import type_of

if TYPE_CHECKING:
    from framework.core.graph import Graph


def fingerprint(graph: Graph) -> Hashable:
    """Describe `graph` with its values numbered in order. The user's lines are left out."""
    numbers = {symbol: k for k, symbol in enumerate(graph.inputs)}
    nodes = []
    for node in graph.nodes:
        attrs = tuple((name, attribute_key(node.attrs[name])) for name in sorted(node.attrs))
        nodes.append((node.op, tuple(numbers[x] for x in node.inputs), attrs))
        for out in node.outputs:
            numbers[out] = len(numbers)
    outputs = tuple(numbers[x] for x in graph.outputs)
    return tuple(map(type_of, graph.inputs)), tuple(nodes), outputs


def attribute_key(value: Any) -> Hashable:
    """Return a key that is equal only for attributes that no op could tell apart."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, float | np.floating | bool | np.bool_ | np.dtype):
        # Not by `==`, under which 0.0 is -0.0, 1.0 and True are 1, and float64 is None.
        return type(value).__name__, repr(value)
    if isinstance(value, tuple | list):
        return type(value), *map(attribute_key, value)
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    return value if isinstance(value, Hashable) else _ByIdentity(value)


class _ByIdentity:
    """Compares an unhashable object by identity, and keeps it alive so that its id is its own."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)
