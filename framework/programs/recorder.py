"""How a static Program records ops, and what it does with the tensors around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

import prim
from framework.core.gradient_slot import Gradient, GradientSlot, gradient_parts
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.symbol import Symbol
from framework.core.taped import tape_of
from framework.core.tensor import Tensor, stored, wrap
from prim.errors import user_line
from prim.operand import recording
from prim.shapes import Type
from prim.value import Value

# Counted over all Programs, so that a name from another one is an error and not a different value.
_name_numbers = itertools.count()


class StaticRecorder(BaseProgram):
    """The side of a `Program` that the engine sees: named inputs, and state that outlives a run."""

    def __init__(self) -> None:
        super().__init__()
        self.feeds: dict[str, Symbol] = {}
        # Whether this is a startup Program. It runs once, so compiling it would not pay.
        self.initialises = False
        # For a copy: its own symbol for each symbol of the Programs that it came from.
        self._aliases: dict[Symbol, Symbol] = {}
        self._names: dict[Symbol, str] = {}
        self._training: Tensor | None = None
        self._backward: set[Symbol] = set()
        self._run_gradients: dict[GradientSlot, Gradient] = {}

    def declare(self, name: str, known: Type) -> Symbol:
        """Add an input that is fed under `name`."""
        if name in self.feeds:
            raise ValueError(
                f"static.data: this Program already has an input named {name!r}, from "
                f"{self.feeds[name].node.line}. Choose another name, or build in a new Program "
                "with program_guard."
            )
        self.line = user_line()
        self.feeds[name] = self.add_input(known)
        return self.feeds[name]

    def name_for(self, symbol: Symbol) -> str:
        if symbol not in self._names:
            self._names[symbol] = f"{symbol.node.type}.tmp_{next(_name_numbers)}"
        return self._names[symbol]

    def captured_tensors(self) -> list[Tensor]:
        """List the outside tensors that the Program has read."""
        return list(self.stand_ins)

    def training_flag(self) -> Tensor:
        """Return the constant True that a copy for testing replaces with False."""
        if self._training is None:
            self._training = wrap(self.append(prim.constant, [], {"value": np.asarray(True)}))
        return self._training

    def mark_backward(self, symbols: Iterable[Symbol]) -> None:
        """Note that these, and whatever is computed from them, serve training alone."""
        self._backward.update(symbols)

    def own(self, value: Value) -> Symbol:
        return super().own(self._aliases.get(value, value) if type(value) is Symbol else value)

    def write(self, tensor: Tensor, value: Value) -> bool:
        if self._owns(stored(tensor)):
            return False
        if self._only_toggles_gradient(self.read(tensor, stored(tensor)), value):
            # Freezing a parameter is no update: it holds from now on, in later Programs too.
            with recording(None):
                tensor.stop_gradient = tape_of(value) is None
            if tensor not in self.written:
                self.stand_ins[tensor] = value
                return True
        return super().write(tensor, value)

    def elements(self, tensor: Tensor) -> Value:
        """Let users look at parameters and constants between runs, without leaving static mode."""
        data = innermost(stored(tensor))
        if type(data) is Symbol and data.node.op is prim.constant:
            return data.node.attrs["value"]
        return data

    def sets_at_once(self, tensor: Tensor, value: Any) -> bool:
        is_concrete = not isinstance(value, Tensor) or type(self.elements(value)) is not Symbol
        return is_concrete and not self.initialises and not self._owns(stored(tensor))

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        # Each run starts without gradients, and keeps none.
        return self._run_gradients.get(slot)

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        self._run_gradients[slot] = gradient
        parts = map(stored, gradient_parts(gradient))
        self.mark_backward(self._symbol(part) for part in parts if self._owns(part))

    def _owns(self, held: Value) -> bool:
        if super()._owns(held):
            return True
        data = innermost(held)
        return type(data) is Symbol and data in self._aliases

    def _symbol(self, value: Value) -> Symbol:
        return self.own(innermost(value))

    def _only_toggles_gradient(self, before: Value, after: Value) -> bool:
        """Say whether `after` is `before` with the other setting of `stop_gradient`."""
        if (tape_of(before) is None) == (tape_of(after) is None):
            return False
        data = innermost(after)
        return (
            type(data) is Symbol
            and data.node.op in (prim.stop_gradient, prim.identity)
            and data.node.inputs == (self._symbol(before),)
        )

    def _updates(self, tensors: Iterable[Tensor]) -> dict[Symbol, Symbol]:
        """Map the new value of each of these written tensors to its old one."""
        return {
            self._symbol(self.written[tensor]): self._symbol(self.stand_ins[tensor])
            for tensor in tensors
        }
