"""Methods that give a tensor a new value or cut its history."""

import functools
from collections.abc import Callable
from typing import Any

import prim
from framework.core.conversion import as_unmasked_array, to_declared_array
from framework.core.lost_writes import take_lost_write
from framework.core.program import current_program
from framework.core.shortcut import apply_stop_gradient
from framework.core.taped import PAUSED_UP_TO, tape_of
from framework.core.tensor import Tensor, constant, wrap
from framework.core.views import DETACH, as_view, link_of
from framework.ops.arguments import TensorLike, value_like
from framework.ops.checking import checked
from framework.ops.indexing import ITEMS, SELECTION, with_items
from framework.ops.random import normal, uniform
from framework.ops.write_back import acts_as_alias, refresh, reshape_in_place, write_back
from prim.composites.lookups import diagonal_offsets
from prim.dims import may_equal
from prim.dtypes import is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, broadcast, reshaped
from prim.operand import recording
from prim.value import Value

__all__: list[str] = []

# Bool, unsigned, signed, floating. A tensor can take a result of its own kind or an earlier one.
_KINDS = "buif"


def detach(x: Tensor) -> Tensor:
    """Return a tensor with the same elements and no history, so that no gradient flows back."""
    value = x.value
    detached = apply_stop_gradient(value)
    return as_view(wrap(detached), x, value.shape, DETACH, None)


def set_value(x: Tensor, value: TensorLike) -> None:
    """Replace the elements with those of `value`, which must have the same shape.

    The tensor keeps its dtype and takes no history from `value`. A leaf stays the same leaf.
    """
    take_lost_write(x)
    program = current_program()
    if program is not None and program.sets_at_once(x, value):
        elements = as_unmasked_array(value)
        with recording(None):
            return set_value(x, elements)
    old = refresh(x)
    if isinstance(value, Tensor):
        if is_inexact(value.dtype) and not is_inexact(x.dtype):
            raise DTypeError(
                f"set_value: a tensor of {x.dtype} cannot hold {value.dtype} values; "
                "cast them first."
            )
        new = astype(value.value, x.dtype)
    else:
        new = constant(to_declared_array(value, x.dtype, "The tensor").copy())
    if new.shape != old.shape:
        raise ShapeError(
            f"set_value: the tensor has shape {x.shape} but the value has {list(new.shape)}."
        )
    write_back(x, new, Tensor.overwrite)


def _update(what: str, x: Tensor, new: Value) -> None:
    """Give `x` a value that was computed from it, which outside `no_grad` keeps its history."""
    taped = tape_of(x.value)
    if taped is None or taped.source[0].op is not None:
        x.rebind(new)
    elif taped.level <= PAUSED_UP_TO.get():
        x.overwrite(new)
    else:
        raise ValueError(
            f"{what} would change a leaf that needs a gradient. "
            "Do it under fw.no_grad(), or on a clone() of the leaf."
        )


@checked
def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    """Carry out `x[key] = value`. Where an index repeats, the last value wins."""
    if key is ... or (type(key) is slice and key.start is key.stop is key.step is None):
        take_lost_write(x)
    old = refresh(x)
    new = with_items(old, key, value_like(value, old))
    write_back(x, new, functools.partial(_update, "Item assignment"))


def in_place(function: Callable[..., Tensor], reshapes: bool = False) -> Callable[..., Tensor]:
    """Make the method that gives a tensor the result of `function` applied to it.

    The result must fit the tensor's dtype and, unless the function `reshapes`, have its shape.
    """
    name = f"{function.__name__}_"
    update = functools.partial(_update, name)

    @functools.wraps(function)
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = refresh(x)
        new = function(x, *args, **kwargs).value
        if _KINDS.index(new.dtype.kind) > _KINDS.index(old.dtype.kind):
            raise DTypeError(
                f"{name}: the result is {new.dtype}, which a tensor of {old.dtype} cannot hold."
            )
        if reshapes:
            reshape_in_place(x, new, update)
            return x
        if new.ndim != old.ndim or not all(map(may_equal, new.shape, old.shape)):
            raise ShapeError(
                f"{name}: the result has shape {list(new.shape)}, but the tensor has {x.shape}."
            )
        write_back(x, astype(reshaped(new, old.shape), old.dtype), update)
        return x

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"Apply `{function.__name__}` in place, and return this tensor."
    return method


def augmented(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    """Make the method for an operator such as `+=`. As in Paddle, it returns a new tensor.

    Python carries out `view[key] += y` by reading, adding and assigning. The reading is done again
    here, from the source, so that a view which was kept does not bring old elements back.
    """

    def method(x: Tensor, y: Any) -> Tensor:
        link = link_of(x)
        if link is not None and link.kind in (ITEMS, SELECTION):
            view = link.source()
            if (
                view is not None
                and acts_as_alias(view)
                and refresh(view).shape == link.source_shape
            ):
                x = wrap(link.kind.take(view.value, link.detail))
        return function(x, y)

    return method


def copy_(x: Tensor, src: TensorLike, blocking: bool = True) -> Tensor:
    """Replace the elements with those of `src`, broadcast to this shape, and return this tensor.

    A leaf that needs a gradient stays one. Any other tensor takes the history of `src`. `blocking`
    has no effect.
    """
    take_lost_write(x)
    old = refresh(x)
    write_back(x, prim.identity(broadcast(value_like(src, old), old.shape)), _replace)
    return x


def _replace(x: Tensor, new: Value) -> None:
    if x.stop_gradient:
        x.rebind(new)
    elif x.is_leaf:
        x.overwrite(new)
    else:
        # Through `where`, so that the old elements stay in the graph, with a gradient of zero.
        x.rebind(prim.where(True, new, x.value))


def fill_(x: Tensor, value: TensorLike) -> Tensor:
    """Set every element to `value`, and return this tensor."""
    return copy_(x, value)


def zero_(x: Tensor) -> Tensor:
    """Set every element to 0, and return this tensor."""
    return copy_(x, 0)


def fill_diagonal_(x: Tensor, value: float, offset: int = 0, *, name: str | None = None) -> Tensor:
    """Set diagonal `offset` of a matrix to `value`, and return this tensor."""
    old = refresh(x)
    if old.ndim != 2:
        raise ShapeError(f"fill_diagonal_: the tensor must be a matrix, but has shape {x.shape}.")
    on_diagonal = prim.equal(diagonal_offsets(old.shape), int(offset))
    return copy_(x, prim.where(on_diagonal, value_like(value, old), old))


def uniform_(
    x: Tensor, min: float = -1.0, max: float = 1.0, seed: int = 0, name: str | None = None
) -> Tensor:
    """Fill this tensor with samples from `[min, max)`, as `fw.uniform` does, and return it."""
    return copy_(x, uniform(x.shape, x.dtype, min, max, seed))


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> Tensor:
    """Fill this tensor with samples from a normal distribution, and return it."""
    return copy_(x, normal(wrap(value_like(mean, x.value)), std, x.shape))


def detach_(x: Tensor) -> Tensor:
    """Drop this tensor's history, so that it stops gradients, and return it."""
    x.stop_gradient = True
    return x
