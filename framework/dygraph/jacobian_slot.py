"""`Tensor.jac`: the Jacobian that has accumulated for a tensor, kept beside its gradient."""

from typing import Any

import prim
from framework.core.gradient_slot import GradientSlot
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_value
from prim.errors import ShapeError
from prim.shapes import type_of
from prim.value import Value


def jacobian_slot(tensor: Tensor) -> GradientSlot:
    """Return the slot of `.jac`, which compiled steps read and write as they do that of `.grad`."""
    slot = tensor.gradient_slot()
    if slot.jacobian is None:
        slot.jacobian = GradientSlot(keeps=True)
    return slot.jacobian


def get_jac(tensor: Tensor) -> Any:
    """The Jacobian that `fw.autojac` has accumulated, with one row for each objective, or None."""
    return jacobian_slot(tensor).gradient


def set_jac(tensor: Tensor, jacobian: Any) -> None:
    value = None if jacobian is None else prim.stop_gradient(as_value(jacobian))
    if value is not None:
        check_jacobian("jac", tensor, value)
    jacobian_slot(tensor).gradient = None if value is None else wrap(value)


def check_jacobian(caller: str, tensor: Tensor, jacobian: Value) -> None:
    """Refuse anything but a stack of gradients of `tensor`."""
    own = type_of(tensor.value)
    if not jacobian.ndim or (jacobian.shape[1:], jacobian.dtype) != own:
        raise ShapeError(
            f"{caller}: a Jacobian of a {own} tensor has one more axis, first; "
            f"got {type_of(jacobian)}."
        )
