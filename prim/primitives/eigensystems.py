"""The eigenvalues and eigenvectors of general square matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.dtypes import complex_dtype
from prim.families import per_matrix
from prim.layout import add_up, astype, expand_dims
from prim.layout import matrix_transpose as mT
from prim.op import Op
from prim.primitives.factorisations import (
    at_pivots,
    diagonal_of,
    over_gaps,
    pivot_elements,
    pivots_of,
)
from prim.primitives.reductions import reduce_sum
from prim.primitives.selection import select
from prim.primitives.solving import identity_like, on_finite, solve, square, well_conditioned
from prim.samples import Sample
from prim.shapes import Type
from prim.value import Value

__all__ = ["eig"]


def _infer_eig(a: Type) -> tuple[Type, Type]:
    dtype = complex_dtype(square(a).dtype)
    return Type(a.shape[:-1], dtype), Type(a.shape, dtype)


def _eig(a: np.ndarray) -> Sequence[np.ndarray]:
    # NumPy's results are real if they happen to have no imaginary part.
    values, vectors = (x.astype(complex_dtype(a.dtype)) for x in np.linalg.eig(a))
    return values, vectors / pivot_elements(vectors)


def _eig_jvp(tangents: Sequence[Value], out: Sequence[Value], _a: Value) -> Any:
    values, vectors = out
    tangent = solve(vectors, astype(tangents[0], vectors.dtype) @ vectors, strict=False)
    free = vectors @ over_gaps(tangent, values)
    return diagonal_of(tangent), free - vectors * at_pivots(free, pivots_of(vectors))


def _eig_vjp(g: Sequence[Value | None], out: Sequence[Value], a: Value) -> Value:
    values, vectors = out
    terms = [None if g[0] is None else expand_dims(g[0], -2) * identity_like(vectors)]
    if g[1] is not None:
        along_scale = reduce_sum(g[1] * vectors, -2, keepdims=True)
        free = g[1] - select(pivots_of(vectors), along_scale, 0)
        terms.append(over_gaps(mT(vectors) @ free, values))
    return astype(solve(mT(vectors), add_up(terms) @ mT(vectors), strict=False), a.dtype)


eig: Op = per_matrix(
    "eig",
    doc="Find the complex eigenvalues, and the eigenvectors as columns whose largest element is 1.",
    numpy=lambda a: on_finite(_eig, a),
    infer=_infer_eig,
    vjp=_eig_vjp,
    jvp=_eig_jvp,
    multiple=True,
    samples=[Sample(well_conditioned(2, 2, 2)), Sample(np.array([[1.0, -3.0], [0.5, 0.7]]))],
)
