"""Checks the arguments and results of transforms, and converts between trees and flat values."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from framework import tree
from framework.core.conversion import refuse_losing_imaginary
from framework.core.cuda_driver import DEVICES
from framework.core.placement import beside
from framework.core.tensor import Tensor, place_of_tensors, wrap
from framework.ops.arguments import as_argument, as_value, value_like
from prim.dtypes import is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.shapes import same_shape
from prim.value import Value

Function: TypeAlias = Callable[..., Any]
ArgNums: TypeAlias = int | Sequence[int]


def is_numeric(leaf: Any) -> bool:
    """Tell whether a leaf can be made a tensor."""
    return isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | int | float | complex)


def is_int(x: Any) -> bool:
    """Tell whether `x` can be an axis or a position."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def positions(what: str, argnums: Any) -> tuple[int, ...]:
    """Turn one argument number, or a sequence of them, into a tuple."""
    numbers = tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)
    if not all(map(is_int, numbers)):
        raise TypeError(f"{what} must be an int or a sequence of ints, not {argnums!r}.")
    return tuple(map(int, numbers))


def numeric_leaves(what: str, values: Any) -> tuple[list[Any], tree.Structure]:
    """Flatten a tree that must hold tensors, arrays and numbers only."""
    leaves, structure = tree.flatten(values)
    for k, leaf in enumerate(leaves):
        if not is_numeric(leaf):
            path = tree.paths(structure)[k]
            raise TypeError(f"{what}{path} is a {type(leaf).__name__}, not a tensor or a number.")
    return leaves, structure


def as_primals(what: str, primals: Any) -> tuple[list[Value], tree.Structure]:
    """Flatten a tree into the values to differentiate with respect to."""
    leaves, structure = numeric_leaves(what, primals)
    values = list(map(as_argument, leaves))
    for k, value in enumerate(values):
        if not is_inexact(value.dtype):
            path = tree.paths(structure)[k]
            raise DTypeError(
                f"{what}{path} is {value.dtype}, but only floating values have derivatives."
            )
    return values, structure


def as_tangents(
    what: str, given: Any, structure: tree.Structure, primals: Sequence[Value]
) -> list[Value | None]:
    """Flatten a tree into a tangent or cotangent for each primal, in its dtype. None is zero."""
    values: list[Value | None] = []
    leaves = tree.flatten_up_to(structure, given, what)
    for k, (leaf, primal) in enumerate(zip(leaves, primals, strict=True)):
        if leaf is None or not is_inexact(primal.dtype):
            values.append(None)
            continue
        value = (
            value_like(leaf, primal) if isinstance(leaf, int | float | complex) else as_value(leaf)
        )
        refuse_losing_imaginary(value.dtype, primal.dtype)
        if not same_shape(value.shape, primal.shape):
            raise ShapeError(
                f"{what}{tree.paths(structure)[k]} has shape {list(value.shape)}, "
                f"but the value that it belongs to has {list(primal.shape)}."
            )
        if DEVICES:
            place_of_tensors(what, (leaf, wrap(primal)))
        values.append(beside(astype(value, primal.dtype), primal))
    return values


def tensors(structure: tree.Structure, values: Iterable[Value]) -> Any:
    """Build the tree of tensors that hold these values."""
    return tree.unflatten(structure, map(wrap, values))


def as_tensors(values: Any) -> Any:
    """Replace each array in a tree by a tensor. A tree without any is returned as it is."""
    if not any(isinstance(leaf, np.ndarray) for leaf in tree.leaves(values)):
        return values
    return tree.map(lambda x: wrap(as_argument(x)) if isinstance(x, np.ndarray) else x, values)


def transformed(name: str, fun: Function) -> Callable[[Function], Function]:
    """Make a decorator that names a transform's result after `fun`."""
    if not callable(fun):
        raise TypeError(f"{name} takes a function, but got a {type(fun).__name__}.")
    # Not `fun.__dict__`: for a Layer that would be all its state.
    return functools.wraps(fun, updated=())
