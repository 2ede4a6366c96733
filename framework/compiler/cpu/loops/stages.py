"""The two kinds of thing that a plan runs. Both work on a call's list of arrays, indexed by slot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import timeline
from framework.compiler.cpu.loops.kernels import Code, Kernel, Launch, driver, table_entry
from framework.compiler.cpu.loops.recycling import RECYCLER, SMALLEST_BYTES
from framework.compiler.cpu.loops.schedule import Fallback
from framework.compiler.cpu.loops.views import Buffer, Sizes, View
from framework.compiler.cpu.rows import take_rows
from prim.dims import Dim, Size, substitute
from prim.dtypes import DType, int64
from prim.errors import DTypeError, ShapeError
from prim.operand import RECORDER


def read(value: View | Buffer, arrays: list[Any]) -> np.ndarray:
    """A value as an array for Python code."""
    if isinstance(value, Buffer):
        return arrays[value.slot]
    return value.of(np.asarray(arrays[value.buffer.slot], order="C"))


def mismatch(what: str, array: np.ndarray, buffer: Buffer) -> Exception:
    """The error for an array that native code would misread."""
    error = ShapeError if array.dtype == buffer.dtype else DTypeError
    return error(
        f"{what} is {array.dtype}{list(array.shape)}, but the graph declares {buffer.dtype}{list(buffer.shape)}."
    )


class Table(NamedTuple):
    """Launches as the driver reads them, for one thread count."""

    entries: np.ndarray
    addresses: list[int]
    workspace_bytes: int


class NativeStage:
    """Consecutive launches, which run in one native call."""

    def __init__(self, launches: Sequence[Launch], code: Mapping[Kernel, Code]) -> None:
        self.launches, self._code, self._drive = launches, code, driver()
        self.received: list[int] = []
        self.released: list[int] = []
        self._created: list[tuple[Callable[..., np.ndarray], int, Sizes, DType]] = []

    def create(self, buffers: Sequence[Buffer]) -> None:
        """Have each run start by making arrays for these buffers."""
        for buffer in buffers:
            empty = np.empty if buffer.nbytes < SMALLEST_BYTES else RECYCLER.empty
            self._created.append((empty, buffer.slot, buffer.shape, buffer.dtype))

    def table(self, threads: int, workspace: int) -> Table:
        entries: list[int] = []
        starts, workspace_bytes = [], 0
        for launch in self.launches:
            arguments = launch.arguments(threads, workspace)
            starts.append(len(entries))
            entries += table_entry(self._code[launch.kernel], arguments)
            workspace_bytes = max(workspace_bytes, arguments.workspace_bytes)
        array = np.array(entries, int64)
        address = array.ctypes.data
        return Table(array, [address + 8 * start for start in starts], workspace_bytes)

    def run(self, arrays: list[Any], table: Table) -> None:
        contiguous = np.asarray
        for slot in self.received:
            arrays[slot] = contiguous(arrays[slot], None, "C")
        for empty, slot, shape, dtype in self._created:
            arrays[slot] = empty(shape, dtype)
        if not timeline.LISTENERS:
            self._drive(table.addresses[0], len(self.launches), arrays)
            return
        for launch, address in zip(self.launches, table.addresses, strict=True):
            with timeline.Span("kernel", launch.label):
                self._drive(address, 1, arrays)


class FallbackStage:
    """One call of an op's own kernel."""

    def __init__(self, step: Fallback) -> None:
        self.step = step
        self.released: list[int] = []

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        """`sizes` holds the dimensions that depend on data, as far as they are known."""
        op, attrs, operands, buffers = self.step
        if sizes:
            attrs = {name: substitute(value, sizes) for name, value in attrs.items()}
        token = RECORDER.set(None)
        try:
            values = [arrays[x.slot] if type(x) is Buffer else read(x, arrays) for x in operands]
            results = take_rows(*values) if op is prim.gather else op.run(values, attrs)
        finally:
            RECORDER.reset(token)
        for buffer, result in zip(buffers, results if op.multiple else [results], strict=True):
            array = arrays[buffer.slot] = np.asarray(result)
            if (
                array.shape != buffer.shape and not _learn(sizes, buffer, array)
            ) or array.dtype != buffer.dtype:
                raise mismatch(f"The result of {op.name}", array, buffer)


def _learn(sizes: dict[str, Size], buffer: Buffer, array: np.ndarray) -> bool:
    """Note the dimensions that the array reveals, and say whether it has the others."""
    if array.ndim != len(buffer.shape):
        return False
    declared: Sequence[Size] = buffer.shape
    for size, found in zip(declared, array.shape, strict=True):
        if not isinstance(size, Dim):
            if size != found:
                return False
        elif size.variable:
            sizes.setdefault(size.variable, found)
    return True
