"""Functions that make tensors."""

import operator
from typing import Any

import numpy as np

import prim
from framework.core.conversion import dtype_or_default, to_array
from framework.core.places import as_place
from framework.core.tensor import Tensor, constant, refuse_detaching, wrap
from framework.ops.arguments import (
    TensorLike,
    as_shape,
    as_value,
    holds_tensors,
    one_size,
    stacked,
    value_like,
)
from framework.ops.checking import factory
from framework.ops.in_place import set_value
from prim import layout
from prim.dims import Dim, as_size, max_size
from prim.dtypes import int64
from prim.shapes import Type, element_count
from prim.value import Value

__all__ = [
    "arange",
    "assign",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "is_floating_point",
    "is_integer",
    "is_tensor",
    "linspace",
    "logspace",
    "numel",
    "ones",
    "ones_like",
    "rank",
    "shape",
    "to_tensor",
    "zeros",
    "zeros_like",
]


def to_tensor(
    data: Any,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool = True,
    *,
    requires_grad: bool = False,
) -> Tensor:
    """A new leaf with a copy of `data`. Arrays keep their dtype; Python floats take the default one."""
    as_place(place)
    value = (
        _cut("to_tensor", stacked(data, dtype))
        if holds_tensors(data)
        else constant(to_array(data, dtype))
    )
    tensor = wrap(value)
    if requires_grad or not stop_gradient:
        tensor.stop_gradient = False
    return tensor


def _cut(caller: str, value: Value) -> Value:
    refuse_detaching(value, f"giving a tensor to {caller}")
    return prim.stop_gradient(value)


def from_dlpack(dlpack: Any) -> Tensor:
    """A tensor with a copy of any object that offers `__dlpack__`."""
    return to_tensor(np.from_dlpack(dlpack))


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor."""
    return isinstance(x, Tensor)


@factory
def full(shape: Any, fill_value: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """One value repeated, in the default dtype unless it is a bool."""
    dtype = dtype_or_default(
        "bool" if dtype is None and isinstance(fill_value, bool | np.bool_) else dtype
    )
    if isinstance(fill_value, Tensor | Dim):
        fill = layout.reshaped(_cut("full", value_like(fill_value, Type((), dtype))), ())
        return wrap(prim.broadcast_to(fill, shape=as_shape(shape)))
    return wrap(layout.full(as_shape(shape), fill_value, dtype))


@factory
def zeros(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


@factory
def ones(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


@factory
def full_like(
    x: TensorLike, fill_value: TensorLike, dtype: Any = None, name: str | None = None
) -> Tensor:
    """One value repeated, in the shape and dtype of `x`."""
    value = as_value(x)
    return full(value.shape, fill_value, value.dtype if dtype is None else dtype)


@factory
def zeros_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


@factory
def ones_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


@factory
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `end`."""
    if end is None:
        start, end = 0, start
    start, end = (
        one_size(x) if isinstance(x, Tensor) and is_integer(x) else x for x in (start, end)
    )
    if isinstance(start, Dim) or isinstance(end, Dim):
        start, end, step = as_size(start), as_size(end), operator.index(step)
        span = end - start if step > 0 else start - end
        count = ((span if start == 0 < step else max_size(span, 0)) + abs(step) - 1) // abs(step)
        steps = wrap(prim.iota(size=count, dtype=int64))
        return (steps if start == 0 and step == 1 else steps * step + start).astype(
            int64 if dtype is None else dtype
        )
    bounds = [x.item() if isinstance(x, Tensor | np.generic) else x for x in (start, end, step)]
    if bounds[2] == 0:
        raise ValueError("arange: step must not be 0.")
    whole = all(isinstance(bound, int) for bound in bounds)
    return to_tensor(
        np.arange(*bounds), int64 if whole and dtype is None else dtype_or_default(dtype)
    )


@factory
def linspace(start: Any, stop: Any, num: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    return to_tensor(np.linspace(float(start), float(stop), int(num)), dtype_or_default(dtype))


@factory
def eye(
    num_rows: int, num_columns: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Ones on the diagonal and zeros elsewhere."""
    rows, columns = (
        prim.iota(size=size, dtype=int64)
        for size in as_shape([num_rows, num_rows if num_columns is None else num_columns])
    )
    return wrap(
        layout.astype(prim.equal(layout.expand_dims(rows, 1), columns), dtype_or_default(dtype))
    )


@factory
def logspace(
    start: Any, stop: Any, num: Any, base: Any = 10.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """`base` raised to `linspace(start, stop, num)`."""
    return to_tensor(
        np.logspace(float(start), float(stop), int(num), base=float(base)), dtype_or_default(dtype)
    )


def assign(x: TensorLike, output: Tensor | None = None) -> Tensor:
    """A copy of `x` through which gradients flow. Given `output`, that tensor takes the copy."""
    copy = wrap(prim.identity(as_value(x)))
    if output is None:
        return copy
    if output.is_leaf and not output.stop_gradient:
        set_value(output, copy)
    else:
        output.rebind(copy.value)
    return output


def numel(x: TensorLike, name: str | None = None) -> Tensor:
    """The number of elements, as a 0-d tensor."""
    return wrap(prim.size_value(size=element_count(as_value(x).shape), dtype=int64))


def shape(input: TensorLike) -> Tensor:
    """The sizes, as a tensor. In a Program they are those of each run."""
    return to_tensor(list(as_value(input).shape), int64)


def rank(input: TensorLike) -> Tensor:
    """The number of dimensions, as a 0-d tensor."""
    return to_tensor(as_value(input).ndim, "int32")


def is_floating_point(x: TensorLike) -> bool:
    """Whether the dtype is a floating one."""
    return bool(as_value(x).dtype.kind == "f")


def is_integer(x: TensorLike) -> bool:
    """Whether the dtype is an integer one."""
    return as_value(x).dtype.kind in "iu"


empty = zeros
empty_like = zeros_like
