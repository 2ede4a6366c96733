"""Linear systems and determinants, over the last two axes. The other axes are a batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prim.dims import Dim, Size, may_equal
from prim.dtypes import complex_dtype, float32, float64, int64, is_complex, real_dtype
from prim.errors import ShapeError, user_line
from prim.families import per_matrix
from prim.families.elementwise import INEXACT, common_dtype
from prim.layout import add_up, astype, expand_dims, matrix_transpose, unbroadcast
from prim.op import Op
from prim.primitives.arithmetic import multiply, negative
from prim.primitives.complex_numbers import real_part
from prim.primitives.creation import iota
from prim.primitives.logic import equal
from prim.primitives.matrix_product import matmul
from prim.primitives.reductions import reduce_sum
from prim.primitives.selection import cast, select
from prim.samples import Sample
from prim.shapes import Type, broadcast_shapes
from prim.value import Value

__all__ = ["cofactors", "det", "slogdet", "solve"]


def square(*types: Any) -> Type:
    """Require square floating matrices of one dtype, and return the first operand's type."""
    if any(t.ndim < 2 or not may_equal(*t.shape[-2:]) for t in types):
        raise ShapeError("the last two axes must form square matrices")
    return Type(types[0].shape, common_dtype(types, INEXACT))


def for_lapack(x: np.ndarray) -> np.ndarray:
    """Convert `x` to a dtype that LAPACK has."""
    return x.astype(np.promote_types(x.dtype, float32), copy=False)


def on_finite(
    routine: Callable[[np.ndarray], Sequence[np.ndarray]], a: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Apply a LAPACK routine, as precise as `a`. A matrix that is not finite gets NaN throughout.

    LAPACK never sees such a matrix: what it makes of one depends on the platform.
    """
    dtypes = {"f": real_dtype(a.dtype), "c": complex_dtype(a.dtype)}

    def narrowed(part: np.ndarray) -> np.ndarray:
        return np.asarray(part, dtypes[part.dtype.kind])

    if np.isfinite(a).all():
        return tuple(map(narrowed, routine(for_lapack(a))))
    finite = np.isfinite(a).all((-2, -1))
    stand_in = np.eye(*a.shape[-2:], dtype=a.dtype)
    parts = routine(for_lapack(np.where(finite[..., None, None], a, stand_in)))
    masks = [finite.reshape(finite.shape + (1,) * (part.ndim - finite.ndim)) for part in parts]
    pairs = zip(masks, parts, strict=True)
    return tuple(narrowed(np.where(mask, part, np.nan)) for mask, part in pairs)


def column_less_row(size: Size) -> Value:
    """Compute how far each place of a square matrix is above the diagonal."""
    steps = iota(size=size, dtype=int64)
    return steps - expand_dims(steps, 1)


def identity_like(a: Value) -> Value:
    """Make one identity matrix, of the size and dtype of the matrices in `a`."""
    return cast(equal(column_less_row(a.shape[-1]), 0), dtype=a.dtype)


def well_conditioned(*shape: int) -> Callable[[np.random.Generator], np.ndarray]:
    """Make a sample operand at which every factorisation is smooth.

    Its singular values are well apart, and so are the eigenvalues of its symmetric part.
    """
    diagonal = np.eye(shape[-2], shape[-1]) * (2 + 2 * np.arange(shape[-1]))
    return lambda rng: diagonal + rng.uniform(-0.3, 0.3, shape)


def _infer_solve(a: Any, b: Any, **_: Any) -> Any:
    square(a)
    if b.ndim < 2 or not may_equal(a.shape[-1], b.shape[-2]):
        raise ShapeError(f"the right-hand side must have {a.shape[-1]} rows")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Type((*batch, *b.shape[-2:]), common_dtype((a, b)))


def _solve(
    a: np.ndarray, b: np.ndarray, *, triangle: str | None = None, strict: bool = True
) -> np.ndarray:
    from scipy.linalg import solve_triangular

    shape, dtype = _infer_solve(a, b)
    a = for_lapack(a if triangle is None else np.tril(a) if triangle == "lower" else np.triu(a))
    b = for_lapack(b)
    # What LAPACK makes of a matrix that is not finite depends on the platform, so it sees none.
    finite = np.isfinite(a).all((-2, -1))
    if triangle is None and finite.all():
        try:
            return np.linalg.solve(a, b).astype(dtype, copy=False)
        except np.linalg.LinAlgError:
            pass  # The loop finds which matrices are singular.
    finite = np.broadcast_to(finite, shape[:-2])
    a = np.broadcast_to(a, (*shape[:-2], *a.shape[-2:]))
    b = np.broadcast_to(b, shape)
    out = np.full(shape, np.nan, dtype)
    for k in np.ndindex(shape[:-2]):
        if not finite[k]:
            continue
        try:
            if triangle is None:
                out[k] = np.linalg.solve(a[k], b[k])
            else:
                out[k] = solve_triangular(a[k], b[k], lower=triangle == "lower", check_finite=False)
        except np.linalg.LinAlgError:
            if strict:
                which = f"matrix {list(k)}" if k else "the matrix"
                raise np.linalg.LinAlgError(
                    f"solve: {which} is singular (at {user_line()})"
                ) from None
    return out


def part_read(a: Value, triangle: str | None) -> Value:
    """Zero what `solve` does not read of `a`."""
    if triangle is None:
        return a
    above = column_less_row(a.shape[-1])
    return select(above <= 0 if triangle == "lower" else above >= 0, a, 0)


def _solve_vjp(
    g: Value, out: Value, a: Value, b: Value, *, triangle: str | None = None, strict: bool = True
) -> Any:
    opposite = {"lower": "upper", "upper": "lower", None: None}[triangle]
    pulled = solve(matrix_transpose(a), g, triangle=opposite, strict=strict)
    along_a = part_read(negative(matmul(pulled, matrix_transpose(out))), triangle)
    return unbroadcast(along_a, a.shape), unbroadcast(pulled, b.shape)


def _solve_jvp(
    tangents: Sequence[Value | None], out: Value, a: Value, _b: Value, **attrs: Any
) -> Value:
    da, db = tangents
    through_a = None if da is None else negative(matmul(part_read(da, attrs.get("triangle")), out))
    return solve(a, add_up([through_a, db]), **attrs)


solve: Op = per_matrix(
    "solve",
    doc="Solve A @ X = B for X, reading only the `lower` or `upper` `triangle` of A if one is "
    "named. A singular A raises an error, or gives NaN if not `strict`.",
    numpy=_solve,
    infer=_infer_solve,
    vjp=_solve_vjp,
    jvp=_solve_jvp,
    broadcasts=True,
    columns_of=1,
    samples=[
        Sample(well_conditioned(2, 2), (2, 2, 1)),
        Sample(well_conditioned(3, 3), (3, 2), triangle="lower"),
        Sample(well_conditioned(2, 2, 2), (2, 1), triangle="upper"),
    ],
)


def _as_matrices(x: Value) -> Value:
    return expand_dims(x, (-2, -1))


def _infer_det(a: Type) -> Type:
    return Type(square(a).shape[:-2], a.dtype)


det: Op = per_matrix(
    "det",
    doc="Compute the determinant. Singular matrices are ordinary points at every order.",
    numpy=lambda a: on_finite(lambda m: [np.linalg.det(m)], a)[0],
    infer=_infer_det,
    vjp=lambda g, _out, a: multiply(_as_matrices(g), cofactors(a)),
    jvp=lambda tangents, _out, a: reduce_sum(multiply(tangents[0], cofactors(a)), (-2, -1)),
    samples=[Sample((3, 3)), Sample((2, 2, 2))],
)


def _adjugate_derivative(diagonal: np.ndarray, directions: Sequence[np.ndarray]) -> np.ndarray:
    """Differentiate the adjugate along each direction, at an invertible diagonal matrix.

    The recursion comes from differentiating A @ adj(A) = det(A) I.
    """
    identity = np.eye(diagonal.shape[-1])
    found: dict[tuple[int, ...], np.ndarray] = {}
    for count in range(len(directions) + 1):
        for used in itertools.combinations(range(len(directions)), count):
            terms = [directions[k] @ found[tuple(j for j in used if j != k)] for k in used]
            determinant = np.trace(terms[0], axis1=-2, axis2=-1) if terms else diagonal.prod(-1)
            remainder = determinant[..., None, None] * identity - sum(terms)
            found[used] = remainder / diagonal[..., None]
    return found[tuple(range(len(directions)))]


def _ldexp(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if is_complex(x):
        return np.ldexp(x.real, exponent) + 1j * np.ldexp(x.imag, exponent)
    return np.ldexp(x, exponent)


def _cofactors(a: np.ndarray, *directions: np.ndarray) -> np.ndarray:
    size = a.shape[-1]
    degree = len(directions) + 1
    if degree > size:
        return np.zeros_like(a)
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, values, vh = np.linalg.svd(np.where(finite, a, 0).astype(np.promote_types(a.dtype, float64)))
    rotated = [u.mT.conj() @ direction @ vh.mT.conj() for direction in directions]
    # The steps pass through the determinant, which may be out of range where the result is not. So
    # they work on powers of two that bring the operands near 1, and the result is homogeneous.
    kept = max(size - degree, 1)
    exponent = np.rint(np.frexp(values[..., :kept])[1].mean(-1, keepdims=True)).astype(int)
    values = np.ldexp(values, -exponent)
    exponents = [np.frexp(abs(r).max((-2, -1), keepdims=True))[1] for r in rotated]
    rotated = [_ldexp(r, -e) for r, e in zip(rotated, exponents, strict=True)]
    # Adding t to the `degree` smallest singular values gives a polynomial of that degree in t. Its
    # mean over a circle is its value at 0, and on a circle as wide as the next singular value no
    # division cancels digits.
    radius = 2 * values[..., -degree - 1, None] if degree < size else 1 + 2 * values[..., :1]
    shifted = np.arange(size) >= size - degree
    circle = np.exp(2j * np.pi * np.arange(degree + 1) / (degree + 1))
    on_circle = [_adjugate_derivative(values + t * radius * shifted, rotated) for t in circle]
    adjugate = np.mean(on_circle if is_complex(a) else np.real(on_circle), axis=0)
    sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
    result = np.where(radius[..., None] == 0, 0, sign * (u.conj() @ adjugate.mT @ vh.conj()))
    result = _ldexp(result, (size - degree) * exponent[..., None] + sum(exponents))
    return np.where(finite, result, np.nan).astype(a.dtype)


def _replaced(items: Sequence[Value], k: int, new: Value) -> list[Value]:
    return [*items[:k], new, *items[k + 1 :]]


def _cofactors_vjp(g: Value, _out: Value, a: Value, *directions: Value) -> tuple[Value, ...]:
    # A derivative of det is symmetric in its directions, and the cotangent is one more of them.
    along_a = cofactors(a, *directions, g)
    along_directions = [cofactors(a, *_replaced(directions, k, g)) for k in range(len(directions))]
    return along_a, *along_directions


def _cofactors_jvp(
    tangents: Sequence[Value | None], _out: Value, a: Value, *directions: Value
) -> Value:
    terms = [
        cofactors(a, *_replaced(directions, k, t))
        for k, t in enumerate(tangents[1:])
        if t is not None
    ]
    # det is a polynomial whose degree is the size, so forward mode need not carry the zeros beyond
    # it.
    size = a.shape[-1]
    if tangents[0] is not None and (isinstance(size, Dim) or len(directions) + 2 <= size):
        terms.append(cofactors(a, *directions, tangents[0]))
    return add_up(terms)


cofactors: Op = per_matrix(
    "cofactors",
    doc="Compute the gradient of `det`, differentiated once more along each further operand.",
    numpy=_cofactors,
    infer=square,
    vjp=_cofactors_vjp,
    jvp=_cofactors_jvp,
    samples=[Sample((3, 3)), Sample((2, 3, 3), (2, 3, 3))],
)


def _log_det_gradient(a: Value) -> Value:
    return solve(matrix_transpose(a), identity_like(a), strict=False)


def _slogdet_vjp(g: Sequence[Value | None], out: Sequence[Value], a: Value) -> Value | None:
    # The logarithm of a complex determinant has the angle of the sign as its imaginary part.
    along_angle = None
    if is_complex(a) and g[0] is not None:
        turned = g[0] * out[0]
        along_angle = turned - astype(real_part(turned), a.dtype)
    along_log = add_up([None if g[1] is None else astype(g[1], a.dtype), along_angle])
    return None if along_log is None else multiply(_as_matrices(along_log), _log_det_gradient(a))


def _slogdet_jvp(tangents: Sequence[Value], out: Sequence[Value], a: Value) -> Any:
    d_log = reduce_sum(multiply(tangents[0], _log_det_gradient(a)), (-2, -1))
    d_size = real_part(d_log)
    return out[0] * (d_log - astype(d_size, a.dtype)) if is_complex(a) else None, d_size


slogdet: Op = per_matrix(
    "slogdet",
    doc="Compute the sign of the determinant, and the logarithm of its absolute value.",
    numpy=lambda a: on_finite(np.linalg.slogdet, a),
    infer=lambda a: (_infer_det(a), Type(a.shape[:-2], real_dtype(a.dtype))),
    vjp=_slogdet_vjp,
    jvp=_slogdet_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(2, 3, 3))],
)
