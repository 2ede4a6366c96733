"""The calling convention of every generated kernel: fused loops, row tiles and row kernels.

A kernel is `void f(ptr frame, i64 part, i64 parts)`. The frame points to a record of integers and
to a list of arrays. The code depends only on the structure of the work: sizes, strides and
addresses come in the record, so one kernel serves many shapes, steps and graphs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from framework.compiler.fusion.views import View
from framework.compiler.llvm.builder import POINTER, Index, Module, Register
from framework.compiler.resizing import computed
from prim.dtypes import int64

# Kernels find their arrays in a Python list, since asking each array for its address from Python
# would cost more than a small kernel does. These offsets are part of the C APIs' binary layout.
LIST_ITEMS_OFFSET = object.__basicsize__ + 8
ARRAY_DATA_OFFSET = object.__basicsize__


class Kernel(Protocol):
    """A hashable description of code, by which the code is cached."""

    def emit(self, module: Module, name: str) -> None:
        """Add the function `name` to the module, starting with a `RecordReader`."""


class LaunchArguments(NamedTuple):
    """How many parts a kernel runs in, its record, and how much workspace it uses."""

    parts: int
    record: list[int]
    workspace_bytes: int = 0


class Launch(Protocol):
    """One use of a kernel."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def views(self) -> Sequence[View]:
        """All that it reads or writes, but for its workspace."""

    @property
    def work(self) -> int:
        """Roughly how many instructions it runs."""

    @property
    def label(self) -> str:
        """Its name in profiles and explanations."""

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        """Lay the call out for a thread count. It may use the scratch from byte `workspace` on."""


def part_count(*limits: int) -> int:
    """Return into how many parts to cut a launch, given the most that each consideration allows."""
    return computed(max, 1, computed(min, *limits))


def format_label(text: str, *fields: object) -> str:
    """Fill in a launch's label. Shapes are written as lists."""
    return computed(text.format, *[computed(list, x) if type(x) is tuple else x for x in fields])


def locate(view: View) -> list[int]:
    """Return the entries of a record from which `RecordReader.pointer` finds a view's start."""
    return [view.buffer.slot, view.buffer.start + view.offset * view.dtype.itemsize]


class RecordReader:
    """Starts a kernel's function, and reads its record from front to back."""

    def __init__(self, module: Module, name: str) -> None:
        self.builder = module.function(name, [POINTER, int64, int64])
        self.frame, self.part, self.parts = self.builder.arguments
        self._record = self.builder.field(self.frame, 0)
        self._arrays = self.builder.field(self.frame, 1)
        self._position = 0

    def integer(self) -> Register:
        self._position += 1
        return self.builder.field(self._record, self._position - 1, int64)

    def integers(self, count: int) -> list[Register]:
        return [self.integer() for _ in range(count)]

    def pointer(self) -> Register:
        """Read an array's slot and a byte offset, and return that address."""
        return _address(self._arrays, *self.integers(2))

    def skip(self, count: int) -> int:
        """Pass over so many entries, and return the position of the first."""
        self._position += count
        return self._position - count

    def rest(self) -> Register:
        """Return the address of the entries not yet read."""
        return self.builder.offset(self._record, self._position, int64)

    @contextmanager
    def items(self) -> Iterator[Register]:
        """Read a count, and loop over that many items, each of what the block reads.

        It gives the number of the item.
        """
        count = self.integer()
        with self.builder.loop(0, count, carried=[self.rest()]) as loop:
            (self._record,) = loop.values
            self._position = 0
            yield loop.index
            loop.next = [self.rest()]
        (self._record,) = loop.results
        self._position = 0

    def chunk(self, tasks: Register) -> tuple[Register, Register]:
        """Return the start and the end of this part's range of the tasks."""
        return tasks * self.part // self.parts, tasks * (self.part + 1) // self.parts


def batch_offset(which: Register, batch: Sequence[Register], strides: Sequence[Register]) -> Index:
    """Find after how many elements matrix number `which` of a batch starts."""
    start: Index = 0
    for axis in reversed(range(len(batch))):
        start = (which % batch[axis] if axis else which) * strides[axis] + start
        which = which // batch[axis] if axis else which
    return start


def pointer_at(frame: Register, position: Index) -> Register:
    """Do as `RecordReader.pointer` does, anywhere in the record and in any function."""
    b = frame.builder
    entries = b.offset(b.field(frame, 0), position, int64)
    return _address(b.field(frame, 1), b.field(entries, 0, int64), b.field(entries, 1, int64))


def _address(arrays: Register, slot: Register, byte: Register) -> Register:
    b = arrays.builder
    array = b.load(b.offset(arrays, slot, POINTER), POINTER)
    return b.offset(b.load(b.offset(array, ARRAY_DATA_OFFSET), POINTER), byte)
