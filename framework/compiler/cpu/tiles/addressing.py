"""How the code of a task learns at which bytes its values start."""

from collections.abc import Sequence
from typing import Protocol

from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.llvm.builder import Builder, Index, Register
from prim.dtypes import int64

# So many offsets are read before a task's loops. More would only be spilled, and read from there.
_FREE_REGISTERS = 10


class Offsets(Protocol):
    def of(self, value: LinkedStep) -> Index:
        """Return `TileLayout.start` of one of the task's values."""

    def of_operands(self, step: LinkedStep) -> Register:
        """Return the address of an array with the start of each operand, if the task is `step`."""


class ConstantOffsets:
    """They are part of the code, which is the fastest way."""

    def __init__(self, b: Builder, layout: TileLayout) -> None:
        self._b = b
        self._layout = layout

    def of(self, value: LinkedStep) -> Index:
        return self._layout.start(value)

    def of_operands(self, step: LinkedStep) -> Register:
        return self._b.table([self._layout.start(x) for x in step.operands])


class LoadedOffsets:
    """They are read from `array`, in the order of `values`, so that tasks can share their code."""

    def __init__(self, array: Register, values: Sequence[LinkedStep]) -> None:
        self._array = array
        self._positions = {value: k for k, value in enumerate(values)}
        self._held: dict[LinkedStep, Index] = {}
        if len(values) <= _FREE_REGISTERS:
            self._held = {value: self.of(value) for value in values}

    def of(self, value: LinkedStep) -> Index:
        if value in self._held:
            return self._held[value]
        return self._array.builder.field(self._array, self._positions[value], int64)

    def of_operands(self, step: LinkedStep) -> Register:
        return self._array
