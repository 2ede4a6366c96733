"""Applies an update rule, written in ops, to rows in turn. The rule is traced and lowered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.compiler.backend import RowRule
from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.rows.row_loops import prepare_over_items, run_call
from framework.compiler.cpu.rows.runs import RunReader, find_runs
from framework.compiler.fusion.views import Sizes
from framework.compiler.llvm.builder import Module
from framework.compiler.llvm.row_rules import RuleEmitter, trace_rule
from prim.dtypes import DType, float16


def update_rows(
    rule: RowRule,
    tables: Sequence[np.ndarray],
    indices: np.ndarray,
    gradients: np.ndarray,
    scalars: np.ndarray,
) -> list[np.ndarray]:
    """See `Backend.update_rows`."""
    dtype = gradients.dtype
    rows = [np.asarray(table[indices], dtype, order="C") for table in tables]
    if not gradients.size:
        return rows
    width = math.prod(gradients.shape[1:])
    kernel = _UpdateKernel(
        rule,
        dtype,
        width,
        row_shapes=tuple([(width,) if x.ndim == gradients.ndim else () for x in tables]),
        is_half=tuple([table.dtype == float16 for table in tables]),
        scalar_count=len(scalars),
    )
    order, bounds = find_runs(indices)
    arrays = (order, bounds, bounds[1:], *rows, gradients, scalars)
    run_call(prepare_over_items(kernel, len(bounds) - 1, 4 * gradients.nbytes, *arrays))
    return rows


@dataclass(frozen=True)
class _UpdateKernel:
    """Updates the first row of each run with each of the run's gradients, then copies it."""

    rule: RowRule
    dtype: DType
    width: int
    row_shapes: tuple[Sizes, ...]
    is_half: tuple[bool, ...]
    scalar_count: int

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        dtype = self.dtype
        runs = RunReader(record)
        tables = [(record.pointer(), math.prod(shape)) for shape in self.row_shapes]
        gradients = record.pointer()
        scalars = record.pointer()
        numbers = [b.load(b.offset(scalars, k, dtype), dtype) for k in range(self.scalar_count)]
        graph = trace_rule(self.rule, self.row_shapes, self.width, self.scalar_count, dtype)
        with runs.each() as run:
            state = [b.offset(rows, run.first * width, dtype) for rows, width in tables]
            with run.positions() as position:
                gradient = b.offset(gradients, position * self.width, dtype)
                RuleEmitter(graph, [*state, gradient], numbers, self.is_half, self.width).emit()
            for rows, width in tables:
                run.copy_first_row(rows, width, dtype)
