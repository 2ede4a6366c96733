"""The Program that a function is traced into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.tensor import Tensor, existing_leaf_slot, leaf_slot, store, stored
from framework.dygraph.accumulation import accumulate_into
from framework.jit.input_specs import OpenShapes
from prim.dims import Dim
from prim.shapes import Type, type_of
from prim.value import Value


class GradientRead(NamedTuple):
    """The positions in `captures` and in `guards` that reading a gradient on entry added."""

    captures: range
    guard: int


class TraceRecorder(BaseProgram):
    """Captures arguments like any outside tensor, but hands the function `proxies` for them.

    So a read of the argument itself shows that the function can also reach it some other way.
    """

    def __init__(self, arguments: Sequence[Tensor], open_shapes: OpenShapes) -> None:
        super().__init__()
        self.replays_call = True
        # The outside tensors that the function reached other than through a proxy.
        self.reached: set[Tensor] = set()
        # Changes to gradients that the function never looks at. They are made after each run.
        self.added: dict[GradientSlot, Value] = {}
        self.cleared: set[GradientSlot] = set()
        self.gradient_reads: dict[GradientSlot, GradientRead] = {}
        self._outside_slots: set[GradientSlot | None] = set()
        self._open_shapes = dict(open_shapes)
        self._being_read: Tensor | None = None
        self.proxies = [_proxy(tensor) for tensor in arguments]
        self.originals = dict(zip(self.proxies, arguments, strict=True))
        for proxy in self.proxies:
            self.read(proxy, stored(proxy))

    def read(self, handle: Any, held: Value) -> Value:
        if handle in self.originals:
            handle = self.originals[handle]
        elif not self._owns(held):
            self.reached.add(handle)
        self._being_read = handle
        return super().read(handle, held)

    def write(self, tensor: Tensor, value: Value) -> bool:
        if self._owns(stored(tensor)):
            return False
        self.read(tensor, stored(tensor))
        tensor = self.originals.get(tensor, tensor)
        if value is self.stand_ins[tensor]:  # It has been put back as it was.
            self.written.pop(tensor, None)
        else:
            self.written[tensor] = value
        return True

    def stand_in(self, outside: Value, known: Type | None = None) -> Value:
        if self._being_read in self._open_shapes:
            declared = self._open_shapes[self._being_read]
            shape = tuple(Dim.fresh() if size is None else size for size in declared)
            known = Type(shape, outside.dtype)
        return super().stand_in(outside, known or type_of(outside))

    def defer_addition(self, slot: GradientSlot, value: Value) -> bool:
        if slot in self.cleared:
            self.write_gradient(slot, CLEARED)
        if self._knows_gradient(slot):
            return False
        self.added[slot] = self.added[slot] + value if slot in self.added else value
        return True

    def defer_clearing(self, slot: GradientSlot) -> bool:
        if slot in self.added:
            self.write_gradient(slot, CLEARED)
        elif self._knows_gradient(slot):
            return False
        else:
            self.cleared.add(slot)
        return True

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        if not self.is_outside(slot):
            return self.written_gradients.get(slot)
        if slot in self.cleared:
            return None if slot.held is None else CLEARED
        if not self._knows_gradient(slot):
            start = len(self.captures)
            super().read_gradient(slot)
            captures = range(start, len(self.captures))
            self.gradient_reads[slot] = GradientRead(captures, len(self.guards) - 1)
            if slot in self.added:
                accumulate_into(slot, self.added.pop(slot))
        return super().read_gradient(slot)

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        self.added.pop(slot, None)
        self.cleared.discard(slot)
        super().write_gradient(slot, gradient)

    def close(self) -> None:
        """Let go of the call's tensors, which the symbols would keep alive.

        A proxy that leaked is an error to use from now on.
        """
        for proxy, original in self.originals.items():
            store(proxy, innermost(self.stand_ins[original]))
        kept = {"inputs": self.inputs, "nodes": self.nodes}
        vars(self).clear()
        vars(self).update(kept)

    def is_outside(self, slot: GradientSlot) -> bool:
        """Say whether the slot is an outside tensor's. Any other starts empty on every call."""
        if slot not in self._outside_slots:
            self._outside_slots = set(map(existing_leaf_slot, self.stand_ins))
            for tensor in self.stand_ins:
                own_slot = existing_leaf_slot(tensor)
                if own_slot is not None and own_slot.jacobian is slot:
                    # A `.jac` is not looked up by position, so the trace is tied to this tensor.
                    self.reached.add(tensor)
                    return True
        return slot in self._outside_slots

    def _knows_gradient(self, slot: GradientSlot) -> bool:
        return (
            slot in self.written_gradients
            or slot in self.entry_gradients
            or not self.is_outside(slot)
        )


def _proxy(tensor: Tensor) -> Tensor:
    leaf_slot(tensor)  # Made now, so that the two share it.
    proxy = object.__new__(type(tensor))
    store(proxy, stored(tensor))
    vars(proxy).update(vars(tensor))
    return proxy
