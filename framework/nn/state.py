"""Changes to all of a layer's tensors at once. Each is checked first, and then made whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.conversion import to_declared_array
from framework.core.lost_writes import take_lost_write
from framework.core.parameter import Parameter
from framework.core.tensor import Tensor, staged_overwrite
from prim.dtypes import DType
from prim.errors import DTypeError, ShapeError
from prim.operand import recording


def load_state(
    tensors: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool
) -> tuple[list[str], list[str]]:
    """Overwrite each tensor with the value under its key. Return missing and unexpected keys."""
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
    writes = []
    with recording(None):
        for key, tensor in tensors.items():
            if key not in state:
                continue
            array = to_declared_array(state[key], tensor.dtype, f"set_state_dict: {key!r}")
            if tensor.shape != array.shape:
                raise ShapeError(
                    f"set_state_dict: {key!r} has shape {tensor.shape} in the layer but "
                    f"{list(array.shape)} in the state. Nothing was changed."
                )
            take_lost_write(tensor)
            writes.append(staged_overwrite(tensor, np.array(array, order="C")))
    set_atomically(writes)
    return missing, unexpected


def convert_floats(tensors: Sequence[Tensor], dtype: DType) -> None:
    """Give the floating tensors another dtype. Gradients that they hold are dropped."""
    if dtype.kind != "f":
        raise DTypeError(f"A layer can be converted only to a floating dtype, not to {dtype}.")
    with recording(None):
        for tensor in tensors:
            if tensor.dtype.kind == "f" and tensor.dtype != dtype:
                stop_gradient = tensor.stop_gradient
                if isinstance(tensor, Parameter):
                    tensor.clear_gradient(False)
                tensor.rebind(tensor.array().astype(dtype))
                tensor.stop_gradient = stop_gradient
