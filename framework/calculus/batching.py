"""Batching: a value that stands for many examples, each op applied once to all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import prim
from framework.core.levels import Wrapper, refuse_escaped
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import NotConcreteError
from prim.families import Composite
from prim.layout import astype, broadcast
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class Shared(NamedTuple):
    """Marks a result of a batching rule that has no batch axis, since all examples share it."""

    value: Value


class Batched(Wrapper):
    """`inner` holds the examples along axis 0. The shape is that of one example."""

    __slots__ = ("dtype", "shape")
    is_batch = True

    def __init__(self, inner: Value, level: int) -> None:
        self.inner = inner
        self.level = level
        self.shape = inner.shape[1:]
        self.dtype = inner.dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        if isinstance(op, Composite) and not op.is_pending:
            return op.decompose(operands, attrs)
        batched = tuple(type(x) is Batched and x.level == self.level for x in operands)
        inners = [x.inner if flag else x for x, flag in zip(operands, batched, strict=True)]
        result = op.batch(inners, batched, attrs)
        if op.multiple and type(result) is not Shared:
            return tuple(map(self._wrap, result))
        return self._wrap(result)

    def _wrap(self, result: Value | Shared) -> Value:
        return result.value if isinstance(result, Shared) else Batched(result, self.level)

    def check_readable(self) -> None:
        refuse_escaped(self)
        raise NotConcreteError(
            "Inside vmap a tensor stands for all the examples, so Python cannot read or branch "
            "on it; use fw.where or fw.static.nn.cond, or return it"
        )


def unbatch(value: Value, level: int, size: Size) -> Value:
    """Lay the examples out along axis 0, repeating a value that is the same for all of them."""
    if type(value) is Batched and value.level == level:
        return value.inner
    return broadcast(value, (size, *value.shape))


def any_example(flags: Value) -> Value:
    """Tell where a flag is true for any of the examples along axis 0."""
    return prim.reduce_sum(astype(flags, int64), axis=(0,), keepdims=False) > 0
