"""The factorisations of `fw.linalg` for matrices with no symmetry: eigenvectors and LU."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_inexact, as_value, promote
from framework.ops.checking import checked
from prim.dims import min_size
from prim.dtypes import int32
from prim.errors import ShapeError
from prim.layout import full, matrix_transpose, resized
from prim.primitives.complex_numbers import adjoint
from prim.primitives.elimination import permutation_matrix, square_factors
from prim.primitives.factorisations import diagonal_of
from prim.primitives.solving import square
from prim.shapes import same_shape
from prim.value import Value


@checked
def eig(x: TensorLike, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues and the right eigenvectors of a square matrix. Both are complex.

    The values are in no set order. The vectors are columns of length 1, turned so that the element
    of largest magnitude is real and positive.
    """
    values, vectors = prim.eig(as_inexact(x))
    lengths = prim.p_norm(prim.as_real(vectors), (-3, -1), p=2)
    return wrap(values), wrap(vectors) / wrap(lengths).unsqueeze(-2)


@checked
def eigvals(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the complex eigenvalues of a square matrix, as `eig` does."""
    return wrap(prim.eig(as_inexact(x))[0])


@checked
def lu(x: TensorLike, pivot: bool = True, get_infos: bool = False, name: str | None = None) -> Any:
    """Factor `x` as `P @ L @ U`, and return both triangles in one matrix, and the pivots.

    Step `i` exchanged row `i` with row `pivots[i] - 1`. `get_infos` adds a third result: 0, or the
    position from 1 of the first zero on the diagonal of `U`.
    """
    if not pivot:
        raise ValueError("lu: pivot=False is not supported; rows are always exchanged.")
    packed, pivots = prim.lu(as_inexact(x))
    if not get_infos:
        return wrap(packed), wrap(pivots)
    size = pivots.shape[-1]
    diagonal = diagonal_of(resized(resized(packed, -1, size), -2, size))
    is_past_zero = wrap(prim.equal(diagonal, 0)).cumsum(-1) > 0
    infos = is_past_zero.any(-1).where((~is_past_zero).sum(-1) + 1, 0)
    return wrap(packed), wrap(pivots), infos.astype(int32)


def _factors_and_pivots(packed: TensorLike, pivots: TensorLike) -> tuple[Value, Value]:
    factors = as_inexact(packed)
    exchanges = as_value(pivots)
    expected = prim.lu.result_type([factors], {})[1].shape
    if not same_shape(exchanges.shape, expected):
        raise ShapeError(f"the pivots must have shape {list(expected)}, as lu gives them")
    return factors, exchanges


@checked
def lu_unpack(
    x: TensorLike,
    y: TensorLike,
    unpack_ludata: bool = True,
    unpack_pivots: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn the results of `lu` into `P`, `L` and `U`. Those that are not asked for are empty."""
    packed, pivots = _factors_and_pivots(x, y)
    p, lower, upper = (full((0,), 0, packed.dtype) for _ in range(3))
    if unpack_pivots:
        p = permutation_matrix(pivots, packed)
    if unpack_ludata:
        size = min_size(*packed.shape[-2:])
        lower, upper = square_factors(packed)
        lower = resized(lower, -1, size)
        upper = resized(upper, -2, size)
    return wrap(p), wrap(lower), wrap(upper)


@checked
def lu_solve(
    b: TensorLike, lu: TensorLike, pivots: TensorLike, trans: str = "N", name: str | None = None
) -> Tensor:
    """Solve `A @ out = b`, given the results of `lu(A)`.

    With `trans="T"` the matrix is the transpose of `A`, and with "C" its conjugate transpose.
    """
    if trans not in ("N", "T", "C"):
        raise ValueError(f"lu_solve: trans must be 'N', 'T' or 'C', not {trans!r}.")
    packed, exchanges = _factors_and_pivots(lu, pivots)
    packed, right = promote(packed, as_inexact(b))
    square(packed)
    p = permutation_matrix(exchanges, packed)
    lower, upper = square_factors(packed)
    if trans == "N":
        half = prim.solve(lower, prim.matmul(matrix_transpose(p), right), triangle="lower")
        return wrap(prim.solve(upper, half, triangle="upper"))
    flip = adjoint if trans == "C" else matrix_transpose
    half = prim.solve(flip(upper), right, triangle="lower")
    return wrap(prim.matmul(p, prim.solve(flip(lower), half, triangle="upper")))
