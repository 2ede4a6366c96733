"""Matrix factorisations, over the last two axes. The other axes are a batch.

The vectors of a repeated eigenvalue or singular value have no derivative, and get NaN. For complex
matrices, read "symmetric" as Hermitian, and a transpose as the conjugate one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.dims import max_size, min_size
from prim.dtypes import int64, is_complex, real_dtype
from prim.errors import ShapeError, user_line
from prim.families import per_matrix
from prim.families.elementwise import INEXACT, common_dtype
from prim.layout import add_up, astype, expand_dims
from prim.op import Op
from prim.primitives.arithmetic import sqrt
from prim.primitives.complex_numbers import adjoint as mH
from prim.primitives.complex_numbers import conjugate, from_gradient_rule, modulus, real_part
from prim.primitives.creation import iota, size_value
from prim.primitives.logic import equal
from prim.primitives.norms import scale_for
from prim.primitives.reductions import largest, reduce_sum, smallest
from prim.primitives.searching import argmax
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

_TILT = 0.001


def _symmetric(a: Value) -> Any:
    return 0.5 * a + 0.5 * mH(a)


def _lower(a: Value, diagonal: float) -> Value:
    """Keep what is below the diagonal, and that fraction of the diagonal itself."""
    above = column_less_row(a.shape[-1])
    return select(above < 0, a, select(equal(above, 0), diagonal * a, 0))


def diagonal_of(a: Value) -> Value:
    return reduce_sum(select(equal(column_less_row(a.shape[-1]), 0), a, 0), -1)


def _as_row(vector: Value) -> Value:
    return expand_dims(vector, -2)


def _unit(factor: Value) -> Value:
    """Choose a constant scale for a triangular factor, midway between its diagonal's extremes.

    Rules work in this unit. Their steps then have derivatives of the same size as their results'.
    """
    sizes = _as_row(modulus(diagonal_of(stop_gradient(factor))))
    middle = sqrt(largest(sizes, -1)) * sqrt(smallest(sizes, -1))
    return astype(scale_for(select(middle > 0, middle, 1)), factor.dtype)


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
    return solve(t, mH(half), triangle=triangle, strict=False)


def _cholesky_vjp(g: Value, out: Value, _a: Value) -> Value:
    unit = _unit(out)
    upper = mH(out) / unit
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
    vjp=from_gradient_rule(_cholesky_vjp),
    jvp=_cholesky_jvp,
    samples=[Sample(well_conditioned(3, 3)), Sample(well_conditioned(2, 2, 2))],
)


def _is_rounding(x: Value, scales: Value, axis: int) -> Value:
    """Tell whether `x` is lost in the rounding error of the largest of `scales` along an axis."""
    return modulus(x) <= 8 * float(np.finfo(x.dtype).eps) * largest(modulus(scales), axis)


def _quotient(a: Value, divisor: Value, values: Value) -> Value:
    """Divide, giving NaN and not noise where the divisor is lost in the rounding of `values`."""
    is_noise = _is_rounding(divisor, _as_row(values), -1) & ~equal(a, 0)
    return a / astype(select(is_noise, np.nan, divisor), a.dtype)


def _off_diagonal(a: Value, diagonal: float) -> Value:
    return select(equal(column_less_row(a.shape[-1]), 0), diagonal, a)


def over_gaps(a: Value, values: Value) -> Value:
    """Divide each element by its column's value less its row's, with 0 on the diagonal."""
    numerators = _off_diagonal(a, 0)
    gaps = _off_diagonal(_as_row(values) - expand_dims(values, -1), 1)
    return _quotient(numerators, gaps, values)


def _shares(values: Value) -> Value:
    """Divide each column's value by the sum of that and its row's.

    With `over_gaps`, this divides by a difference of squares without forming a square.
    """
    halves = 0.5 * values
    sums = _as_row(halves) + expand_dims(halves, -1)
    return _off_diagonal(_as_row(halves), 0) / _off_diagonal(sums, 1)


def pivot_elements(columns: np.ndarray) -> np.ndarray:
    """Take each column's largest element, as a row. Its sign in LAPACK jumps as a matrix moves."""
    if not columns.size:
        return np.ones((*columns.shape[:-2], 1, columns.shape[-1]), columns.dtype)
    # The slight tilt settles exact ties, such as (1, -1), for the earlier element.
    weights = np.abs(columns) * np.linspace(1 + _TILT, 1, columns.shape[-2])[:, None]
    return np.take_along_axis(columns, weights.argmax(-2, keepdims=True), -2)


def pivots_of(columns: Value) -> Value:
    """Mark the elements that `pivot_elements` takes."""
    sizes = modulus(stop_gradient(columns))
    count = columns.shape[-2]
    rows = expand_dims(iota(size=count, dtype=int64), 1)
    shares = astype(rows, sizes.dtype) / size_value(size=max_size(count - 1, 1), dtype=sizes.dtype)
    return equal(rows, _as_row(argmax(sizes * (1 + _TILT * (1 - shares)), axis=-2)))


def at_pivots(x: Value, pivots: Value) -> Value:
    """Take the marked element of each column, as a row."""
    return reduce_sum(select(pivots, x, 0), -2, keepdims=True)


def _imaginary(x: Value) -> Value:
    return 0.5 * (x - conjugate(x))


def _keeping_phase(tangents: Sequence[Value], bases: Sequence[Value]) -> Sequence[Value]:
    """Turn the columns of all the bases alike, so that the first one's pivots stay real."""
    if not is_complex(bases[0]):
        return tangents
    pivots = pivots_of(bases[0])
    turn = _imaginary(at_pivots(tangents[0], pivots)) / at_pivots(bases[0], pivots)
    return [tangent - basis * turn for tangent, basis in zip(tangents, bases, strict=True)]


def _through_phase(gradients: Sequence[Value | None], bases: Sequence[Value]) -> Value | None:
    """Pull gradients back through `_keeping_phase`. Only the first changes, and is returned."""
    if not is_complex(bases[0]) or all(g is None for g in gradients):
        return gradients[0]
    pivots = pivots_of(bases[0])
    pairs = zip(gradients, bases, strict=True)
    overlaps = [reduce_sum(conjugate(x) * g, -2, keepdims=True) for g, x in pairs if g is not None]
    turn = _imaginary(add_up(overlaps)) / at_pivots(bases[0], pivots)
    return add_up([gradients[0], select(pivots, -turn, 0)])


def _eigh_vjp(g: Sequence[Value | None], out: Sequence[Value], a: Value) -> Value:
    values, vectors = out
    along_vectors = _through_phase([g[1]], [vectors])
    scaling = None if g[0] is None else _as_row(astype(g[0], a.dtype)) * identity_like(a)
    rotation = None if along_vectors is None else over_gaps(mH(vectors) @ along_vectors, values)
    return _symmetric(vectors @ add_up([scaling, rotation]) @ mH(vectors))


def _eigh_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    values, vectors = out
    tangent = mH(vectors) @ _symmetric(tangents[0]) @ vectors
    (d_vectors,) = _keeping_phase([vectors @ over_gaps(tangent, values)], [vectors])
    return real_part(diagonal_of(tangent)), d_vectors


def _eigh(a: np.ndarray) -> Sequence[np.ndarray]:
    values, vectors = np.linalg.eigh(_symmetric(a))
    return values, vectors * np.sign(pivot_elements(vectors)).conj()


eigh: Op = per_matrix(
    "eigh",
    doc="Find the rising eigenvalues, and the eigenvectors as columns, of the symmetric part of "
    "the operand.",
    numpy=lambda a: on_finite(_eigh, a),
    infer=lambda a: (Type(square(a).shape[:-1], real_dtype(a.dtype)), a),
    vjp=from_gradient_rule(_eigh_vjp),
    jvp=_eigh_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(3, 3)), Sample(well_conditioned(2, 2, 2))],
)


def _thin_types(a: Type) -> tuple[Type, Type, Type]:
    if a.ndim < 2:
        raise ShapeError("at least 2 dimensions are needed")
    *batch, rows, columns = a.shape
    rank = min_size(rows, columns)
    dtype = common_dtype([a], INEXACT)
    return (
        Type((*batch, rows, rank), dtype),
        Type((*batch, rank), real_dtype(dtype)),
        Type((*batch, rank, columns), dtype),
    )


def _svd(a: np.ndarray) -> Sequence[np.ndarray]:
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    signs = np.sign(pivot_elements(u))
    return u * signs.conj(), values, vh * signs.mT


def _outside(basis: Value, columns: Value, values: Value) -> Value | None:
    """Divide the part of `columns` outside the span of `basis` by the singular values.

    Returns None if `basis` spans everything.
    """
    if basis.shape[-1] == basis.shape[-2]:
        return None
    return _quotient(columns - basis @ (mH(basis) @ columns), _as_row(values), values)


def _turning(overlap: Value, values: Value) -> Value | None:
    """Give the diagonal of a rotation of singular vectors. It is zero if they are real."""
    if not is_complex(overlap):
        return None
    rates = _quotient(_as_row(_imaginary(diagonal_of(overlap))), 2 * _as_row(values), values)
    return select(equal(column_less_row(overlap.shape[-1]), 0), rates, 0)


def _svd_vjp(g: Sequence[Value | None], out: Sequence[Value], _a: Value) -> Value:
    u, values, vh = out
    along_v = None if g[2] is None else mH(g[2])
    along_u = _through_phase([g[0], along_v], [u, mH(vh)])
    terms = [None if g[1] is None else (u * _as_row(astype(g[1], u.dtype))) @ vh]

    def one_side(left: Value, cotangent: Value, right: Value) -> Value:
        overlap = mH(left) @ cotangent
        rotation = over_gaps(overlap - mH(overlap), values) * astype(_shares(values), u.dtype)
        rotation = add_up([rotation, _turning(overlap, values)])
        return add_up([left @ rotation, _outside(left, cotangent, values)]) @ mH(right)

    if along_u is not None:
        terms.append(one_side(u, along_u, mH(vh)))
    if along_v is not None:
        terms.append(mH(one_side(mH(vh), along_v, u)))
    return add_up(terms)


def _svd_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    u, values, vh = out
    v = mH(vh)
    (tangent,) = tangents

    def one_side(left: Value, projected: Value) -> Value:
        overlap = mH(left) @ projected
        scaled = overlap * astype(_shares(values), u.dtype)
        rotation = add_up([over_gaps(scaled + mH(scaled), values), _turning(overlap, values)])
        return add_up([left @ rotation, _outside(left, projected, values)])

    projected = tangent @ v
    d_u, d_v = _keeping_phase([one_side(u, projected), one_side(v, mH(tangent) @ u)], [u, v])
    return d_u, real_part(reduce_sum(conjugate(u) * projected, -2)), mH(d_v)


svd: Op = per_matrix(
    "svd",
    doc="Compute the thin singular value decomposition U, S, Vh, with S falling.",
    numpy=lambda a: on_finite(_svd, a),
    infer=_thin_types,
    vjp=from_gradient_rule(_svd_vjp),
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
    of_out, of_a = (scale_for(largest(modulus(stop_gradient(x)), (-2, -1))) for x in (out, a))
    scale = astype(scale_for(sqrt(of_out) / sqrt(of_a)), a.dtype)
    return out / scale, a * scale, scale


def _pinv_jvp(tangents: Sequence[Value], out: Value, a: Value, *, rcond: float) -> Value:
    out, a, scale = _balanced(out, a)
    tangent = tangents[0] * scale
    left = out @ (mH(out) @ mH(tangent))
    right = mH(tangent) @ mH(out) @ out
    return ((left - left @ a @ out) + (right - out @ (a @ right)) - out @ tangent @ out) * scale


def _pinv_vjp(g: Value, out: Value, a: Value, *, rcond: float) -> Value:
    out, a, scale = _balanced(out, a)
    g = g * scale
    left = mH(g) @ (out @ mH(out))
    right = mH(out) @ (out @ mH(g))
    outside = (left - a @ (out @ left)) + (right - right @ (out @ a))
    return (outside - mH(out) @ g @ mH(out)) * scale


pinv: Op = per_matrix(
    "pinv",
    doc="Compute the pseudo-inverse, dropping singular values up to `rcond` of the largest. It "
    "is differentiated at constant rank.",
    numpy=lambda a, *, rcond: on_finite(lambda m: [np.linalg.pinv(m, rcond)], a)[0],
    infer=_infer_pinv,
    vjp=from_gradient_rule(_pinv_vjp),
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
    through_r = None if along_r is None else r @ mH(along_r)
    through_q = None if along_q is None else -(mH(along_q) @ q)
    mixed = add_up([through_r, through_q])
    half = _lower(mixed, 0.5)
    pulled = add_up([along_q, q @ (half + mH(half))])
    return mH(solve(_as_divisor(r), mH(pulled), triangle="upper", strict=False))


def _qr_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    q, r = out
    unit = _unit(r)
    r = r / unit
    divided = mH(solve(mH(_as_divisor(r)), mH(tangents[0]), triangle="lower", strict=False))
    inside = mH(q) @ divided
    upper = mH(_lower(inside + mH(inside), 0.5))
    return (divided - q @ upper) / unit, upper @ r


qr: Op = per_matrix(
    "qr",
    doc="Factor a matrix that is not wider than it is tall into an orthonormal Q and an upper "
    "triangular R.",
    numpy=_qr,
    infer=_infer_qr,
    vjp=from_gradient_rule(_qr_vjp),
    jvp=_qr_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(3, 2)), Sample(well_conditioned(2, 2, 2))],
)
