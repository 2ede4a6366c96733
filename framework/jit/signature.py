"""A call's arguments, as inputs of a trace and as the key that the trace is cached under."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from framework.core import tree
from framework.core.conversion import to_array
from framework.core.tensor import Tensor, mark_as_follower, stored, wrap
from framework.core.tree_node import TreeNode
from framework.jit.input_specs import OpenShapes
from framework.jit.traits import describe_traits, traits
from framework.static.inputs import InputSpec

_FROM_NUMPY = "a NumPy array"


class StaticArgument:
    """An argument that is part of the trace: compared by value if it can be, else by identity."""

    __slots__ = ("_key", "_value", "is_weak")

    def __init__(self, value: Any) -> None:
        kind = type(value)
        # A cache key must not keep such an object, `self` for one, alive.
        self.is_weak = (
            kind.__weakrefoffset__ != 0
            and kind.__eq__ is object.__eq__
            and kind.__hash__ is object.__hash__
        )
        if self.is_weak:
            self._key = self._value = weakref.ref(value)
        else:
            self._value = value
            self._key = _static_key(value)

    @property
    def value(self) -> Any:
        return self._value() if self.is_weak else self._value

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is StaticArgument and self._key == other._key


def _static_key(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        # `==` would confuse the two zeros, and never match a NaN.
        return type(value), float(value).hex()
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, tuple | list | set | deque | bytearray):
        return type(value), *map(_static_key, value)
    if isinstance(value, slice):
        return slice, *map(_static_key, (value.start, value.stop, value.step))
    if isinstance(value, dict):
        return type(value), *map(_static_key, value.items())
    if isinstance(value, Tensor):
        return id(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    if type(value).__eq__ is not object.__eq__ and type(getattr(value, "__dict__", None)) is dict:
        # Equal objects may still differ in an attribute, and only the first one's are guarded.
        return type(value), value, *map(_attribute_key, vars(value).values())
    return type(value), value


def _attribute_key(value: Any) -> Any:
    # One level only, since objects may refer to each other.
    if isinstance(value, int | float | str | tuple | np.generic):
        return _static_key(value)
    return id(value)


class _RepeatedTensor(NamedTuple):
    """A tensor that an earlier argument passed already."""

    position: int


class CallArguments:
    """One call's distinct `tensors`, and a `key` that holds everything else about its arguments.

    The key is their nesting, or None for plain positional tensors, and then a part for each leaf.
    """

    __slots__ = ("converted", "given", "key", "leaves", "structure", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given = args, kwargs
        self.structure: tree.Structure | None = None
        leaves = list(args)
        has_sparse = any(map(isinstance, leaves, repeat(TreeNode)))
        if kwargs or has_sparse or not all(map(isinstance, leaves, repeat(Tensor))):
            leaves, self.structure = tree.flatten((leaves, kwargs))
        self.tensors: list[Tensor] = []
        # The tensors made here from NumPy arrays. The caller cannot see what happens to them.
        self.converted: list[Tensor] = []
        positions: dict[int, int] = {}
        parts: list[Any] = []
        for k, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
                leaf = leaves[k] = mark_as_follower(wrap(to_array(leaf)))
                self.converted.append(leaf)
                parts.append((*traits(stored(leaf)), _FROM_NUMPY))
            elif not isinstance(leaf, Tensor):
                parts.append(leaf if type(leaf) is StaticArgument else StaticArgument(leaf))
                continue
            elif id(leaf) in positions:
                parts.append(_RepeatedTensor(positions[id(leaf)]))
                continue
            elif type(leaf) is Tensor:
                parts.append(traits(stored(leaf)))
            else:
                parts.append((*traits(stored(leaf)), type(leaf)))
            positions[id(leaf)] = len(self.tensors)
            self.tensors.append(leaf)
        self.leaves = leaves
        self.key = (self.structure, *parts)

    def with_tensors(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the positional and keyword arguments around other tensors."""
        others = dict(zip(self.tensors, tensors, strict=True))

        def restored(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return others[leaf]
            return leaf.value if type(leaf) is StaticArgument else leaf

        leaves = list(map(restored, self.leaves))
        return (leaves, {}) if self.structure is None else tree.unflatten(self.structure, leaves)

    def open_key(self, open_shapes: OpenShapes) -> tuple[Any, ...]:
        """Return the key without the sizes that are left open."""
        parts = [
            (open_shapes[leaf], *part[1:]) if type(part) is tuple and leaf in open_shapes else part
            for leaf, part in zip(self.leaves, self.key[1:], strict=True)
        ]
        return self.structure, *parts


def static_arguments(key: tuple[Any, ...]) -> list[StaticArgument]:
    """List the parts of a key that are not tensors."""
    return [part for part in key[1:] if type(part) is StaticArgument]


def specs_of(key: tuple[Any, ...], open_batch: bool) -> tuple[list[Any], dict[str, Any]]:
    """Rebuild a call's arguments from its key, with an `InputSpec` for each tensor.

    `open_batch` leaves the first size open, unless it is 1 and so may have been broadcast.
    """
    structure, *parts = key
    specs: list[InputSpec] = []
    leaves = []
    for part in parts:
        if type(part) is StaticArgument:
            leaves.append(part.value)
        elif type(part) is _RepeatedTensor:
            leaves.append(specs[part.position])
        else:
            shape, dtype, *_ = part
            is_open = open_batch and shape and shape[0] != 1
            specs.append(InputSpec([None, *shape[1:]] if is_open else shape, dtype))
            leaves.append(specs[-1])
    return (leaves, {}) if structure is None else tree.unflatten(structure, leaves)


def describe_change(old: tuple[Any, ...], new: tuple[Any, ...], names: Sequence[str]) -> str:
    """Say which argument makes two keys differ. `names` are those of the positional parameters."""
    if old[0] != new[0] or len(old) != len(new):
        return "the number or the nesting of the arguments changed"
    rows = zip(_leaf_names(new, names), old[1:], new[1:], strict=True)
    name, before, after = next(row for row in rows if row[1] != row[2])
    if type(before) is tuple and type(after) is tuple and before[:5] != after[:5]:
        return f"argument {name} {describe_traits(before, after)}"
    return f"argument {name} changed value from {_describe(before)} to {_describe(after)}"


def _describe(part: Any) -> str:
    if type(part) is StaticArgument:
        return repr(part.value)
    if type(part) is _RepeatedTensor:
        return "the same tensor as another argument"
    if isinstance(part[-1], type):
        return f"a {part[-1].__name__}"
    return _FROM_NUMPY if part[-1] is _FROM_NUMPY else "a tensor"


def _leaf_names(key: tuple[Any, ...], names: Sequence[str]) -> Iterator[str]:
    structure, *parts = key
    positional = [tree.LEAF] * len(parts)
    named = {}
    if structure is not None:
        args, kwargs = structure.children
        positional = args.children
        named = dict(zip(kwargs.keys, kwargs.children, strict=True))
    for k, child in enumerate(positional):
        yield from _paths(child, f"{k} ({names[k]})" if k < len(names) else str(k))
    for name, child in named.items():
        yield from _paths(child, name)


def _paths(structure: tree.Structure, path: str) -> Iterator[str]:
    if structure.kind is None:
        yield path
    keys = structure.keys or range(len(structure.children))
    for key, child in zip(keys, structure.children, strict=True):
        yield from _paths(child, f"{path}[{key!r}]")
