"""Writes LLVM functions as text.

module = Module()
b = module.function("double", [POINTER, int64])
data, count = b.arguments
with b.loop(0, count, 8) as loop:
    at = b.offset(data, loop.index, float32)
    b.store(b.load(at, float32, 8) * 2, at)
compile_module(str(module)).address("double")
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from framework.compiler.cpu.llvm.target import current_target
from prim.dtypes import DType, bool_, int32, int64, uint8

# No tensor has this dtype, so it is free to stand for an address.
POINTER: DType = np.dtype("uint64")

_ELEMENTS = {"b1": "i1", "f4": "float", "f8": "double", "u8": "ptr", "u1": "i8"}
_ELEMENTS |= {f"i{size}": f"i{8 * size}" for size in (1, 2, 4, 8)}
_INTEGER_PREDICATES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FLOAT_PREDICATES = {"==": "oeq", "!=": "une", "<": "olt", "<=": "ole", ">": "ogt", ">=": "oge"}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})


def type_name(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for a register. One lane is a plain scalar."""
    element = _ELEMENTS[dtype.str[1:]]
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: self.builder.binary(name, other, self)
    return lambda self, other: self.builder.binary(name, self, other)


def _comparison(relation: str) -> Any:
    return lambda self, other: self.builder.compare(relation, self, other)


class Register:
    """A value in a function. Operators emit instructions, and take numbers for constants.

    A bool is one bit here and one byte in memory. `==` is identity; `Builder.compare` compares lanes.
    """

    __slots__ = ("builder", "dtype", "lanes", "name", "type")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str, dtype: DType, lanes: int) -> None:
        self.builder, self.name, self.dtype, self.lanes = builder, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """This type as the names of intrinsics spell it."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    # On integers these two truncate, as the processor does, and the divisor must not be 0.
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = (
        _comparison("<"),
        _comparison("<="),
        _comparison(">"),
        _comparison(">="),
    )

    def __neg__(self) -> Register:
        return (
            self.builder.pure(f"fneg {self}", self.dtype, self.lanes)
            if self.dtype.kind == "f"
            else 0 - self
        )

    def __invert__(self) -> Register:
        return self ^ (255 if self.dtype == uint8 else -1)


Operand: TypeAlias = Register | float
Index: TypeAlias = Register | int


@dataclass
class Loop:
    """`values` are the carried values in this turn. Set `next` in the body; read `results` after it."""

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
        """Start a function that returns nothing."""
        assert name not in self.functions
        builder = self.functions[name] = Builder(self, name, parameters, attributes)
        return builder

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions.values())])


class Builder:
    """Appends instructions to one function.

    An instruction without effects is emitted once: asking again, wherever the first is in scope,
    gives the same register. So tanh and its slope share their exponential with no further help.
    """

    def __init__(
        self, module: Module, name: str, parameters: Sequence[DType], attributes: str = ""
    ) -> None:
        self.module, self.name, self.attributes, self.target = (
            module,
            name,
            attributes,
            current_target(),
        )
        self.arguments = [Register(self, f"%a{k}", dtype, 1) for k, dtype in enumerate(parameters)]
        self._lines: list[str] = []
        self._stack: list[str] = []
        self._memo: dict[str, Register] = {}
        self._block, self._count = "entry", 0

    def __str__(self) -> str:
        head = f"define void @{self.name}({', '.join(map(str, self.arguments))}) nounwind {self.attributes} {{"
        return "\n".join([head, "entry:", *self._stack, *self._lines, "ret void", "}"])

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        """Append an instruction that has a result."""
        result = self._fresh(dtype, lanes)
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def pure(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        """`emit`, for an instruction whose result depends on its text alone."""
        if (known := self._memo.get(instruction)) is None:
            known = self._memo[instruction] = self.emit(instruction, dtype, lanes)
        return known

    def statement(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Register:
        """The same number in every lane."""
        text = _literal(number, dtype)
        return Register(
            self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes
        )

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Register:
        """A constant with a number for each lane."""
        elements = [self.constant(number, dtype) for number in numbers]
        return (
            Register(self, f"<{', '.join(map(str, elements))}>", dtype, len(numbers))
            if elements[1:]
            else elements[0]
        )

    def index(self, value: Index) -> Register:
        """A register for a 64-bit integer that may be known already."""
        return value if isinstance(value, Register) else self.constant(value, int64)

    def alike(self, *operands: Operand) -> list[Register]:
        """The operands with numbers made constants, and scalars repeated, to match the widest."""
        widest = max((x for x in operands if isinstance(x, Register)), key=lambda x: x.lanes)
        dtype, lanes = widest.dtype, widest.lanes
        return [
            self.splat(x, lanes) if isinstance(x, Register) else self.constant(x, dtype, lanes)
            for x in operands
        ]

    def binary(self, name: str, left: Operand, right: Operand) -> Register:
        """An arithmetic or bitwise instruction. A float product may fuse with the sum that follows."""
        x, y = self.alike(left, right)
        if name in _COMMUTATIVE and x.name > y.name:
            x, y = y, x
        if x.dtype.kind == "f":
            name = f"f{name}" if name in ("div", "rem") else f"f{name} contract"
        elif name in ("div", "rem"):
            name = ("s" if x.dtype.kind == "i" else "u") + name
        return self.pure(f"{name} {x}, {y.name}", x.dtype, x.lanes)

    def compare(self, relation: str, left: Operand, right: Operand) -> Register:
        """One of Python's six comparisons, with its meaning for NaN."""
        x, y = self.alike(left, right)
        if x.dtype.kind == "f":
            return self.pure(f"fcmp {_FLOAT_PREDICATES[relation]} {x}, {y.name}", bool_, x.lanes)
        sign = "" if relation in ("==", "!=") else "s" if x.dtype.kind == "i" else "u"
        return self.pure(
            f"icmp {sign}{_INTEGER_PREDICATES[relation]} {x}, {y.name}", bool_, x.lanes
        )

    def select(self, condition: Register, chosen: Operand, otherwise: Operand) -> Register:
        x, y = self.alike(chosen, otherwise)
        x, y = (
            self.splat(x, max(x.lanes, condition.lanes)),
            self.splat(y, max(x.lanes, condition.lanes)),
        )
        return self.pure(f"select {condition}, {x}, {y}", x.dtype, x.lanes)

    def minimum(self, left: Operand, right: Operand) -> Register:
        """The smaller operand, or the second if either is NaN."""
        return self.select(self.compare("<", left, right), left, right)

    def maximum(self, left: Operand, right: Operand) -> Register:
        """The larger operand, or the second if either is NaN."""
        return self.select(self.compare(">", left, right), left, right)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Register:
        """x * y + z, rounded once if the target has the instruction."""
        return self.intrinsic("fmuladd", x, y, z)

    def convert(self, instruction: str, x: Register, dtype: DType) -> Register:
        """A conversion instruction, such as "bitcast" or "fpext"."""
        return self.pure(f"{instruction} {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """Call `llvm.<name>`, whose operands and result have one type."""
        x = self.alike(*operands)
        return self.pure(
            self._call(f"llvm.{name}.{x[0].suffix}", x[0].type, x), x[0].dtype, x[0].lanes
        )

    def pure_call(
        self, name: str, operands: Sequence[Register], dtype: DType, lanes: int = 1
    ) -> Register:
        """Call a function without effects, declaring it if need be."""
        return self.pure(self._call(name, type_name(dtype, lanes), operands), dtype, lanes)

    def call(self, function: str | Register, *operands: Index) -> None:
        """Call a function that returns nothing, by name or by address."""
        arguments = [self.index(x) for x in operands]
        if isinstance(function, Register) or function in self.module.functions:
            callee = function.name if isinstance(function, Register) else f"@{function}"
            self.statement(f"call void {callee}({', '.join(map(str, arguments))})")
        else:
            self.statement(self._call(function, "void", arguments))

    def splat(self, x: Register, lanes: int) -> Register:
        """A scalar in every lane."""
        if x.lanes == lanes:
            return x
        assert x.lanes == 1
        vector = type_name(x.dtype, lanes)
        first = self.pure(f"insertelement {vector} poison, {x}, i32 0", x.dtype, lanes)
        return self.pure(
            f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer",
            x.dtype,
            lanes,
        )

    def shuffle(self, x: Register, y: Register, picks: Sequence[int]) -> Register:
        """Lanes picked from those of `x` followed by those of `y`."""
        if len(picks) == 1:
            return self.pure(
                f"extractelement {(x, y)[picks[0] // x.lanes]}, i32 {picks[0] % x.lanes}", x.dtype
            )
        return self.pure(
            f"shufflevector {x}, {y}, {self.vector(picks, int32)}", x.dtype, len(picks)
        )

    def halves(self, x: Register) -> tuple[Register, Register]:
        return self.shuffle(x, x, range(x.lanes // 2)), self.shuffle(
            x, x, range(x.lanes // 2, x.lanes)
        )

    def transposed(self, square: list[Register]) -> list[Register]:
        """Transpose n registers of n lanes, by interleaving the two halves log2(n) times."""
        lanes, half = len(square), len(square) // 2
        zips = [
            [start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)
        ]
        for _ in range(lanes.bit_length() - 1):
            square = [
                self.shuffle(square[k], square[k + half], picks)
                for k in range(half)
                for picks in zips
            ]
        return square

    def sum_lanes(self, x: Register) -> Register:
        """The total of a power-of-two number of lanes, added pairwise."""
        while x.lanes > 1:
            x = self.binary("add", *self.halves(x))
        return x

    def any_lane(self, mask: Register) -> Register:
        return (
            mask
            if mask.lanes == 1
            else self.pure_call(f"llvm.vector.reduce.or.{mask.suffix}", [mask], bool_)
        )

    def first_lanes(self, count: Index, lanes: int) -> Register:
        """A mask of the first `count` lanes. The count must fit in 32 bits."""
        if isinstance(count, int):
            return self.vector([lane < count for lane in range(lanes)], bool_)
        return self.vector(range(lanes), int32) < self.convert("trunc", count, int32)

    def offset(self, pointer: Register, elements: Index, dtype: DType = uint8) -> Register:
        """The address so many elements on. A vector of counts gives a vector of addresses."""
        if isinstance(elements, int) and elements == 0:
            return pointer
        count, element = self.index(elements), type_name(_in_memory(dtype))
        return self.pure(f"getelementptr {element}, {pointer}, {count}", POINTER, count.lanes)

    def load(
        self, pointer: Register, dtype: DType, lanes: int = 1, mask: Register | None = None
    ) -> Register:
        """Consecutive elements, or one from each of a vector of addresses. Masked-off lanes are 0 and not read."""
        zero = self.constant(0, _in_memory(dtype), lanes)
        if mask is None and pointer.lanes == 1:
            value = self.emit(f"load {zero.type}, {pointer}, align 1", zero.dtype, lanes)
        else:
            name, operands = self._masked(("load", "gather"), zero, pointer, mask)
            value = self.emit(self._call(name, zero.type, [*operands, zero]), zero.dtype, lanes)
        return self.compare("!=", value, 0) if dtype == bool_ else value

    def store(self, value: Register, pointer: Register, mask: Register | None = None) -> None:
        """The reverse of `load`. Neither needs an aligned address."""
        if value.dtype == bool_:
            value = self.convert("zext", value, uint8)
        if mask is None and pointer.lanes == 1:
            self.statement(f"store {value}, {pointer}, align 1")
        else:
            name, operands = self._masked(("store", "scatter"), value, pointer, mask)
            self.statement(self._call(name, "void", [value, *operands]))

    def take_number(self, counter: Register) -> Register:
        """Read an int64 that threads share and add one to it, so that no two of them get the same number."""
        return self.emit(f"atomicrmw add {counter}, i64 1 monotonic", int64)

    def prefetch(self, pointer: Register) -> None:
        """Start bringing a line into cache. Any address is safe."""
        self.call(
            "llvm.prefetch.p0", pointer, *(self.constant(number, int32) for number in (0, 3, 1))
        )

    def field(self, record: Register, slot: int, dtype: DType = POINTER) -> Register:
        """An entry of an array of 8-byte slots, which is how kernels take their arguments."""
        return self.load(self.offset(record, 8 * slot), dtype)

    def table(self, integers: Sequence[int]) -> Register:
        """The address of a constant array of 64-bit integers."""
        name, entries = (
            f"@table{len(self.module.declarations)}",
            ", ".join(f"i64 {k}" for k in integers),
        )
        self.module.declarations[name] = (
            f"{name} = private constant [{len(integers)} x i64] [{entries}]"
        )
        return Register(self, name, POINTER, 1)

    def stack(self, size: int) -> Register:
        """A few bytes of the function's own, aligned to a cache line."""
        pointer = self._fresh(POINTER, 1)
        self._stack.append(f"{pointer.name} = alloca [{size} x i8], align 64")
        return pointer

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: Sequence[Register] = ()
    ) -> Iterator[Loop]:
        """`for index in range(start, stop, step)`, with a positive step."""
        first, limit = self.index(start), self.index(stop)
        body, done, before = self._label(), self._label(), self._block
        self._branch(first < limit, body, done)
        loop = Loop(self._fresh(int64, 1), [self._fresh(x.dtype, x.lanes) for x in carried])
        self._begin(body)
        phis = len(self._lines)
        self._lines.append("")
        with self._scope():
            yield loop
            following = loop.index + step
            self._branch(following < limit, body, done)
        last = self._block
        triples = zip(
            [loop.index, *loop.values], [first, *carried], [following, *loop.next], strict=True
        )
        self._lines[phis] = "\n".join(
            f"{x.name} = {_phi(initial, before, new, last)}" for x, initial, new in triples
        )
        self._begin(done)
        pairs = zip(carried, loop.next, strict=True)
        loop.results = [self.emit(_phi(x, before, new, last), x.dtype, x.lanes) for x, new in pairs]

    @contextmanager
    def when(
        self, condition: Register, values: list[Register] | None = None, rare: bool = False
    ) -> Iterator[None]:
        """Run a block only if a scalar is true. Entries of `values` that it replaces are merged afterwards."""
        body, done, before, unchanged = (
            self._label(),
            self._label(),
            self._block,
            list(values or ()),
        )
        self._branch(
            condition, body, done, ', !prof !{!"branch_weights", i32 1, i32 9999}' if rare else ""
        )
        self._begin(body)
        with self._scope():
            yield
        self.statement(f"br label %{done}")
        last = self._block
        self._begin(done)
        if values:
            pairs = zip(unchanged, values, strict=True)
            values[:] = [
                self.emit(_phi(old, before, new, last), old.dtype, old.lanes) for old, new in pairs
            ]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forget afterwards what a block computed: it may not have run."""
        known = len(self._memo)
        yield
        while len(self._memo) > known:
            self._memo.popitem()

    def _masked(
        self, names: tuple[str, str], value: Register, pointer: Register, mask: Register | None
    ) -> tuple[str, list[Register]]:
        name = f"llvm.masked.{names[pointer.lanes > 1]}.{value.suffix}.{pointer.suffix.replace('ptr', 'p0')}"
        return name, [
            pointer,
            self.constant(1, int32),
            mask or self.constant(True, bool_, value.lanes),
        ]

    def _call(self, name: str, result: str, operands: Sequence[Register]) -> str:
        if name not in self.module.declarations:
            self.module.declarations[name] = (
                f"declare {result} @{name}({', '.join(x.type for x in operands)})"
            )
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
    # LLVM spells both float types as the bits of a double.
    with np.errstate(over="ignore"):
        rounded = float(dtype.type(number))
    return "0x" + struct.pack(">d", rounded).hex()
