"""The LU factorisation with row exchanges, as LAPACK packs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.axis_maps import leading_axes
from prim.dims import Size, min_size
from prim.dtypes import int32, int64
from prim.errors import DTypeError, ShapeError
from prim.families import per_matrix, primitive
from prim.families.elementwise import INEXACT, common_dtype
from prim.layout import astype, expand_dims, resized
from prim.layout import matrix_transpose as mT
from prim.op import Op
from prim.primitives.creation import iota, size_value
from prim.primitives.logic import equal
from prim.primitives.selection import select
from prim.primitives.solving import column_less_row, for_lapack, solve, well_conditioned
from prim.samples import Sample
from prim.shapes import Type, type_of
from prim.value import Value

__all__ = ["exchanged_order", "lu"]


def _infer_exchanged_order(pivots: Type, *, size: Size) -> Type:
    if pivots.dtype.kind not in "iu":
        raise DTypeError("the pivots must be integers")
    if not pivots.ndim:
        raise ShapeError("the pivots need at least 1 dimension")
    return Type((*pivots.shape[:-1], size), int64)


def _exchanged_order(pivots: np.ndarray, *, size: int) -> np.ndarray:
    _infer_exchanged_order(type_of(pivots), size=size)
    if pivots.shape[-1] > size or not ((pivots >= 1) & (pivots <= size)).all():
        raise IndexError(f"there may be {size} pivots, each a row number from 1 to {size}")
    order = np.tile(np.arange(size, dtype=int64), (*pivots.shape[:-1], 1))
    for step in range(pivots.shape[-1]):
        other = pivots[..., step, None] - 1
        chosen = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, order[..., step, None], -1)
        order[..., step] = chosen[..., 0]
    return order


exchanged_order: Op = primitive(
    "exchanged_order",
    doc="List where each of `size` rows came from, once row i has been exchanged with row "
    "`pivots[i] - 1`, for each i in turn.",
    numpy=_exchanged_order,
    infer=_infer_exchanged_order,
    axis_map=lambda pivots, *, size: leading_axes(pivots.ndim - 1, pivots.ndim),
    batch=lambda _, pivots, *, size: exchanged_order(pivots, size=size),
    samples=[Sample(np.array([[2, 3], [3, 2]]), size=3)],
)


def permutation_matrix(pivots: Value, like: Value) -> Value:
    """Make the P of `A = P @ L @ U`, for an A with the rows and the dtype of `like`."""
    rows = like.shape[-2]
    order = expand_dims(exchanged_order(pivots, size=rows), -2)
    return astype(equal(expand_dims(iota(size=rows, dtype=int64), 1), order), like.dtype)


def _infer_lu(a: Type) -> tuple[Type, Type]:
    if a.ndim < 2:
        raise ShapeError("at least 2 dimensions are needed")
    common_dtype([a], INEXACT)
    return a, Type((*a.shape[:-2], min_size(*a.shape[-2:])), int32)


def _lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.linalg import get_lapack_funcs

    _infer_lu(type_of(a))
    wide = for_lapack(a)
    factorise = get_lapack_funcs("getrf", dtype=wide.dtype)
    packed = np.full(a.shape, np.nan, a.dtype)
    pivots = np.tile(np.arange(min(a.shape[-2:]), dtype=int32), (*a.shape[:-2], 1))
    for k in np.ndindex(a.shape[:-2]):
        # What LAPACK makes of a matrix that is not finite depends on the platform.
        if a.size and np.isfinite(a[k]).all():
            packed[k], pivots[k], _ = factorise(wide[k])
    return packed, pivots + 1


def square_factors(packed: Value) -> tuple[Value, Value]:
    """Unpack L and U, and make each square and invertible with columns or rows of the identity."""
    rows, columns = packed.shape[-2:]
    above = column_less_row(rows)
    lower = select(above < 0, resized(packed, -1, rows), astype(equal(above, 0), packed.dtype))
    above = column_less_row(columns)
    is_own = expand_dims(iota(size=columns, dtype=int64), 1) < size_value(size=rows, dtype=int64)
    filler = astype(equal(above, 0), packed.dtype)
    return lower, select(is_own & (above >= 0), resized(packed, -2, columns), filler)


def _is_below_diagonal(a: Value) -> Value:
    rows, columns = (iota(size=size, dtype=int64) for size in a.shape[-2:])
    return columns < expand_dims(rows, 1)


def _lu_jvp(tangents: Sequence[Value], out: Sequence[Value], a: Value) -> Any:
    lower, upper = square_factors(out[0])
    exchanged = mT(permutation_matrix(out[1], a)) @ tangents[0]
    half = solve(lower, exchanged, triangle="lower", strict=False)
    inside = mT(solve(mT(upper), mT(half), triangle="lower", strict=False))
    below = _is_below_diagonal(a)
    return lower @ select(below, inside, 0) + select(below, 0, inside) @ upper, None


def _lu_vjp(g: Sequence[Value], out: Sequence[Value], a: Value) -> Value:
    lower, upper = square_factors(out[0])
    inside = select(_is_below_diagonal(a), mT(lower) @ g[0], g[0] @ mT(upper))
    half = mT(solve(upper, mT(inside), triangle="upper", strict=False))
    return permutation_matrix(out[1], a) @ solve(mT(lower), half, triangle="upper", strict=False)


lu: Op = per_matrix(
    "lu",
    doc="Factor a matrix as P @ L @ U. Return U with L below its diagonal, and the row exchanges, "
    "counted from 1.",
    numpy=_lu,
    infer=_infer_lu,
    vjp=_lu_vjp,
    jvp=_lu_jvp,
    multiple=True,
    samples=[
        Sample(lambda rng: well_conditioned(3, 2)(rng)[[2, 0, 1]]),
        Sample(lambda rng: well_conditioned(2, 2, 3)(rng)[:, ::-1]),
    ],
)
