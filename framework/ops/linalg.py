"""`fw.linalg`: norms, linear systems and factorisations.

Matrices lie in the last two axes, and any axes before those are a batch. For complex
matrices, read "symmetric" as Hermitian, and the transpose of a factor as the conjugate one.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

import prim
from framework.core.lazy import concrete
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    TensorLike,
    as_accumulator,
    as_floating,
    as_inexact,
    as_option,
    promote,
    value_like,
)
from framework.ops.checking import checked, took_names_place
from framework.ops.creation import delivered
from framework.ops.decompositions import eig, eigvals, lu, lu_solve, lu_unpack
from framework.ops.joining import concat, stack
from framework.ops.products import cross, matmul
from framework.ops.shaping import moveaxis
from framework.ops.sizes import Axis, as_axes, reduced_axes
from prim.composites.lookups import diagonal_offsets
from prim.composites.maths import clamp_cosine
from prim.composites.reductions import degrees_of_freedom
from prim.composites.scaling import centred_squares, deviations, rescued
from prim.dims import Dim, max_size, may_equal
from prim.dtypes import float64, int32, int64, is_complex, real_dtype
from prim.errors import ShapeError
from prim.layout import astype, broadcast, drop_axes, expand_dims, full, matrix_transpose, widened
from prim.primitives.complex_numbers import adjoint, conjugate, modulus
from prim.primitives.factorisations import dependent_columns
from prim.primitives.norms import scale_for
from prim.primitives.reductions import largest
from prim.primitives.solving import identity_like, square
from prim.shapes import normalise_axes
from prim.value import Value

__all__ = [
    "cholesky",
    "cholesky_inverse",
    "cholesky_solve",
    "cond",
    "corrcoef",
    "cov",
    "cross",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu",
    "lu_solve",
    "lu_unpack",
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
    "vecdot",
    "vector_norm",
]

# At a 1-norm of 1, the series of exp reaches float64's precision by degree 18. The further terms
# are for its derivatives.
_EXP_DEGREE = 22
_MAX_SQUARINGS = 32


@checked
def vector_norm(
    x: TensorLike,
    p: float = 2.0,
    axis: Axis = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """Compute the `p`-norm of the elements over `axis`, or over all axes by default.

    `p` may be infinite or negative, and 0 counts the non-zero elements. The derivative at the zero
    vector is 0. `x` is first cast to `dtype`, if that is given.
    """
    value = as_inexact(x if dtype is None else as_accumulator(x, dtype))
    p = as_option("p", p)
    axes = reduced_axes(axis, value.ndim)
    if is_complex(value) and p == 2:
        # Unlike each element's modulus, this is smooth where an element is 0.
        pairs = prim.as_real(value)
        result = prim.vector_norm(
            pairs, p=p, axis=(*normalise_axes(axes, value.ndim), value.ndim), keepdims=keepdim
        )
        return wrap(drop_axes(result, -1) if keepdim else result)
    sizes = modulus(value) if is_complex(value) else value
    return wrap(prim.vector_norm(sizes, p=p, axis=axes, keepdims=keepdim))


@checked
def matrix_norm(
    x: TensorLike,
    p: float | str = "fro",
    axis: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Compute a norm of the matrices over the two axes in `axis`.

    `p` is "fro" (Frobenius), "nuc" (the sum of the singular values), 2 (the largest singular
    value), 1 (the largest absolute column sum) or inf (the largest absolute row sum). The negatives
    of the last three take the smallest instead.
    """
    matrices = moveaxis(as_inexact(x), axis, [-2, -1])
    if p == "fro":
        result = vector_norm(matrices, 2, [-2, -1])
    elif p == "nuc":
        result = svdvals(matrices).sum(-1)
    elif isinstance(p, str) or abs(p) not in (1, 2, math.inf):
        raise ValueError(f"matrix_norm: p must be 'fro', 'nuc', ±1, ±2 or ±inf, not {p!r}.")
    else:
        summed_axis = -2 if abs(p) == 1 else -1
        candidates = svdvals(matrices) if abs(p) == 2 else matrices.abs().sum(summed_axis)
        result = candidates.max(-1) if p > 0 else candidates.min(-1)
    if keepdim:
        return wrap(expand_dims(result.value, normalise_axes(axis, matrices.ndim)))
    return result


@took_names_place("out")
@checked
def norm(
    x: TensorLike,
    p: float | str | None = None,
    axis: Axis = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """Compute a vector or matrix norm, by default the root of the sum of squares over `axis`.

    This is `matrix_norm` if `p` is "nuc" or `axis` names two axes, and `vector_norm` otherwise.
    """
    if out is not None:
        return delivered(norm(x, p, axis, keepdim, dtype=dtype), out)
    if dtype is not None:
        x = wrap(as_accumulator(x, dtype))
    if p is None or p == "fro":
        return vector_norm(x, 2, axis, keepdim)
    if isinstance(p, str) or (axis is not None and len(as_axes(axis)) == 2):
        return matrix_norm(x, p, (-2, -1) if axis is None else as_axes(axis), keepdim)
    return vector_norm(x, p, axis, keepdim)


def _as_square(x: TensorLike) -> Value:
    value = as_inexact(x)
    square(value)  # Raises unless these are square matrices.
    return value


def _solve(a: Value, y: TensorLike, **attrs: Any) -> Tensor:
    a, b = promote(a, as_inexact(y))
    if b.ndim == 1:
        return wrap(drop_axes(prim.solve(a, expand_dims(b, -1), **attrs), -1))
    return wrap(prim.solve(a, b, **attrs))


def _is_batch_of_vectors(a: Value, b: Value) -> bool:
    if a.ndim < 3 or b.ndim != a.ndim - 1:
        return False
    # Two sizes that are both unknown are taken for one batch.
    return all(
        m == n or (isinstance(m, Dim) and isinstance(n, Dim))
        for m, n in zip(a.shape, b.shape, strict=False)
    )


@checked
def solve(x: TensorLike, y: TensorLike, left: bool = True, name: str | None = None) -> Tensor:
    """Solve `x @ out = y` for `out`, or `out @ x = y` if `left` is false.

    `y` is one vector, or a vector for each matrix if its shape is `x.shape[:-1]`, or else matrices.
    """
    a = _as_square(x)
    b = as_inexact(y)
    if _is_batch_of_vectors(a, b):
        return _solve(a if left else matrix_transpose(a), expand_dims(b, -1)).squeeze(-1)
    if left:
        return _solve(a, b)
    if b.ndim < 2:
        return _solve(matrix_transpose(a), b)
    return _solve(matrix_transpose(a), matrix_transpose(b)).mT


@checked
def triangular_solve(
    x: TensorLike,
    y: TensorLike,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
    name: str | None = None,
) -> Tensor:
    """Solve `x @ out = y`, reading only the upper triangle of `x`, or the lower if not `upper`.

    `transpose` solves with the transpose of that triangle. `unitriangular` takes its diagonal to be
    ones.
    """
    a = _as_square(x)
    if transpose:
        a = matrix_transpose(a)
    if unitriangular:
        a = prim.where(prim.equal(diagonal_offsets(a.shape), 0), 1, a)
    return _solve(a, y, triangle="upper" if bool(upper) != bool(transpose) else "lower")


@checked
def cholesky_solve(
    x: TensorLike, y: TensorLike, upper: bool = False, name: str | None = None
) -> Tensor:
    """Solve `A @ out = x`, given the Cholesky factor `y` of `A`, which is lower unless `upper`."""
    factor = _as_square(y)
    lower = adjoint(factor) if upper else factor
    intermediate = _solve(lower, x, triangle="lower")
    return _solve(factor if upper else adjoint(factor), intermediate, triangle="upper")


@checked
def cholesky_inverse(x: TensorLike, upper: bool = False, name: str | None = None) -> Tensor:
    """Invert a matrix, given its Cholesky factor `x`, which is lower unless `upper`."""
    return cholesky_solve(wrap(identity_like(_as_square(x))), x, upper)


@checked
def inv(x: TensorLike, name: str | None = None) -> Tensor:
    """Invert a square matrix. A singular one raises `numpy.linalg.LinAlgError`."""
    a = _as_square(x)
    return wrap(prim.solve(a, identity_like(a)))


@checked
def det(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the determinant of a square matrix."""
    return wrap(prim.det(_as_square(x)))


@checked
def slogdet(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the sign of the determinant and the logarithm of its absolute value.

    The two are stacked along a new first axis.
    """
    sign, logarithm = prim.slogdet(_as_square(x))
    return stack([sign, astype(logarithm, sign.dtype)])


def _mirrored(a: Value, upper: bool) -> Value:
    offsets = diagonal_offsets(a.shape)
    return prim.select(offsets >= 0 if upper else offsets <= 0, a, adjoint(a))


def _as_symmetric(x: TensorLike, upper: bool, tolerance: float = 1e-4) -> Value:
    """Make a symmetric matrix by mirroring the upper or the lower triangle of `x`.

    A matrix that is already symmetric, to `tolerance` of its largest element, is left as it is, so
    that its gradient is symmetric too.
    """
    a = _as_square(x)
    detached = prim.stop_gradient(a)
    asymmetry = largest(modulus(detached - adjoint(detached)), (-2, -1))
    magnitude = largest(modulus(detached), (-2, -1))
    is_symmetric = (asymmetry <= tolerance * magnitude) & (magnitude < math.inf)
    return prim.select(is_symmetric, a, _mirrored(a, upper))


@checked
def cholesky(x: TensorLike, upper: bool = False, name: str | None = None) -> Tensor:
    """Factor a symmetric positive definite matrix as `L @ L.T`, with `L` lower triangular.

    Return `L`, or its transpose if `upper`. If `x` is not symmetric, only that triangle is read.
    """
    factor = prim.cholesky(_as_symmetric(x, upper))
    return wrap(adjoint(factor) if upper else factor)


@checked
def eigh(x: TensorLike, UPLO: str = "L", name: str | None = None) -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues, in ascending order, and the eigenvectors of a symmetric matrix.

    The eigenvectors are columns, signed so that the element of largest magnitude is positive. If
    `x` is not symmetric, only the triangle that `UPLO` names is read: "L" for lower or "U" for
    upper.
    """
    if UPLO not in ("L", "U"):
        raise ValueError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}.")
    values, vectors = prim.eigh(_as_symmetric(x, UPLO == "U"))
    return wrap(values), wrap(vectors)


@checked
def eigvalsh(x: TensorLike, UPLO: str = "L", name: str | None = None) -> Tensor:
    """Compute the eigenvalues of a symmetric matrix, in ascending order, as `eigh` does."""
    return eigh(x, UPLO)[0]


def _complete_basis(basis: Tensor) -> Tensor:
    """Extend orthonormal columns to a square orthogonal matrix."""
    rows, columns = basis.value.shape[-2:]
    if rows == columns:
        return basis
    # Q begins with the given columns, up to sign. QR has a derivative only if the filler is
    # independent of them, which columns of the identity often are not.
    steps = astype(prim.iota(size=rows, dtype=int64), basis.dtype) + 1
    filler = broadcast(prim.sin(expand_dims(steps, 1) * steps), (*basis.value.shape[:-1], rows))
    spanning = concat([basis, wrap(filler)[..., columns:]], -1)
    q, _ = prim.qr(spanning.value)
    return concat([basis, wrap(q)[..., columns:]], -1)


@checked
def qr(x: TensorLike, mode: str = "reduced", name: str | None = None) -> Any:
    """Factor `x` as `Q @ R`, where `Q` has orthonormal columns and `R` is upper triangular.

    `mode` is "reduced" for the smallest such factors, "complete" for a square `Q`, or "r" to return
    `R` alone.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}.")
    a = wrap(as_inexact(x))
    if a.ndim < 2:
        raise ShapeError("at least 2 dimensions are needed")
    rows, columns = a.value.shape[-2:]
    extra_columns = columns - rows
    if isinstance(extra_columns, int) and extra_columns > 0:
        q, r = map(wrap, prim.qr(a[..., :rows].value))
        r = concat([r, wrap(adjoint(q.value)) @ a[..., rows:]], -1)
    else:
        q, r = map(wrap, prim.qr(a.value))
        if mode == "complete":
            q = _complete_basis(q)
            r = wrap(prim.unslice(r.value, axis=a.ndim - 2, start=0, length=rows, step=1))
    return r if mode == "r" else (q, r)


@checked
def svd(
    x: TensorLike, full_matrices: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Factor `x` as `U @ diag(S) @ Vh`, and return `U`, `S` and `Vh`.

    `S` is in descending order, and the singular vectors in `U` are signed as `eigh` signs its own.
    With `full_matrices`, `U` and `Vh` are square.
    """
    u, values, vh = map(wrap, prim.svd(as_inexact(x)))
    if full_matrices:
        u = _complete_basis(u)
        vh = _complete_basis(vh.mT).mT
    return u, values, vh


@checked
def svdvals(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the singular values, in descending order."""
    return svd(x)[1]


@checked
def pinv(
    x: TensorLike, rcond: float = 1e-15, hermitian: bool = False, name: str | None = None
) -> Tensor:
    """Compute the Moore-Penrose pseudo-inverse.

    Singular values up to `rcond` times the largest count as zero. With `hermitian`, only the lower
    triangle is read.
    """
    a = as_inexact(x)
    if hermitian:
        # An inverse magnifies any asymmetry, so only an exactly symmetric matrix keeps both halves.
        a = _as_symmetric(a, upper=False, tolerance=0)
        a = 0.5 * a + 0.5 * adjoint(a)
    return wrap(prim.pinv(a, rcond=as_option("rcond", rcond)))


@checked
def lstsq(
    x: TensorLike,
    y: TensorLike,
    rcond: float | None = None,
    driver: str | None = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find the least-squares solution of `x @ out = y` that has the smallest norm.

    Return the solution, the sum of squared residuals for each column of `y`, the rank of `x` and
    its singular values. `rcond` is as for `pinv`, and defaults to the dtype's epsilon times the
    larger side of `x`.

    As in LAPACK, the `driver` decides which of the last three are empty. "gelsy", the default,
    gives the rank alone, and "gelsd" and "gelss" give all. "gels" gives the residuals alone: it
    solves a system of full rank by QR, and so drops no singular value, however small. There are
    residuals only if `x` has more rows than columns.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(
            f"lstsq: driver must be 'gels', 'gelsy', 'gelsd', 'gelss' or None, not {driver!r}."
        )
    given = promote(as_inexact(x), as_inexact(y))
    dtype = given[0].dtype
    a, b = (wrap(widened(operand)) for operand in given)
    if rcond is None:
        static_sizes = [size for size in a.value.shape[-2:] if type(size) is int]
        rcond = float(np.finfo(dtype).eps) * max(static_sizes, default=1)
    # The scale cancels. Without it, the inverse's derivatives may overflow and the solution's not.
    scale = _scale_of(a.value)
    inverse = pinv(a / scale, rcond)
    if driver == "gels":
        by_qr, is_full_rank = _pinv_by_qr((a / scale).value)
        inverse = wrap(prim.where(expand_dims(is_full_rank, (-2, -1)), by_qr, inverse.value))
    solution = inverse @ (b / scale) if b.ndim > 1 else (inverse @ (b[:, None] / scale))[..., 0]
    residuals, values = (wrap(full((0,), 0, real_dtype(dtype))) for _ in range(2))
    rank = wrap(full((0,), 0, int64))
    spare_rows = a.value.shape[-2] - a.value.shape[-1]
    if driver not in (None, "gelsy") and not (type(spare_rows) is int and spare_rows <= 0):
        errors = (a @ solution if b.ndim > 1 else (a @ solution[..., None])[..., 0]) - b
        residuals = vecdot(errors, errors, -2 if b.ndim > 1 else -1).astype(residuals.dtype)
    if driver != "gels":
        singular = svdvals(a)
        rank = (singular > rcond * singular[..., :1]).sum(-1).astype(int32)
        if driver in ("gelsd", "gelss"):
            values = singular.astype(values.dtype)
    return solution.astype(dtype), residuals, rank, values


def _scale_of(a: Value) -> Tensor:
    """Choose a power of two near the largest element of each matrix, as a constant."""
    return wrap(scale_for(largest(modulus(prim.stop_gradient(a)), (-2, -1))))


def _pinv_by_qr(a: Value) -> tuple[Value, Value]:
    """Compute the pseudo-inverse of each matrix that has full rank, and tell which ones have."""
    extra_columns = a.shape[-1] - a.shape[-2]
    if isinstance(extra_columns, int) and extra_columns > 0:
        inverse, is_full_rank = _pinv_by_qr(matrix_transpose(a))
        return matrix_transpose(inverse), is_full_rank
    q, r = prim.qr(a)
    is_full_rank = ~wrap(dependent_columns(r)).any([-2, -1]).value
    return prim.solve(r, adjoint(q), triangle="upper", strict=False), is_full_rank


@took_names_place("atol")
@checked
def matrix_rank(
    x: TensorLike,
    tol: TensorLike = None,
    hermitian: bool = False,
    atol: TensorLike = None,
    rtol: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """Count the singular values above both `atol` and `rtol` times the largest of them.

    Each is a number, or one for each matrix. `tol` is another name for `atol`. Unless `atol` is
    positive, `rtol` defaults to the dtype's epsilon times the larger side of `x`. With
    `hermitian`, only the lower triangle is read.
    """
    if tol is not None and (atol is not None or rtol is not None):
        raise ValueError("matrix_rank: give either tol, or atol and rtol.")
    a = prim.stop_gradient(as_inexact(x))
    if hermitian:
        a = _mirrored(_as_square(a), upper=False)
    values = svdvals(a)

    def per_matrix(number: TensorLike) -> Tensor:
        return wrap(expand_dims(value_like(number, values.value), -1))

    if tol is not None:
        return (values > per_matrix(tol)).sum(-1)
    floor = per_matrix(0 if atol is None else atol)
    rounding = per_matrix(max_size(*a.shape[-2:])) * float(np.finfo(a.dtype).eps)
    share = (floor > 0).where(0, rounding) if rtol is None else per_matrix(rtol)
    return (values > floor.maximum(share * values[..., :1])).sum(-1)


@checked
def cond(x: TensorLike, p: float | str | None = None, name: str | None = None) -> Tensor:
    """Compute the condition number in the `matrix_norm` that `p` names, by default the 2-norm."""
    if p not in (None, 2, -2):
        a = _as_square(x)
        scaled = wrap(a) / _scale_of(a)
        return matrix_norm(scaled, p) * matrix_norm(inv(scaled), p)
    values = svdvals(x)
    return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]


@checked
def matrix_power(x: TensorLike, n: int, name: str | None = None) -> Tensor:
    """Raise a square matrix to the integer power `n`. A negative `n` inverts it first."""
    a = _as_square(x)
    if n == 0:
        return wrap(broadcast(identity_like(a), a.shape))
    result = base = inv(a) if n < 0 else wrap(prim.identity(a))
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result


@checked
def matrix_exp(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the matrix exponential, by scaling and squaring in float64.

    A matrix whose 1-norm is above `2**32` gives NaN.
    """
    given = _as_square(x)
    if given.shape[-1] == 0:
        return wrap(prim.identity(given))
    a = wrap(astype(given, np.promote_types(given.dtype, float64)))
    squarings = matrix_norm(a.detach(), 1, keepdim=True).log2().ceil().clip(min=0)
    usable = squarings <= _MAX_SQUARINGS
    squarings = usable.where(squarings, 0)
    a = a * usable.where(0.5**squarings, math.nan)
    result = identity = wrap(identity_like(a.value))
    for degree in range(_EXP_DEGREE, 0, -1):
        result = identity + a @ result / degree
    # A Program cannot know how many are needed, so it holds them all and keeps or drops each.
    counts = concrete(squarings.value)
    rounds = int(counts.max(initial=0)) if isinstance(counts, np.ndarray) else _MAX_SQUARINGS
    for done in range(rounds):
        result = wrap(prim.select(counts > done, (result @ result).value, result.value))
    return result.astype(given.dtype)


@checked
def multi_dot(x: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Multiply a list of matrices, from left to right."""
    return reduce(matmul, x)


@checked
def vecdot(x: TensorLike, y: TensorLike, axis: int = -1, name: str | None = None) -> Tensor:
    """Sum the products of the conjugate of `x` with `y` along `axis`, after broadcasting."""
    left, right = prim.multiply.typed(promote(x, y))
    return wrap(prim.multiply(conjugate(left), right)).sum(axis)


@checked
def cov(
    x: TensorLike,
    rowvar: bool = True,
    ddof: bool = True,
    fweights: TensorLike = None,
    aweights: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """Compute the covariance matrix of variables that are the rows of `x`.

    With `rowvar=False` they are the columns. The divisor is the number of observations, less 1 if
    `ddof` is true. `fweights` counts how often each was observed, and `aweights` weights it.
    """
    samples = _as_variables(x, rowvar)
    if fweights is not None or aweights is not None:
        return _weighted_cov(widened(samples), ddof, fweights, aweights).astype(samples.dtype)
    axes = (samples.ndim - 1,)
    centred = wrap(deviations(widened(samples), axes))
    divisor = wrap(degrees_of_freedom(centred.value, axes, int(ddof)))
    covariance = rescued(
        (centred @ centred.T / divisor).value, lambda: (centred @ (centred / divisor).T).value
    )
    return wrap(astype(covariance, samples.dtype))


def _weighted_cov(samples: Value, ddof: bool, fweights: TensorLike, aweights: TensorLike) -> Tensor:
    def for_each(name: str, given: TensorLike) -> Tensor:
        if given is None:
            return wrap(full(samples.shape[-1:], 1, samples.dtype))
        weights = value_like(given, samples)
        if weights.ndim != 1 or not may_equal(weights.shape[0], samples.shape[-1]):
            raise ShapeError(f"{name} must have one number for each of the observations")
        return wrap(weights)

    importance = for_each("aweights", aweights)
    weights = for_each("fweights", fweights) * importance
    total = weights.sum()
    centred = wrap(samples) - (wrap(samples) * weights).sum(-1, keepdim=True) / total
    divisor = total - (weights * importance).sum() / total if ddof else total
    return (centred * weights) @ centred.T / divisor.clip(min=0)


@checked
def corrcoef(x: TensorLike, rowvar: bool = True, name: str | None = None) -> Tensor:
    """Compute the correlation matrix of the rows of `x`, or of its columns if not `rowvar`."""
    samples = _as_variables(x, rowvar)
    spread = centred_squares(widened(samples), (samples.ndim - 1,))
    units = wrap(prim.divide(spread.scaled, prim.sqrt(spread.total)))
    return wrap(astype(clamp_cosine((units @ units.T).value), samples.dtype))


def _as_variables(x: TensorLike, rowvar: bool) -> Value:
    """Lay the observations of each variable along the last axis."""
    samples = wrap(as_floating(x))
    if samples.ndim not in (1, 2):
        raise ShapeError("1 or 2 dimensions are needed")
    return (samples if rowvar else samples.T).value
