"""The writes that a Program makes to outside state, committed once a run has succeeded."""

from collections.abc import Sequence
from typing import Any

from framework.core.atomic import Write, call_atomically, set_atomically
from framework.core.gradient_slot import gradient_parts, with_parts
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.row_writes import RowWriter, as_row_write
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, staged_overwrite, stored, wrap
from prim.value import Value


class StateUpdate:
    """The writes that a Program has noted: `symbols` to compute, and how to store their values."""

    def __init__(self, program: BaseProgram) -> None:
        def symbol_of(value: Value) -> Symbol:
            return program.own(innermost(value))

        self._tensors: list[Tensor] = []
        self._tables: list[tuple[Tensor, RowWriter]] = []
        self._gradients = dict(program.written_gradients)
        values: list[Value] = []
        rows: list[Value] = []
        for tensor, value in program.written.items():
            row_write = as_row_write(symbol_of(value), symbol_of(program.stand_ins[tensor]))
            if row_write is None:
                self._tensors.append(tensor)
                values.append(value)
            else:
                # Only the new rows are computed, so that the whole table need never be copied.
                self._tables.append((tensor, row_write[0]))
                rows += row_write[1:]
        for gradient in self._gradients.values():
            values += map(stored, gradient_parts(gradient))
        self.symbols = [symbol_of(value) for value in [*values, *rows]]

    def commit(self, arrays: Sequence[Any], also: Sequence[Write] = ()) -> None:
        """Store the arrays computed for `symbols`, and make the writes in `also`: all or none."""
        values = iter(arrays)
        writes = list(map(staged_overwrite, self._tensors, values))
        for slot, gradient in self._gradients.items():
            parts = [wrap(next(values)) for _ in gradient_parts(gradient)]
            writes.append((slot, "held", with_parts(gradient, parts)))
        writes += also
        if not self._tables:
            set_atomically(writes)
            return
        calls = [
            call
            for table, writer in self._tables
            for call in writer.calls(table, next(values), next(values))
        ]
        call_atomically([*calls, *((setattr, *write) for write in writes)])
