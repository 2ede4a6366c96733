"""Caffe2's Adagrad operators, in eager and static code.

Each updates `param` and `moment` and returns them. The update is added, so descent takes a negative
`lr`: a number or a tensor with one element. `weight_decay` first adds that multiple of `param` to
`grad`. For float16 tables the arithmetic is float32.
"""

import numpy as np

import prim
from framework import row_sparse
from framework.core.atomic import call_atomically
from framework.core.device_array import DeviceArray
from framework.core.placement import as_array
from framework.core.program import current_program
from framework.core.tensor import Tensor, constant
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import in_one_place
from framework.optimizer.checks import non_negative, real
from framework.row_sparse import arithmetic_dtype, put_rows
from prim.dtypes import int64
from prim.layout import astype
from prim.op import Op
from prim.value import Value

__all__ = ["adagrad", "row_wise_sparse_adagrad", "sparse_adagrad"]


@in_one_place
def adagrad(
    param: Tensor,
    moment: Tensor,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    decay: float = 1.0,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Apply one Adagrad update to all of `param`.

    `moment = decay * moment + grad**2`, and then `param += lr * grad / (sqrt(moment) + epsilon)`.
    """
    options = _checked_options(epsilon=epsilon, decay=decay, weight_decay=weight_decay)
    tables = _table_values("adagrad", param, moment)
    new = row_sparse.dense_adagrad(*tables, _detached(grad), _learning_rate(lr, param), **options)
    for tensor, value in zip((param, moment), new, strict=True):
        tensor.overwrite(value)
    return param, moment


@in_one_place
def sparse_adagrad(
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Apply `adagrad` to row `indices[k]` with `grad[k]`, for each `k` in turn.

    A repeated index is updated again. `grad` has shape `indices.shape + param.shape[1:]`. An index
    that is negative or out of range is an `IndexError`, and nothing changes.
    """
    options = _checked_options(epsilon=epsilon, weight_decay=weight_decay)
    return _update_rows(row_sparse.sparse_adagrad, param, moment, indices, grad, lr, options)


@in_one_place
def row_wise_sparse_adagrad(
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Apply `sparse_adagrad` with one accumulator for each row.

    `moment` has shape `param.shape[:1]`, and gains the mean of the row's `grad**2`.
    """
    options = _checked_options(epsilon=epsilon, weight_decay=weight_decay)
    return _update_rows(
        row_sparse.row_wise_sparse_adagrad, param, moment, indices, grad, lr, options
    )


def _update_rows(
    op: Op,
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    options: dict[str, float],
) -> tuple[Tensor, Tensor]:
    row_indices = as_value(indices)
    if isinstance(indices, list | tuple) and 0 in row_indices.shape:
        row_indices = astype(row_indices, int64)  # An empty list reads as floats.
    # No name holds the tables' values: a table that something refers to would be copied whole.
    new_rows = op(
        *_table_values(op.name, param, moment),
        row_indices,
        _detached(grad),
        _learning_rate(lr, param),
        **options,
    )
    writes = list(zip((param, moment), new_rows, strict=True))
    if current_program() is None and all(
        type(rows) in (np.ndarray, DeviceArray) for rows in new_rows
    ):
        calls = []
        for table, rows in writes:
            calls += put_rows.calls(table, as_array(row_indices), rows)
        call_atomically(calls)
    else:
        for table, rows in writes:
            table.overwrite(put_rows(table.value, row_indices, rows))
    return param, moment


def _table_values(caller: str, param: Tensor, moment: Tensor) -> list[Value]:
    for name, table in (("param", param), ("moment", moment)):
        if not isinstance(table, Tensor):
            raise TypeError(
                f"{caller}: {name} is updated, so it must be a tensor, "
                f"not a {type(table).__name__}."
            )
    if param is moment:
        raise ValueError(f"{caller}: param and moment must be two tensors.")
    return [_detached(param), _detached(moment)]


def _detached(x: TensorLike) -> Value:
    return prim.stop_gradient(as_value(x))


def _learning_rate(lr: TensorLike, param: Tensor) -> Value:
    if isinstance(lr, int | float):
        return constant(np.asarray(real("lr", lr), arithmetic_dtype(param.dtype)))
    return _detached(lr)


def _checked_options(**options: float) -> dict[str, float]:
    return {name: non_negative(name, value) for name, value in options.items()}
