"""The commonest eager call, an elementwise op on floating arrays, without the general dispatch.

Each function gives what `op(...)` would give, or None if the call is not of that kind.
"""

from typing import Any

from numpy import ndarray

from framework.core.levels import BASE_TAPE
from framework.core.node import Node, Source
from framework.core.taped import PAUSED_UP_TO, Taped, saved_by
from prim.families import Elementwise
from prim.operand import LITERALS, RECORDER, Attrs, Value
from prim.shapes import Type

_NO_ATTRS: Attrs = {}
_new = tuple.__new__  # Skips NamedTuple's Python-level constructor.


def apply_unary(op: Any, x: Value) -> Value:
    """`op(x)` for a floating array, on the base tape or off it."""
    source = None
    if type(x) is Taped and x.level == BASE_TAPE:
        x, source = x.inner, x.source
    if type(x) is not ndarray or x.dtype.kind != "f" or type(op) is not Elementwise or RECORDER.get() is not None:
        return None
    out = op.run((x,), _NO_ATTRS)
    if source is None or not op.differentiable or op.returns is not None or PAUSED_UP_TO.get():
        return out
    (reads_x,), reads_out = saved_by(op, (True,))
    known = _new(Type, (x.shape, x.dtype))
    node = Node(op, (x if reads_x else known,), _NO_ATTRS, (out if reads_out else known,), (source,))
    return Taped(out, (node, 0), BASE_TAPE)


def apply_binary(op: Any, x: Value, y: Value) -> Value:
    """`op(x, y)` for a floating array and either an array of its dtype or a Python number."""
    x_source: Source | None = None
    y_source: Source | None = None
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
    if not (x_source or y_source) or not op.differentiable or op.returns is not None or PAUSED_UP_TO.get():
        return out
    (reads_x, reads_y), reads_out = saved_by(op, (x_source is not None, y_source is not None))
    shape = out.shape
    known = _new(Type, (shape, dtype))
    if not reads_x:
        x = known if x.shape == shape else Type(x.shape, dtype)
    if not reads_y and type(y) is ndarray:
        y = known if y.shape == shape else Type(y.shape, dtype)
    return Taped(out, (Node(op, (x, y), _NO_ATTRS, (out if reads_out else known,), (x_source, y_source)), 0), BASE_TAPE)
