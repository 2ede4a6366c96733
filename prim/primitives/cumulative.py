"""Cumulative sums and products along one axis.

The derivative of any accumulation is a linear recurrence, and so is that of a linear recurrence.
No rule divides, so zeros in a cumulative product are ordinary points at every order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.axis_maps import other_axes
from prim.dtypes import float32, float64, is_inexact
from prim.families import cumulative, linear
from prim.families.cumulative import infer_cumulative
from prim.families.elementwise import FLOATS, INEXACT, NUMBERS
from prim.layout import add_up, full
from prim.op import Op, Rule
from prim.primitives.logic import equal
from prim.primitives.movement import concat, slice_axis
from prim.primitives.selection import select
from prim.primitives.transcendental import sigmoid
from prim.samples import Sample
from prim.shapes import with_size
from prim.value import Value

__all__ = ["cumprod", "cumsum", "logcumsumexp", "recurrence"]


def _previous(x: Value, fill: float, axis: int, reverse: bool = False) -> Value:
    """Shift `x` one step in the direction of travel, and put `fill` first."""
    edge = full(with_size(x.shape, axis, 1), fill, x.dtype)
    padded = concat(x, edge, axis=axis) if reverse else concat(edge, x, axis=axis)
    return slice_axis(padded, axis=axis, start=int(reverse), size=x.shape[axis], step=1)


def _accumulate(ufunc: np.ufunc, x: np.ndarray, axis: int) -> np.ndarray:
    # A float32 total would drift by 1% over a million terms.
    dtype = np.promote_types(x.dtype, float64) if is_inexact(x.dtype) else x.dtype
    return ufunc.accumulate(x, axis, dtype).astype(x.dtype, copy=False)


def _cumsum(x: np.ndarray, *, axis: int, reverse: bool = False) -> np.ndarray:
    if reverse:
        return np.flip(_accumulate(np.add, np.flip(x, axis), axis), axis)
    return _accumulate(np.add, x, axis)


cumsum: Op = linear(
    "cumsum",
    doc="Sum cumulatively along an axis, from its start or, with `reverse`, from its end.",
    numpy=_cumsum,
    axis_map=other_axes,
    infer=infer_cumulative(NUMBERS),
    transpose=lambda g, _x, *, axis, reverse=False: cumsum(g, axis=axis, reverse=not reverse),
    batch=lambda _, x, *, axis, reverse=False: cumsum(x, axis=axis + 1, reverse=reverse),
    samples=[Sample((2, 3), axis=1, reverse=False), Sample((3, 2), axis=0, reverse=True)],
)


def _recurrence(factors: np.ndarray, terms: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    links = np.moveaxis(factors, axis, 0)[order]
    dtype = np.promote_types(terms.dtype, float32)
    totals = np.array(np.moveaxis(terms, axis, 0)[order], dtype, order="C")
    length = len(totals)
    # Python loops over whichever is fewer, the steps or the sequences.
    if length * length <= max(totals.size, 256) or not totals.size:
        for step in range(1, length):
            totals[step] += links[step] * totals[step - 1]
    else:
        from scipy.linalg import get_blas_funcs

        solve_band = get_blas_funcs("tbsv", dtype=totals.dtype)
        band = np.ones((2, length), totals.dtype, order="F")
        sequences = totals.reshape(length, -1).T
        for sequence, link in zip(sequences, links.reshape(length, -1).T, strict=True):
            band[1, :-1] = -link[1:]
            sequence[:] = solve_band(1, band, sequence, lower=1, diag=1)
    return np.moveaxis(totals[order], 0, axis).astype(terms.dtype, copy=False)


def _pull_back(factors: Value, cotangent: Value, axis: int, reverse: bool) -> Value:
    following = _previous(factors, 0, axis, not reverse)
    return recurrence(following, cotangent, axis=axis, reverse=not reverse)


def _recurrence_vjp(
    g: Value, out: Value, factors: Value, _terms: Value, *, axis: int, reverse: bool
) -> Any:
    pulled = _pull_back(factors, g, axis, reverse)
    return pulled * _previous(out, 0, axis, reverse), pulled


def _recurrence_jvp(
    tangents: Sequence[Value | None],
    out: Value,
    factors: Value,
    _terms: Value,
    *,
    axis: int,
    reverse: bool,
) -> Value:
    d_factors, d_terms = tangents
    through_factors = None if d_factors is None else d_factors * _previous(out, 0, axis, reverse)
    return recurrence(factors, add_up([through_factors, d_terms]), axis=axis, reverse=reverse)


recurrence: Op = cumulative(
    "recurrence",
    doc="Solve y[i] = a[i] * y[i - 1] + b[i] along an axis, starting from y[0] = b[0].",
    numpy=_recurrence,
    accepts=INEXACT,
    vjp=_recurrence_vjp,
    jvp=_recurrence_jvp,
    samples=[
        Sample((2, 3), (2, 3), axis=1, reverse=False),
        Sample((4,), (4,), axis=0, reverse=True),
    ],
)


def _accumulation(name: str, doc: str, ufunc: np.ufunc, partials: Rule, accepts: str) -> Op:
    """Register the accumulation of `ufunc`.

    `partials(total so far, element)` returns the derivatives of one step along each of the two.
    """

    def step_partials(out: Value, x: Value, axis: int) -> Any:
        return partials(_previous(out, ufunc.identity, axis), x)

    def vjp(g: Value, out: Value, x: Value, *, axis: int) -> Value:
        along_total, along_element = step_partials(out, x, axis)
        return along_element * _pull_back(along_total, g, axis, reverse=False)

    def jvp(tangents: Sequence[Value], out: Value, x: Value, *, axis: int) -> Value:
        along_total, along_element = step_partials(out, x, axis)
        return recurrence(along_total, along_element * tangents[0], axis=axis, reverse=False)

    return cumulative(
        name,
        doc=doc,
        numpy=lambda x, *, axis: _accumulate(ufunc, x, axis),
        accepts=accepts,
        vjp=vjp,
        jvp=jvp,
        samples=[Sample((2, 4), axis=1), Sample((3, 2), axis=0)],
    )


def _logaddexp_partials(total: Value, x: Value) -> tuple[Value, Value]:
    # A masked element has no weight, even before the first that is not masked.
    gap = select(equal(x, -np.inf), -np.inf, x - total)
    return sigmoid(-gap), sigmoid(gap)


cumprod = _accumulation(
    "cumprod",
    "Multiply cumulatively along an axis.",
    np.multiply,
    lambda total, x: (x, total),
    NUMBERS,
)

logcumsumexp = _accumulation(
    "logcumsumexp",
    "Compute the logarithm of the cumulative sum of exponentials along an axis.",
    np.logaddexp,
    _logaddexp_partials,
    FLOATS,
)
