"""Adds up the rows that have the same index."""

from dataclasses import dataclass

import numpy as np

from framework.compiler.cpu.calling_convention import RecordReader
from framework.compiler.cpu.rows.row_loops import (
    along_row,
    prepare_over_items,
    row_bytes,
    run_call,
)
from framework.compiler.cpu.rows.runs import RunReader, find_runs
from framework.compiler.llvm.builder import Index, Module
from prim.dtypes import DType


def sum_rows_by_index(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """See `Backend.sum_rows_by_index`."""
    order, bounds = find_runs(indices)
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    if not len(repeated):
        return rows
    totals = rows.copy()
    size = row_bytes(rows)
    kernel = _TotalsKernel(size // rows.itemsize, rows.dtype)
    added_bytes = (len(rows) - len(bounds)) * size
    runs = (order, bounds[repeated], bounds[repeated + 1])
    run_call(prepare_over_items(kernel, len(repeated), added_bytes, *runs, totals))
    return totals


@dataclass(frozen=True)
class _TotalsKernel:
    width: int
    dtype: DType

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        dtype = self.dtype
        runs = RunReader(record)
        rows = record.pointer()
        with runs.each() as run:
            with run.positions(skip=1) as position:

                def add_to_first(column: Index, lanes: int) -> None:
                    total = b.offset(rows, run.first * self.width + column, dtype)
                    term = b.offset(rows, position * self.width + column, dtype)
                    b.store(b.load(total, dtype, lanes) + b.load(term, dtype, lanes), total)

                along_row(b, self.width, dtype, add_to_first)
            run.copy_first_row(rows, self.width, dtype)
