"""`fw.linalg`: norms, linear systems and factorisations. Axes before the last two are a batch."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    Axis,
    TensorLike,
    as_axes,
    as_floating,
    as_option,
    promote,
    reduced_axes,
)
from framework.ops.checking import checked
from framework.ops.joining import concat, stack
from framework.ops.products import cross, matmul
from framework.ops.shaping import moveaxis
from prim.composites.lookups import diagonal_offsets
from prim.dims import Dim, max_size
from prim.errors import ShapeError
from prim.layout import broadcast, drop_axes, expand_dims, matrix_transpose
from prim.primitives.reductions import largest
from prim.primitives.solving import identity_like, square
from prim.shapes import normalise_axes
from prim.value import Value

__all__ = [
    "cholesky",
    "cholesky_solve",
    "cond",
    "corrcoef",
    "cov",
    "cross",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "triangular_solve",
    "vector_norm",
]

# At a 1-norm of 1, the series of exp reaches float64's precision by degree 18. Its derivatives take the rest.
_EXP_DEGREE, _MOST_SQUARINGS = 22, 32


@checked
def vector_norm(
    x: TensorLike, p: float = 2.0, axis: Axis = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """The p-norm of the elements over axes, with slope 0 at 0."""
    value = as_floating(x)
    return wrap(
        prim.vector_norm(
            value, p=as_option("p", p), axis=reduced_axes(axis, value.ndim), keepdims=keepdim
        )
    )


@checked
def matrix_norm(
    x: TensorLike,
    p: float | str = "fro",
    axis: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """The "fro", "nuc", ±1, ±2 or ±inf norm of the matrices over two axes."""
    matrices = moveaxis(as_floating(x), axis, [-2, -1])
    if p == "fro":
        result = vector_norm(matrices, 2, [-2, -1])
    elif p == "nuc":
        result = svdvals(matrices).sum(-1)
    elif isinstance(p, str) or abs(p) not in (1, 2, math.inf):
        raise ValueError(f"matrix_norm: p must be 'fro', 'nuc', ±1, ±2 or ±inf, not {p!r}.")
    else:
        sizes = svdvals(matrices) if abs(p) == 2 else matrices.abs().sum(-2 if abs(p) == 1 else -1)
        result = sizes.max(-1) if p > 0 else sizes.min(-1)
    return (
        wrap(expand_dims(result.value, normalise_axes(axis, matrices.ndim))) if keepdim else result
    )


@checked
def norm(
    x: TensorLike,
    p: float | str | None = None,
    axis: Axis = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """`matrix_norm` if `axis` names two axes, else `vector_norm`. The default is the root of the sum of squares."""
    if p is None or p == "fro":
        return vector_norm(x, 2, axis, keepdim)
    if isinstance(p, str) or (axis is not None and len(as_axes(axis)) == 2):
        return matrix_norm(x, p, (-2, -1) if axis is None else as_axes(axis), keepdim)
    return vector_norm(x, p, axis, keepdim)


def _matrices(x: TensorLike) -> Value:
    value = as_floating(x)
    square(value)
    return value


def _solved(a: Value, y: TensorLike, **attrs: Any) -> Tensor:
    a, b = promote(a, as_floating(y))
    if b.ndim == 1:
        return wrap(drop_axes(prim.solve(a, expand_dims(b, -1), **attrs), -1))
    return wrap(prim.solve(a, b, **attrs))


def _is_vector_for_each(a: Value, b: Value) -> bool:
    if a.ndim < 3 or b.ndim != a.ndim - 1:
        return False
    # Two sizes that are both unknown are taken for one batch.
    return all(
        m == n or (isinstance(m, Dim) and isinstance(n, Dim))
        for m, n in zip(a.shape, b.shape, strict=False)
    )


@checked
def solve(x: TensorLike, y: TensorLike, left: bool = True, name: str | None = None) -> Tensor:
    """The solution of x @ out = y, or of out @ x = y if not `left`.

    `y` is one vector, a vector for each matrix if its shape is `x.shape[:-1]`, or else matrices.
    """
    a, b = _matrices(x), as_floating(y)
    if _is_vector_for_each(a, b):
        return _solved(a if left else matrix_transpose(a), expand_dims(b, -1)).squeeze(-1)
    if left:
        return _solved(a, b)
    return (
        _solved(matrix_transpose(a), b)
        if b.ndim < 2
        else _solved(matrix_transpose(a), matrix_transpose(b)).mT
    )


@checked
def triangular_solve(
    x: TensorLike,
    y: TensorLike,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
    name: str | None = None,
) -> Tensor:
    """`solve` with one triangle of `x`, perhaps transposed, perhaps with ones for its diagonal."""
    a = matrix_transpose(_matrices(x)) if transpose else _matrices(x)
    if unitriangular:
        a = prim.where(prim.equal(diagonal_offsets(a.shape), 0), 1, a)
    return _solved(a, y, triangle="upper" if bool(upper) != bool(transpose) else "lower")


@checked
def cholesky_solve(
    x: TensorLike, y: TensorLike, upper: bool = False, name: str | None = None
) -> Tensor:
    """The solution of A @ out = x, where `y` is the Cholesky factor of A."""
    return triangular_solve(
        y, triangular_solve(y, x, upper, transpose=upper), upper, transpose=not upper
    )


@checked
def inv(x: TensorLike, name: str | None = None) -> Tensor:
    """The inverse. A singular matrix raises `numpy.linalg.LinAlgError`."""
    a = _matrices(x)
    return wrap(prim.solve(a, identity_like(a)))


@checked
def det(x: TensorLike, name: str | None = None) -> Tensor:
    """The determinant."""
    return wrap(prim.det(_matrices(x)))


@checked
def slogdet(x: TensorLike, name: str | None = None) -> Tensor:
    """The determinant's sign and the logarithm of its absolute value, stacked along a new first axis."""
    return stack(prim.slogdet(_matrices(x)))


def _as_symmetric(x: TensorLike, upper: bool) -> Value:
    """A matrix that is symmetric to 1 part in 10,000 stays, so its gradient is symmetric. Others mirror a triangle."""
    a = _matrices(x)
    fixed, above = prim.stop_gradient(a), diagonal_offsets(a.shape)
    skew, size = (largest(abs(m), (-2, -1)) for m in (fixed - matrix_transpose(fixed), fixed))
    return prim.select(
        (skew < 1e-4 * size) | (above >= 0 if upper else above <= 0), a, matrix_transpose(a)
    )


@checked
def cholesky(x: TensorLike, upper: bool = False, name: str | None = None) -> Tensor:
    """The lower triangular L with L @ L.T = x, or its transpose. `x` must be positive definite."""
    factor = prim.cholesky(_as_symmetric(x, upper))
    return wrap(matrix_transpose(factor) if upper else factor)


@checked
def eigh(x: TensorLike, UPLO: str = "L", name: str | None = None) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues of a symmetric matrix, and eigenvectors as columns, each with its largest element positive."""
    if UPLO not in ("L", "U"):
        raise ValueError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}.")
    values, vectors = prim.eigh(_as_symmetric(x, UPLO == "U"))
    return wrap(values), wrap(vectors)


@checked
def eigvalsh(x: TensorLike, UPLO: str = "L", name: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(x, UPLO)[0]


def _completed(basis: Tensor) -> Tensor:
    """Orthonormal columns, with more of them to make a square."""
    rows, columns = basis.value.shape[-2:]
    if rows == columns:
        return basis
    # Q begins with the given columns, up to sign. Those that follow must be independent of them to have a
    # derivative, which columns of the identity often are not.
    steps = prim.iota(size=rows, dtype=basis.dtype) + 1
    filler = broadcast(prim.sin(expand_dims(steps, 1) * steps), (*basis.value.shape[:-1], rows))
    spanning = concat([basis, wrap(filler)[..., columns:]], -1)
    return concat([basis, wrap(prim.qr(spanning.value)[0])[..., columns:]], -1)


@checked
def qr(x: TensorLike, mode: str = "reduced", name: str | None = None) -> Any:
    """Orthonormal Q and upper triangular R with Q @ R = x: "reduced", "complete" (Q is square), or "r" for R alone."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}.")
    a = wrap(as_floating(x))
    if a.ndim < 2:
        raise ShapeError("at least 2 dimensions are needed")
    rows, columns = a.value.shape[-2:]
    if isinstance(spare := columns - rows, int) and spare > 0:
        q, r = map(wrap, prim.qr(a[..., :rows].value))
        r = concat([r, q.mT @ a[..., rows:]], -1)
    else:
        q, r = map(wrap, prim.qr(a.value))
        if mode == "complete":
            q, r = (
                _completed(q),
                wrap(prim.unslice(r.value, axis=a.ndim - 2, start=0, length=rows, step=1)),
            )
    return r if mode == "r" else (q, r)


@checked
def svd(
    x: TensorLike, full_matrices: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and Vh with U @ diag(S) @ Vh = x. S falls, and each column of U has its largest element positive."""
    u, values, vh = map(wrap, prim.svd(as_floating(x)))
    return (_completed(u), values, _completed(vh.mT).mT) if full_matrices else (u, values, vh)


@checked
def svdvals(x: TensorLike, name: str | None = None) -> Tensor:
    """The singular values, falling."""
    return svd(x)[1]


@checked
def pinv(
    x: TensorLike, rcond: float = 1e-15, hermitian: bool = False, name: str | None = None
) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` times the largest count as zero."""
    return wrap(prim.pinv(as_floating(x), rcond=as_option("rcond", rcond)))


@checked
def lstsq(
    x: TensorLike,
    y: TensorLike,
    rcond: float | None = None,
    driver: str | None = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest least-squares solution of x @ out = y, its squared residuals, and the rank and singular values."""
    a, b = map(wrap, promote(as_floating(x), as_floating(y)))
    values = svdvals(a)
    if rcond is None:
        rcond = float(np.finfo(a.dtype).eps) * max(
            (size for size in a.value.shape[-2:] if type(size) is int), default=1
        )
    solution = pinv(a, rcond) @ b
    fitted = a @ solution if b.ndim > 1 else (a @ solution[..., None])[..., 0]
    return (
        solution,
        (fitted - b).square().sum(-2 if b.ndim > 1 else -1),
        (values > rcond * values[..., :1]).sum(-1),
        values,
    )


@checked
def matrix_rank(
    x: TensorLike, tol: float | None = None, hermitian: bool = False, name: str | None = None
) -> Tensor:
    """How many singular values exceed `tol`, which defaults to the rounding error of the largest."""
    a = prim.stop_gradient(as_floating(x))
    values = svdvals(a)
    rounding = values[..., :1] * float(np.finfo(a.dtype).eps) * max_size(*a.shape[-2:])
    return (values > (rounding if tol is None else tol)).sum(-1)


@checked
def cond(x: TensorLike, p: float | str | None = None, name: str | None = None) -> Tensor:
    """The condition number in a `matrix_norm`, the 2-norm by default."""
    if p not in (None, 2, -2):
        return matrix_norm(x, p) * matrix_norm(inv(x), p)
    values = svdvals(x)
    return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]


@checked
def matrix_power(x: TensorLike, n: int, name: str | None = None) -> Tensor:
    """`x` multiplied by itself `n` times; a negative `n` takes the inverse."""
    a = _matrices(x)
    if n == 0:
        return wrap(broadcast(identity_like(a), a.shape))
    result = base = inv(a) if n < 0 else wrap(prim.identity(a))
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@checked
def matrix_exp(x: TensorLike, name: str | None = None) -> Tensor:
    """The matrix exponential, by scaling and squaring. A matrix whose 1-norm is above 2**32 gives NaN."""
    given = _matrices(x)
    if given.shape[-1] == 0:
        return wrap(prim.identity(given))
    a = wrap(given).astype("float64")
    squarings = matrix_norm(a.detach(), 1, keepdim=True).log2().ceil().clip(min=0)
    usable = squarings <= _MOST_SQUARINGS
    squarings = usable.where(squarings, 0)
    a = a * usable.where(0.5**squarings, math.nan)
    result = identity = wrap(identity_like(a.value))
    for degree in range(_EXP_DEGREE, 0, -1):
        result = identity + a @ result / degree
    # A Program cannot know how many are needed, so it holds them all and keeps or drops each.
    counts = squarings.value
    for done in range(
        int(counts.max(initial=0)) if isinstance(counts, np.ndarray) else _MOST_SQUARINGS
    ):
        result = wrap(prim.select(counts > done, (result @ result).value, result.value))
    return result.astype(given.dtype)


@checked
def multi_dot(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The product of a list of matrices, from left to right."""
    return reduce(matmul, x)


@checked
def cov(
    x: TensorLike, rowvar: bool = True, ddof: bool = True, *, name: str | None = None
) -> Tensor:
    """The covariances of the rows, or of the columns if not `rowvar`."""
    samples = wrap(as_floating(x))
    if samples.ndim not in (1, 2):
        raise ShapeError("1 or 2 dimensions are needed")
    samples = samples if rowvar else samples.T
    centred = samples - samples.mean(-1, keepdim=True)
    return centred @ centred.T / (samples.value.shape[-1] - int(ddof))


@checked
def corrcoef(x: TensorLike, rowvar: bool = True, name: str | None = None) -> Tensor:
    """The correlations of the rows, or of the columns if not `rowvar`."""
    covariance = cov(x, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return covariance / spread / spread[:, None]
