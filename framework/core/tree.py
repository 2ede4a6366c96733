"""Nests of lists, tuples, namedtuples, dicts, None and `TreeNode`s. Anything else is a leaf."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from framework.core.tree_node import TreeNode


class Structure(NamedTuple):
    """A container with its leaves taken out. It is hashable; a leaf's own has no `kind`."""

    kind: type | None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    default_factory: Callable[[], Any] | None = None
    static: Hashable = None


LEAF = Structure(None)
MAX_DEPTH = 64


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Return the leaves, a dict's in its own order, and the structure that puts them back."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, is_leaf, 0)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Build a container of that structure around these leaves."""
    return _unflatten(structure, iter(leaves))


def _flatten(
    tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None, depth: int
) -> Structure:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"A container is nested deeper than the limit of {MAX_DEPTH}, or holds itself."
        )
    if is_leaf is None or not is_leaf(tree):
        if tree is None:
            return Structure(type(None))
        if isinstance(tree, dict):
            children = tuple([_flatten(x, leaves, is_leaf, depth + 1) for x in tree.values()])
            factory = tree.default_factory if isinstance(tree, defaultdict) else None
            return Structure(type(tree), tuple(tree), children, factory)
        if isinstance(tree, list | tuple):
            children = tuple([_flatten(x, leaves, is_leaf, depth + 1) for x in tree])
            return Structure(type(tree), (), children)
        if isinstance(tree, TreeNode):
            static, named = tree._take_apart()
            children = tuple([_flatten(x, leaves, is_leaf, depth + 1) for x in named.values()])
            return Structure(type(tree), tuple(named), children, static=static)
    leaves.append(tree)
    return LEAF


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind: Any = structure.kind
    if kind is None:
        return next(leaves)
    if kind is type(None):
        return None
    children = [_unflatten(child, leaves) for child in structure.children]
    if issubclass(kind, TreeNode):
        named = dict(zip(structure.keys, children, strict=True))
        return kind._put_together(structure.static, named)
    if issubclass(kind, dict):
        mapping = kind()
        if isinstance(mapping, defaultdict):
            mapping.default_factory = structure.default_factory
        # Not `update`, which a subclass may give another meaning, as `Counter` does.
        for key, child in zip(structure.keys, children, strict=True):
            mapping[key] = child
        return mapping
    return kind(*children) if hasattr(kind, "_fields") else kind(children)
