"""What a trace may assume about a tensor that it reads."""

from typing import Any, TypeAlias

import numpy as np

from framework.core.device_array import DeviceArray
from framework.core.gradient_slot import GradientSlot, gradient_parts
from framework.core.levels import BASE_TAPE
from framework.core.placement import place_of
from framework.core.places import CPU
from framework.core.taped import Taped, tape_of
from framework.core.tensor import stored
from prim.shapes import Type, type_of
from prim.value import Value

# A shape, a dtype, a role in gradients, hooks and a place. A plain tuple, as each call makes many.
Traits: TypeAlias = tuple[Any, ...]

_CONSTANT = "a constant"
_LEAF = "a leaf that needs a gradient"
_COMPUTED = "a result that needs a gradient"


def traits(value: Value) -> Traits:
    """Return the traits of a tensor that holds `value`."""
    if type(value) is np.ndarray:
        return value.shape, value.dtype, _CONSTANT, (), CPU
    if type(value) is DeviceArray:
        return value.shape, value.dtype, _CONSTANT, (), value.place
    if type(value) is Taped and value.level == BASE_TAPE:
        inner = value.inner
        place = CPU if type(inner) is np.ndarray else place_of(inner)
        node = value.source[0]
        if node.op is not None:
            return inner.shape, inner.dtype, _COMPUTED, (), place
        hooks = tuple(node.slots[0].hooks) if node.slots else ()
        return inner.shape, inner.dtype, _LEAF, hooks, place
    role = _CONSTANT if tape_of(value) is None else _COMPUTED
    return value.shape, value.dtype, role, (), place_of(value)


def has_only_moved(old: Traits, new: Traits) -> bool:
    """Tell whether two tensors' traits are the same but for their place, which is the last."""
    return old[:-1] == new[:-1]


def describe_traits(old: Traits, new: Traits) -> str:
    """Name the first difference between two tensors' traits, as the end of a sentence."""
    old_shape, old_dtype, old_role, _, old_place, *_ = old
    new_shape, new_dtype, new_role, _, new_place, *_ = new
    if old_shape != new_shape:
        return f"changed shape from {list(old_shape)} to {list(new_shape)}"
    if old_dtype != new_dtype:
        return f"changed dtype from {old_dtype} to {new_dtype}"
    if old_place != new_place:
        return f"moved from {old_place} to {new_place}"
    return f"was {old_role} and is now {new_role}" if old_role != new_role else "has other hooks"


def gradient_types(slot: GradientSlot | None) -> list[Type]:
    """List the types of the tensors that make up the gradient in a slot."""
    return [] if slot is None else [type_of(stored(part)) for part in gradient_parts(slot.held)]
