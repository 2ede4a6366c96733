"""Functions on trees: nested lists, tuples, named tuples and dicts.

None is an empty container, and anything else is a leaf. So is a node for which `is_leaf` returns
true. A dict's leaves come in its own order. Where two trees meet, dicts are matched by key.
"""

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.core import tree as _core
from framework.core.conversion import dtype_or_default, to_array
from framework.core.tensor import Tensor, constant, wrap
from framework.core.tree import Structure, flatten
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, full, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value

__all__ = [
    "Structure",
    "broadcast",
    "flatten",
    "flatten_up_to",
    "leaves",
    "leaves_with_path",
    "map",
    "paths",
    "ravel",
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


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """Join all the elements of a tree's leaves into one vector, through which derivatives flow.

    Also returns `unravel`, which turns such a vector into a tree like this one. If the leaves have
    several dtypes, the vector has one that holds them all, and `unravel` casts back to each.
    """
    found, outline = flatten(tree)
    values = [
        _as_value(f"ravel: tree{path}", x) for path, x in zip(paths(outline), found, strict=True)
    ]
    types = [type_of(value) for value in values]
    dtypes = {value.dtype for value in values}
    dtype = np.result_type(*dtypes) if dtypes else dtype_or_default()
    sizes = [element_count(value.shape) for value in values]
    pieces = [reshaped(astype(x, dtype), (size,)) for x, size in zip(values, sizes, strict=True)]
    starts = list(itertools.accumulate(sizes, initial=0))

    def unravel(vector: Any) -> Any:
        flat = _as_value("unravel: the vector", vector)
        if flat.ndim != 1 or not may_equal(flat.shape[0], starts[-1]):
            raise ShapeError(
                f"unravel: the vector must have shape [{starts[-1]}], not {list(flat.shape)}."
            )
        restored = []
        for like, start, size in zip(types, starts, sizes, strict=False):
            piece = reshaped(
                prim.slice_axis(flat, axis=0, start=start, size=size, step=1), like.shape
            )
            restored.append(wrap(astype(piece, like.dtype) if len(dtypes) > 1 else piece))
        return unflatten(outline, restored)

    return wrap(prim.concat(*pieces, axis=0) if pieces else full((0,), 0, dtype)), unravel


def _as_value(what: str, leaf: Any) -> Value:
    if not isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | int | float):
        raise TypeError(f"{what} is a {type(leaf).__name__}, not a tensor or a number.")
    return leaf.value if isinstance(leaf, Tensor) else constant(to_array(leaf))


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
    if fits and actual.static is not structure.static:
        raise ValueError(f"{path} is a sparse tensor with a pattern of its own. Use mask_as.")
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
