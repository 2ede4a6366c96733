"""How a static Program records ops, and what it does with the tensors around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.core.gradient_slot import Gradient, GradientSlot, gradient_parts
from framework.core.levels import BASE_TAPE, innermost, layers
from framework.core.program import BaseProgram
from framework.core.random import STATE
from framework.core.stand_in import stands_in_for_paddle
from framework.core.symbol import Symbol
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, tape_of
from framework.core.tensor import Tensor, store, stored, wrap
from framework.programs.late_flags import LateFlags
from framework.programs.scope import mark_scoped
from prim.dtypes import is_inexact
from prim.errors import user_line
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type
from prim.value import Value

# Counted over all Programs, so that a name from another one is an error and not a different value.
_name_numbers = itertools.count()


class StaticRecorder(BaseProgram):
    """The side of a `Program` that the engine sees: named inputs, and state that outlives a run."""

    def __init__(self) -> None:
        super().__init__()
        self.feeds: dict[str, Symbol] = {}
        # Paddle lets inputs share a name. The earlier ones get other keys, which map to that name.
        self.shared_names: dict[str, str] = {}
        # Whether this is a startup Program. It runs once, so compiling it would not pay.
        self.initialises = False
        # For a copy: its own symbol for each symbol of the Programs that it came from.
        self._aliases: dict[Symbol, Symbol] = {}
        self.flags = LateFlags(self, self._aliases)
        # Whether it stands for eager code, in which a flag holds for later ops alone.
        self.traces_function = False
        self._names: dict[Symbol, str] = {}
        self._training: Tensor | None = None
        self._backward: set[Symbol] = set()
        self._run_gradients: dict[GradientSlot, Gradient] = {}

    def declare(self, name: str, known: Type) -> Symbol:
        """Add an input that is fed under `name`."""
        if name in self.feeds and self._follows_paddle():
            key = f"{name}#{len(self.feeds)}"
            self.feeds[key] = self.feeds.pop(name)
            self.shared_names[key] = name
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
        symbol = self.flags.before_steps(symbol)
        for key, declared in self.feeds.items():
            if declared is symbol:
                return self.shared_names.get(key, key)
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

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if not self._follows_paddle():
            return super().record(op, operands, attrs)
        if op is gradient:
            operands = [self.own(operand) for operand in operands]
            operands += self.flags.blocked_in(GradientRequest.of(operands, attrs))
        start = len(self.nodes)
        result = super().record(op, operands, attrs)
        if PAUSED_UP_TO.get() >= CURRENT_TAPE.get():
            self.flags.constants.update(out for node in self.nodes[start:] for out in node.outputs)
        return result

    def read(self, handle: Any, held: Value) -> Value:
        return self.flags.current(super().read(handle, held))

    def set_flag(self, tensor: Tensor, stop_gradient: bool) -> bool:
        if not self._follows_paddle() or CURRENT_TAPE.get() != BASE_TAPE or tensor in self.written:
            return False
        value = tensor.value
        if not is_inexact(value.dtype) or any(x.level != BASE_TAPE for x in layers(value)):
            return False
        is_own = self._owns(stored(tensor))
        if not is_own and stop_gradient == tensor.stop_gradient:
            return False
        value = self.flags.stop(value) if stop_gradient else self.flags.start(tensor, value)
        if is_own:
            store(tensor, value)
        else:
            self._hold_flag(tensor, value)
        return True

    def write(self, tensor: Tensor, value: Value) -> bool:
        if self._owns(stored(tensor)):
            return False
        if self._only_toggles_gradient(self.read(tensor, stored(tensor)), value):
            self._hold_flag(tensor, value)
            if tensor not in self.written:
                return True
        if self.initialises and tensor is not STATE:
            mark_scoped(tensor)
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

    def _follows_paddle(self) -> bool:
        return stands_in_for_paddle() and not self.traces_function

    def _hold_flag(self, tensor: Tensor, value: Value) -> None:
        """Freeze or thaw an outside tensor. That is no update: it holds in later Programs too."""
        with recording(None):
            tensor.stop_gradient = tape_of(value) is None
        if tensor not in self.written:
            self.stand_ins[tensor] = value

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
