"""Write LLVM functions as text.

module = Module()
b = module.function("double", [POINTER, int64])
data, count = b.arguments
with b.loop(0, count, 8) as loop:
    at = b.offset(data, loop.index, float32)
    b.store(b.load(at, float32, 8) * 2, at)
compile_module(str(module)).address("double")
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from framework.compiler.llvm.target import current_target
from prim.dtypes import DType, bool_, int32, int64, uint8

# No tensor has this dtype, so it is free to stand for an address.
POINTER: DType = np.dtype("uint64")

# LLVM's element types, by NumPy's code for the dtype: its kind and its size in bytes.
_ELEMENTS = {
    "b1": "i1",
    "u1": "i8",
    "i1": "i8",
    "i2": "i16",
    "i4": "i32",
    "i8": "i64",
    "f2": "half",
    "f4": "float",
    "f8": "double",
    "u8": "ptr",
}
_INTEGER_PREDICATES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FLOAT_PREDICATES = {"==": "oeq", "!=": "une", "<": "olt", "<=": "ole", ">": "ogt", ">=": "oge"}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 9999}'


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """Return LLVM's name for the type of a register. One lane is a plain scalar."""
    element = _ELEMENTS[dtype.str[1:]]
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: self.builder.binary(name, other, self)
    return lambda self, other: self.builder.binary(name, self, other)


def _comparison(relation: str) -> Any:
    return lambda self, other: self.builder.compare(relation, self, other)


class Register:
    """A value in a function. Its operators emit instructions, and take numbers for constants.

    A bool is one bit in a register and one byte in memory. `==` tests identity; `Builder.compare`
    compares lanes.
    """

    __slots__ = ("builder", "dtype", "lanes", "name", "type")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str, dtype: DType, lanes: int) -> None:
        self.builder = builder
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """Return this register's type as the names of intrinsics spell it, such as `v8f32`."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", reflected=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", reflected=True)
    # On integers these two truncate, as the processor does, and the divisor must not be 0.
    __floordiv__ = _operator("div")
    __mod__ = _operator("rem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def __neg__(self) -> Register:
        if self.dtype.kind == "f":
            return self.builder.pure(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Register:
        return self ^ (255 if self.dtype == uint8 else -1)


RegisterOrNumber: TypeAlias = Register | float
Index: TypeAlias = Register | int


@dataclass
class LoopHandle:
    """What the body of a `Builder.loop` reads and writes.

    `values` holds the carried values of this iteration, and the body sets `next` to those of the
    following one. After the loop, `results` holds the final ones.
    """

    index: Register
    values: list[Register]
    next: Sequence[Register] = ()
    results: Sequence[Register] = ()


class Module:
    """Functions that are compiled together. `str` gives the text."""

    def __init__(self) -> None:
        self.functions: dict[str, Builder] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, parameters: Sequence[DType], attributes: str = "") -> Builder:
        """Start a function that returns nothing. For a GPU, it is a kernel."""
        assert name not in self.functions
        builder = self.functions[name] = Builder(self, name, parameters, attributes)
        return builder

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions.values())])


class Builder:
    """The instructions of one function, with methods that append to them.

    An instruction without effects is emitted once: asking for it again, wherever the first is in
    scope, gives the same register. So a function and its derivative share their common terms.
    """

    def __init__(
        self, module: Module, name: str, parameters: Sequence[DType], attributes: str = ""
    ) -> None:
        self.module = module
        self.name = name
        self.attributes = attributes
        self.target = current_target()
        self.arguments = [Register(self, f"%a{k}", dtype, 1) for k, dtype in enumerate(parameters)]
        self._lines: list[str] = []
        self._allocas: list[str] = []
        self._pure_results: dict[str, Register] = {}
        self._block = "entry"
        self._count = 0

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.arguments))
        is_kernel = self.target.is_gpu
        # On a stack aligned as C has it, spilled vectors straddle cache lines in some processes.
        alignment = "" if is_kernel else f"alignstack({self.target.vector_bytes})"
        declared = f"{'ptx_kernel ' * is_kernel}void @{self.name}({parameters})"
        head = f"define {declared} nounwind {alignment} {self.attributes} {{"
        return "\n".join([head, "entry:", *self._allocas, *self._lines, "ret void", "}"])

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        """Append an instruction that has a result."""
        result = self._fresh(dtype, lanes)
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def pure(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        """Emit an instruction whose result depends on its text alone, or reuse that result."""
        result = self._pure_results.get(instruction)
        if result is None:
            result = self._pure_results[instruction] = self.emit(instruction, dtype, lanes)
        return result

    def statement(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Register:
        """Make a constant with the same number in every lane."""
        text = _literal(number, dtype)
        if lanes != 1:
            text = f"splat ({type_name(dtype)} {text})"
        return Register(self, text, dtype, lanes)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Register:
        """Make a constant with one of `numbers` in each lane."""
        elements = [self.constant(number, dtype) for number in numbers]
        if len(elements) == 1:
            return elements[0]
        return Register(self, f"<{', '.join(map(str, elements))}>", dtype, len(numbers))

    def index(self, value: Index) -> Register:
        """Make an int64 constant of a Python int. A register is returned as it is."""
        return value if isinstance(value, Register) else self.constant(value, int64)

    def alike(self, *operands: RegisterOrNumber) -> list[Register]:
        """Give the operands the lanes of the widest, and make numbers constants of its dtype."""
        widest = max((x for x in operands if isinstance(x, Register)), key=lambda x: x.lanes)
        dtype = widest.dtype
        lanes = widest.lanes
        return [
            self.splat(x, lanes) if isinstance(x, Register) else self.constant(x, dtype, lanes)
            for x in operands
        ]

    def binary(self, name: str, left: RegisterOrNumber, right: RegisterOrNumber) -> Register:
        """Emit an arithmetic or bitwise instruction. A float result is rounded on its own."""
        x, y = self.alike(left, right)
        # One order of the operands lets `pure` see that `a + b` is `b + a`.
        if name in _COMMUTATIVE and x.name > y.name:
            x, y = y, x
        if x.dtype.kind == "f":
            # No fast-math flags: `r * r - x * x` must be 0 where r == x, as it is in NumPy.
            name = f"f{name}"
        elif name in ("div", "rem"):
            name = ("s" if x.dtype.kind == "i" else "u") + name
        return self.pure(f"{name} {x}, {y.name}", x.dtype, x.lanes)

    def multiply_high(self, x: Register, y: Register) -> Register:
        """Compute the upper half of the 128-bit product of two int64 scalars, taken as unsigned."""
        # No dtype is this wide, so only the names of these registers mean anything.
        left, right = (self.pure(f"zext {z} to i128", int64).name for z in (x, y))
        product = self.pure(f"mul i128 {left}, {right}", int64).name
        upper = self.pure(f"lshr i128 {product}, 64", int64).name
        return self.pure(f"trunc i128 {upper} to i64", int64)

    def compare(self, relation: str, left: RegisterOrNumber, right: RegisterOrNumber) -> Register:
        """Emit one of Python's six comparisons, with Python's meaning for NaN."""
        x, y = self.alike(left, right)
        if x.dtype.kind == "f":
            return self.pure(f"fcmp {_FLOAT_PREDICATES[relation]} {x}, {y.name}", bool_, x.lanes)
        predicate = _INTEGER_PREDICATES[relation]
        if relation not in ("==", "!="):
            predicate = ("s" if x.dtype.kind == "i" else "u") + predicate
        return self.pure(f"icmp {predicate} {x}, {y.name}", bool_, x.lanes)

    def select(
        self, condition: Register, chosen: RegisterOrNumber, otherwise: RegisterOrNumber
    ) -> Register:
        """Take `chosen` in the lanes where `condition` holds, and `otherwise` in the rest."""
        x, y = self.alike(chosen, otherwise)
        lanes = max(x.lanes, condition.lanes)
        x = self.splat(x, lanes)
        y = self.splat(y, lanes)
        return self.pure(f"select {condition}, {x}, {y}", x.dtype, lanes)

    def minimum(self, left: RegisterOrNumber, right: RegisterOrNumber) -> Register:
        """Take the smaller operand, or the second if either is NaN."""
        return self.select(self.compare("<", left, right), left, right)

    def maximum(self, left: RegisterOrNumber, right: RegisterOrNumber) -> Register:
        """Take the larger operand, or the second if either is NaN."""
        return self.select(self.compare(">", left, right), left, right)

    def fma(self, x: RegisterOrNumber, y: RegisterOrNumber, z: RegisterOrNumber) -> Register:
        """Compute `x * y + z`, rounded once if the target has the instruction."""
        return self.intrinsic("fmuladd", x, y, z)

    def convert(self, instruction: str, x: Register, dtype: DType) -> Register:
        """Emit a conversion instruction, such as "bitcast" or "fpext"."""
        return self.pure(f"{instruction} {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def as_float(self, x: Register, dtype: DType) -> Register:
        """Widen or round a float to another floating dtype."""
        if x.dtype == dtype:
            return x
        return self.convert("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", x, dtype)

    def intrinsic(self, name: str, *operands: RegisterOrNumber) -> Register:
        """Call `llvm.<name>`, whose operands and result have one type."""
        arguments = self.alike(*operands)
        first = arguments[0]
        return self.pure_call(f"llvm.{name}.{first.suffix}", arguments, first.dtype, first.lanes)

    def pure_call(
        self, name: str, operands: Sequence[Register], dtype: DType, lanes: int = 1
    ) -> Register:
        """Call a function without effects, declaring it if need be."""
        return self.pure(self._call(name, type_name(dtype, lanes), operands), dtype, lanes)

    def effectful_call(self, name: str, operands: Sequence[Register], dtype: DType) -> Register:
        """Call a function that returns a scalar, every time that this is asked for."""
        return self.emit(self._call(name, type_name(dtype), operands), dtype)

    def call(self, function: str | Register, *operands: Index) -> None:
        """Call a function that returns nothing, by name or by address."""
        arguments = [self.index(x) for x in operands]
        if isinstance(function, Register) or function in self.module.functions:
            callee = function.name if isinstance(function, Register) else f"@{function}"
            self.statement(f"call void {callee}({', '.join(map(str, arguments))})")
        else:
            self.statement(self._call(function, "void", arguments))

    def splat(self, x: Register, lanes: int) -> Register:
        """Repeat a scalar in every lane."""
        if x.lanes == lanes:
            return x
        assert x.lanes == 1
        vector = type_name(x.dtype, lanes)
        first = self.pure(f"insertelement {vector} poison, {x}, i32 0", x.dtype, lanes)
        shuffle = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(shuffle, x.dtype, lanes)

    def pack(self, scalars: Sequence[Register]) -> Register:
        """Make a vector with one of the scalars in each lane."""
        vector = self.splat(scalars[0], len(scalars))
        for lane, x in enumerate(scalars[1:], 1):
            vector = self.pure(f"insertelement {vector}, {x}, i32 {lane}", x.dtype, len(scalars))
        return vector

    def shuffle(self, x: Register, y: Register, picks: Sequence[int]) -> Register:
        """Pick lanes by number, counting through those of `x` and then those of `y`."""
        if len(picks) == 1:
            source = x if picks[0] < x.lanes else y
            return self.pure(f"extractelement {source}, i32 {picks[0] % x.lanes}", x.dtype)
        mask = self.vector(picks, int32)
        return self.pure(f"shufflevector {x}, {y}, {mask}", x.dtype, len(picks))

    def halves(self, x: Register) -> tuple[Register, Register]:
        """Split a vector into its lower and its upper lanes."""
        lower = self.shuffle(x, x, range(x.lanes // 2))
        upper = self.shuffle(x, x, range(x.lanes // 2, x.lanes))
        return lower, upper

    def transposed(self, square: list[Register]) -> list[Register]:
        """Transpose n registers of n lanes, by interleaving the two halves log2(n) times."""
        lanes = len(square)
        half = len(square) // 2
        interleavings = [
            [start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)
        ]
        for _ in range(lanes.bit_length() - 1):
            square = [
                self.shuffle(square[k], square[k + half], picks)
                for k in range(half)
                for picks in interleavings
            ]
        return square

    def sum_lanes(self, x: Register) -> Register:
        """Sum a power-of-two number of lanes pairwise, to a scalar."""
        while x.lanes > 1:
            x = self.binary("add", *self.halves(x))
        return x

    def any_lane(self, mask: Register) -> Register:
        """Test whether any lane of a mask is set. The result is a scalar."""
        if mask.lanes == 1:
            return mask
        return self.pure_call(f"llvm.vector.reduce.or.{mask.suffix}", [mask], bool_)

    def first_lanes(self, count: Index, lanes: int) -> Register:
        """Make a mask of the first `count` lanes. The count must fit in 32 bits."""
        if isinstance(count, int):
            return self.vector([lane < count for lane in range(lanes)], bool_)
        return self.vector(range(lanes), int32) < self.convert("trunc", count, int32)

    def offset(self, pointer: Register, elements: Index, dtype: DType = uint8) -> Register:
        """Advance an address by `elements` of `dtype`. A vector gives a vector of addresses."""
        if isinstance(elements, int) and elements == 0:
            return pointer
        count = self.index(elements)
        element = type_name(_in_memory(dtype))
        return self.pure(f"getelementptr {element}, {pointer}, {count}", POINTER, count.lanes)

    def load(
        self, pointer: Register, dtype: DType, lanes: int = 1, mask: Register | None = None
    ) -> Register:
        """Load consecutive elements, or one from each of a vector of addresses.

        Lanes outside `mask` are not read, and give 0. Only a GPU needs the address aligned.
        """
        zero = self.constant(0, _in_memory(dtype), lanes)
        if mask is None and pointer.lanes == 1:
            load = f"load {zero.type}, {pointer}, align {self._alignment(dtype)}"
            value = self.emit(load, zero.dtype, lanes)
        else:
            name, operands = self._masked(("load", "gather"), zero, pointer, mask)
            value = self.emit(self._call(name, zero.type, [*operands, zero]), zero.dtype, lanes)
        return self.compare("!=", value, 0) if dtype == bool_ else value

    def store(self, value: Register, pointer: Register, mask: Register | None = None) -> None:
        """Store the lanes of `value` where `load` would read them."""
        if value.dtype == bool_:
            value = self.convert("zext", value, uint8)
        if mask is None and pointer.lanes == 1:
            self.statement(f"store {value}, {pointer}, align {self._alignment(value.dtype)}")
        else:
            name, operands = self._masked(("store", "scatter"), value, pointer, mask)
            self.statement(self._call(name, "void", [value, *operands]))

    def copy(self, source: Register, destination: Register, nbytes: Register) -> None:
        """Copy bytes between places that do not overlap."""
        is_volatile = self.constant(False, bool_)
        self.call("llvm.memcpy.p0.p0.i64", destination, source, nbytes, is_volatile)

    def add_atomically(self, counter: Register, amount: Index) -> Register:
        """Add to an int64 that threads share, and return its old value."""
        return self.emit(f"atomicrmw add {counter}, {self.index(amount)} monotonic", int64)

    def prefetch(self, pointer: Register) -> None:
        """Start bringing a line into cache. Any address is safe."""
        # For reading (0), to keep in every level of cache (3), as data (1).
        flags = [self.constant(flag, int32) for flag in (0, 3, 1)]
        self.call("llvm.prefetch.p0", pointer, *flags)

    def field(self, record: Register, slot: int, dtype: DType = POINTER) -> Register:
        """Load an entry of an array of 8-byte slots, which is how kernels take their arguments."""
        return self.load(self.offset(record, 8 * slot), dtype)

    def table(self, items: Sequence[int | str], name: str | None = None) -> Register:
        """Declare a constant array of 64-bit integers, and return its address.

        A string stands for the address of the function of that name. A module has one table
        of each `name`.
        """
        integers = [f"ptrtoint (ptr @{k} to i64)" if isinstance(k, str) else k for k in items]
        name = f"@table{len(self.module.declarations) if name is None else name}"
        entries = ", ".join(f"i64 {k}" for k in integers)
        declaration = f"{name} = private constant [{len(integers)} x i64] [{entries}]"
        self.module.declarations[name] = declaration
        return Register(self, name, POINTER, 1)

    def stack(self, size: int) -> Register:
        """Allocate `size` bytes on the stack, aligned to a cache line, and return their address."""
        pointer = self._fresh(POINTER, 1)
        self._allocas.append(f"{pointer.name} = alloca [{size} x i8], align 64")
        return pointer

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: Sequence[Register] = ()
    ) -> Iterator[LoopHandle]:
        """Emit the block as the body of `for index in range(start, stop, step)`.

        The step must be positive. `carried` holds the first values of the variables that the loop
        carries from one iteration to the next.
        """
        first = self.index(start)
        limit = self.index(stop)
        body = self._label()
        done = self._label()
        before = self._block
        self._branch(first < limit, body, done)
        loop = LoopHandle(self._fresh(int64, 1), [self._fresh(x.dtype, x.lanes) for x in carried])
        self._begin(body)
        # The phi nodes open the body, but name values that it has yet to compute.
        phi_line = len(self._lines)
        self._lines.append("")
        with self._scope():
            yield loop
            next_index = loop.index + step
            self._branch(next_index < limit, body, done)
        last = self._block
        variables = zip(
            [loop.index, *loop.values], [first, *carried], [next_index, *loop.next], strict=True
        )
        self._lines[phi_line] = "\n".join(
            f"{x.name} = {_phi(initial, before, new, last)}" for x, initial, new in variables
        )
        self._begin(done)
        loop.results = self._merge(carried, before, loop.next, last)

    @contextmanager
    def repeat(self, first: Register) -> Iterator[LoopHandle]:
        """Emit a block that runs at least once, with an index that starts as `first`.

        The block sets `next` to the following index and to whether it is to run again.
        """
        body = self._label()
        done = self._label()
        before = self._block
        self.statement(f"br label %{body}")
        loop = LoopHandle(self._fresh(first.dtype, 1), [])
        self._begin(body)
        phi_line = len(self._lines)
        self._lines.append("")
        with self._scope():
            yield loop
            following, again = loop.next
            self._branch(again, body, done)
        self._lines[phi_line] = f"{loop.index.name} = {_phi(first, before, following, self._block)}"
        self._begin(done)

    @contextmanager
    def when(
        self, condition: Register, values: list[Register] | None = None, rare: bool = False
    ) -> Iterator[None]:
        """Emit a block that runs only if the scalar `condition` is true.

        The block may replace entries of `values`. Afterwards each entry is the new value if the
        block ran, and the old one if not. `rare` marks the block as unlikely to run.
        """
        body = self._label()
        done = self._label()
        before = self._block
        old_values = list(values or ())
        self._branch(condition, body, done, _UNLIKELY if rare else "")
        self._begin(body)
        with self._scope():
            yield
        self.statement(f"br label %{done}")
        last = self._block
        self._begin(done)
        if values:
            values[:] = self._merge(old_values, before, values, last)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forget afterwards what a block computed, because it may not have run."""
        count = len(self._pure_results)
        yield
        while len(self._pure_results) > count:
            self._pure_results.popitem()

    def _merge(
        self, old: Sequence[Register], old_block: str, new: Sequence[Register], new_block: str
    ) -> list[Register]:
        """Emit a phi node for each pair of values that arrive from two blocks."""
        return [
            self.emit(_phi(x, old_block, y, new_block), x.dtype, x.lanes)
            for x, y in zip(old, new, strict=True)
        ]

    def _alignment(self, dtype: DType) -> int:
        # A GPU would read whatever may be unaligned byte by byte.
        return dtype.itemsize if self.target.is_gpu else 1

    def _masked(
        self, names: tuple[str, str], value: Register, pointer: Register, mask: Register | None
    ) -> tuple[str, list[Register]]:
        """Return the name of a masked memory intrinsic, and its address, alignment and mask."""
        contiguous, scattered = names
        access = contiguous if pointer.lanes == 1 else scattered
        pointer_suffix = pointer.suffix.replace("ptr", "p0")
        alignment = self.constant(1, int32)
        mask = mask or self.constant(True, bool_, value.lanes)
        return f"llvm.masked.{access}.{value.suffix}.{pointer_suffix}", [pointer, alignment, mask]

    def _call(self, name: str, result: str, operands: Sequence[Register]) -> str:
        """Return the text of a call, and declare the function if it is new."""
        if name not in self.module.declarations:
            types = ", ".join(x.type for x in operands)
            self.module.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def _fresh(self, dtype: DType, lanes: int) -> Register:
        self._count += 1
        return Register(self, f"%r{self._count}", dtype, lanes)

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _branch(self, condition: Register, taken: str, otherwise: str, hint: str = "") -> None:
        self.statement(f"br {condition}, label %{taken}, label %{otherwise}{hint}")


def signed(number: int) -> int:
    """Return the int64 that has the low 64 bits of a number."""
    return (number + 2**63) % 2**64 - 2**63


def _in_memory(dtype: DType) -> DType:
    return uint8 if dtype == bool_ else dtype


def _phi(first: Register, first_block: str, second: Register, second_block: str) -> str:
    return f"phi {first.type} [{first.name}, %{first_block}], [{second.name}, %{second_block}]"


def _literal(number: Any, dtype: DType) -> str:
    if dtype == bool_:
        return "true" if number else "false"
    if dtype == POINTER:
        return f"inttoptr (i64 {number} to ptr)" if number else "null"
    if dtype.kind != "f":
        return str(int(number))
    # LLVM spells every float type as the bits of a double.
    with np.errstate(over="ignore"):
        rounded = float(dtype.type(number))
    return "0x" + struct.pack(">d", rounded).hex()
