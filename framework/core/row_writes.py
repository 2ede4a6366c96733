"""Writes some rows of a tensor, at the cost of those rows if nothing else can see its buffer."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

import prim
from framework.core.atomic import NativeCall
from framework.core.device_array import DeviceArray, owns_memory
from framework.core.levels import innermost
from framework.core.placement import Array, on_place, place_of
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, staged_overwrite, stored, wrap
from prim.dtypes import float64
from prim.families.general import Primitive


class RowKernelOp(Primitive):
    """An op whose kernel is one of the backend's row kernels: native code, and not NumPy."""


class RowWriter(Primitive):
    """An op of (table, indices, rows) that gives the table with those rows replaced.

    `in_place(table, indices, rows)` checks its arguments, and returns the call that writes into
    the table itself. `copy(table)` returns a table that it can write into.
    """

    def __init__(
        self,
        name: str,
        *,
        in_place: Callable[..., NativeCall],
        copy: Callable[[Array], Array],
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self._in_place = in_place
        self._copy = copy

    def calls(self, tensor: Tensor, indices: Array, rows: Array) -> list[NativeCall]:
        """Prepare the calls that make the write. Until they are made, `tensor` is unchanged."""
        place = place_of(rows)
        # An optimizer's state may have yet to follow its parameter there.
        if place_of(stored(tensor)) == place and _is_sole_holder(tensor):
            return [self._in_place(innermost(stored(tensor)), indices, rows)]
        table = self._copy(on_place(innermost(stored(tensor)), place))
        write_rows = self._in_place(table, indices, rows)
        return [write_rows, (setattr, *staged_overwrite(tensor, table))]


def as_row_write(new: Symbol, old: Symbol) -> tuple[RowWriter, Symbol, Symbol] | None:
    """Return the op, the indices and the rows, if `new` is `old` with some rows replaced."""
    node = _origin(new).node
    if isinstance(node.op, RowWriter) and _origin(node.inputs[0]) is _origin(old):
        return node.op, node.inputs[1], node.inputs[2]
    return None


def _origin(symbol: Symbol) -> Symbol:
    while symbol.node.op in (prim.stop_gradient, prim.identity):
        symbol = symbol.node.inputs[0]
    return symbol


def _count_references(read: Callable[[Any], object], holder: object) -> int:
    return sys.getrefcount(read(holder))


# Measured, because what a count includes differs between versions of Python.
_ONE_HOLDER = _count_references(stored, wrap(np.zeros(1, float64)))
_inner = attrgetter("inner")


def _is_sole_holder(tensor: Tensor) -> bool:
    # Tapes, other tensors, views and exported buffers each refer to the array or to its wrapper.
    if _count_references(stored, tensor) != _ONE_HOLDER:
        return False
    value = stored(tensor)
    if type(value) is Taped:
        if value.source[0].op is not None or _count_references(_inner, value) != _ONE_HOLDER:
            return False
        value = value.inner
    if type(value) is DeviceArray:
        return owns_memory(value)
    return type(value) is np.ndarray and value.flags.owndata and value.flags.carray
