"""Scatters and updates of a table's rows.

The indices are sorted, and one thread takes all that have the same value, in their order. So there
are no atomics, and the sums are those of the CPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import prim
from framework.compiler.backend import RowRule
from framework.compiler.cuda.launches import Array, Frame, Launch, divisor, thread_each
from framework.compiler.cuda.sorting import at_start_of_run, sort_rows
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.builder import Register
from framework.compiler.llvm.lowering import cast, lower
from framework.compiler.llvm.row_rules import RuleEmitter, trace_rule
from framework.compiler.native.ops import refuse_to_interpret
from prim.dtypes import DType, int64
from prim.families import Primitive

updated_rows = Primitive(
    "update_rows",
    doc="What `Backend.update_rows` gives, from the indices, gradients, numbers and old rows.",
    kernel=refuse_to_interpret,
    infer=lambda _indices, _gradients, _numbers, *rows, **_: rows,
    multiple=True,
)


@dataclass(frozen=True)
class _ScatterKernel:
    source: DType
    dtype: DType

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        rows, order = frame.array(int64), frame.array(int64)
        updates = frame.array(self.source)
        table = frame.array(self.dtype)
        with frame.item() as item:
            width = frame.divisor()
            position, column = width.divmod(item)
            with at_start_of_run(rows, position, frame.integer()) as end:
                with b.loop(position, end, carried=[b.constant(0, self.dtype)]) as loop:
                    update = updates.load(order.load(loop.index) * width.size + column)
                    terms = [loop.values[0], cast(update, dtype=self.dtype)]
                    loop.next = [lower(b, prim.add, terms, {})]
                table.store(rows.load(position) * width.size + column, loop.results[0])


def lower_add_at(
    fuser: Fuser, _shape: Sizes, updates: Located, rows: Located, *, shape: Sizes, dtype: DType
) -> View:
    """Lower an `add_at` node."""
    count = math.prod(rows.shape)
    reads = [*sort_rows(fuser, fuser.reshape(rows, (count,))), fuser.contiguous(updates)]
    table = Buffer(shape, dtype).view()
    fuser.write(fuser.constant(np.zeros((), dtype)), table)
    width = math.prod(shape[1:])
    kernel = _ScatterKernel(updates.dtype, dtype)
    label = f"scatter_add {list(updates.shape)}"
    fuser.emit(thread_each(count * width, kernel, reads, [table], [*divisor(width), count], label))
    return table


@dataclass(frozen=True)
class _UpdateKernel:
    """Updates the first row of a run with each of the run's gradients, and then copies it.

    A thread takes `span` columns: one, or all if a table has one number for the whole row.
    """

    rule: RowRule
    dtype: DType
    span: int
    has_columns: tuple[bool, ...]
    is_half: tuple[bool, ...]
    scalar_count: int

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        dtype = self.dtype
        indices, order = frame.array(int64), frame.array(int64)
        gradients, scalars, *tables = (frame.array(dtype) for _ in range(2 + len(self.is_half)))
        numbers = [scalars.load(k) for k in range(self.scalar_count)]
        shapes = [(self.span,) if flag else () for flag in self.has_columns]
        graph = trace_rule(self.rule, shapes, self.span, self.scalar_count, dtype)
        with frame.item() as item:
            pieces = frame.divisor()
            position, piece = pieces.divmod(item)

            def part(array: Array, turn: Register, span: int) -> Array:
                return Array(array.address((order.load(turn) * pieces.size + piece) * span), dtype)

            with at_start_of_run(indices, position, frame.integer()) as end:
                spans = list(map(math.prod, shapes))
                state = [part(x, position, span) for x, span in zip(tables, spans, strict=True)]
                with b.loop(position, end) as turn:
                    starts = [x.start for x in (*state, part(gradients, turn.index, self.span))]
                    RuleEmitter(graph, starts, numbers, self.is_half, self.span).emit()
                with b.loop(position + 1, end) as turn:
                    for table, first, span in zip(tables, state, spans, strict=True):
                        later = part(table, turn.index, span)
                        with b.loop(0, span) as column:
                            later.store(column.index, first.load(column.index))


def lower_updated_rows(
    fuser: Fuser, operands: Sequence[Located], *, rule: RowRule, is_half: tuple[bool, ...]
) -> list[View]:
    """Lower an `updated_rows` node."""
    indices, gradients, scalars, *old_rows = operands
    (count,) = indices.shape
    reads = [*sort_rows(fuser, indices), *map(fuser.contiguous, (gradients, scalars))]
    rows = [fuser.in_memory(fuser.copy(x)) for x in old_rows]
    has_columns = tuple(x.shape == gradients.shape for x in rows)
    width = math.prod(gradients.shape[1:])
    span = 1 if all(has_columns) else width
    kernel = _UpdateKernel(rule, gradients.dtype, span, has_columns, is_half, scalars.shape[0])
    pieces = width // span
    label = f"update rows {list(gradients.shape)}"
    fuser.emit(thread_each(count * pieces, kernel, reads, rows, [*divisor(pieces), count], label))
    return rows


@dataclass(frozen=True)
class _WriteKernel:
    dtype: DType

    def emit(self, frame: Frame) -> None:
        indices = frame.array(int64)
        rows, table = frame.array(self.dtype), frame.array(self.dtype)
        with frame.item() as item:
            width = frame.divisor()
            position, column = width.divmod(item)
            table.store(indices.load(position) * width.size + column, rows.load(item))


def row_write_launch(shape: Sizes, dtype: DType) -> Launch:
    """Make the launch that takes indices, row-major rows of this shape, and a table to write to."""
    width = math.prod(shape[1:])
    return thread_each(shape[0] * width, _WriteKernel(dtype), [], [], divisor(width), "write rows")
