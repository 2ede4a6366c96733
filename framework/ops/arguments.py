"""How public functions take their operands: conversion to values, and dtype promotion."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.core import tree
from framework.core.conversion import dtype_or_default, refuse_losing_imaginary, to_array
from framework.core.cuda_driver import DEVICES
from framework.core.placement import creation_place, moved
from framework.core.shortcut import apply_binary
from framework.core.tensor import Tensor, constant, place_of_tensors, stored, wrap
from prim.dims import Dim, as_size
from prim.dtypes import (
    DType,
    as_dtype,
    bool_,
    complex_dtype,
    int64,
    is_complex,
    is_inexact,
    real_dtype,
)
from prim.errors import DTypeError, user_line
from prim.layout import astype, expand_dims, reshaped
from prim.operand import LITERALS, Operand
from prim.shapes import Type, element_count, normalise_axis
from prim.value import HasType, Value

# A tensor, an array, a number or a nested list of numbers.
TensorLike: TypeAlias = Any


def as_value(x: TensorLike) -> Value:
    """Convert a tensor, an array, a number or a nested list to a value."""
    if isinstance(x, Tensor):
        return x.value
    if isinstance(x, Operand):
        return x
    if isinstance(x, Dim):
        return prim.size_value(size=as_size(x), dtype=int64)
    return stack_nested(x) if contains_tensors(x) else constant(to_array(x))


def as_argument(x: TensorLike) -> Value:
    """Convert what a user's function will get as a tensor, in the place where `to_tensor` would."""
    value = as_value(x)
    return moved(value, creation_place()) if DEVICES and not contains_tensors(x) else value


def contains_tensors(data: Any) -> bool:
    """Tell whether `data` is a tensor or a symbolic size, or a nested list that holds one."""
    leaves = tree.flatten(data)[0] if isinstance(data, list | tuple) else [data]
    return any(isinstance(leaf, Tensor | Operand | Dim) for leaf in leaves)


def stack_nested(data: Any, dtype: Any = None) -> Value:
    """Stack a nested list into one value. The tensors in it keep their history."""
    if not isinstance(data, list | tuple):
        return as_value(data) if dtype is None else value_like(data, Type((), as_dtype(dtype)))
    # Without a dtype, numbers stay as they are so that promotion gives them their neighbours'.
    items = [
        x if dtype is None and isinstance(x, int | float | complex) else stack_nested(x, dtype)
        for x in data
    ]
    values = prim.concat.typed(promote(*items))
    return prim.concat(*(expand_dims(value, 0) for value in values), axis=0)


def as_option(name: str, number: Any) -> float:
    """Convert a setting that no gradient reaches to a float.

    A tensor that needs a gradient is refused, because it would silently never train.
    """
    if isinstance(number, Tensor) and not number.stop_gradient:
        raise TypeError(
            f"{name} takes a plain number, "
            f"but was given a tensor that needs a gradient (at {user_line()}). "
            "To train it, write the formula in tensor ops. Otherwise pass its detach()."
        )
    return float(number)


def as_inexact(x: TensorLike) -> Value:
    """Convert `x` to a value, casting integers and bools to the default dtype."""
    value = as_value(x)
    return value if is_inexact(value.dtype) else astype(value, dtype_or_default())


def as_real_valued(x: TensorLike) -> Value:
    """Do as `as_value`, for a function whose formula holds for real numbers only."""
    value = as_value(x)
    if value.dtype.kind == "c":
        raise DTypeError(f"This function needs real operands, not {value.dtype} ones.")
    return value


def as_floating(x: TensorLike) -> Value:
    """Do as `as_inexact`, but refuse complex numbers."""
    value = as_real_valued(x)
    return value if is_inexact(value.dtype) else astype(value, dtype_or_default())


def value_like(x: TensorLike, like: HasType) -> Value:
    """Convert `x` to a value in the dtype of `like`.

    Python numbers go straight to that dtype, so they lose no digits to the default one.
    """
    if isinstance(x, int | float):
        with np.errstate(over="ignore"):
            return constant(np.asarray(x, like.dtype))
    if isinstance(x, Tensor | Operand | Dim):
        value = as_value(x)
        refuse_losing_imaginary(value.dtype, like.dtype)
        return astype(value, like.dtype)
    return stack_nested(x, like.dtype) if contains_tensors(x) else constant(to_array(x, like.dtype))


def as_accumulator(x: TensorLike, dtype: Any) -> Value:
    """Convert `x` to the dtype in which it is summed or multiplied.

    With `dtype=None`, floats stay as they are, and integers and bools become int64.
    """
    value = as_value(x)
    if dtype is None:
        return value if is_inexact(value.dtype) else astype(value, int64)
    return astype(value, as_dtype(dtype))


def resolve_axis(x: Value, axis: int | None) -> tuple[Value, int]:
    """Return `x` and a non-negative axis of it. For None or a 0-d `x`, flatten `x` first."""
    if axis is None or not x.ndim:
        x = reshaped(x, [element_count(x.shape)])
    return x, normalise_axis(0 if axis is None else axis, x.ndim)


def wrap_distinct(result: Value, *operands: Value) -> Tensor:
    """Wrap a result that may be one of the operands themselves.

    Such a result passes through `identity`, so that it is a separate node on the tape.
    """
    if any(result is operand for operand in operands):
        result = prim.identity(result)
    return wrap(result)


def promote(*operands: TensorLike, floating: bool = False) -> list[Value]:
    """Convert the operands to values of one dtype, which with `floating` is a floating one.

    Floats beat integers, which beat bools. Within the winning kind the widest dtype wins, among
    tensors with dimensions if there are any, else among 0-d tensors. Python numbers never widen
    the dtype and are returned as they are, unless every operand is one. If any operand is complex,
    so is the dtype, at the precision that these rules choose.
    """
    if DEVICES:
        place_of_tensors("An operation", operands)
    if len(operands) == 2:  # A floating tensor and a number, as in `x**2`, need none of the below.
        x, y = operands
        if type(y) in LITERALS and isinstance(x, Tensor) and is_inexact((left := x.value).dtype):
            return [left, y]
        if type(x) in LITERALS and isinstance(y, Tensor) and is_inexact((right := y.value).dtype):
            return [x, right]
    values = [_value_or_number(x) for x in _with_lists_converted(operands)]
    if any(type(x) is complex or is_complex(x) for x in values):
        return _promote_to_complex(values)
    if all(type(x) in LITERALS for x in values):
        values[0] = np.asarray(values[0], _NUMBER_DTYPES[type(values[0])]())
    typed = [x for x in values if type(x) not in LITERALS]
    dtype = typed[0].dtype
    if dtype.kind != "f" or any(x.dtype != dtype for x in typed):
        dtype = _common_dtype(typed, {type(x) for x in values}, floating)
    return [x if type(x) in LITERALS else astype(x, dtype) for x in values]


def _promote_to_complex(values: Sequence[Any]) -> list[Value]:
    typed = [x for x in values if not isinstance(x, int | float | complex)]
    parts = [Type(x.shape, real_dtype(x.dtype)) for x in typed]
    dtype = complex_dtype(_common_dtype(parts, set(), floating=True))
    return [x if type(x) in LITERALS else value_like(x, Type((), dtype)) for x in values]


_NUMBER_DTYPES: dict[type, Callable[[], DType]] = {
    bool: lambda: bool_,
    int: lambda: int64,
    float: dtype_or_default,
}


def _with_lists_converted(operands: Sequence[TensorLike]) -> Sequence[TensorLike]:
    """Convert each list straight to the dtype of the widest floating operand, if any."""
    if not any(isinstance(x, list | tuple) for x in operands):
        return operands
    floats = [
        real_dtype(x.dtype)
        for x in operands
        if isinstance(x, Tensor | Operand | np.ndarray) and is_inexact(x.dtype)
    ]
    if not floats:
        return operands
    widest = np.result_type(*floats)

    def converted(items: Sequence[Any]) -> Value:
        has_complex = any(type(x) is complex or is_complex(x) for x in tree.flatten(items)[0])
        return value_like(items, Type((), complex_dtype(widest) if has_complex else widest))

    return [converted(x) if isinstance(x, list | tuple) else x for x in operands]


def _value_or_number(x: TensorLike) -> Any:
    if type(x) in LITERALS or type(x) is complex:
        return x
    return x.item() if isinstance(x, np.number | np.bool_) else as_value(x)


def _common_dtype(typed: Sequence[HasType], numbers: set[type], floating: bool) -> DType:
    for kinds, number in (("f", float), ("iu", int)):
        candidates = [x for x in typed if x.dtype.kind in kinds]
        if candidates:
            with_dimensions = [x for x in candidates if x.ndim]
            return np.result_type(*(x.dtype for x in with_dimensions or candidates))
        if number in numbers or floating:
            return _NUMBER_DTYPES[number]()
    return bool_


def as_factors(x: TensorLike, y: TensorLike) -> Sequence[Value]:
    """Convert the operands of a matrix product, which are promoted only to meet a complex one."""
    a = as_value(x)
    b = as_value(y)
    if a.dtype is not b.dtype and (is_complex(a) or is_complex(b)):
        return _promote_to_complex([a, b])
    return a, b


def binary(
    op: Callable[..., Value], x: TensorLike, y: TensorLike, floating: bool = False
) -> Tensor:
    """Promote two operands and apply `op`. Floating arrays of one dtype take the fast path."""
    result = None
    if isinstance(x, Tensor):
        if isinstance(y, Tensor):
            if DEVICES:
                place_of_tensors(getattr(op, "name", "An operation"), (x, y))
            result = apply_binary(op, stored(x), stored(y))
        else:
            result = apply_binary(op, stored(x), y, y_is_borrowed=True)
    elif (op is prim.multiply or op is prim.add) and type(x) in LITERALS and isinstance(y, Tensor):
        result = apply_binary(op, stored(y), x, y_is_borrowed=True)
    return wrap(op(*promote(x, y, floating=floating)) if result is None else result)
