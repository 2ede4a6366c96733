"""Matrix factorisations, over the last two axes. The other axes are a batch.

The vectors of a repeated eigenvalue or singular value have no derivative, and get NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.dims import min_size
from prim.errors import ShapeError, user_line
from prim.families import per_matrix
from prim.families.elementwise import FLOATS, common_dtype
from prim.layout import add_up, expand_dims
from prim.layout import matrix_transpose as mT
from prim.op import Op
from prim.primitives.arithmetic import sqrt
from prim.primitives.logic import equal
from prim.primitives.norms import scale_for
from prim.primitives.reductions import largest, reduce_sum, smallest
from prim.primitives.selection import select, stop_gradient
from prim.primitives.solving import (
    column_less_row,
    identity_like,
    on_finite,
    solve,
    square,
    well_conditioned,
)
from prim.samples import Sample
from prim.shapes import Type, type_of
from prim.value import Value

__all__ = ["cholesky", "eigh", "pinv", "qr", "svd"]


def _symmetric(a: Value) -> Any:
    return 0.5 * a + 0.5 * mT(a)


def _lower(a: Value, diagonal: float) -> Value:
    """Keep what is below the diagonal, and that fraction of the diagonal itself."""
    above = column_less_row(a.shape[-1])
    return select(above < 0, a, select(equal(above, 0), diagonal * a, 0))


def _diagonal(a: Value) -> Value:
    return reduce_sum(select(equal(column_less_row(a.shape[-1]), 0), a, 0), -1)


def _as_row(vector: Value) -> Value:
    return expand_dims(vector, -2)


def _unit(factor: Value) -> Value:
    """Choose a constant scale for a triangular factor, midway between its diagonal's extremes.

    Rules work in this unit. Their steps then have derivatives of the same size as their results'.
    """
    sizes = _as_row(abs(_diagonal(stop_gradient(factor))))
    middle = sqrt(largest(sizes, -1)) * sqrt(smallest(sizes, -1))
    return scale_for(select(middle > 0, middle, 1))


def _cholesky(a: np.ndarray) -> np.ndarray:
    try:
        return on_finite(lambda m: [np.linalg.cholesky(_symmetric(m))], a)[0]
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError(
            f"cholesky: a matrix is not positive definite (at {user_line()})"
        ) from None


def _between_inverses(t: Value, middle: Value, triangle: str) -> Value:
    """Compute inv(t) @ middle @ inv(t).T, for a symmetric middle."""
    half = solve(t, middle, triangle=triangle, strict=False)
    return solve(t, mT(half), triangle=triangle, strict=False)


def _cholesky_vjp(g: Value, out: Value, _a: Value) -> Value:
    unit = _unit(out)
    upper = mT(out) / unit
    middle = _symmetric(_lower(upper @ _lower(g, 1), 0.5))
    return _between_inverses(upper, middle, "upper") / unit


def _cholesky_jvp(tangents: Sequence[Value], out: Value, _a: Value) -> Value:
    unit = _unit(out)
    lower = out / unit
    whitened = _between_inverses(lower, _symmetric(tangents[0]) / unit, "lower")
    return lower @ _lower(whitened, 0.5)


cholesky: Op = per_matrix(
    "cholesky",
    doc="Find the lower triangular L for which L @ L.T is the symmetric part of the operand.",
    numpy=_cholesky,
    infer=square,
    vjp=_cholesky_vjp,
    jvp=_cholesky_jvp,
    samples=[Sample(well_conditioned(3, 3)), Sample(well_conditioned(2, 2, 2))],
)


def _is_rounding(x: Value, scales: Value, axis: int) -> Value:
    """Tell whether `x` is lost in the rounding error of the largest of `scales` along an axis."""
    return abs(x) <= 8 * float(np.finfo(x.dtype).eps) * largest(abs(scales), axis)


def _quotient(a: Value, divisor: Value, values: Value) -> Value:
    """Divide, giving NaN and not noise where the divisor is lost in the rounding of `values`."""
    is_noise = _is_rounding(divisor, _as_row(values), -1) & ~equal(a, 0)
    return a / select(is_noise, np.nan, divisor)


def _off_diagonal(a: Value, diagonal: float) -> Value:
    return select(equal(column_less_row(a.shape[-1]), 0), diagonal, a)


def _over_gaps(a: Value, values: Value) -> Value:
    """Divide each element by its column's value less its row's, with 0 on the diagonal."""
    numerators = _off_diagonal(a, 0)
    gaps = _off_diagonal(_as_row(values) - expand_dims(values, -1), 1)
    return _quotient(numerators, gaps, values)


def _shares(values: Value) -> Value:
    """Divide each column's value by the sum of that and its row's.

    With `_over_gaps`, this divides by a difference of squares without forming a square.
    """
    halves = 0.5 * values
    sums = _as_row(halves) + expand_dims(halves, -1)
    return _off_diagonal(_as_row(halves), 0) / _off_diagonal(sums, 1)


def _eigh_vjp(g: Sequence[Value | None], out: Sequence[Value], a: Value) -> Value:
    values, vectors = out
    scaling = None if g[0] is None else _as_row(g[0]) * identity_like(a)
    rotation = None if g[1] is None else _over_gaps(mT(vectors) @ g[1], values)
    return _symmetric(vectors @ add_up([scaling, rotation]) @ mT(vectors))


def _eigh_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    values, vectors = out
    tangent = mT(vectors) @ _symmetric(tangents[0]) @ vectors
    return _diagonal(tangent), vectors @ _over_gaps(tangent, values)


def _signs(columns: np.ndarray) -> np.ndarray:
    """Take the sign of each column's largest element. LAPACK's own jumps between near matrices."""
    if not columns.size:
        return np.ones((*columns.shape[:-2], 1, columns.shape[-1]), columns.dtype)
    # The slight tilt settles exact ties, such as (1, -1), for the earlier element.
    weights = np.abs(columns) * np.linspace(1.001, 1, columns.shape[-2])[:, None]
    return np.sign(np.take_along_axis(columns, weights.argmax(-2, keepdims=True), -2))


def _eigh(a: np.ndarray) -> Sequence[np.ndarray]:
    values, vectors = np.linalg.eigh(_symmetric(a))
    return values, vectors * _signs(vectors)


eigh: Op = per_matrix(
    "eigh",
    doc="Find the rising eigenvalues, and the eigenvectors as columns, of the symmetric part of "
    "the operand.",
    numpy=lambda a: on_finite(_eigh, a),
    infer=lambda a: (Type(square(a).shape[:-1], a.dtype), a),
    vjp=_eigh_vjp,
    jvp=_eigh_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(3, 3)), Sample(well_conditioned(2, 2, 2))],
)


def _thin_types(a: Type) -> tuple[Type, Type, Type]:
    if a.ndim < 2:
        raise ShapeError("at least 2 dimensions are needed")
    *batch, rows, columns = a.shape
    rank = min_size(rows, columns)
    dtype = common_dtype([a], FLOATS)
    return (
        Type((*batch, rows, rank), dtype),
        Type((*batch, rank), dtype),
        Type((*batch, rank, columns), dtype),
    )


def _svd(a: np.ndarray) -> Sequence[np.ndarray]:
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    signs = _signs(u)
    return u * signs, values, vh * signs.mT


def _outside(basis: Value, columns: Value, values: Value) -> Value | None:
    """Divide the part of `columns` outside the span of `basis` by the singular values.

    Returns None if `basis` spans everything.
    """
    if basis.shape[-1] == basis.shape[-2]:
        return None
    return _quotient(columns - basis @ (mT(basis) @ columns), _as_row(values), values)


def _svd_vjp(g: Sequence[Value | None], out: Sequence[Value], _a: Value) -> Value:
    u, values, vh = out
    along_u, along_values, along_vh = g
    terms = [None if along_values is None else (u * _as_row(along_values)) @ vh]

    def one_side(left: Value, cotangent: Value, right: Value) -> Value:
        overlap = mT(left) @ cotangent
        rotation = _over_gaps(overlap - mT(overlap), values) * _shares(values)
        return add_up([left @ rotation, _outside(left, cotangent, values)]) @ mT(right)

    if along_u is not None:
        terms.append(one_side(u, along_u, mT(vh)))
    if along_vh is not None:
        terms.append(mT(one_side(mT(vh), mT(along_vh), u)))
    return add_up(terms)


def _svd_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    u, values, vh = out
    (tangent,) = tangents

    def one_side(left: Value, projected: Value) -> Value:
        scaled = (mT(left) @ projected) * _shares(values)
        rotation = _over_gaps(scaled + mT(scaled), values)
        return add_up([left @ rotation, _outside(left, projected, values)])

    projected = tangent @ mT(vh)
    d_u = one_side(u, projected)
    d_values = reduce_sum(u * projected, -2)
    d_v = one_side(mT(vh), mT(tangent) @ u)
    return d_u, d_values, mT(d_v)


svd: Op = per_matrix(
    "svd",
    doc="Compute the thin singular value decomposition U, S, Vh, with S falling.",
    numpy=lambda a: on_finite(_svd, a),
    infer=_thin_types,
    vjp=_svd_vjp,
    jvp=_svd_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(3, 2)), Sample(well_conditioned(2, 2, 3))],
)


def _infer_pinv(a: Type, *, rcond: float) -> Type:
    _thin_types(a)
    return Type((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)


def _balanced(out: Value, a: Value) -> tuple[Value, Value, Value]:
    """Scale a pseudo-inverse down and its matrix up, to one size. Return them, and the scale.

    The rules multiply up to three pseudo-inverses, which would otherwise leave the range.
    """
    of_out, of_a = (scale_for(largest(abs(stop_gradient(x)), (-2, -1))) for x in (out, a))
    scale = scale_for(sqrt(of_out) / sqrt(of_a))
    return out / scale, a * scale, scale


def _pinv_jvp(tangents: Sequence[Value], out: Value, a: Value, *, rcond: float) -> Value:
    out, a, scale = _balanced(out, a)
    tangent = tangents[0] * scale
    left = out @ (mT(out) @ mT(tangent))
    right = mT(tangent) @ mT(out) @ out
    return ((left - left @ a @ out) + (right - out @ (a @ right)) - out @ tangent @ out) * scale


def _pinv_vjp(g: Value, out: Value, a: Value, *, rcond: float) -> Value:
    out, a, scale = _balanced(out, a)
    g = g * scale
    left = mT(g) @ (out @ mT(out))
    right = mT(out) @ (out @ mT(g))
    outside = (left - a @ (out @ left)) + (right - right @ (out @ a))
    return (outside - mT(out) @ g @ mT(out)) * scale


pinv: Op = per_matrix(
    "pinv",
    doc="Compute the pseudo-inverse, dropping singular values up to `rcond` of the largest. It "
    "is differentiated at constant rank.",
    numpy=lambda a, *, rcond: on_finite(lambda m: [np.linalg.pinv(m, rcond)], a)[0],
    infer=_infer_pinv,
    vjp=_pinv_vjp,
    jvp=_pinv_jvp,
    samples=[
        Sample(well_conditioned(3, 2), rcond=1e-15),
        Sample(well_conditioned(2, 1, 2), rcond=1e-15),
    ],
)


def _infer_qr(a: Type) -> tuple[Type, Type]:
    _thin_types(a)
    *batch, rows, columns = a.shape
    spare = rows - columns
    if isinstance(spare, int) and spare < 0:
        raise ShapeError("the matrices must have at least as many rows as columns")
    return a, Type((*batch, columns, columns), a.dtype)


def _qr(a: np.ndarray) -> tuple[np.ndarray, ...]:
    _infer_qr(type_of(a))
    return on_finite(np.linalg.qr, a)


def dependent_columns(r: Value) -> Value:
    """Mark the diagonal of a QR's `r` at each column that depends on those before it."""
    return equal(column_less_row(r.shape[-1]), 0) & _is_rounding(r, r, -2)


def _as_divisor(r: Value) -> Value:
    return select(dependent_columns(r), np.nan, r)


def _qr_vjp(g: Sequence[Value | None], out: Sequence[Value], _a: Value) -> Value:
    q, r = out
    unit = _unit(r)
    r = r / unit
    along_q = None if g[0] is None else g[0] / unit
    along_r = g[1]
    through_r = None if along_r is None else r @ mT(along_r)
    through_q = None if along_q is None else -(mT(along_q) @ q)
    mixed = add_up([through_r, through_q])
    pulled = add_up([along_q, q @ (_lower(mixed, 1) + mT(_lower(mixed, 0)))])
    return mT(solve(_as_divisor(r), mT(pulled), triangle="upper", strict=False))


def _qr_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    q, r = out
    unit = _unit(r)
    r = r / unit
    divided = mT(solve(mT(_as_divisor(r)), mT(tangents[0]), triangle="lower", strict=False))
    inside = mT(q) @ divided
    upper = mT(_lower(inside + mT(inside), 0.5))
    return (divided - q @ upper) / unit, upper @ r


qr: Op = per_matrix(
    "qr",
    doc="Factor a matrix that is not wider than it is tall into an orthonormal Q and an upper "
    "triangular R.",
    numpy=_qr,
    infer=_infer_qr,
    vjp=_qr_vjp,
    jvp=_qr_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(3, 2)), Sample(well_conditioned(2, 2, 2))],
)
