"""The commonest eager call, an elementwise op on floating arrays, without the general dispatch.

Each function gives what `op(...)` would give, or None if the call is not of that kind.
"""

from functools import lru_cache
from typing import Any

from numpy import ndarray

from framework.core.levels import BASE_TAPE
from framework.core.node import Node
from framework.core.taped import PAUSED_UP_TO, Taped
from prim.dtypes import DType
from prim.families import Elementwise
from prim.operand import LITERALS, RECORDER, Attrs
from prim.shapes import Shape, Type, broadcast_shapes
from prim.value import Value

_NO_ATTRS: Attrs = {}


def apply_unary(op: Any, x: Value) -> Value:
    """`op(x)` for a floating array, on the base tape or off it."""
    source = None
    if type(x) is Taped and x.level == BASE_TAPE:
        x, source = x.inner, x.source
    if (
        type(x) is not ndarray
        or x.dtype.kind != "f"
        or type(op) is not Elementwise
        or RECORDER.get() is not None
    ):
        return None
    out = op.run((x,), _NO_ATTRS)
    if (
        source is None
        or PAUSED_UP_TO.get()
        or (unread := _unread(op, x.dtype, True, x.shape)) is None
    ):
        return out
    x_type, outputs = unread
    return Taped(
        out, (Node(op, (x_type or x,), _NO_ATTRS, outputs or (out,), (source,)), 0), BASE_TAPE
    )


def apply_binary(op: Any, x: Value, y: Value) -> Value:
    """`op(x, y)` for a floating array and either an array of its dtype or a Python number."""
    x_source = y_source = None
    if type(x) is Taped and x.level == BASE_TAPE:
        x, x_source = x.inner, x.source
    if type(y) is Taped and y.level == BASE_TAPE:
        y, y_source = y.inner, y.source
    if type(x) is not ndarray or type(op) is not Elementwise or RECORDER.get() is not None:
        return None
    dtype = x.dtype
    if dtype.kind != "f" or not (y.dtype is dtype if type(y) is ndarray else type(y) in LITERALS):
        return None
    out = op.run((x, y), _NO_ATTRS)
    if not (x_source or y_source) or PAUSED_UP_TO.get():
        return out
    y_shape = y.shape if type(y) is ndarray else None
    if (
        unread := _unread(op, dtype, x_source is not None, x.shape, y_source is not None, y_shape)
    ) is None:
        return out
    x_type, y_type, outputs = unread
    node = Node(op, (x_type or x, y_type or y), _NO_ATTRS, outputs or (out,), (x_source, y_source))
    return Taped(out, (node, 0), BASE_TAPE)


@lru_cache(maxsize=4096)
def _unread(op: Elementwise, dtype: DType, *operands: Any) -> tuple[Any, ...] | None:
    """What a node keeps in place of each operand, and of its outputs, that the rule does not read.

    `operands` holds, for each one, whether it is on the tape and then its shape, or None for a number.
    An entry of the result is None where the value itself is kept. There is no result if there is no node.
    """
    if not op.differentiable or op.returns is not None:
        return None
    shapes: tuple[Shape | None, ...] = operands[1::2]
    reads, reads_out = op.saves(operands[::2])
    types = [
        None if read or shape is None else Type(shape, dtype)
        for read, shape in zip(reads, shapes, strict=True)
    ]
    return *types, None if reads_out else (
        Type(broadcast_shapes(*(shape or () for shape in shapes)), dtype),
    )
