"""Methods that give a tensor a new value or cut its history."""

import prim
from framework.core.conversion import to_declared_array
from framework.core.tensor import Tensor, constant, wrap
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError
from prim.layout import astype

__all__: list[str] = []


def detach(x: Tensor) -> Tensor:
    """A tensor with the same elements and no history."""
    return wrap(prim.stop_gradient(x.value))


def set_value(x: Tensor, value: TensorLike) -> None:
    """Replace the elements with those of `value`, which has the same shape. A leaf stays a leaf."""
    if isinstance(value, Tensor):
        new = astype(value.value, x.dtype)
    else:
        new = constant(to_declared_array(value, x.dtype, "The tensor").copy())
    if new.shape != x.value.shape:
        raise ShapeError(f"set_value: the tensor has shape {x.shape} but the value has {list(new.shape)}.")
    x.overwrite(new)
