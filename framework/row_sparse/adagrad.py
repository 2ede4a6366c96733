"""The Adagrad rule, and the ops that apply it: to a whole table, or to looked-up rows in turn.

The optimizer uses the same rule. For the sparse ops, the backend traces it and generates the loop.
"""

import numpy as np

import prim
from framework.core.placement import Array, on_host
from framework.core.row_writes import RowKernelOp
from framework.row_sparse.batching import example_by_example
from framework.row_sparse.operands import (
    arithmetic_dtype,
    backend_of,
    flat_rows,
    require_rows,
    require_shape,
    row_numbers,
)
from prim.errors import DTypeError
from prim.layout import astype, reshaped
from prim.registry import register
from prim.samples import Draw, Interval, Sample
from prim.shapes import Type, type_of
from prim.value import HasType, Scalar, Value


def adagrad_step(
    param: Value,
    moment: Value,
    grad: Value,
    lr: Value,
    epsilon: Value | Scalar,
    weight_decay: Value | Scalar | None = None,
) -> tuple[Value, Value]:
    """Return the parameter and its accumulator after one Adagrad update.

    The update is added, so descent takes a negative `lr`. If `moment` has fewer axes than `grad`,
    it accumulates the mean square over the trailing axes that it lacks. `weight_decay` first adds
    that multiple of the parameter to the gradient.
    """
    if weight_decay is not None:
        grad = grad + weight_decay * param
    square = grad * grad
    averaged_axes = tuple(range(moment.ndim, grad.ndim))
    if averaged_axes:
        square = prim.mean(square, axis=averaged_axes, keepdims=False)
    moment = moment + square
    broadcast_shape = (*moment.shape, *(1 for _ in averaged_axes))
    denominator = reshaped(prim.sqrt(moment) + epsilon, broadcast_shape)
    return param + lr * grad / denominator, moment


def _check_operands(param: HasType, moment: HasType, grad: HasType, lr: HasType) -> None:
    require_shape("lr", lr.shape, [1] * lr.ndim)
    if any(operand.dtype.kind != "f" for operand in (param, moment, grad, lr)):
        raise DTypeError("param, moment, grad and lr must be floating")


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
def dense_adagrad(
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
    _check_operands(param, moment, grad, lr)
    dtype = arithmetic_dtype(param.dtype)
    wide_param = astype(param, dtype)
    wide_moment = astype(moment, dtype) * decay
    grad = astype(grad, dtype)
    lr = astype(reshaped(lr, ()), dtype)
    new_param, new_moment = adagrad_step(
        wide_param, wide_moment, grad, lr, epsilon, weight_decay or None
    )
    return astype(new_param, param.dtype), astype(new_moment, moment.dtype)


def _declare_sparse_adagrad(name: str, *, row_wise: bool, doc: str) -> RowKernelOp:
    def infer(
        param: Type, moment: Type, indices: Type, grad: Type, lr: Type, **_: float
    ) -> tuple[Type, Type]:
        require_rows(param, indices, grad, "grad")
        require_shape("moment", moment.shape, param.shape[:1] if row_wise else param.shape)
        _check_operands(param, moment, grad, lr)
        moment_rows = Type((*indices.shape, *moment.shape[1:]), moment.dtype)
        return Type(grad.shape, param.dtype), moment_rows

    def kernel(*operands: Array, epsilon: float, weight_decay: float) -> tuple[Array, ...]:
        types = infer(*map(type_of, operands))
        param, moment, indices, grad, lr = operands
        numbers = row_numbers(name, indices, len(param), 0)
        dtype = arithmetic_dtype(param.dtype)
        scalars = np.array([on_host(lr).item(), epsilon, weight_decay], dtype)
        if not scalars[-1]:
            # Left out, since 0 times an infinite parameter would be NaN.
            scalars = scalars[:-1]
        gradients = flat_rows(grad, indices, dtype)
        rows = backend_of(param).update_rows(
            adagrad_step, (param, moment), numbers, gradients, scalars
        )
        return tuple(
            reshaped(astype(new, result.dtype), result.shape)
            for new, result in zip(rows, types, strict=True)
        )

    moment = Draw((4,) if row_wise else (4, 3), Interval(0.5, 2.0))
    indices = np.array([[2, 0], [2, 3]])
    sample = Sample((4, 3), moment, indices, (2, 2, 3), (1,), epsilon=1e-5, weight_decay=0.1)
    batch = example_by_example(name)
    return register(
        RowKernelOp(
            name, doc=doc, kernel=kernel, infer=infer, batch=batch, multiple=True, samples=[sample]
        )
    )


sparse_adagrad = _declare_sparse_adagrad(
    "sparse_adagrad",
    row_wise=False,
    doc="The rows of a table and of its accumulator at some indices, after Adagrad's updates.",
)
row_wise_sparse_adagrad = _declare_sparse_adagrad(
    "row_wise_sparse_adagrad",
    row_wise=True,
    doc="`sparse_adagrad` with one accumulator for each row.",
)
