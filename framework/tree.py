"""Nested lists, tuples, named tuples and dicts. None is an empty container; anything else is a leaf.

A dict's leaves come in its own order. Where two trees meet, dicts are matched by key.
"""

import builtins
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from framework.core import tree as _core
from framework.core.tree import Structure, flatten

__all__ = [
    "Structure",
    "broadcast",
    "flatten",
    "flatten_up_to",
    "leaves",
    "leaves_with_path",
    "map",
    "paths",
    "reduce",
    "structure",
    "unflatten",
]

IsLeaf: TypeAlias = Callable[[Any], bool] | None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The container of that structure around these leaves."""
    listed, needed = list(leaves), _leaf_count(structure)
    if len(listed) != needed:
        raise ValueError(
            f"tree.unflatten: the structure has {needed} leaves, but {len(listed)} were given."
        )
    return _core.unflatten(structure, listed)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, in order."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    """The tree without its leaves."""
    return flatten(tree, is_leaf)[1]


def paths(structure: Structure) -> list[str]:
    """How Python would reach each leaf, such as `['layers'][0].weight`."""
    if structure.kind is None:
        return [""]
    steps = zip(_steps(structure), structure.children, strict=True)
    return [step + rest for step, child in steps for rest in paths(child)]


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[str, Any]]:
    """Each leaf behind its path."""
    found, shape = flatten(tree, is_leaf)
    return list(zip(paths(shape), found, strict=True))


def flatten_up_to(structure: Structure, tree: Any, name: str = "tree") -> list[Any]:
    """What `tree` holds at each leaf of `structure`. If it does not fit, the error calls it `name`."""
    return list(_subtrees(structure, tree, name))


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """The tree of `f` applied to each leaf, and to what the other trees hold in the same place."""
    first, shape = flatten(tree, is_leaf)
    others = [flatten_up_to(shape, other, f"tree.map: tree {k}") for k, other in enumerate(rest, 1)]
    return unflatten(shape, builtins.map(f, first, *others))


def reduce(
    function: Callable[[Any, Any], Any], tree: Any, *initializer: Any, is_leaf: IsLeaf = None
) -> Any:
    """`functools.reduce` over the leaves."""
    return functools.reduce(function, leaves(tree, is_leaf), *initializer)


def broadcast(prefix: Any, tree: Any, is_leaf: IsLeaf = None, name: str = "tree") -> Any:
    """`tree` with each leaf replaced by the leaf of `prefix` that it lies under."""
    values, shape = flatten(prefix, is_leaf)
    parts = zip(values, flatten_up_to(shape, tree, name), strict=True)
    filled = unflatten(
        shape, [map(lambda _, value=value: _Boxed(value), part) for value, part in parts]
    )
    return map(lambda _, boxed: boxed.value, tree, filled)


class _Boxed:
    """Keeps a leaf that looks like a container, such as None, in one piece."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _leaf_count(structure: Structure) -> int:
    return 1 if structure.kind is None else sum(_leaf_count(child) for child in structure.children)


def _steps(structure: Structure) -> list[str]:
    if fields := getattr(structure.kind, "_fields", None):
        return [f".{field}" for field in fields]
    return [f"[{key!r}]" for key in structure.keys or range(len(structure.children))]


def _subtrees(structure: Structure, tree: Any, path: str) -> Iterator[Any]:
    if structure.kind is None:
        yield tree
        return
    children, found = flatten(tree, lambda node: node is not tree)
    if issubclass(structure.kind, dict):
        fits = isinstance(tree, dict) and set(tree) == set(structure.keys)
        children = [tree[key] for key in structure.keys] if fits else children
    else:
        fits = found.kind is structure.kind and len(children) == len(structure.children)
    if not fits:
        raise ValueError(
            f"{path} is {_described(found)}, where {_described(structure)} is expected."
        )
    for step, inner, child in zip(_steps(structure), structure.children, children, strict=True):
        yield from _subtrees(inner, child, path + step)


def _described(structure: Structure) -> str:
    if structure.kind is None:
        return "a leaf"
    if structure.kind is type(None):
        return "None"
    if issubclass(structure.kind, dict):
        return f"a dict with keys {list(structure.keys)}"
    return f"a {structure.kind.__name__} of length {len(structure.children)}"
