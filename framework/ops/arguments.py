"""How public functions take their arguments: conversion, dtype promotion, shapes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.core import tree
from framework.core.conversion import dtype_or_default, to_array
from framework.core.shortcut import apply_binary
from framework.core.tensor import Tensor, constant, wrap
from framework.ops.size_tensors import listed_sizes
from prim.dims import Dim, Size, as_size
from prim.dtypes import DType, as_dtype, bool_, int64
from prim.errors import ShapeError, user_line
from prim.layout import astype, expand_dims, reshaped
from prim.operand import LITERALS, Operand
from prim.shapes import Type, check_rank, element_count, normalise_axis
from prim.value import Value

# A tensor, an array, a number or a nested list of numbers.
TensorLike: TypeAlias = Any
Axis: TypeAlias = int | Sequence[int] | None


def as_value(x: TensorLike) -> Value:
    """The value that `x` holds or spells."""
    if isinstance(x, Tensor):
        return x.value
    if isinstance(x, Operand):
        return x
    if isinstance(x, Dim):
        return prim.size_value(size=as_size(x), dtype=int64)
    return stacked(x) if holds_tensors(x) else constant(to_array(x))


def holds_tensors(data: Any) -> bool:
    """Whether `data` is a tensor or a symbolic size, or a nested list with one in it."""
    leaves = tree.flatten(data)[0] if isinstance(data, list | tuple) else [data]
    return any(isinstance(leaf, Tensor | Operand | Dim) for leaf in leaves)


def stacked(data: Any, dtype: Any = None) -> Value:
    """The value that a nested list spells, with the history of the tensors in it."""
    if not isinstance(data, list | tuple):
        return as_value(data) if dtype is None else value_like(data, Type((), as_dtype(dtype)))
    items = promote(
        *(x if dtype is None and isinstance(x, int | float) else stacked(x, dtype) for x in data)
    )
    return prim.concat(*(expand_dims(x, 0) for x in prim.concat.typed(items)), axis=0)


def as_option(name: str, number: Any) -> float:
    """A setting that no gradient reaches. A tensor that expects one is refused, or it would never train."""
    if isinstance(number, Tensor) and not number.stop_gradient:
        raise TypeError(
            f"{name} takes a plain number, but was given a tensor that needs a gradient (at {user_line()}). "
            "To train it, write the formula in tensor ops. Otherwise pass its detach()."
        )
    return float(number)


def as_floating(x: TensorLike) -> Value:
    """The value of `x`, in the default dtype if it is not floating already."""
    value = as_value(x)
    return value if value.dtype.kind == "f" else astype(value, dtype_or_default())


def value_like(x: TensorLike, like: Value) -> Value:
    """The value of `x` in the dtype of `like`. Python numbers do not pass through the default dtype."""
    if isinstance(x, int | float):
        with np.errstate(over="ignore"):
            return constant(np.asarray(x, like.dtype))
    if isinstance(x, Tensor | Operand | Dim):
        return astype(as_value(x), like.dtype)
    return stacked(x, like.dtype) if holds_tensors(x) else constant(to_array(x, like.dtype))


def accumulator(x: TensorLike, dtype: Any) -> Value:
    """The value of `x` in `dtype`. With None, floats stay as they are and the rest become int64."""
    value = as_value(x)
    if dtype is None:
        return value if value.dtype.kind == "f" else astype(value, int64)
    return astype(value, as_dtype(dtype))


def along(x: Value, axis: int | None) -> tuple[Value, int]:
    """`x` and an axis of it, counted from the front. For None, or a 0-d value, `x` is flattened first."""
    if axis is None or not x.ndim:
        x = reshaped(x, [element_count(x.shape)])
    return x, normalise_axis(0 if axis is None else axis, x.ndim)


def derived(result: Value, *operands: Value) -> Tensor:
    """A tensor for a result that may be one of the operands, yet must count as a step of its own."""
    return wrap(prim.identity(result) if any(result is operand for operand in operands) else result)


def promote(*operands: TensorLike, floating: bool = False) -> list[Value]:
    """Values of one dtype. Python numbers stay as they are, so long as one operand is not.

    Floats beat integers, which beat bools. Within the winning kind the widest dtype wins, among
    tensors with dimensions if there are any, else among 0-d tensors; numbers never widen.
    """
    values = [_value_or_number(x) for x in _with_lists_converted(operands)]
    if all(type(x) in LITERALS for x in values):
        values[0] = np.asarray(values[0], _NUMBER_DTYPES[type(values[0])]())
    typed = [x for x in values if type(x) not in LITERALS]
    dtype = typed[0].dtype
    if dtype.kind != "f" or any(x.dtype != dtype for x in typed):
        dtype = _common_dtype(typed, {type(x) for x in values}, floating)
    return [x if type(x) in LITERALS else astype(x, dtype) for x in values]


_NUMBER_DTYPES: dict[type, Callable[[], DType]] = {
    bool: lambda: bool_,
    int: lambda: int64,
    float: dtype_or_default,
}


def _with_lists_converted(operands: Sequence[TensorLike]) -> Sequence[TensorLike]:
    """A list of floats takes the dtype of the widest floating operand, without passing through the default one."""
    if not any(isinstance(x, list | tuple) for x in operands):
        return operands
    floats = [
        x.dtype
        for x in operands
        if isinstance(x, Tensor | Operand | np.ndarray) and x.dtype.kind == "f"
    ]
    if not floats:
        return operands
    widest = Type((), np.result_type(*floats))
    return [value_like(x, widest) if isinstance(x, list | tuple) else x for x in operands]


def _value_or_number(x: TensorLike) -> Value:
    if type(x) in LITERALS:
        return x
    return x.item() if isinstance(x, np.number | np.bool_) and x.dtype.kind != "c" else as_value(x)


def _common_dtype(typed: Sequence[Value], numbers: set[type], floating: bool) -> DType:
    for kinds, number in (("f", float), ("iu", int)):
        rivals = [x for x in typed if x.dtype.kind in kinds]
        if rivals:
            return np.result_type(*(x.dtype for x in [x for x in rivals if x.ndim] or rivals))
        if number in numbers or floating:
            return _NUMBER_DTYPES[number]()
    return bool_


def binary(
    op: Callable[..., Value], x: TensorLike, y: TensorLike, floating: bool = False
) -> Tensor:
    """`op` on two promoted operands."""
    if isinstance(x, Tensor):
        result = apply_binary(op, x._held, y._held if isinstance(y, Tensor) else y)
        if result is not None:
            return wrap(result)
    return wrap(op(*promote(x, y, floating=floating)))


def as_sizes(sizes: Any) -> tuple[Size, ...]:
    """One size or a sequence of them, each an int, a tensor or a symbolic size."""
    if isinstance(sizes, Tensor | np.ndarray):
        sizes = listed_sizes(sizes) if isinstance(sizes, Tensor) else sizes.tolist()
    return tuple(
        [
            s if type(s) is int else one_size(s)
            for s in (sizes if isinstance(sizes, Sequence) else [sizes])
        ]
    )


def is_listed(sizes: Any) -> bool:
    """Whether `sizes` is a sequence, array or tensor of them, as opposed to one number."""
    return isinstance(sizes, Sequence) or getattr(sizes, "ndim", 0) > 0


def one_size(size: Any) -> Size:
    """An int, a tensor of one element or a symbolic size."""
    if not isinstance(size, Tensor):
        return as_size(size)
    if size.size != 1:
        raise ShapeError(f"a size must be one number, not a tensor of shape {size.shape}")
    return as_size(np.array(listed_sizes(size), object).item())


def as_shape(shape: Any) -> tuple[Size, ...]:
    """The shape of a tensor that is to be made."""
    sizes = as_sizes(shape)
    check_rank(len(sizes))
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"a shape cannot have negative sizes, but got {list(sizes)}")
    return sizes


def as_axes(axis: Axis) -> tuple[int, ...]:
    """One axis or a sequence of them, each an int or a tensor."""
    return tuple(map(int, as_sizes(axis)))


def reduced_axes(axis: Axis, ndim: int) -> Axis:
    """The axes of a reduction. An empty list means all of them, and a 0-d tensor accepts 0 and -1."""
    if axis is None:
        return None
    if isinstance(axis, Tensor) and axis.dtype.kind == "f":
        raise TypeError(
            "The second argument is the axis. To compare two tensors, write maximum or minimum."
        )
    if isinstance(axis, bool):
        raise TypeError(f"The second argument is the axis, not {axis}. Give flags by keyword.")
    axes: Any = as_sizes(axis)
    return None if not axes or (ndim == 0 and axes in ((0,), (-1,))) else axes
