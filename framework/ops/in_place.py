"""Methods that give a tensor a new value or cut its history."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import prim
from framework.core.conversion import as_unmasked_array, to_declared_array
from framework.core.lost_writes import take_lost_write
from framework.core.program import current_program
from framework.core.shortcut import apply_stop_gradient
from framework.core.taped import PAUSED_UP_TO, tape_of
from framework.core.tensor import Tensor, constant, wrap
from framework.core.views import DETACH, as_view, link_of, set_link
from framework.ops.arguments import TensorLike, as_value, value_like
from framework.ops.checking import check_name, checked
from framework.ops.indexing import ITEMS, SELECTION, with_items
from framework.ops.write_back import acts_as_alias, become_view, refresh, write_back
from prim.composites.lookups import coordinates
from prim.dtypes import is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, broadcast, reshaped
from prim.operand import recording
from prim.shapes import same_shape
from prim.value import Value

__all__: list[str] = []

# A tensor can take a result of its own kind of dtype, or of an earlier one.
_KINDS = "buifc"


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
        new = value_like(value, old)
    else:
        new = constant(to_declared_array(value, x.dtype, "The tensor").copy())
    if new.shape != old.shape:
        raise ShapeError(
            f"set_value: the tensor has shape {x.shape} but the value has {list(new.shape)}."
        )
    write_back(x, new, Tensor.overwrite)


def _is_trained_leaf(what: str, x: Tensor) -> bool:
    """Tell whether `x` is a leaf that needs a gradient, and refuse one while the tape is on."""
    taped = tape_of(x.value)
    if taped is None or not x.is_leaf:
        return False
    if taped.level > PAUSED_UP_TO.get():
        raise ValueError(
            f"{what} would change a leaf that needs a gradient. "
            "Do it under fw.no_grad(), or on a clone() of the leaf."
        )
    return True


def _update(what: str, x: Tensor, new: Value) -> None:
    """Give `x` a value that was computed from it, which outside `no_grad` keeps its history."""
    if _is_trained_leaf(what, x):
        x.overwrite(new)
    else:
        x.rebind(new)


@checked
def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    """Carry out `x[key] = value`. Where an index repeats, the last value wins."""
    if key is ... or (type(key) is slice and key.start is key.stop is key.step is None):
        take_lost_write(x)
    old = refresh(x)
    new = with_items(old, key, value_like(value, old))
    write_back(x, new, functools.partial(_update, "Item assignment"))


def same_type(name: str, x: Tensor, result: Tensor) -> None:
    """Give `x` a result that has its shape and fits its dtype."""
    old = x.value
    new = result.value
    if _KINDS.index(new.dtype.kind) > _KINDS.index(old.dtype.kind):
        raise DTypeError(
            f"{name}: the result is {new.dtype}, which a tensor of {old.dtype} cannot hold."
        )
    _check_shape(name, x, new)
    write_back(x, astype(reshaped(new, old.shape), old.dtype), functools.partial(_update, name))


def new_dtype(name: str, x: Tensor, result: Tensor) -> None:
    """Give `x` a result that has its shape. If the dtype is another, a view then stands alone."""
    if result.dtype == x.dtype:
        same_type(name, x, result)
        return
    _check_shape(name, x, result.value)
    is_trained = _is_trained_leaf(name, x)
    set_link(x, None)
    write_back(x, result.value, Tensor.rebind)
    if is_trained and is_inexact(result.dtype):
        x.stop_gradient = False


def new_shape(name: str, x: Tensor, view: Tensor) -> None:
    """Make `x` into a reshaped or transposed view of itself."""
    become_view(x, view, functools.partial(_update, name))


def maybe_flattened(name: str, x: Tensor, result: Tensor) -> None:
    """Give `x` a result that has its shape, or else that of `x` flattened."""
    same_type(name, x, result.reshape(x.shape))
    if result.ndim != x.ndim:
        new_shape(name, x, x.flatten())


def _check_shape(name: str, x: Tensor, new: Value) -> None:
    if not same_shape(new.shape, x.value.shape):
        raise ShapeError(
            f"{name}: the result has shape {list(new.shape)}, but the tensor has {x.shape}."
        )


def in_place(
    function: Callable[..., Tensor],
    store: Callable[[str, Tensor, Tensor], None] = same_type,
    target: int = 0,
) -> Callable[..., Tensor]:
    """Make the variant of `function` that gives its result to argument number `target`.

    `store` checks that the result fits that tensor, and hands it over.
    """
    name = f"{function.__name__}_"
    keyword = list(inspect.signature(function).parameters)[target]

    @functools.wraps(function)
    def variant(*args: Any, **kwargs: Any) -> Tensor:
        x = args[target] if len(args) > target else kwargs.get(keyword, kwargs.get("input"))
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} changes {keyword}, which must be a tensor, not {x!r}.")
        refresh(x)
        store(name, x, function(*args, **kwargs))
        return x

    variant.__name__ = variant.__qualname__ = name
    variant.__doc__ = f"Apply `{function.__name__}` in place to `{keyword}`, and return that."
    return variant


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


def fill_diagonal_(
    x: Tensor, value: float, offset: int = 0, wrap: bool = False, name: str | None = None
) -> Tensor:
    """Set diagonal `offset` of a matrix, or the main one of a cube, to `value`. Return the tensor.

    With `wrap`, the diagonal of a tall matrix starts again after one row has been left out.
    """
    check_name(name)
    old = refresh(x)
    if old.ndim < 2 or (old.ndim > 2 and (offset or len(set(old.shape)) > 1)):
        raise ShapeError(
            "fill_diagonal_: the tensor must be a matrix, or a cube with no offset, "
            f"but has shape {x.shape}."
        )
    rows, *others = (coordinates(old.shape, axis) for axis in range(old.ndim))
    if wrap and old.ndim == 2:
        rows = prim.remainder(rows, value_like(old.shape[1] + 1, rows))
        rows = prim.select(rows < value_like(old.shape[1], rows), rows, -1 - int(offset))
    matches = (prim.equal(rows + int(offset), other) for other in others)
    on_diagonal = functools.reduce(prim.bitwise_and, matches)
    return copy_(x, prim.where(on_diagonal, value_like(value, old), old))


def apply_(x: Tensor, func: Callable[[Tensor], Tensor]) -> Tensor:
    """Replace the elements with those of `func(x)`, and return this tensor."""
    refresh(x)
    same_type("apply_", x, wrap(as_value(func(x))))
    return x


def detach_(x: Tensor) -> Tensor:
    """Drop this tensor's history, so that it stops gradients, and return it."""
    x.stop_gradient = True
    return x
