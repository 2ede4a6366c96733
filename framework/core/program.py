"""A graph together with the mutable state that it reads and writes.

While a Program is recorded, no outside tensor changes. Reading one adds an input, which is read
afresh on every run; writing one is noted, and carried out when a run has finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from framework.core.gradient_slot import Gradient, GradientSlot, gradient_parts, with_parts
from framework.core.graph import Graph
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node
from framework.core.placement import place_of
from framework.core.places import Place
from framework.core.symbol import Symbol
from framework.core.taped import new_leaf, tape_of
from framework.core.tensor import Tensor, follows_others, stored, wrap
from prim.errors import source_line
from prim.op import Op
from prim.operand import RECORDER, Attrs
from prim.shapes import Type, type_of
from prim.value import Value


class Capture(NamedTuple):
    """An input that each run fills by calling `read`. `tensor` is its origin, if it has one."""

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


class BaseProgram(Graph):
    """A graph with state. Its inputs are the declared ones and the `captures`, as first needed."""

    def __init__(self, parent: BaseProgram | None = None) -> None:
        super().__init__()
        # The Program around this one, if this is the body of a branch or a loop.
        self.parent = parent
        # Whether each run stands for a call of a Python function, and so must repeat its `seed`.
        self.replays_call: bool = parent is not None and parent.replays_call
        # Where the first tensor that it read is, and so where it will run.
        self.place: Place | None = None if parent is None else parent.place
        self.captures: list[Capture] = []
        self.guards: list[Guard] = []
        # Leaves that stand for outside values with a history, which no gradient can follow.
        self.boundaries: set[Node] = set()
        # Leaves that stand for computed tensors, which `Tensor.is_leaf` must not call leaves.
        self.outside_results: set[Node] = set() if parent is None else parent.outside_results
        # Tape nodes that `backward()` has used up, as it would have in eager code.
        self.released: set[Node] = set()
        self.written: dict[Tensor, Value] = {}
        # The tensors that the user's code changes in place, each with a line that does.
        self.edited: dict[Tensor, str] = {}
        self.written_gradients: dict[GradientSlot, Gradient] = {}
        # What stands for each outside tensor, and each outside gradient, as it is on entry.
        self.stand_ins: dict[Tensor, Value] = {}
        self.entry_gradients: dict[GradientSlot, Gradient] = {}

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        self.line = source_line()
        return super().record(op, operands, attrs)

    def read(self, handle: Any, held: Value) -> Value:
        """Return what stands for a tensor here. One from outside is captured on its first use."""
        if self._owns(held):
            return held
        if handle not in self.stand_ins:
            outside = self._outside(handle)
            if self.place is None and not follows_others(handle):
                self.place = place_of(outside)
            stand_in = self.stand_ins[handle] = self.stand_in(outside)
            symbol = self.own(innermost(stand_in))
            self.captures.append(Capture(symbol, lambda: handle.value, handle))
        return self.written.get(handle, self.stand_ins[handle])

    def write(self, tensor: Tensor, value: Value) -> bool:
        """Note a new value for an outside tensor. Return False for one of this Program's own."""
        if self._owns(stored(tensor)):
            return False
        self.read(tensor, stored(tensor))
        self.written[tensor] = value
        return True

    def sets_at_once(self, tensor: Tensor, value: Any) -> bool:
        """Tell whether `tensor.set_value(value)` acts now, between runs, and is not recorded."""
        return False

    def stand_in(self, outside: Value, known: Type | None = None) -> Value:
        """Add an input for `outside`. If that needs a gradient, the two share its slot."""
        symbol = self.add_input(known or type_of(outside))
        taped = tape_of(outside)
        if taped is None:
            return symbol
        leaf = new_leaf(symbol, BASE_TAPE)
        origin = taped.source[0]
        if origin.op is None and taped is outside and taped.level == BASE_TAPE:
            leaf.source[0].slots = origin.slots
        else:
            self.boundaries.add(leaf.source[0])
        if origin.op is not None or origin in self.outside_results:
            self.outside_results.add(leaf.source[0])
        return leaf

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        """Return what the slot will hold at this point of a run."""
        if slot in self.written_gradients:
            return self.written_gradients[slot]
        if slot not in self.entry_gradients:
            self.entry_gradients[slot] = self._capture_gradient(slot)
        return self.entry_gradients[slot]

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        """Note a new gradient for the slot."""
        self.written_gradients[slot] = gradient

    def defer_addition(self, slot: GradientSlot, value: Value) -> bool:
        """Arrange to add to a gradient without reading it. Return False to decline."""
        return False

    def defer_clearing(self, slot: GradientSlot) -> bool:
        """Arrange to clear a gradient without reading it. Return False to decline."""
        return False

    def capture(self, read: Callable[[], Value], known: Type) -> Symbol:
        """Add an input that each run fills by calling `read`."""
        symbol = self.add_input(known)
        self.captures.append(Capture(symbol, read))
        return symbol

    def _capture_gradient(self, slot: GradientSlot) -> Gradient:
        def types() -> list[Type]:
            return [type_of(stored(part)) for part in gradient_parts(slot.held)]

        def read_part(k: int) -> Value:
            return gradient_parts(slot.held)[k].value

        # None and CLEARED accumulate alike, so all the steps of a loop share a Program.
        self.guards.append(Guard("a gradient held before the call", types, types()))
        parts = [
            wrap(self.capture(partial(read_part, k), type_)) for k, type_ in enumerate(types())
        ]
        return with_parts(slot.held, parts)

    # Subclasses may call and override the two methods below.

    def _owns(self, held: Value) -> bool:
        """Tell whether `held` was computed in this Program."""
        data = innermost(held)
        return type(data) is Symbol and data.graph is self

    def _outside(self, tensor: Tensor) -> Value:
        """Return the value that `tensor` has just outside this Program."""
        if self.parent is not None:
            return self.parent.read(tensor, stored(tensor))
        if type(data := innermost(stored(tensor))) is Symbol:
            raise data.foreign()
        return stored(tensor)


def current_program() -> BaseProgram | None:
    """Return the Program that this thread is recording."""
    recorder = RECORDER.get()
    return recorder if isinstance(recorder, BaseProgram) else None
