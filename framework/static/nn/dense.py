"""A layer and its parameters in one call, as static Programs often spell it."""

from collections.abc import Sequence
from typing import Any

from framework import nn, ops
from framework.core.tensor import Tensor
from framework.nn.parameters import create_parameter
from framework.programs.mode import static_program
from prim.dims import Dim
from prim.errors import ShapeError
from prim.shapes import element_count


def fc(
    x: Tensor | Sequence[Tensor],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: Any = None,
    bias_attr: Any = None,
    activation: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Add a fully connected layer, with new parameters, to the static Program.

    The axes from `num_flatten_dims` on are the features. Several inputs each get a weight, and
    their products are summed. `activation` names a function of `nn.functional`.
    """
    if static_program() is None:
        raise RuntimeError(
            "static.nn.fc: no Program is being built. In eager or compiled code, use nn.Linear."
        )
    if activation is not None and not hasattr(nn.functional, activation):
        raise ValueError(f"static.nn.fc: nn.functional has no activation {activation!r}.")
    inputs = [
        _flattened(part, num_flatten_dims) for part in (x if isinstance(x, Sequence) else [x])
    ]
    attrs = weight_attr if isinstance(weight_attr, list | tuple) else [weight_attr] * len(inputs)
    if not inputs or len(attrs) != len(inputs):
        raise ValueError(
            f"static.nn.fc: there are {len(inputs)} inputs and {len(attrs)} entries in weight_attr."
        )
    weights = [
        create_parameter([part.shape[-1], size], part.dtype, attr=attr)
        for part, attr in zip(inputs, attrs, strict=True)
    ]
    first, *others = map(ops.matmul, inputs, weights)
    result = sum(others, first)
    if bias_attr is not False:
        result = result + create_parameter([size], result.dtype, attr=bias_attr, is_bias=True)
    return result if activation is None else getattr(nn.functional, activation)(result)


def _flattened(x: Tensor, start: int) -> Tensor:
    shape = x.value.shape
    if not 0 < abs(start) < len(shape) or isinstance(element_count(shape[start:]), Dim):
        raise ShapeError(
            f"static.nn.fc: num_flatten_dims={start} must split {list(x.shape)} into rows and "
            "features of known size."
        )
    return ops.flatten(x, start)
