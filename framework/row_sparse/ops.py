"""Writing rows, and adding up those with the same index. Neither is differentiable.

A row-sparse result has one row for each index, and rows with the same index are equal. So shapes
never depend on the data, and writing the rows back in any order gives the same table.
"""

import numpy as np

from framework.core.atomic import NativeCall, call_atomically
from framework.core.cuda_driver import DEVICES
from framework.core.placement import Array, on_place, place_of
from framework.core.row_writes import RowKernelOp, RowWriter
from framework.row_sparse.batching import example_by_example
from framework.row_sparse.operands import (
    arithmetic_dtype,
    backend_of,
    flat_rows,
    require_rows,
    row_numbers,
)
from prim.errors import DTypeError
from prim.layout import astype, reshaped
from prim.registry import register
from prim.samples import Sample
from prim.shapes import Type, type_of


def _infer_put_rows(table: Type, indices: Type, rows: Type) -> Type:
    require_rows(table, indices, rows, "the rows")
    if rows.dtype != table.dtype:
        raise DTypeError("the rows must have the table's dtype")
    return table


def _copy_table(table: Array) -> Array:
    return backend_of(table).copy(table)


def _put_rows(table: Array, indices: Array, rows: Array) -> Array:
    _infer_put_rows(*map(type_of, (table, indices, rows)))
    result = _copy_table(table)
    if type(result) is np.ndarray:
        result[indices] = rows
    else:
        call_atomically([_put_rows_in_place(result, indices, rows)])
    return result


def _put_rows_in_place(table: Array, indices: Array, rows: Array) -> NativeCall:
    _infer_put_rows(*map(type_of, (table, indices, rows)))
    numbers = row_numbers("put_rows", indices, len(table), -len(table))
    numbers = on_place(numbers, place_of(table)) if DEVICES else numbers
    return backend_of(table).prepare_row_write(
        table, numbers, flat_rows(rows, indices, table.dtype)
    )


put_rows = register(
    RowWriter(
        "put_rows",
        doc=(
            "A table with the rows at some indices replaced. "
            "Rows given for the same index must be equal."
        ),
        kernel=_put_rows,
        in_place=_put_rows_in_place,
        copy=_copy_table,
        infer=_infer_put_rows,
        batch=example_by_example("put_rows"),
        samples=[Sample((4, 3), np.array([2, 0]), (2, 3))],
    )
)


def _infer_row_totals(indices: Type, rows: Type, *, height: int) -> Type:
    table = Type((height, *rows.shape[indices.ndim :]), rows.dtype)
    require_rows(table, indices, rows, "the rows")
    if rows.dtype.kind != "f":
        raise DTypeError("the rows must be floating")
    return rows


def _row_totals(indices: Array, rows: Array, *, height: int) -> Array:
    _infer_row_totals(type_of(indices), type_of(rows), height=height)
    numbers = row_numbers("row_totals", indices, height, -height)
    terms = flat_rows(rows, indices, arithmetic_dtype(rows.dtype))
    totals = backend_of(terms).sum_rows_by_index(numbers, terms)
    return reshaped(astype(totals, rows.dtype), rows.shape)


row_totals = register(
    RowKernelOp(
        "row_totals",
        doc=(
            "For each row, the sum of the rows that have the same index "
            "into a table of `height` rows."
        ),
        kernel=_row_totals,
        infer=_infer_row_totals,
        batch=example_by_example("row_totals"),
        samples=[Sample(np.array([2, 0, 2, -1]), (4, 3), height=3)],
    )
)
