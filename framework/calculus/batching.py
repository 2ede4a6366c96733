"""Batching: a value that stands for many examples, each op applied once to all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.core.levels import Wrapper, refuse_escaped
from prim.dims import Size
from prim.errors import NotConcreteError
from prim.families import Composite
from prim.layout import broadcast
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class Shared(NamedTuple):
    """What a batching rule returns for a result that has no batch axis, because all examples share it."""

    value: Value


class Batched(Wrapper):
    """`inner` holds the examples along axis 0. The shape is that of one example."""

    __slots__ = ("dtype", "shape")
    is_batch = True

    def __init__(self, inner: Value, level: int) -> None:
        self.inner, self.level = inner, level
        self.shape, self.dtype = inner.shape[1:], inner.dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        batched = tuple(type(x) is Batched and x.level == self.level for x in operands)
        inners = [
            x.inner if has_batch else x for x, has_batch in zip(operands, batched, strict=True)
        ]
        result = op.batch(inners, batched, attrs)
        if type(result) is Shared:
            return result.value
        return (
            tuple(Batched(out, self.level) for out in result)
            if op.multiple
            else Batched(result, self.level)
        )

    def check_readable(self) -> None:
        refuse_escaped(self)
        raise NotConcreteError(
            "Inside vmap a tensor stands for all the examples, so Python cannot read or branch on it; "
            "use fw.where or fw.static.nn.cond, or return it"
        )


def unbatch(value: Value, level: int, size: Size) -> Value:
    """The examples along axis 0. A value that is the same for all of them is repeated."""
    if type(value) is Batched and value.level == level:
        return value.inner
    return broadcast(value, (size, *value.shape))
