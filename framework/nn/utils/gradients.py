"""Clip the gradients that `backward()` left.

A row-sparse gradient stays row-sparse, and a cleared one stays cleared.
"""

import math
from collections.abc import Iterable

import numpy as np

import prim
from framework.core.gradient_slot import CLEARED, RowGradient, gradient_parts
from framework.core.tensor import Tensor, constant, wrap
from framework.optimizer.checks import non_negative, positive
from framework.optimizer.clipping import common_scale, in_units, largest_magnitude, shrunk
from framework.row_sparse import row_totals
from prim.dtypes import float32, float64, real_dtype
from prim.layout import add_up, astype, ones_like
from prim.value import Value

# Paddle and torch both add this to the norm that they divide by.
_EPSILON = 1e-6


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all gradients by one factor, so that their total norm is at most `max_norm`.

    Return the norm from before the clipping. `norm_type` is the order of the norm, and may be
    infinite. With `error_if_nonfinite`, a norm that is NaN or infinite raises an error and no
    gradient changes.
    """
    limit = non_negative("max_norm", max_norm)
    order = positive("norm_type", norm_type)
    gradients = _gradients(parameters)
    if not gradients:
        return wrap(constant(np.zeros((), float32)))
    units, unit = _total_norm(gradients, order)
    norm = prim.multiply(units, unit)
    if error_if_nonfinite and not math.isfinite(wrap(norm).item()):
        raise RuntimeError(
            f"clip_grad_norm_: the gradients' norm is {wrap(norm).item()}, "
            "so they cannot be clipped."
        )
    # Finite gradients are clipped even if their norm is beyond float64.
    factor = prim.select(
        norm < math.inf,
        prim.divide(limit, norm + _EPSILON),
        prim.divide(prim.divide(limit, units), unit),
    )
    factor = prim.minimum(factor, 1.0)
    for gradient in gradients:
        gradient.replace(shrunk(gradient.value, factor))
    dtype = np.result_type(float32, *(real_dtype(gradient.value.dtype) for gradient in gradients))
    return wrap(astype(norm, dtype))


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clip each element of each gradient to `[-clip_value, clip_value]`."""
    limit = non_negative("clip_value", clip_value)
    for gradient in _gradients(parameters):
        clipped = prim.minimum(prim.maximum(gradient.totals(), -limit), limit)
        gradient.replace(gradient.per_lookup(clipped))


class _Gradient:
    """A parameter's gradient, dense or row-sparse.

    A row-sparse `value` has a row for each look-up, so a row of the table may appear in it twice.
    """

    def __init__(self, param: Tensor, gradient: Tensor | RowGradient) -> None:
        self._param = param
        self._indices = gradient.indices if isinstance(gradient, RowGradient) else None
        self.value = prim.stop_gradient(gradient_parts(gradient)[-1].value)

    def totals(self) -> Value:
        """Return `value`, with each look-up's row replaced by the total for its table row."""
        return self._sum_by_row(self.value)

    def per_lookup(self, totals: Value) -> Value:
        """Divide each row's total evenly among its look-ups, which undoes `totals`."""
        if self._indices is None:
            return totals
        wide = astype(totals, float64)
        counts = self._sum_by_row(ones_like(wide))
        return astype(wide / counts, totals.dtype)

    def replace(self, value: Value) -> None:
        new = wrap(value)
        self._param.gradient_slot().gradient = (
            new if self._indices is None else RowGradient(self._indices, new)
        )

    def _sum_by_row(self, rows: Value) -> Value:
        if self._indices is None:
            return rows
        return row_totals(self._indices.value, rows, height=self._param.shape[0])


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[_Gradient]:
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    # A dict, so that a parameter that is listed twice counts once.
    by_parameter = {param: param.gradient_slot().gradient for param in parameters}
    return [
        _Gradient(param, gradient)
        for param, gradient in by_parameter.items()
        if gradient is not None and gradient is not CLEARED
    ]


def _total_norm(gradients: list[_Gradient], order: float) -> tuple[Value, Value | float]:
    """Compute the norm in float64, as a number of units and the unit."""
    totals = [gradient.totals() for gradient in gradients]
    if order == math.inf:
        return largest_magnitude(totals), 1.0
    scale = common_scale(totals, order)
    powers = [
        gradient.per_lookup(prim.power(abs(in_units(total, scale)), exponent=order))
        for gradient, total in zip(gradients, totals, strict=True)
    ]
    total = add_up([prim.reduce_sum(power, axis=None, keepdims=False) for power in powers])
    return prim.power(total, exponent=1 / order), 1.0 if scale is None else scale
