"""Conversion between a network's parameters and one vector."""

from collections.abc import Iterable

from framework import ops
from framework.core.tensor import Tensor
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError


def parameters_to_vector(parameters: Iterable[Tensor], name: str | None = None) -> Tensor:
    """Flatten the parameters and join them into one vector, through which gradients flow."""
    return ops.concat([ops.flatten(param) for param in parameters])


def vector_to_parameters(
    vec: TensorLike, parameters: Iterable[Tensor], name: str | None = None
) -> None:
    """Copy the elements of `vec` into the parameters, in the order of `parameters_to_vector`.

    Each parameter keeps its dtype.
    """
    vector = vec if isinstance(vec, Tensor) else ops.to_tensor(vec, "float64")
    params = list(parameters)
    sizes = [param.size for param in params]
    if vector.shape != [sum(sizes)]:
        raise ShapeError(
            f"vector_to_parameters: the parameters need shape {[sum(sizes)]}, "
            f"but vec has {vector.shape}."
        )
    for param, piece in zip(params, ops.split(vector.detach(), sizes), strict=True):
        param.set_value(piece.reshape(param.shape).astype(param.dtype))
