"""Reads a symbolic tensor of sizes, such as `fw.shape(x)[0] * 2`, back as the dimensions that it stands for."""

from typing import Any

import numpy as np

import prim
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from prim.value import Value

# Their kernels work on arrays of Python objects, and so on symbolic dimensions.
_EXACT = {
    prim.add,
    prim.concat,
    prim.floor_divide,
    prim.multiply,
    prim.reshape,
    prim.slice_axis,
    prim.subtract,
}
_UNCHANGED = {prim.cast, prim.identity, prim.stop_gradient}


def listed_sizes(sizes: Tensor) -> Any:
    """`sizes.tolist()`, which in a Program may hold symbolic dimensions."""
    traced = _traced(sizes.value)
    return (sizes if traced is None else traced).tolist()


def _traced(value: Value) -> np.ndarray | None:
    if type(value) is not Symbol or value.dtype.kind != "i":
        return None
    op, attrs = value.node.op, value.node.attrs
    if op is prim.size_value or op is prim.constant:
        return np.array(attrs["size" if op is prim.size_value else "value"], object)
    if op not in _EXACT and op not in _UNCHANGED:
        return None
    operands = [_traced(operand) for operand in value.node.inputs]
    if any(operand is None for operand in operands):
        return None
    return operands[0] if op in _UNCHANGED else np.asarray(op.kernel(*operands, **attrs), object)
