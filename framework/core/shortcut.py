"""The commonest eager call, an elementwise op on floating arrays, without the general dispatch.

`apply_unary` and `apply_binary` give what `op(...)` would give, or None if the call is not of that
kind.
"""

from functools import lru_cache
from typing import Any

from numpy import ndarray

import prim
from framework.core.device_array import DeviceArray
from framework.core.lazy import DEFERRER, Lazy, computed
from framework.core.levels import BASE_TAPE
from framework.core.taped import PAUSED_UP_TO, Taped, record, unread_by
from prim.dtypes import INEXACT_KINDS, DType
from prim.families import Elementwise
from prim.observers import OBSERVERS
from prim.op import Op
from prim.operand import LITERALS, RECORDER, Attrs
from prim.shapes import Shape, Type, broadcast_shapes
from prim.value import Value

_NO_ATTRS: Attrs = {}
_ARRAYS = frozenset({ndarray, Lazy, DeviceArray})


def apply_unary(op: Any, x: Value) -> Value | None:
    """Apply `op` to a floating array, on the base tape or off it."""
    deferrer = DEFERRER.get()
    if deferrer is not None and type(x) is Taped:
        out: Any = deferrer.repeat_unary(op, x, _NO_ATTRS)
        if out is not None:
            return out
    operand = x
    source = None
    if type(x) is Taped and x.level == BASE_TAPE:
        source = x.source
        x = x.inner
    if type(x) not in _ARRAYS or type(op) is not Elementwise or RECORDER.get() is not None:
        return None
    dtype = x.dtype
    if dtype.kind not in INEXACT_KINDS:
        return None
    # It waits however small it is, as in `apply_power`.
    if deferrer and (out := deferrer.defer(op, (operand,), _NO_ATTRS, True)) is not None:
        return out
    if type(x) is Lazy:
        x = x.array()
    out = op.run((x,), _NO_ATTRS)
    if source is None or PAUSED_UP_TO.get():
        return out
    placeholders = _placeholders(op, dtype, True, x.shape)
    if placeholders is None:
        return out
    x_type, out_types = placeholders
    return record(op, (x_type or x,), _NO_ATTRS, out_types or (out,), (source,), out, BASE_TAPE)


def apply_binary(op: Any, x: Value, y: Any, y_is_borrowed: bool = False) -> Value | None:
    """Apply `op` to a floating array and either an array of its dtype or a Python number.

    A borrowed `y` is the caller's, who may refill it, so the tape keeps a copy.
    """
    deferrer = DEFERRER.get()
    if deferrer is not None:
        out: Any = None
        if not y_is_borrowed:
            out = deferrer.repeat_binary(op, x, y)
        elif type(x) is Taped and type(y) in LITERALS:
            out = deferrer.repeat_with_number(op, x, y)
        if out is not None:
            return out
    left = x
    right = y
    x_source = y_source = None
    if type(x) is Taped and x.level == BASE_TAPE:
        x_source = x.source
        x = x.inner
    if type(y) is Taped and y.level == BASE_TAPE:
        y_source = y.source
        y = y.inner
    if type(x) not in _ARRAYS or type(op) is not Elementwise or RECORDER.get() is not None:
        return None
    dtype = x.dtype
    needs_no_promotion = y.dtype is dtype if type(y) in _ARRAYS else type(y) in LITERALS
    if not needs_no_promotion or dtype.kind not in INEXACT_KINDS:
        return None
    if deferrer is not None:
        if y_is_borrowed and type(right) is ndarray:
            right = y.copy("K")
        if (out := deferrer.defer(op, (left, right), _NO_ATTRS)) is not None:
            return out
    if type(x) is Lazy or type(y) is Lazy:
        x, y = computed((x, y))
    out = op.run((x, y), _NO_ATTRS)
    if not (x_source or y_source) or PAUSED_UP_TO.get():
        return out
    y_shape = None if type(y) in LITERALS else y.shape
    placeholders = _placeholders(
        op, dtype, x_source is not None, x.shape, y_source is not None, y_shape
    )
    if placeholders is None:
        return out
    x_type, y_type, out_types = placeholders
    if y_is_borrowed and y_type is None and type(y) is ndarray:
        y = y.copy("K")
    inputs = x_type or x, y_type or y
    return record(op, inputs, _NO_ATTRS, out_types or (out,), (x_source, y_source), out, BASE_TAPE)


def apply_to(op: Op, x: Value, attrs: Attrs) -> Any:
    """Apply any op of one operand. Unlike a call, this does not unpack the attributes."""
    if type(x) is not Taped:
        return op(x, **attrs)
    deferrer = DEFERRER.get()
    if deferrer is not None and (out := deferrer.repeat_unary(op, x, attrs)) is not None:
        return out
    return x.apply(op, (x,), attrs)


def apply_power(x: Value, exponent: Any) -> Value:
    """Raise to a number. Inside `auto_compile` that waits, however small an array is.

    Generated code and NumPy may round it apart, and `x**3 - c**3` must be 0 where `x` is `c`.
    """
    attrs = {"exponent": exponent}
    if type(x) in _ARRAYS and (deferrer := DEFERRER.get()) is not None and RECORDER.get() is None:
        deferred = deferrer.defer(prim.power, (x,), attrs, exponent != 2)
        if deferred is not None:
            return deferred
    return apply_to(prim.power, x, attrs)


def apply_stop_gradient(x: Value) -> Value:
    """Apply `stop_gradient`, which for an array needs no kernel."""
    inner = x.inner if type(x) is Taped and x.level == BASE_TAPE else x
    if type(inner) in (ndarray, DeviceArray) and RECORDER.get() is None and not OBSERVERS:
        return inner
    return prim.stop_gradient(x)


@lru_cache(maxsize=4096)
def _placeholders(op: Elementwise, dtype: DType, *operands: Any) -> tuple[Any, ...] | None:
    """Return the types that a node keeps in place of each operand and then of its outputs.

    `operands` holds, for each one, whether it is on the tape and then its shape, or None for a
    number. An entry is None where the value itself is kept. The result is None if the op leaves
    no node.
    """
    if not op.differentiable or op.returns is not None:
        return None
    shapes: tuple[Shape | None, ...] = operands[1::2]
    unread, reads_result = unread_by(op, *operands[::2])
    operand_types = [
        Type(shape, dtype) if k in unread and shape is not None else None
        for k, shape in enumerate(shapes)
    ]
    result_type = Type(broadcast_shapes(*(shape or () for shape in shapes)), dtype)
    return *operand_types, None if reads_result else (result_type,)
