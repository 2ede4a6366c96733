"""What a trace assumes about a call's arguments and about the tensors that it reads."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from framework.core import tree
from framework.core.conversion import to_array, to_declared_array
from framework.core.levels import BASE_TAPE
from framework.core.taped import Taped, tape_of
from framework.core.tensor import Tensor, wrap
from prim.dtypes import as_dtype
from prim.errors import DTypeError, ShapeError
from prim.value import Value

CONSTANT, LEAF, COMPUTED = (
    "a constant",
    "a leaf that needs a gradient",
    "a result that needs a gradient",
)


def traits(held: Value) -> tuple[Any, ...]:
    """A tensor's shape, dtype, role in gradients and hooks: all that a trace may depend on."""
    if type(held) is Taped and held.level == BASE_TAPE:
        inner, node = held.inner, held.source[0]
        if node.op is not None:
            return inner.shape, inner.dtype, COMPUTED, ()
        return inner.shape, inner.dtype, LEAF, tuple(node.slots[0].hooks) if node.slots else ()
    return (
        held.shape,
        held.dtype,
        CONSTANT if type(held) is np.ndarray or tape_of(held) is None else COMPUTED,
        (),
    )


def describe_traits(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    """The first difference between two results of `traits`, as the end of a sentence."""
    if old[0] != new[0]:
        return f"changed shape from {list(old[0])} to {list(new[0])}"
    if old[1] != new[1]:
        return f"changed dtype from {old[1]} to {new[1]}"
    return f"was {old[2]} and is now {new[2]}" if old[2] != new[2] else "has other hooks"


class Static:
    """An argument that is part of the trace. It is compared by value if it is hashable, and else by identity."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, _static_key(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self._key == other._key


def _static_key(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return type(value), float(
            value
        ).hex()  # `==` would confuse the two zeros, and never match a NaN.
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
    return type(value), value


class Repeat(NamedTuple):
    """A tensor that an earlier argument passed already."""

    position: int


class Arguments:
    """One call's arguments: its distinct `tensors`, and a `key` that holds everything else about them."""

    __slots__ = ("converted", "key", "leaves", "structure", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.structure: tree.Structure | None = None
        leaves = list(args)
        if kwargs or not all(map(isinstance, leaves, repeat(Tensor))):
            leaves, self.structure = tree.flatten((leaves, kwargs))
        self.tensors: list[Tensor] = []
        # The tensors made here from NumPy arrays. The caller cannot see what happens to them.
        self.converted: list[Tensor] = []
        positions: dict[int, int] = {}
        parts: list[Any] = []
        for k, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
                leaf = leaves[k] = wrap(to_array(leaf))
                self.converted.append(leaf)
                parts.append((*traits(leaf._held), "a NumPy array"))
            elif not isinstance(leaf, Tensor):
                parts.append(leaf if type(leaf) is Static else Static(leaf))
                continue
            elif id(leaf) in positions:
                parts.append(Repeat(positions[id(leaf)]))
                continue
            else:
                parts.append(traits(leaf._held))
            positions[id(leaf)] = len(self.tensors)
            self.tensors.append(leaf)
        self.leaves, self.key = leaves, (self.structure, *parts)

    def rebuilt(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, around other tensors."""
        others = dict(zip(self.tensors, tensors, strict=True))
        leaves = [
            others[x] if isinstance(x, Tensor) else x.value if type(x) is Static else x
            for x in self.leaves
        ]
        return (leaves, {}) if self.structure is None else tree.unflatten(self.structure, leaves)

    def leave_open(self, shapes: Mapping[Tensor, tuple[int | None, ...]]) -> None:
        """Take the sizes that are None in `shapes` out of the key."""
        parts = [
            (shapes[leaf], *part[1:]) if type(part) is tuple and leaf in shapes else part
            for leaf, part in zip(self.leaves, self.key[1:], strict=True)
        ]
        self.key = (self.structure, *parts)


def describe_change(old: tuple[Any, ...], new: tuple[Any, ...], names: Sequence[str]) -> str:
    """Which argument makes two unequal keys differ, and how. `names` are those of the positional parameters."""
    if old[0] != new[0] or len(old) != len(new):
        return "the number or the nesting of the arguments changed"
    name, a, b = next(
        row
        for row in zip(_leaf_names(new, names), old[1:], new[1:], strict=True)
        if row[1] != row[2]
    )
    if type(a) is tuple and type(b) is tuple and a[:4] != b[:4]:
        return f"argument {name} {describe_traits(a, b)}"
    return f"argument {name} changed value from {_describe(a)} to {_describe(b)}"


def _describe(part: Any) -> str:
    if type(part) is Static:
        return repr(part.value)
    return "the same tensor as another argument" if type(part) is Repeat else (*part, "a tensor")[4]


def _leaf_names(key: tuple[Any, ...], names: Sequence[str]) -> Iterator[str]:
    positional = [tree.LEAF] * (len(key) - 1) if key[0] is None else key[0].children[0].children
    for k, structure in enumerate(positional):
        yield from _paths(structure, f"{k} ({names[k]})" if k < len(names) else str(k))
    if key[0] is not None:
        for name, structure in zip(
            key[0].children[1].keys, key[0].children[1].children, strict=True
        ):
            yield from _paths(structure, name)


def _paths(structure: tree.Structure, path: str) -> Iterator[str]:
    if structure.kind is None:
        yield path
    for key, child in zip(
        structure.keys or range(len(structure.children)), structure.children, strict=True
    ):
        yield from _paths(child, f"{path}[{key!r}]")


def conform(spec: Any, given: Any, name: str, shapes: dict[Tensor, tuple[int | None, ...]]) -> Any:
    """`given` checked against a nest of `InputSpec`s and converted to tensors, whose declared shapes are noted."""
    if isinstance(spec, list | tuple | dict) and not hasattr(spec, "dtype"):
        keys = list(spec) if isinstance(spec, dict) else range(len(spec))
        is_alike = (
            isinstance(given, dict) and given.keys() >= set(keys)
            if isinstance(spec, dict)
            else None
        )
        if not (
            is_alike
            or (is_alike is None and isinstance(given, list | tuple) and len(given) == len(spec))
        ):
            raise TypeError(f"{name} is not nested as its input_spec is.")
        items = {key: conform(spec[key], given[key], f"{name}[{key!r}]", shapes) for key in keys}
        if isinstance(given, dict):
            return {**given, **items}
        return (
            type(given)(*items.values())
            if hasattr(given, "_fields")
            else type(given)(items.values())
        )
    if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
        return given
    dtype, shape = as_dtype(spec.dtype), declared_shape(spec)
    tensor = (
        given if isinstance(given, Tensor) else wrap(to_declared_array(given, dtype, name).copy())
    )
    found = tensor._held.shape
    if tensor.dtype != dtype:
        raise DTypeError(
            f"{name} is declared {dtype} in input_spec, but the tensor is {tensor.dtype}."
        )
    if len(found) != len(shape) or any(
        size not in (None, actual) for size, actual in zip(shape, found, strict=True)
    ):
        raise ShapeError(
            f"{name} is declared with shape {list(shape)} in input_spec, but has shape {list(found)}."
        )
    if None in shape:
        shapes[tensor] = shape
    return tensor


def declared_shape(spec: Any) -> tuple[int | None, ...]:
    """The shape of an `InputSpec`, with None for each size that is left open."""
    return tuple(None if size is None or size == -1 else size for size in spec.shape)
