"""Methods that give a tensor a new value or cut its history."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from framework.core.conversion import to_declared_array
from framework.core.program import current_program
from framework.core.taped import PAUSED_UP_TO, tape_of
from framework.core.tensor import Tensor, constant, wrap
from framework.ops.arguments import TensorLike, value_like
from framework.ops.checking import checked
from framework.ops.indexing import with_items
from framework.ops.parts import refreshed, store
from framework.ops.random import normal, uniform
from prim.composites.lookups import diagonal_offsets
from prim.dims import may_equal
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, broadcast, reshaped
from prim.operand import recording
from prim.value import Value

__all__: list[str] = []


def detach(x: Tensor) -> Tensor:
    """A tensor with the same elements and no history."""
    return wrap(prim.stop_gradient(x.value))


def set_value(x: Tensor, value: TensorLike) -> None:
    """Replace the elements with those of `value`, which has the same shape. A leaf stays a leaf."""
    if (program := current_program()) is not None and program.sets_at_once(x, value):
        elements = np.asarray(value)
        with recording(None):
            return set_value(x, elements)
    if isinstance(value, Tensor):
        if value.dtype.kind == "f" != x.dtype.kind:
            raise DTypeError(
                f"set_value: a tensor of {x.dtype} cannot hold {value.dtype} values; cast them first."
            )
        new = astype(value.value, x.dtype)
    else:
        new = constant(to_declared_array(value, x.dtype, "The tensor").copy())
    if new.shape != refreshed(x).shape:
        raise ShapeError(
            f"set_value: the tensor has shape {x.shape} but the value has {list(new.shape)}."
        )
    store(x, new, Tensor.overwrite)


def _update(what: str, x: Tensor, new: Value) -> None:
    """Give `x` a value that was computed from it. Outside `no_grad` the value keeps its history."""
    taped = tape_of(x.value)
    if taped is None or taped.source[0].op is not None:
        x.rebind(new)
    elif taped.level <= PAUSED_UP_TO.get():
        x.overwrite(new)
    else:
        raise ValueError(
            f"{what} would change a leaf that needs a gradient. Do it under fw.no_grad(), or on a clone() of the leaf."
        )


@checked
def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    """`x[key] = value`. Where an index repeats, the last value wins."""
    old = refreshed(x)
    store(
        x,
        with_items(old, key, value_like(value, old)),
        functools.partial(_update, "Item assignment"),
    )


def in_place(function: Callable[..., Tensor], reshapes: bool = False) -> Callable[..., Tensor]:
    """The method that gives a tensor the result of `function`, in its own dtype and, unless it `reshapes`, shape."""
    name = f"{function.__name__}_"
    update = functools.partial(_update, name)

    @functools.wraps(function)
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old, new = refreshed(x), function(x, *args, **kwargs).value
        if "buif".index(new.dtype.kind) > "buif".index(old.dtype.kind):
            raise DTypeError(
                f"{name}: the result is {new.dtype}, which a tensor of {old.dtype} cannot hold."
            )
        if reshapes:
            update(x, new)
            return x
        if new.ndim != old.ndim or not all(map(may_equal, new.shape, old.shape)):
            raise ShapeError(
                f"{name}: the result has shape {list(new.shape)}, but the tensor has {x.shape}."
            )
        store(x, astype(reshaped(new, old.shape), old.dtype), update)
        return x

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`{function.__name__}`, in place."
    return method


def copy_(x: Tensor, src: TensorLike, blocking: bool = True) -> Tensor:
    """Take the elements of `src`, repeated to this shape. A leaf that needs a gradient stays one."""
    old = refreshed(x)
    store(x, prim.identity(broadcast(value_like(src, old), old.shape)), _replace)
    return x


def _replace(x: Tensor, new: Value) -> None:
    if x.is_leaf and not x.stop_gradient:
        x.overwrite(new)
    else:
        # A `where`, so that the old elements count as having taken part, with a gradient of zero.
        x.rebind(new if x.stop_gradient else prim.where(True, new, x.value))


def fill_(x: Tensor, value: TensorLike) -> Tensor:
    """Set every element to `value`."""
    return copy_(x, value)


def zero_(x: Tensor) -> Tensor:
    """Set every element to 0."""
    return copy_(x, 0)


def fill_diagonal_(x: Tensor, value: float, offset: int = 0, *, name: str | None = None) -> Tensor:
    """Set a diagonal of a matrix to `value`."""
    old = refreshed(x)
    if old.ndim != 2:
        raise ShapeError(f"fill_diagonal_: the tensor must be a matrix, but has shape {x.shape}.")
    return copy_(
        x,
        prim.where(
            prim.equal(diagonal_offsets(old.shape), int(offset)), value_like(value, old), old
        ),
    )


def uniform_(
    x: Tensor, min: float = -1.0, max: float = 1.0, seed: int = 0, name: str | None = None
) -> Tensor:
    """Fill with uniform draws between `min` and `max`."""
    return copy_(x, uniform(x.shape, x.dtype, min, max, seed))


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> Tensor:
    """Fill with normal draws."""
    return copy_(x, normal(wrap(value_like(mean, x.value)), std, x.shape))


def detach_(x: Tensor) -> Tensor:
    """Forget this tensor's history."""
    x.stop_gradient = True
    return x
