"""The Program that a function is traced into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.tensor import Tensor
from framework.dygraph.accumulation import accumulate_into
from prim.dims import Dim
from prim.shapes import Type, type_of
from prim.value import Value


class Recording(BaseProgram):
    """Arguments are captured like any outside tensor, but the function is handed `proxies` for them.

    So a read of the argument itself shows that the function can also reach it some other way.
    """

    def __init__(
        self, arguments: Sequence[Tensor], open_shapes: Mapping[Tensor, tuple[int | None, ...]]
    ) -> None:
        super().__init__()
        self.replays_call = True
        self.reached: set[Tensor] = set()
        # The value that each outside tensor had on entry.
        self.entered = self._stand_ins
        # Changes to gradients that the function never looks at. They are made to whatever is held after a run.
        self.added: dict[GradientSlot, Value] = {}
        self.cleared: set[GradientSlot] = set()
        self._outside_slots: set[GradientSlot | None] = set()
        self._open_shapes = dict(open_shapes)
        self._reading: Tensor | None = None
        self.proxies = [_proxy(tensor) for tensor in arguments]
        self.originals = dict(zip(self.proxies, arguments, strict=True))
        # For each gradient that was read on entry, the slice of `captures` and the guard that this added.
        self.gradient_reads: dict[GradientSlot, tuple[range, int]] = {}
        for proxy in self.proxies:
            self.read(proxy, proxy._held)

    def read(self, handle: Any, held: Value) -> Value:
        if handle in self.originals:
            handle = self.originals[handle]
        elif not self._owns(held):
            self.reached.add(handle)
        self._reading = handle
        return super().read(handle, held)

    def write(self, tensor: Tensor, value: Value) -> bool:
        if self._owns(tensor._held):
            return False
        self.read(tensor, tensor._held)
        tensor = self.originals.get(tensor, tensor)
        if value is self.entered[tensor]:  # It has been put back as it was.
            self.written.pop(tensor, None)
        else:
            self.written[tensor] = value
        return True

    def stand_in(self, outside: Value, known: Type | None = None) -> Value:
        shape = self._open_shapes.get(self._reading) if self._reading is not None else None
        if shape is not None:
            known = Type(
                tuple(Dim.fresh() if size is None else size for size in shape), outside.dtype
            )
        return super().stand_in(outside, known or type_of(outside))

    def defer_addition(self, slot: GradientSlot, value: Value) -> bool:
        if slot in self.cleared:
            self.write_gradient(slot, CLEARED)
        if self._has_seen(slot):
            return False
        self.added[slot] = self.added[slot] + value if slot in self.added else value
        return True

    def defer_clearing(self, slot: GradientSlot) -> bool:
        if slot in self.added:
            self.write_gradient(slot, CLEARED)
        elif self._has_seen(slot):
            return False
        else:
            self.cleared.add(slot)
        return True

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        if not self.is_outside(slot):
            return self.written_gradients.get(slot)
        if slot in self.cleared:
            return None if slot.held is None else CLEARED
        if not self._has_seen(slot):
            start = len(self.captures)
            super().read_gradient(slot)
            self.gradient_reads[slot] = range(start, len(self.captures)), len(self.guards) - 1
            if slot in self.added:
                accumulate_into(slot, self.added.pop(slot))
        return super().read_gradient(slot)

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        self.added.pop(slot, None)
        self.cleared.discard(slot)
        super().write_gradient(slot, gradient)

    def close(self) -> None:
        """Let go of the call's tensors, which the symbols would keep alive. A proxy that leaked is now an error."""
        for proxy, original in self.originals.items():
            proxy._held = innermost(self.entered[original])
        inputs, nodes = self.inputs, self.nodes
        vars(self).clear()
        self.inputs, self.nodes = inputs, nodes

    def is_outside(self, slot: GradientSlot) -> bool:
        """Whether the slot belongs to a tensor from outside. Any other starts empty on every call."""
        if slot not in self._outside_slots:
            self._outside_slots = {tensor._slot for tensor in self.entered}
            for tensor in self.entered:
                if tensor._slot is not None and tensor._slot.jacobian is slot:
                    # A `.jac` is not looked up by position, so the trace holds for this very tensor.
                    self.reached.add(tensor)
                    return True
        return slot in self._outside_slots

    def _has_seen(self, slot: GradientSlot) -> bool:
        return (
            slot in self.written_gradients or slot in self._gradients or not self.is_outside(slot)
        )


def own_slot(tensor: Tensor) -> GradientSlot:
    """Where the tensor keeps its gradient whenever it is a leaf."""
    if tensor._slot is None:
        tensor._slot = GradientSlot(keeps=True)
    return tensor._slot


def _proxy(tensor: Tensor) -> Tensor:
    own_slot(tensor)
    proxy = object.__new__(type(tensor))
    proxy._held = tensor._held
    vars(proxy).update(vars(tensor))
    return proxy
