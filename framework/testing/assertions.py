"""Assertions on shapes, types and trees. Those that read no elements also work in a trace.

Each takes `custom_message`, `include_default_message` and `exception_type` as keywords.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from framework import tree
from framework.core.tensor import Tensor, read_elements
from framework.testing.comparison import element
from prim.dtypes import DType
from prim.errors import NotConcreteError
from prim.shapes import Shape


def _assertion(faults: Callable[..., Iterator[str]]) -> Callable[..., None]:
    """Make an assertion from a generator of what is wrong."""

    @functools.wraps(faults)
    def check(
        *args: Any,
        custom_message: str | None = None,
        include_default_message: bool = True,
        exception_type: type[Exception] = AssertionError,
        **kwargs: Any,
    ) -> None:
        __tracebackhide__ = True
        found = list(faults(*args, **kwargs))
        if found:
            default = f"{faults.__name__} failed: {'; '.join(found)}."
            parts = (default if include_default_message else None, custom_message)
            raise exception_type(" ".join(filter(None, parts)))

    return check


def _shape(x: Any) -> Shape:
    return tuple(x.shape) if isinstance(x, Tensor) else np.shape(x)


def _dtype(x: Any) -> DType:
    return x.dtype if isinstance(x, Tensor) else np.asarray(x).dtype


def _elements(x: Any) -> np.ndarray:
    try:
        return read_elements(x) if isinstance(x, Tensor) else np.asarray(x)
    except NotConcreteError as error:
        # Not the original, which `to_static` would answer by running the function eagerly from then
        # on.
        raise RuntimeError(
            "An assertion on values cannot run inside to_static, vmap or pmap. Check the result, "
            "or use a fake."
        ) from error


def _paired(inputs: Any, expected: Any, is_one: bool) -> Iterator[tuple[str, Any, Any]]:
    """Pair each input's name and value with what is expected: the one thing, or its own entry."""
    leaves, structure = tree.flatten(inputs)
    if not leaves:
        raise ValueError("There is no tensor to check.")
    if not is_one and len(expected) != len(leaves):
        raise ValueError(f"There are {len(leaves)} inputs but {len(expected)} expectations.")
    names = [f"input{path}" for path in tree.paths(structure)]
    return zip(names, leaves, [expected] * len(leaves) if is_one else expected, strict=True)


def _allows(expected: Any, size: Any) -> bool:
    choices = expected if isinstance(expected, set) else [expected]
    return expected is None or any(size == choice for choice in choices)


def _matches(shape: Shape, pattern: Sequence[Any]) -> bool:
    gaps = [k for k, entry in enumerate(pattern) if entry is ...]
    if len(gaps) > 1:
        raise ValueError(f"assert_shape: a shape may hold `...` only once, but got {pattern}.")
    if gaps:
        anything = [None] * (len(shape) - len(pattern) + 1)
        pattern = [*pattern[: gaps[0]], *anything, *pattern[gaps[0] + 1 :]]
    return len(shape) == len(pattern) and all(map(_allows, pattern, shape))


@_assertion
def assert_shape(inputs: Any, expected_shapes: Sequence[Any]) -> Iterator[str]:
    """Assert that each input has the one shape given, or its own.

    A size is an int, a set of ints, None for any size, or one `...` for any number of axes.
    """
    if not isinstance(expected_shapes, list | tuple):
        raise TypeError(f"assert_shape: a shape is a tuple or a list, not {expected_shapes!r}.")
    is_one = not any(isinstance(entry, list | tuple) for entry in expected_shapes)
    for name, x, pattern in _paired(inputs, expected_shapes, is_one):
        if not _matches(_shape(x), pattern):
            wanted = str(list(pattern)).replace("Ellipsis", "...")
            yield f"{name} has shape {list(_shape(x))}, not {wanted}"


@_assertion
def assert_rank(inputs: Any, expected_ranks: Any) -> Iterator[str]:
    """Assert that each input has the one rank given, or its own: an int or a set of ints."""
    is_one = not isinstance(expected_ranks, list | tuple)
    for name, x, rank in _paired(inputs, expected_ranks, is_one):
        if not _allows(rank, len(_shape(x))):
            yield f"{name} has rank {len(_shape(x))} (shape {list(_shape(x))}), not {rank}"


@_assertion
def assert_type(inputs: Any, expected_types: Any) -> Iterator[str]:
    """Assert that each input has the one type given, or its own.

    `int` and `float` stand for a family, and a dtype for itself.
    """
    is_one = not isinstance(expected_types, list | tuple)
    for name, x, kind in _paired(inputs, expected_types, is_one):
        family = "iu" if kind is int else "f" if kind is float else None
        if not (_dtype(x).kind in family if family else _dtype(x) == np.dtype(kind)):
            yield f"{name} is {_dtype(x)}, not {getattr(kind, '__name__', kind)}"


@_assertion
def assert_equal_shape(inputs: Any, *, dims: int | Sequence[int] | None = None) -> Iterator[str]:
    """Assert that the inputs have one shape, or agree along `dims`."""
    (first, reference, _), *rest = _paired(inputs, None, is_one=True)
    if not rest:
        raise ValueError("assert_equal_shape: pass a list of at least two tensors.")
    axes = [dims] if isinstance(dims, int) else dims

    def compared(shape: Shape) -> Any:
        if axes is not None and not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(
                f"assert_equal_shape: dims {dims} are out of range for shape {list(shape)}."
            )
        return shape if axes is None else [shape[axis] for axis in axes]

    for name, x, _ in rest:
        if compared(_shape(x)) != compared(_shape(reference)):
            yield f"{name} has shape {list(_shape(x))} but {first} has {list(_shape(reference))}"


def _compare_trees(
    trees: Sequence[Any], difference: Callable[[Any, Any], str | None]
) -> Iterator[str]:
    if len(trees) < 2:
        raise ValueError("Pass at least two trees, as separate arguments.")
    leaves, structure = tree.flatten(trees[0])
    for k, other in enumerate(trees[1:], 1):
        try:
            others = tree.flatten_up_to(structure, other, f"tree {k} at root")
            tree.flatten_up_to(tree.structure(other), trees[0], "tree 0 at root")
        except ValueError as error:
            yield f"the structures differ: {str(error).replace('root[', '[').rstrip('.')}"
            continue
        for path, a, b in zip(tree.paths(structure), leaves, others, strict=True):
            if (found := difference(a, b)) is not None:
                yield f"trees 0 and {k} differ at {path or 'the root'}: {found}"


def _shape_difference(a: Any, b: Any) -> str | None:
    if _shape(a) == _shape(b):
        return None
    return f"the shapes are {list(_shape(a))} and {list(_shape(b))}"


def _value_difference(a: Any, b: Any, rtol: float, atol: float, strict: bool) -> str | None:
    a = _elements(a)
    b = _elements(b)
    if (strict or (a.ndim and b.ndim)) and a.shape != b.shape:
        return _shape_difference(a, b)
    if strict and a.dtype != b.dtype:
        return f"the dtypes are {a.dtype} and {b.dtype}"
    a, b = np.broadcast_arrays(a, b)
    same = (a == b) | ((a != a) & (b != b))
    if (rtol or atol) and a.dtype.kind in "iufc" and b.dtype.kind in "iufc":
        wide = np.result_type(a, b, np.float64)
        same = same | np.isclose(a.astype(wide), b.astype(wide), rtol, atol)
    wrong = np.flatnonzero(~same)
    if not wrong.size:
        return None
    first = f"{element(int(wrong[0]), a.shape)} is {a.flat[wrong[0]]!s} and {b.flat[wrong[0]]!s}"
    return f"{first} ({wrong.size} of {a.size} differ)"


@_assertion
def assert_trees_all_close(
    *trees: Any, rtol: float = 1e-6, atol: float = 0.0, strict: bool = False
) -> Iterator[str]:
    """Assert that the trees have one structure, and `|first - other| <= atol + rtol * |other|`.

    NaN equals NaN. A scalar matches any shape, and dtypes may differ, unless `strict`.
    """
    return _compare_trees(trees, lambda a, b: _value_difference(a, b, rtol, atol, strict))


@_assertion
def assert_trees_all_equal(*trees: Any, strict: bool = False) -> Iterator[str]:
    """Assert what `assert_trees_all_close` does, with no tolerance."""
    return _compare_trees(trees, lambda a, b: _value_difference(a, b, 0, 0, strict))


@_assertion
def assert_trees_all_equal_shapes(*trees: Any) -> Iterator[str]:
    """Assert that the trees have one structure, and their leaves the same shapes."""
    return _compare_trees(trees, _shape_difference)


@_assertion
def assert_tree_all_finite(tree_like: Any) -> Iterator[str]:
    """Assert that no leaf holds a NaN or an infinity."""
    for path, leaf in tree.leaves_with_path(tree_like):
        values = _elements(leaf)
        if values.dtype.kind not in "fc":
            continue
        wrong = np.flatnonzero(~np.isfinite(values))
        if wrong.size:
            place = element(int(wrong[0]), values.shape)
            yield f"{path or 'the root'} holds {values.flat[wrong[0]]} at {place}"
