"""The two kinds of thing that an executable runs. Both work on a call's arrays, listed by slot."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import timeline
from framework.compiler.cpu.driver import LaunchTable, driver
from framework.compiler.cpu.lapack import blas_threads_for
from framework.compiler.cpu.rows.moves import take_rows
from framework.compiler.cpu.tiles.clocks import timing_tasks
from framework.compiler.fusion.schedule import OpCall
from framework.compiler.fusion.views import Buffer, Sizes, View
from prim.dims import Dim, Size, substitute
from prim.dtypes import DType
from prim.errors import DTypeError, ShapeError
from prim.families import PerMatrix
from prim.kernel_context import KERNEL_CONTEXT
from prim.observers import OBSERVERS
from prim.operand import RECORDER


def read_view(view: View, arrays: list[Any]) -> np.ndarray:
    """Return a view as an array for Python code."""
    return view.of(np.asarray(arrays[view.buffer.slot], order="C"))


def type_mismatch(what: str, array: np.ndarray, buffer: Buffer) -> Exception:
    """Make the error for an array that native code would misread."""
    error = ShapeError if array.dtype == buffer.dtype else DTypeError
    return error(
        f"{what} is {array.dtype}{list(array.shape)}, "
        f"but the graph declares {buffer.dtype}{list(buffer.shape)}."
    )


class NativeStage(NamedTuple):
    """Consecutive launches, which run in one native call.

    Attributes:
        received: The slots of arrays from Python, which it first makes contiguous.
        created: The slot and the type of each array that it first makes.
        released: The slots that nothing later needs.
    """

    table: LaunchTable
    labels: list[str]
    received: list[int]
    created: list[tuple[int, Sizes, DType]]
    released: list[int]

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        as_array = np.asarray
        for slot in self.received:
            arrays[slot] = as_array(arrays[slot], None, "C")
        KERNEL_CONTEXT.copy().run(self._make_arrays, arrays)
        addresses = self.table.addresses
        if not OBSERVERS:
            driver()(addresses[0], len(addresses), arrays)
            return
        for label, address in zip(self.labels, addresses, strict=True):
            with timeline.Span("kernel", label), timing_tasks():
                driver()(address, 1, arrays)

    def _make_arrays(self, arrays: list[Any]) -> None:
        empty = np.empty
        for slot, shape, dtype in self.created:
            arrays[slot] = empty(shape, dtype)


class PythonStage(NamedTuple):
    """One call of an op's own kernel. `released` are the slots that nothing later needs."""

    call: OpCall
    released: list[int]

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        """Call the kernel. `sizes` holds the dimensions that depend on data, and gains new ones."""
        op, attrs, operands, buffers, _ = self.call
        if sizes:
            attrs = {name: substitute(value, sizes) for name, value in attrs.items()}
        token = RECORDER.set(None)
        try:
            values = [
                arrays[x.slot] if isinstance(x, Buffer) else read_view(x, arrays) for x in operands
            ]
            with blas_threads_for(values[0]) if isinstance(op, PerMatrix) else nullcontext():
                results = take_rows(*values) if op is prim.gather else op.run(values, attrs)
        finally:
            RECORDER.reset(token)
        for buffer, result in zip(buffers, results if op.multiple else [results], strict=True):
            array = arrays[buffer.slot] = np.asarray(result)
            fits = array.shape == buffer.shape or _bind_sizes(sizes, buffer.shape, array.shape)
            if not fits or array.dtype != buffer.dtype:
                raise type_mismatch(f"The result of {op.name}", array, buffer)


def _bind_sizes(sizes: dict[str, Size], declared: Sequence[Size], found: Sizes) -> bool:
    """Note the dimensions that a shape reveals, and say whether it has the declared others."""
    if len(found) != len(declared):
        return False
    for size, actual in zip(declared, found, strict=True):
        if not isinstance(size, Dim):
            if size != actual:
                return False
        elif size.variable:
            sizes.setdefault(size.variable, actual)
    return True
