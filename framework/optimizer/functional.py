"""Caffe2's Adagrad operators, in eager and static code. Each updates `param` and `moment` and returns them.

The update is added, so descent takes a negative `lr`: a number or a tensor with one element. `weight_decay`
first adds that multiple of `param` to `grad`. For float16 tables the arithmetic is float32.
"""

import numpy as np

import prim
from framework.core.atomic import call_atomically
from framework.core.program import current_program
from framework.core.tensor import Tensor, constant
from framework.ops.arguments import TensorLike, as_value
from framework.optimizer import row_ops
from framework.optimizer.checks import non_negative, real
from framework.optimizer.row_ops import arithmetic_dtype, put_rows, require_shape
from framework.optimizer.rules import adagrad_step
from prim.dtypes import int64
from prim.errors import DTypeError
from prim.layout import astype, reshaped
from prim.op import Op
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["adagrad", "row_wise_sparse_adagrad", "sparse_adagrad"]


@prim.composite(
    name="adagrad",
    multiple=True,
    samples=[
        Sample(
            (2, 3),
            Draw((2, 3), Interval(0.5, 2.0)),
            (2, 3),
            (1,),
            epsilon=1e-5,
            decay=0.9,
            weight_decay=0.1,
        )
    ],
)
def _adagrad(
    param: Value,
    moment: Value,
    grad: Value,
    lr: Value,
    *,
    epsilon: float,
    decay: float,
    weight_decay: float,
) -> tuple[Value, Value]:
    """A parameter and its accumulator after one Adagrad update."""
    require_shape("moment", moment.shape, param.shape)
    require_shape("grad", grad.shape, param.shape)
    require_shape("lr", lr.shape, [1] * lr.ndim)
    if any(operand.dtype.kind != "f" for operand in (param, moment, grad, lr)):
        raise DTypeError("param, moment, grad and lr must be floating")
    p, h, g, rate = (
        astype(x, arithmetic_dtype(param.dtype)) for x in (param, moment, grad, reshaped(lr, ()))
    )
    p, h = adagrad_step(p, h * decay, g + weight_decay * p if weight_decay else g, rate, epsilon)
    return astype(p, param.dtype), astype(h, moment.dtype)


def adagrad(
    param: Tensor,
    moment: Tensor,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    decay: float = 1.0,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`moment = decay * moment + grad**2`, then `param += lr * grad / (sqrt(moment) + epsilon)`."""
    options = _options(epsilon=epsilon, decay=decay, weight_decay=weight_decay)
    new = _adagrad(*_tables("adagrad", param, moment), _plain(grad), _rate(lr, param), **options)
    for tensor, value in zip((param, moment), new, strict=True):
        tensor.overwrite(value)
    return param, moment


def sparse_adagrad(
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`adagrad` on row `indices[k]` with `grad[k]`, for each `k` in turn, so a repeated index is updated again.

    `grad` has shape `indices.shape + param.shape[1:]`. An index out of range, or negative, is an `IndexError`,
    and nothing changes.
    """
    options = _options(epsilon=epsilon, weight_decay=weight_decay)
    return _update_rows(row_ops.sparse_adagrad, param, moment, indices, grad, lr, options)


def row_wise_sparse_adagrad(
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    epsilon: float = 1e-5,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`sparse_adagrad` where `moment` has one entry for each row, which gains the mean of the row's `grad**2`."""
    options = _options(epsilon=epsilon, weight_decay=weight_decay)
    return _update_rows(row_ops.row_wise_sparse_adagrad, param, moment, indices, grad, lr, options)


def _update_rows(
    op: Op,
    param: Tensor,
    moment: Tensor,
    indices: TensorLike,
    grad: TensorLike,
    lr: TensorLike,
    options: dict[str, float],
) -> tuple[Tensor, Tensor]:
    at = as_value(indices)
    if isinstance(indices, list | tuple) and 0 in at.shape:
        at = astype(at, int64)  # An empty list reads as floats.
    rows = op(*_tables(op.name, param, moment), at, _plain(grad), _rate(lr, param), **options)
    pairs = list(zip((param, moment), rows, strict=True))
    if current_program() is None and all(type(new) is np.ndarray for new in rows):
        call_atomically([call for table, new in pairs for call in put_rows.calls(table, at, new)])
    else:
        for table, new in pairs:
            table.overwrite(put_rows(table.value, at, new))
    return param, moment


def _tables(caller: str, param: Tensor, moment: Tensor) -> list[Value]:
    for name, table in (("param", param), ("moment", moment)):
        if not isinstance(table, Tensor):
            raise TypeError(
                f"{caller}: {name} is updated, so it must be a tensor, not a {type(table).__name__}."
            )
    if param is moment:
        raise ValueError(f"{caller}: param and moment must be two tensors.")
    return [_plain(param), _plain(moment)]


def _plain(x: TensorLike) -> Value:
    return prim.stop_gradient(as_value(x))


def _rate(lr: TensorLike, param: Tensor) -> Value:
    if isinstance(lr, int | float):
        return constant(np.asarray(real("lr", lr), arithmetic_dtype(param.dtype)))
    return _plain(lr)


def _options(**options: float) -> dict[str, float]:
    return {name: non_negative(name, value) for name, value in options.items()}
