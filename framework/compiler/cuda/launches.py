"""The calling convention of generated kernels.

A kernel takes an address for each of its views, and then integers. Its code depends only on the
structure of the work, so one kernel serves many shapes. A CUDA graph fixes every argument, so for a
buffer that changes from call to call a kernel takes where to find the address, and an offset.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from framework.compiler.fusion.views import View
from framework.compiler.llvm.builder import POINTER, Index, Module, Register, signed
from prim.dtypes import DType, int32, int64

# The most in a block. Each can then have all of its 255 registers.
THREADS = 256
SHARED_BYTES = 48 * 1024


class Kernel(Protocol):
    """A description of code, as a frozen dataclass, by which the code is cached."""

    def emit(self, frame: "Frame") -> None:
        """Emit what each thread does."""


class Launch(NamedTuple):
    """One use of a kernel, which takes the views that it `reads` before those that it `writes`."""

    kernel: Kernel
    reads: Sequence[View]
    writes: Sequence[View]
    integers: Sequence[int]
    grid: tuple[int, ...]
    threads: int
    label: str


def thread_each(
    count: int,
    kernel: Kernel,
    reads: Sequence[View],
    writes: Sequence[View],
    integers: Sequence[int],
    label: str,
) -> Launch:
    """Launch a thread for each of `count` items, for a kernel that starts with `Frame.item`."""
    threads = min(THREADS, -(-count // 32) * 32)
    grid = (-(-count // threads),)
    return Launch(kernel, reads, writes, [count, *integers], grid, threads, label)


def divisor(size: int) -> list[int]:
    """Return the integers from which `Frame.divisor` divides by `size`."""
    shift = (size - 1).bit_length()
    return [size, signed(2 ** (63 + shift) // size + 1), shift]


class Divisor(NamedTuple):
    """Divides by multiplying (Granlund and Montgomery), as a GPU has no instruction for it."""

    size: Register
    multiplier: Register
    shift: Register

    def divmod(self, number: Register) -> tuple[Register, Register]:
        """Return the quotient and the remainder of a number that is not negative."""
        b = number.builder
        quotient = b.binary("lshr", b.multiply_high(number << 1, self.multiplier), self.shift)
        return quotient, number - quotient * self.size


class Array(NamedTuple):
    """Elements that a kernel reads or writes, by their offsets."""

    start: Register
    dtype: DType

    def address(self, offset: Index) -> Register:
        return self.start.builder.offset(self.start, offset, self.dtype)

    def load(self, offset: Index) -> Register:
        return self.start.builder.load(self.address(offset), self.dtype)

    def store(self, offset: Index, value: Register) -> None:
        self.start.builder.store(value, self.address(offset))


class Frame:
    """Starts a kernel's function, and hands out its arguments from front to back."""

    def __init__(self, module: Module, name: str, is_indirect: Sequence[bool], integers: int):
        addresses = [dtype for flag in is_indirect for dtype in (POINTER, int64)[: 1 + flag]]
        parameters = [*addresses, *[int64] * integers]
        self.builder = b = module.function(name, parameters, f'"nvvm.maxntid"="{THREADS}"')
        self._arguments = iter(b.arguments)
        pointers = []
        for flag in is_indirect:
            pointer = next(self._arguments)
            pointers.append(b.offset(b.load(pointer, POINTER), self.integer()) if flag else pointer)
        self._pointers = iter(pointers)

    def array(self, dtype: DType) -> Array:
        return Array(next(self._pointers), dtype)

    def integer(self) -> Register:
        return next(self._arguments)

    def divisor(self) -> Divisor:
        return Divisor(self.integer(), self.integer(), self.integer())

    def special(self, name: str) -> Register:
        """Read one of the registers that say which thread this is, such as "tid.x"."""
        b = self.builder
        return b.convert("zext", b.pure_call(f"llvm.nvvm.read.ptx.sreg.{name}", [], int32), int64)

    @contextmanager
    def item(self) -> Iterator[Register]:
        """Read a count, and emit the block for a thread whose number, which it gives, is lower."""
        number = self.special("ctaid.x") * self.special("ntid.x") + self.special("tid.x")
        with self.builder.when(number < self.integer()):
            yield number

    def shared_memory(self, nbytes: int) -> Register:
        """Declare the memory that the threads of a block share, and return its address."""
        b = self.builder
        name = f"@{b.name}_shared"
        declaration = f"{name} = internal addrspace(3) global [{nbytes} x i8] undef, align 8"
        b.module.declarations[name] = declaration
        return b.pure(f"addrspacecast ptr addrspace(3) {name} to ptr", POINTER)

    def barrier(self) -> None:
        """Wait for all the threads of the block, every one of which must get here."""
        self.builder.call("llvm.nvvm.barrier0")
