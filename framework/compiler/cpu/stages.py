"""The two kinds of thing that an executable runs. Both work on a call's arrays, listed by slot."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import timeline
from framework.compiler.cpu.driver import LaunchTable, driver
from framework.compiler.cpu.lapack import blas_threads_for
from framework.compiler.cpu.rows.moves import take_rows
from framework.compiler.cpu.tiles.clocks import timing_tasks
from framework.compiler.fusion.op_calls import OpCall
from framework.compiler.fusion.views import Buffer, Sizes, View
from prim.dims import Size
from prim.dtypes import DType
from prim.families import PerMatrix
from prim.kernel_context import KERNEL_CONTEXT
from prim.observers import OBSERVERS
from prim.operand import RECORDER


def read_view(view: View, arrays: list[Any]) -> np.ndarray:
    """Return a view as an array for Python code."""
    return view.of(np.asarray(arrays[view.buffer.slot], order="C"))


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
        op, _, operands, buffers, _ = self.call
        attrs = self.call.attrs_for(sizes)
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
            self.call.check_result(array, buffer, sizes)
