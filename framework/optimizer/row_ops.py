"""The ops of row-sparse updates. None is differentiable.

A result has one row for each index, and rows with the same index are equal. So shapes never depend on the
data, and writing the rows back in any order gives the same table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.compiler.cpu.rows import write_rows
from framework.core.atomic import NativeCall
from framework.core.row_writes import RowWriter
from framework.optimizer import row_kernels
from prim.dims import Size, may_equal
from prim.dtypes import DType, float16, float32, int64
from prim.errors import DTypeError, ShapeError, user_line
from prim.families.general import Primitive, primitive
from prim.layout import batch_size, expand_dims, full
from prim.op import Flags, Rule
from prim.registry import find_op, register
from prim.samples import Draw, Interval, Sample
from prim.shapes import Shape, Type, type_of
from prim.value import Value


def arithmetic_dtype(dtype: DType) -> DType:
    """The dtype in which a parameter's update is computed. Squared gradients underflow in float16."""
    return float32 if dtype == float16 else dtype


def require_shape(what: str, found: Shape, needed: Sequence[Size]) -> None:
    """Refuse a shape that cannot be the needed one."""
    if len(found) != len(needed) or not all(map(may_equal, found, needed)):
        raise ShapeError(f"{what} must have shape {list(needed)}, not {list(found)}")


def _require_rows(table: Type, indices: Type, rows: Type, what: str) -> None:
    if indices.dtype.kind not in "iu":
        raise DTypeError("indices must be integers")
    if not table.ndim:
        raise ShapeError("a 0-d tensor has no rows")
    require_shape(what, rows.shape, (*indices.shape, *table.shape[1:]))


def _row_numbers(caller: str, indices: np.ndarray, height: int, lowest: int) -> np.ndarray:
    """The indices as a flat int64 array, each a row of the table. Those from `lowest` to -1 count from the end."""
    flat = np.ascontiguousarray(indices, int64).reshape(-1)
    if not flat.size:
        return flat
    least, most = flat.min(), flat.max()
    if least < lowest or most >= height:
        raise IndexError(
            f"{caller}: index {least if least < lowest else most} is out of range for {height} rows (at {user_line()})."
        )
    return flat % height if least < 0 else flat


def _flat_rows(rows: np.ndarray, indices: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(rows, dtype, order="C").reshape(indices.size, *rows.shape[indices.ndim :])


def _example_by_example(name: str) -> Rule:
    """A batching rule. Joining the examples' tables into one would let a bad index reach another example's rows."""

    def batch(batched: Flags, *operands: Value, **attrs: Any) -> Value:
        op, size = find_op(name), batch_size(operands, batched)
        pairs = list(zip(operands, batched, strict=True))
        known = op.result_type(
            [Type(x.shape[has_batch:], x.dtype) for x, has_batch in pairs], attrs
        )
        stacks = [[full((0, *t.shape), 0, t.dtype)] for t in (known if op.multiple else [known])]
        for k in range(size):
            result = op(
                *(prim.gather(x, np.asarray(k)) if has_batch else x for x, has_batch in pairs),
                **attrs,
            )
            for stack, value in zip(stacks, result if op.multiple else [result], strict=True):
                stack.append(expand_dims(value, 0))
        joined = tuple(prim.concat(*stack, axis=0) for stack in stacks)
        return joined if op.multiple else joined[0]

    return batch


def _infer_put_rows(table: Type, indices: Type, rows: Type) -> Type:
    _require_rows(table, indices, rows, "the rows")
    if rows.dtype != table.dtype:
        raise DTypeError("the rows must have the table's dtype")
    return table


def _put_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    _infer_put_rows(*map(type_of, (table, indices, rows)))
    result = np.array(table, order="C")
    result[indices] = rows
    return result


def _put_rows_in_place(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> NativeCall:
    _infer_put_rows(*map(type_of, (table, indices, rows)))
    numbers = _row_numbers("put_rows", indices, len(table), -len(table))
    return write_rows(table, numbers, _flat_rows(rows, indices, table.dtype))


put_rows = register(
    RowWriter(
        "put_rows",
        doc="A table with the rows at some indices replaced. Rows given for the same index must be equal.",
        kernel=_put_rows,
        in_place=_put_rows_in_place,
        infer=_infer_put_rows,
        batch=_example_by_example("put_rows"),
        samples=[Sample((4, 3), np.array([2, 0]), (2, 3))],
    )
)


def _infer_row_totals(indices: Type, rows: Type, *, height: int) -> Type:
    _require_rows(
        Type((height, *rows.shape[indices.ndim :]), rows.dtype), indices, rows, "the rows"
    )
    if rows.dtype.kind != "f":
        raise DTypeError("the rows must be floating")
    return rows


def _row_totals(indices: np.ndarray, rows: np.ndarray, *, height: int) -> np.ndarray:
    _infer_row_totals(type_of(indices), type_of(rows), height=height)
    numbers = _row_numbers("row_totals", indices, height, -height)
    totals = row_kernels.total_rows(
        numbers, _flat_rows(rows, indices, arithmetic_dtype(rows.dtype))
    )
    return totals.astype(rows.dtype, copy=False).reshape(rows.shape)


row_totals = primitive(
    "row_totals",
    doc="For each row, the sum of the rows that have the same index into a table of `height` rows.",
    numpy=_row_totals,
    infer=_infer_row_totals,
    batch=_example_by_example("row_totals"),
    samples=[Sample(np.array([2, 0, 2, -1]), (4, 3), height=3)],
)


def _sequential_adagrad(name: str, row_wise: bool, doc: str) -> Primitive:
    def infer(
        param: Type, moment: Type, indices: Type, grad: Type, lr: Type, **_: float
    ) -> tuple[Type, Type]:
        _require_rows(param, indices, grad, "grad")
        require_shape("moment", moment.shape, param.shape[:1] if row_wise else param.shape)
        require_shape("lr", lr.shape, [1] * lr.ndim)
        if any(operand.dtype.kind != "f" for operand in (param, moment, grad, lr)):
            raise DTypeError("param, moment, grad and lr must be floating")
        return Type(grad.shape, param.dtype), Type(
            (*indices.shape, *moment.shape[1:]), moment.dtype
        )

    def kernel(
        *operands: np.ndarray, epsilon: float, weight_decay: float
    ) -> tuple[np.ndarray, ...]:
        types = infer(*map(type_of, operands))
        param, moment, indices, grad, lr = operands
        numbers, dtype = _row_numbers(name, indices, len(param), 0), arithmetic_dtype(param.dtype)
        rows = [np.asarray(table[numbers], dtype, order="C") for table in (param, moment)]
        options, halves = (
            np.array([lr.item(), epsilon, weight_decay], dtype),
            [t.dtype == float16 for t in types],
        )
        row_kernels.adagrad_in_sequence(
            numbers, rows[0], rows[1], _flat_rows(grad, indices, dtype), options, halves
        )
        return tuple(
            new.astype(t.dtype, copy=False).reshape(t.shape)
            for new, t in zip(rows, types, strict=True)
        )

    moment = Draw((4,) if row_wise else (4, 3), Interval(0.5, 2.0))
    sample = Sample(
        (4, 3), moment, np.array([[2, 0], [2, 3]]), (2, 2, 3), (1,), epsilon=1e-5, weight_decay=0.1
    )
    batch = _example_by_example(name)
    return primitive(
        name, doc=doc, numpy=kernel, infer=infer, batch=batch, multiple=True, samples=[sample]
    )


sparse_adagrad = _sequential_adagrad(
    "sparse_adagrad",
    False,
    "The rows of a table and of its accumulator at some indices, after Adagrad's updates.",
)
row_wise_sparse_adagrad = _sequential_adagrad(
    "row_wise_sparse_adagrad", True, "`sparse_adagrad` with one accumulator for each row."
)
