"""Proves, from the ops alone, that row i of a value depends on row i of a variable and on no other."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.symbol import GraphNode
from prim.families import Elementwise, Reduction
from prim.op import Flags
from prim.operand import Attrs


def keeps_rows_apart(node: GraphNode, varying: Flags) -> bool:
    """Whether each row of the result reads only the same row of the `varying` operands. Rows are axis 0."""
    op, attrs, out = node.op, node.attrs, node.outputs[0]
    operands = [x for x, varies in zip(node.inputs, varying, strict=True) if varies]
    if len(node.outputs) > 1 or not out.ndim or any(x.shape[:1] != out.shape[:1] for x in operands):
        return False
    if isinstance(op, Elementwise) or op is prim.broadcast_to:
        return all(x.ndim == out.ndim for x in operands)
    if isinstance(op, Reduction):
        return 0 not in attrs["axis"]
    if op in (prim.slice_axis, prim.unslice, prim.concat):
        return attrs["axis"] != 0
    if op is prim.transpose:
        return attrs["perm"][0] == 0
    if op is prim.matmul:
        # Beyond two dimensions axis 0 is a batch axis, which either operand may carry.
        return all(x.ndim == out.ndim for x in operands) and (out.ndim > 2 or not varying[1])
    return op is prim.reshape


def keeps_elements_apart(node: GraphNode, varying: Sequence[Any]) -> bool:
    """Whether each element of the result reads only the same element of the `varying` operands."""
    shape = node.outputs[0].shape
    same = all(x.shape == shape for x, varies in zip(node.inputs, varying, strict=True) if varies)
    return same and isinstance(node.op, Elementwise)


def with_rows(attrs: Attrs, rows: int) -> Attrs:
    """The attributes of an op that keeps rows apart, for another number of rows."""
    return {**attrs, "shape": (rows, *attrs["shape"][1:])} if "shape" in attrs else attrs
