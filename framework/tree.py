"""Functions on trees: nested lists, tuples, named tuples and dicts.

None is an empty container, and anything else is a leaf. So is a node for which `is_leaf` returns
true. A dict's leaves come in its own order. Where two trees meet, dicts are matched by key.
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
    """Build the tree that has this structure and these leaves. It undoes `flatten`."""
    listed = list(leaves)
    needed = _leaf_count(structure)
    if len(listed) != needed:
        raise ValueError(
            f"tree.unflatten: the structure has {needed} leaves, but {len(listed)} were given."
        )
    return _core.unflatten(structure, listed)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """List the leaves of `tree`, in order."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    """Return the structure of `tree`: its containers, without the leaves."""
    return flatten(tree, is_leaf)[1]


def paths(structure: Structure) -> list[str]:
    """List the path to each leaf as Python would write it, such as `['layers'][0].weight`."""
    if structure.kind is None:
        return [""]
    steps = zip(_steps(structure), structure.children, strict=True)
    return [step + rest for step, child in steps for rest in paths(child)]


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[str, Any]]:
    """List a (path, leaf) pair for each leaf of `tree`."""
    values, treedef = flatten(tree, is_leaf)
    return list(zip(paths(treedef), values, strict=True))


def flatten_up_to(structure: Structure, tree: Any, name: str = "tree") -> list[Any]:
    """List the subtree that `tree` has at each leaf of `structure`.

    If `tree` does not fit the structure, the error calls it `name`.
    """
    return list(_subtrees(structure, tree, name))


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Apply `f` to each leaf of `tree`, and return a tree of the results.

    `f` also receives what each tree in `rest` has at the same position.
    """
    first, treedef = flatten(tree, is_leaf)
    others = [
        flatten_up_to(treedef, other, f"tree.map: tree {k}") for k, other in enumerate(rest, 1)
    ]
    return unflatten(treedef, builtins.map(f, first, *others))


def reduce(
    function: Callable[[Any, Any], Any], tree: Any, *initializer: Any, is_leaf: IsLeaf = None
) -> Any:
    """Combine the leaves from left to right, as `functools.reduce` does."""
    return functools.reduce(function, leaves(tree, is_leaf), *initializer)


def broadcast(prefix: Any, tree: Any, is_leaf: IsLeaf = None, name: str = "tree") -> Any:
    """Replace each leaf of `tree` with the leaf of `prefix` that it lies under.

    `prefix` has the structure of the top of `tree`. If it does not, the error calls the tree
    `name`.
    """
    values, treedef = flatten(prefix, is_leaf)
    pairs = zip(values, flatten_up_to(treedef, tree, name), strict=True)
    subtrees = [map(lambda _, value=value: _Boxed(value), subtree) for value, subtree in pairs]
    filled = unflatten(treedef, subtrees)
    # Mapping over `tree` keeps its own containers, and the order of its dicts.
    return map(lambda _, boxed: boxed.value, tree, filled)


class _Boxed:
    """A wrapper that keeps a leaf that looks like a container, such as None, in one piece."""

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
    children, actual = flatten(tree, lambda node: node is not tree)
    if issubclass(structure.kind, dict):
        fits = isinstance(tree, dict) and set(tree) == set(structure.keys)
        children = [tree[key] for key in structure.keys] if fits else children
    else:
        fits = actual.kind is structure.kind and len(children) == len(structure.children)
    if not fits:
        raise ValueError(
            f"{path} is {_describe(actual)}, where {_describe(structure)} is expected."
        )
    for step, inner, child in zip(_steps(structure), structure.children, children, strict=True):
        yield from _subtrees(inner, child, path + step)


def _describe(structure: Structure) -> str:
    if structure.kind is None:
        return "a leaf"
    if structure.kind is type(None):
        return "None"
    if issubclass(structure.kind, dict):
        return f"a dict with keys {list(structure.keys)}"
    return f"a {structure.kind.__name__} of length {len(structure.children)}"
