"""Ops that act on each matrix of a batch alone."""

from collections.abc import Sequence
from typing import Any

from prim.axis_maps import AxisMap, broadcast_axes
from prim.families.general import Primitive
from prim.layout import align_batch, batch_all, broadcast
from prim.op import Flags, Rule
from prim.operand import Attrs
from prim.registry import register
from prim.shapes import Type, broadcast_shapes
from prim.value import Value


class PerMatrix(Primitive):
    """Acts on the last two axes of its operands. The others are a batch, which leads every result.

    The family supplies the axis map and batching. With `broadcasts`, the operands' batches need
    only broadcast together. `columns_of` names an operand whose columns the result's follow.
    """

    def __init__(
        self,
        name: str,
        *,
        broadcasts: bool = False,
        columns_of: int | None = None,
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self.broadcasts = broadcasts
        self.columns_of = columns_of

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> Any:
        batch = broadcast_axes([t.shape[:-2] for t in types])
        unfollowed = (None,) * len(types)
        columns = tuple(t.ndim - 1 if k == self.columns_of else None for k, t in enumerate(types))

        def map_for(result: Type) -> AxisMap:
            own_axes = result.ndim - len(batch)
            return (*batch, *(unfollowed, columns)[:own_axes])

        results = self.infer(types, attrs)
        return tuple(map(map_for, results)) if self.multiple else map_for(results)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        arrange = align_batch if self.broadcasts else batch_all
        return self(*arrange(operands, batched), **attrs)


def broadcast_batches(operands: Sequence[Value]) -> list[Value]:
    """Broadcast stacks of matrices to one batch shape."""
    batch = broadcast_shapes(*(x.shape[:-2] for x in operands))
    return [broadcast(x, (*batch, *x.shape[-2:])) for x in operands]


def per_matrix(name: str, *, numpy: Rule, **declaration: Any) -> PerMatrix:
    """Register a `PerMatrix` primitive."""
    return register(PerMatrix(name, kernel=numpy, **declaration))
