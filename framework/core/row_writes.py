"""Gives some rows of a tensor new values, at the cost of those rows whenever nothing else can see its buffer."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from framework.core.atomic import NativeCall
from framework.core.levels import innermost
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from prim.families.general import Primitive


class RowWriter(Primitive):
    """An op of (table, indices, rows) that gives the table with those rows replaced.

    `in_place(table, indices, rows)` checks its arguments, and gives the call that writes into the table itself.
    """

    def __init__(
        self, name: str, *, in_place: Callable[..., NativeCall], **declaration: Any
    ) -> None:
        super().__init__(name, **declaration)
        self.in_place = in_place

    def calls(self, tensor: Tensor, indices: np.ndarray, rows: np.ndarray) -> list[NativeCall]:
        """The calls that make the write. Until they are made, `tensor` is unchanged."""
        if _is_sole_holder(tensor):
            return [self.in_place(innermost(tensor._held), indices, rows)]
        copy = np.array(innermost(tensor._held), order="C")
        return [
            self.in_place(copy, indices, rows),
            (setattr, tensor, "_held", tensor.successor(copy)),
        ]


def as_row_write(new: Symbol, old: Symbol) -> tuple[RowWriter, Symbol, Symbol] | None:
    """The op, the indices and the rows, if `new` is `old` with some rows replaced."""
    node = _origin(new).node
    if isinstance(node.op, RowWriter) and _origin(node.inputs[0]) is _origin(old):
        return node.op, node.inputs[1], node.inputs[2]
    return None


def _origin(symbol: Symbol) -> Symbol:
    while symbol.node.op in (prim.stop_gradient, prim.identity):
        symbol = symbol.node.inputs[0]
    return symbol


def _references(holder: Any, attribute: str) -> int:
    return sys.getrefcount(getattr(holder, attribute))


# Measured, because what a count includes differs between versions of Python.
_ONE_HOLDER = _references(wrap(np.zeros(1)), "_held")


def _is_sole_holder(tensor: Tensor) -> bool:
    # Tapes, other tensors, views and exported buffers each hold a reference to the array or to its wrapper.
    if _references(tensor, "_held") != _ONE_HOLDER:
        return False
    array = tensor._held
    if type(array) is Taped:
        if array.source[0].op is not None or _references(array, "inner") != _ONE_HOLDER:
            return False
        array = array.inner
    return type(array) is np.ndarray and array.flags.owndata and array.flags.carray
