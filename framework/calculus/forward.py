"""Forward mode: a value that carries its tangent along."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.core.levels import Wrapper, refuse_escaped
from prim.families import Composite
from prim.observed_arrays import apply_rule
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class Dual(Wrapper):
    """`inner` and its `tangent`. A value whose tangent is identically zero is simply not wrapped."""

    __slots__ = ("dtype", "shape", "tangent")

    def __init__(self, inner: Value, tangent: Value, level: int) -> None:
        self.inner, self.tangent, self.level = inner, tangent, level
        self.shape, self.dtype = inner.shape, inner.dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        primals, tangents = zip(*(split_dual(x, self.level) for x in operands), strict=True)
        result = op(*primals, **attrs)
        if not op.differentiable or not (op.multiple or result.dtype.kind == "f"):
            return result
        with np.errstate(all="ignore"):
            tangent = apply_rule("jvp", op, op.jvp, tangents, primals, result, attrs)
        if op.multiple:
            return tuple(
                make_dual(out, t, self.level) for out, t in zip(result, tangent, strict=True)
            )
        return make_dual(result, tangent, self.level)


def make_dual(primal: Value, tangent: Value, level: int) -> Value:
    """`primal` with a tangent, which may be None."""
    return primal if tangent is None else Dual(primal, tangent, level)


def split_dual(value: Value, level: int) -> tuple[Value, Value]:
    """The primal, and the tangent at that level or None."""
    if type(value) is Dual and value.level == level:
        return value.inner, value.tangent
    return value, None
