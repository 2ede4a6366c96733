"""Clipping the gradients that `backward()` left. A row-sparse gradient stays so, and a cleared one stays cleared."""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np

import prim
from framework.core.gradient_slot import CLEARED, RowGradient, gradient_parts
from framework.core.tensor import Tensor, constant, wrap
from framework.optimizer.checks import non_negative, positive
from framework.optimizer.row_ops import row_totals
from prim.dtypes import float32, float64
from prim.layout import add_up, astype, ones_like
from prim.primitives.reductions import largest
from prim.value import Value

# Paddle and torch both add this to the norm that they divide by.
_EPSILON = 1e-6


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all gradients by one factor, so that their joint norm is at most `max_norm`. Returns the norm before."""
    limit, order, held = (
        non_negative("max_norm", max_norm),
        positive("norm_type", norm_type),
        _gradients(parameters),
    )
    if not held:
        return wrap(constant(np.zeros((), float32)))
    # In float64, because the powers of exploding float32 gradients overflow.
    sizes = [abs(astype(gradient.totals(), float64)) for gradient in held]
    if order == math.inf:
        norm = reduce(prim.maximum, [largest(size, None, keepdims=False) for size in sizes], 0)
    else:
        powers = [
            gradient.shared_out(size**order) for gradient, size in zip(held, sizes, strict=True)
        ]
        norm = add_up([prim.reduce_sum(power, axis=None, keepdims=False) for power in powers]) ** (
            1 / order
        )
    if error_if_nonfinite and not math.isfinite(wrap(norm).item()):
        raise RuntimeError(
            f"clip_grad_norm_: the gradients' norm is {wrap(norm).item()}, so they cannot be clipped."
        )
    scale = prim.minimum(prim.divide(limit, norm + _EPSILON), 1.0)
    for gradient in held:
        gradient.replace(astype(astype(gradient.value, float64) * scale, gradient.value.dtype))
    return wrap(astype(norm, np.result_type(float32, *(gradient.value.dtype for gradient in held))))


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of each gradient to [-clip_value, clip_value]."""
    limit = non_negative("clip_value", clip_value)
    for gradient in _gradients(parameters):
        gradient.replace(
            gradient.shared_out(prim.minimum(prim.maximum(gradient.totals(), -limit), limit))
        )


class _Gradient:
    """A parameter's gradient. `value` has every element or, if there are `indices`, a row for each look-up."""

    def __init__(self, param: Tensor, held: Tensor | RowGradient) -> None:
        self._param = param
        self._indices = held.indices if isinstance(held, RowGradient) else None
        self.value = prim.stop_gradient(gradient_parts(held)[-1].value)

    def totals(self) -> Value:
        """`value`, with the whole of its row's gradient for each look-up."""
        return self._by_row(self.value)

    def shared_out(self, totals: Value) -> Value:
        """What each look-up must give for its row to come to `totals`."""
        if self._indices is None:
            return totals
        return astype(
            astype(totals, float64) / self._by_row(ones_like(astype(totals, float64))), totals.dtype
        )

    def replace(self, value: Value) -> None:
        new = wrap(value)
        self._param.gradient_slot().gradient = (
            new if self._indices is None else RowGradient(self._indices, new)
        )

    def _by_row(self, rows: Value) -> Value:
        return (
            rows
            if self._indices is None
            else row_totals(self._indices.value, rows, height=self._param.shape[0])
        )


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[_Gradient]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    held = {param: param.gradient_slot().gradient for param in listed}
    return [
        _Gradient(param, found)
        for param, found in held.items()
        if found is not None and found is not CLEARED
    ]
