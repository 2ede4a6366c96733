"""The writes that a Program makes to outside state, committed once a run has succeeded."""

from collections.abc import Sequence

from framework.core.atomic import Write, call_atomically, set_atomically
from framework.core.gradient_slot import gradient_parts, with_parts
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.row_writes import RowWriter, as_row_write
from framework.core.tensor import Tensor, staged_store, stored, wrap
from prim.value import Value


class StateUpdate:
    """The writes that a Program has noted: the symbols to compute, and how to store their values."""

    def __init__(self, program: BaseProgram) -> None:
        self._tensors: list[Tensor] = []
        self._tables: list[tuple[Tensor, RowWriter]] = []
        self._gradients = dict(program.written_gradients)
        values: list[Value] = []
        rows: list[Value] = []
        for tensor, value in program.written.items():
            found = as_row_write(
                program.own(innermost(value)), program.own(innermost(program.stand_ins[tensor]))
            )
            if found is None:
                self._tensors.append(tensor)
                values.append(value)
            else:
                # Only the new rows are computed, so that the whole table need never be copied.
                self._tables.append((tensor, found[0]))
                rows += found[1:]
        values += [
            stored(part)
            for gradient in self._gradients.values()
            for part in gradient_parts(gradient)
        ]
        self.symbols = [program.own(innermost(value)) for value in [*values, *rows]]

    def commit(self, arrays: Sequence[Value], also: Sequence[Write] = ()) -> None:
        """Store the values of `symbols` and make the writes in `also`: all of it or, if interrupted, none."""
        values = iter(arrays)
        writes: list[Write] = [staged_store(t, t.successor(next(values))) for t in self._tensors]
        for slot, gradient in self._gradients.items():
            writes.append(
                (
                    slot,
                    "held",
                    with_parts(gradient, [wrap(next(values)) for _ in gradient_parts(gradient)]),
                )
            )
        if not self._tables:
            return set_atomically([*writes, *also])
        calls = [
            call
            for table, writer in self._tables
            for call in writer.calls(table, next(values), next(values))
        ]
        call_atomically([*calls, *((setattr, *write) for write in [*writes, *also])])
