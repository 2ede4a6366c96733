"""Says where a value is, and moves it.

Ops themselves take a NumPy array beside a device array, since rules make their constants on the
host. That users' tensors share one place is checked where they enter the library.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import prim
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray, download, upload
from framework.core.levels import innermost
from framework.core.places import CPU, CUDAPlace, Place, as_place, default_place
from framework.core.symbol import Symbol
from prim import layout
from prim.axis_maps import leading_axes
from prim.dtypes import DType
from prim.errors import NotConcreteError, user_line
from prim.families import LinearOp
from prim.operand import RECORDER
from prim.shapes import Shape
from prim.value import Value

# The elements of a value, on either kind of place.
Array: TypeAlias = Any

# Inside a public function whose tensors are known to share a place: that place.
CALL_PLACE: ContextVar[Place | None] = ContextVar("call_place", default=None)


class PlaceError(ValueError):
    """Tensors that must be in one place are in two."""


class DeviceType(NamedTuple):
    """What the tape keeps of a leaf on a GPU, so that its gradient ends up there."""

    shape: Shape
    dtype: DType
    place: CUDAPlace

    @property
    def ndim(self) -> int:
        return len(self.shape)


def place_of(value: Any) -> Place:
    """Return the place of a value. That of a symbol is where its graph is known to run."""
    if not DEVICES:
        return CPU
    if type(value) is DeviceArray:
        return value.place
    data = innermost(value)
    if type(data) is Symbol:
        return getattr(data.graph, "place", None) or default_place()
    return getattr(data, "place", CPU)


def creation_place() -> Place:
    """Return where a tensor goes that is made from no other."""
    return CALL_PLACE.get() or default_place()


def common_place(caller: str, values: Iterable[Any]) -> Place | None:
    """Return the one place of some tensors' values, or None if there are none."""
    places = dict.fromkeys(map(place_of, values))
    if len(places) > 1:
        first, second, *_ = places
        raise mixed_places(caller, first, second)
    return next(iter(places), None)


def mixed_places(caller: str, first: Place, second: Place) -> PlaceError:
    """Make the error for tensors in two places."""
    return PlaceError(
        f"{caller}: one tensor is on {first} and another on {second} (at {user_line()}). "
        "Move one with .cuda(), .cpu() or .to(place)."
    )


def device_among(caller: str, arrays: Iterable[Any]) -> Place:
    """Return the GPU that holds some of the arrays, or the CPU if none does."""
    on_device = (x for x in arrays if getattr(x, "place", CPU) != CPU)
    return common_place(caller, on_device) or CPU


def as_array(value: Any) -> Array:
    """Do as `np.asarray`, but leave an array that is on a GPU there."""
    if getattr(value, "place", CPU) == CPU:
        return np.asarray(value)
    return value if type(value) is DeviceArray else value.array()


def on_host(value: Any) -> np.ndarray:
    """Do as `np.asarray`, and copy an array that is on a GPU."""
    array = as_array(value)
    return download(array) if type(array) is DeviceArray else array


def on_place(array: Any, place: Place) -> Array:
    """Return an array in `place`, which is a copy unless it is there already."""
    if type(array) is DeviceArray and array.place == place:
        return array
    return upload(on_host(array), place) if isinstance(place, CUDAPlace) else on_host(array)


def subarray(array: Array, position: int) -> Array:
    """View `array[position]`, for a position that it has."""
    if type(array) is not DeviceArray:
        return array[position, ...]
    address = array.address + position * array.strides[0] * array.dtype.itemsize
    row = array.shape[1:], array.strides[1:], array.dtype
    return DeviceArray(array.place, array.memory, address, *row)


def stack_arrays(arrays: Iterable[Array]) -> Array:
    """Join arrays along a new first axis."""
    return prim.concat(*(layout.expand_dims(x, 0) for x in arrays), axis=0)


class _Transfer(LinearOp):
    # No place's kernel table is to see it.
    reentrant = True


# It is applied only at once, so no graph holds it and it is not registered.
_transfer: LinearOp = _Transfer(
    "transfer",
    doc="Copy the operand from the place `source` to the place `target`.",
    kernel=lambda x, *, source, target: on_place(x, target),
    infer=lambda x, **_: x,
    axis_map=lambda x, **_: leading_axes(x.ndim, x.ndim),
    transpose=lambda g, _x, *, source, target: moved(g, source),
    batch=lambda _, x, **attrs: _transfer(x, **attrs),
)


def moved(value: Value, place: Place) -> Value:
    """Return `value` in `place`, with its derivatives. While a graph is recorded, do nothing."""
    source = place_of(value)
    if source == place or RECORDER.get() is not None:
        return value
    return _transfer(value, source=source, target=place)


def beside(value: Value, other: Any) -> Value:
    """Return `value` in the place of `other`."""
    return moved(value, place_of(other)) if DEVICES else value


def zeros_beside(x: Any) -> Value:
    """Make zeros of the type of `x`, in its place."""
    return beside(layout.zeros_like(x), x)


def ones_beside(x: Any) -> Value:
    """Make ones of the type of `x`, in its place."""
    return beside(layout.ones_like(x), x)


def requested_place(place: Any) -> Place:
    """Resolve a place that the user names. A function that is being traced has only its own."""
    requested = as_place(place)
    program = RECORDER.get()
    if getattr(program, "replays_call", False):
        own = getattr(program, "place", None) or default_place()
        if own != requested:
            raise NotConcreteError(f"A trace on {own} cannot also have a tensor on {requested}")
    return requested
