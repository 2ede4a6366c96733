"""A graph together with the mutable state that it reads and writes.

While a Program is recorded, no outside tensor changes. Reading one adds an input, which is read
afresh on every run; writing one is noted, and carried out when a run has finished.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot, RowGradient
from framework.core.graph import Graph, Symbol
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node
from framework.core.row_writes import Call, RowWriter, as_row_write
from framework.core.taped import new_leaf, tape_of
from framework.core.tensor import Tensor, wrap
from prim.dtypes import DType
from prim.errors import user_line
from prim.op import Op
from prim.operand import RECORDER, Attrs, Value
from prim.shapes import Type, type_of

T = TypeVar("T")


class Capture(NamedTuple):
    """An input that each run fills by calling `read`. `tensor` is its origin, if that is one tensor."""

    symbol: Symbol
    read: Callable[[], Value]
    tensor: Tensor | None = None


class Guard(NamedTuple):
    """The Program holds only while `read()` equals `expected`.

    A trace that stops holding is made again. A static Program cannot be: it keeps the value that it
    was built with.
    """

    what: str
    read: Callable[[], Any]
    expected: Any


class StrictGuard(Guard):
    """A guard without which a static Program refuses to run."""


class Program(Graph):
    """Inputs are the declared ones and the `captures`, in the order in which they were first needed."""

    def __init__(self, parent: Program | None = None) -> None:
        super().__init__()
        # The Program around this one, if this is the body of a branch or a loop.
        self.parent = parent
        # Whether each run stands for one call of a Python function, and so must repeat that function's `seed`.
        self.replays_call: bool = parent is not None and parent.replays_call
        self.captures: list[Capture] = []
        self.guards: list[Guard] = []
        # Leaves that stand for outside values with a history, which a gradient cannot follow from here.
        self.boundaries: set[Node] = set()
        # Tape nodes that `backward()` has used up, as it would have in eager code.
        self.released: set[Node] = set()
        self.written: dict[Tensor, Value] = {}
        self.written_gradients: dict[GradientSlot, Gradient] = {}
        self._stand_ins: dict[Tensor, Value] = {}
        self._gradients: dict[GradientSlot, Gradient] = {}

    def record(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        self.line = user_line()
        return super().record(op, operands, attrs)

    def read(self, handle: Any, held: Value) -> Value:
        if self._owns(held):
            return held
        if handle not in self._stand_ins:
            outside = self._outside(handle)
            stand_in = self._stand_ins[handle] = self.stand_in(outside)
            self.captures.append(Capture(innermost(stand_in), lambda: handle.value, handle))
        return self.written.get(handle, self._stand_ins[handle])

    def write(self, tensor: Tensor, value: Value) -> bool:
        """Note a new value for an outside tensor. False if the tensor is this Program's own."""
        if self._owns(tensor._held):
            return False
        self.read(tensor, tensor._held)
        self.written[tensor] = value
        return True

    def sets_at_once(self, tensor: Tensor, value: Any) -> bool:
        """Whether `tensor.set_value(value)` is an act between runs, as in static mode, and no part of the Program."""
        return False

    def stand_in(self, outside: Value, known: Type | None = None) -> Value:
        """A new input that needs a gradient if `outside` does, and then shares its gradient slot."""
        symbol, taped = self.add_input(known or type_of(outside)), tape_of(outside)
        if taped is None:
            return symbol
        leaf, origin = new_leaf(symbol, BASE_TAPE), taped.source[0]
        if origin.op is None and taped is outside and taped.level == BASE_TAPE:
            leaf.source[0].slots = origin.slots
        else:
            self.boundaries.add(leaf.source[0])
        return leaf

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        if slot in self.written_gradients:
            return self.written_gradients[slot]
        if slot not in self._gradients:
            self._gradients[slot] = self._capture_gradient(slot)
        return self._gradients[slot]

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        self.written_gradients[slot] = gradient

    def defer_addition(self, slot: GradientSlot, value: Value) -> bool:
        """Arrange to add to a gradient without reading it. False if the caller must do it."""
        return False

    def defer_clearing(self, slot: GradientSlot) -> bool:
        """Arrange to clear a gradient without reading it. False if the caller must do it."""
        return False

    def capture(self, read: Callable[[], Value], known: Type) -> Symbol:
        """A new input that each run fills by calling `read`."""
        symbol = self.add_input(known)
        self.captures.append(Capture(symbol, read))
        return symbol

    def _capture_gradient(self, slot: GradientSlot) -> Gradient:
        def types() -> list[Type]:
            return [type_of(part._held) for part in gradient_parts(slot.held)]

        # None and CLEARED accumulate alike, so a loop's first step and its later ones share a Program.
        self.guards.append(Guard("a gradient held before the call", types, types()))
        parts = [
            wrap(self.capture(lambda k=k: gradient_parts(slot.held)[k].value, known))  # type: ignore[misc]
            for k, known in enumerate(types())
        ]
        return with_parts(slot.held, parts)

    def _owns(self, held: Value) -> bool:
        data = innermost(held)
        return type(data) is Symbol and data.graph is self

    def _outside(self, tensor: Tensor) -> Value:
        if self.parent is not None:
            return self.parent.read(tensor, tensor._held)
        if type(data := innermost(tensor._held)) is Symbol:
            raise data.foreign()
        return tensor._held


class StateUpdate:
    """The writes that a Program has noted: the symbols to compute, and how to store their values."""

    def __init__(self, program: Program) -> None:
        self._tensors: list[Tensor] = []
        self._tables: list[tuple[Tensor, RowWriter]] = []
        self._gradients = dict(program.written_gradients)
        values: list[Value] = []
        rows: list[Value] = []
        for tensor, value in program.written.items():
            found = as_row_write(program.own(innermost(value)), program.own(innermost(program._stand_ins[tensor])))
            if found is None:
                self._tensors.append(tensor)
                values.append(value)
            else:
                # Only the new rows are computed, so that the whole table need never be copied.
                self._tables.append((tensor, found[0]))
                rows += found[1:]
        values += [part._held for gradient in self._gradients.values() for part in gradient_parts(gradient)]
        self.symbols = [program.own(innermost(value)) for value in [*values, *rows]]

    def commit(self, arrays: Sequence[Value], also: Sequence[tuple[Any, str, Any]] = ()) -> None:
        """Store the values of `symbols` and make the writes in `also`: all of it or, if interrupted, none."""
        values = iter(arrays)
        writes: list[tuple[Any, str, Any]] = [(t, "_held", t.successor(next(values))) for t in self._tensors]
        for slot, gradient in self._gradients.items():
            writes.append((slot, "held", with_parts(gradient, [wrap(next(values)) for _ in gradient_parts(gradient)])))
        if not self._tables:
            return set_atomically([*writes, *also])
        calls = [call for table, writer in self._tables for call in writer.calls(table, next(values), next(values))]
        make_atomically([*calls, *((setattr, *write) for write in [*writes, *also])])


def set_atomically(writes: Sequence[tuple[Any, str, Any]]) -> None:
    """Set attributes in one C call. Python handles Ctrl-C only between bytecodes, so never midway."""
    if writes:
        deque(map(setattr, *zip(*writes, strict=True)), maxlen=0)


def make_atomically(calls: Sequence[Call]) -> None:
    """`set_atomically` for any calls of functions written in C."""
    deque(itertools.starmap(operator.call, calls), maxlen=0)


def gradient_parts(gradient: Gradient) -> tuple[Tensor, ...]:
    """The tensors that make up a gradient."""
    if gradient is None or gradient is CLEARED:
        return ()
    return gradient if isinstance(gradient, RowGradient) else (gradient,)


def with_parts(gradient: Gradient, parts: Sequence[Tensor]) -> Gradient:
    """A gradient of the same kind, made of other tensors."""
    if isinstance(gradient, RowGradient):
        return RowGradient(*parts)
    return parts[0] if parts else gradient


def current_program() -> Program | None:
    """The Program that this thread is recording."""
    recorder = RECORDER.get()
    return recorder if isinstance(recorder, Program) else None


def host_value(read: Callable[[], Any], dtype: DType) -> Value:
    """A Python number or array, such as a learning rate, that a Program reads afresh on every run."""
    now, program = np.asarray(read(), dtype), current_program()
    return now if program is None else program.capture(lambda: host_value(read, dtype), type_of(now))


def guarded(what: str, read: Callable[[], T], strict: bool = False) -> T:
    """`read()`. A Program that is being recorded holds only for as long as the answer stays the same."""
    answer, program = read(), current_program()
    while program is not None:
        program.guards.append((StrictGuard if strict else Guard)(what, read, answer))
        program = program.parent
    return answer
