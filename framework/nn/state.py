"""Changes to all of a layer's tensors at once. Each is checked first, and then made whole."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.conversion import to_declared_array
from framework.core.levels import innermost
from framework.core.lost_writes import take_lost_write
from framework.core.parameter import Parameter
from framework.core.placement import Array, as_array, on_place
from framework.core.places import Place
from framework.core.tensor import Tensor, held_array, staged_overwrite, stored, wrap
from framework.core.unset import is_unset
from prim.dtypes import DType
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.operand import recording


def load_state(
    tensors: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool, aliases: Collection[str]
) -> tuple[list[str], list[str]]:
    """Overwrite each tensor with the value under its key. Return missing and unexpected keys.

    A key in `aliases` is a second name. Paddle gives some of those to the wrong tensors, so one
    whose value does not fit is passed over if the state has the tensor under its own name too.
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"set_state_dict takes a dict like state_dict()'s, not a {type(state).__name__}."
        )
    missing = [key for key in tensors if key not in state]
    unexpected = [key for key in state if key not in tensors]
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"load_state_dict: the keys {missing} are missing and {unexpected} are unexpected. "
            "Nothing was changed. Pass strict=False to load the rest."
        )
    own_names = {id(tensors[key]) for key in tensors if key in state and key not in aliases}
    writes = {}
    with recording(None):
        for key, tensor in tensors.items():
            # A shared tensor's old value, under one key, must not undo a new one under another.
            if key not in state or (state[key] is tensor and id(tensor) in writes):
                continue
            array = to_declared_array(state[key], tensor.dtype, f"set_state_dict: {key!r}")
            if tensor.shape != array.shape:
                if key in aliases and id(tensor) in own_names:
                    continue
                raise ShapeError(
                    f"set_state_dict: {key!r} has shape {tensor.shape} in the layer but "
                    f"{list(array.shape)} in the state. Nothing was changed."
                )
            take_lost_write(tensor)
            writes[id(tensor)] = staged_overwrite(
                tensor, on_place(np.array(array, order="C"), tensor.place)
            )
    set_atomically(list(writes.values()))
    return missing, unexpected


def convert(tensors: Sequence[Tensor], place: Place | None, dtype: DType | None) -> None:
    """Move the tensors to a place, or give the floating ones a dtype, or both.

    A gradient moves with its tensor, and is dropped if the dtype changes.
    """
    if dtype is not None and dtype.kind != "f":
        raise DTypeError(f"A layer can be converted only to a floating dtype, not to {dtype}.")
    with recording(None):
        # All the copies come first, so that running out of memory changes nothing.
        changes = [change for x in tensors if (change := _converted(x, place, dtype))]
        for tensor, array, gradient in changes:
            stop_gradient = tensor.stop_gradient
            if isinstance(tensor, Parameter):
                tensor.clear_gradient(False)
            tensor.rebind(array)
            tensor.stop_gradient = stop_gradient
            if gradient is not None:
                tensor.grad = wrap(gradient)


def _converted(
    tensor: Tensor, place: Place | None, dtype: DType | None
) -> tuple[Tensor, Array, Array] | None:
    """Return a tensor with its new elements and gradient, or None if it stays as it is."""
    place = place or tensor.place
    is_cast = dtype is not None and tensor.dtype.kind == "f" and tensor.dtype != dtype
    if not is_cast and (place == tensor.place or is_unset(innermost(stored(tensor)))):
        return None
    array = on_place(held_array(tensor), place)
    if dtype is not None and is_cast:
        return tensor, as_array(astype(array, dtype)), None
    gradient = tensor.grad if isinstance(tensor, Parameter) and not tensor.stop_gradient else None
    return tensor, array, None if gradient is None else on_place(held_array(gradient), place)
