"""Look-ups whose table gets a row-sparse gradient from `backward`.

Every other derivative sees a plain gather.
"""

from collections.abc import Sequence

import prim
from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import GradientSlot, RowGradient
from framework.core.lazy import DEFERRER
from framework.core.levels import BASE_TAPE
from framework.core.node import Source
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from prim.dtypes import int64
from prim.layout import astype, reshaped
from prim.shapes import Shape, element_count
from prim.value import Value


class LookupSlot(GradientSlot):
    """Marks the rows that were looked up. Their cotangent is the table's gradient at `indices`."""

    __slots__ = ("alias", "indices", "table", "table_shape")

    def __init__(
        self, table: GradientSlot, table_shape: Shape, alias: Source, indices: Value
    ) -> None:
        super().__init__(keeps=False)
        self.table = table
        self.table_shape = table_shape
        self.alias = alias
        self.indices = indices

    def as_gradient(self, cotangent: Value) -> RowGradient:
        count = element_count(self.indices.shape)
        indices = astype(reshaped(self.indices, [count]), int64)
        rows = reshaped(cotangent, [count, *self.table_shape[1:]])
        return RowGradient(wrap(indices), wrap(rows))


def sparse_lookup(weight: Tensor, indices: Value) -> Value:
    """Gather `weight[indices]`. `backward` gives a leaf without hooks a `RowGradient`."""
    table = weight.value
    if type(table) is not Taped or table.level != BASE_TAPE or table.source[0].op is not None:
        return prim.gather(table, indices)
    # A value of its own, so that `backward` can block this use of the table and keep the others.
    # It is not deferred, as a table that a pending op refers to cannot be updated in place.
    deferring = DEFERRER.set(None)
    try:
        alias = prim.identity(table)
        rows = prim.gather(alias, indices)
    finally:
        DEFERRER.reset(deferring)
    if type(rows) is not Taped or rows.level != BASE_TAPE:
        return rows
    rows.source[0].slots = {
        0: LookupSlot(weight.gradient_slot(), table.shape, alias.source, indices)
    }
    return prim.identity(rows)


def lookups_on(path: BackwardSlice) -> dict[Source, LookupSlot]:
    """Find the look-ups under the path's roots, except in tables whose hooks need all rows."""
    return {
        (node, 0): slot
        for node in path.ancestors
        if node.slots and type(slot := node.slots.get(0)) is LookupSlot and not slot.table.hooks
    }


def ending_at(
    lookups: dict[Source, LookupSlot], path: BackwardSlice, roots: Sequence[Source]
) -> BackwardSlice:
    """Make the look-ups targets of `path`, with nothing flowing from them into their tables."""
    return BackwardSlice(
        roots, [*path.targets, *lookups], {slot.alias for slot in lookups.values()}
    )
