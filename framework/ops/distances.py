"""Distances between points, and a bound on their lengths."""

import numpy as np

from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_inexact
from framework.ops.checking import checked
from framework.ops.linalg import vector_norm
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.shapes import normalise_axis

__all__ = ["cdist", "dist", "pdist", "renorm"]


@checked
def dist(x: TensorLike, y: TensorLike, p: float = 2, name: str | None = None) -> Tensor:
    """Compute the `p`-norm of `x - y`, over all elements."""
    return vector_norm(wrap(as_inexact(x)) - y, p)


@checked
def cdist(
    x: TensorLike,
    y: TensorLike,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
    name: str | None = None,
) -> Tensor:
    """Compute the `p`-norm distance from each row of `x` to each row of `y`.

    Shapes `[..., m, d]` and `[..., n, d]` give `[..., m, n]`. Every `compute_mode` takes the
    differences of the rows.
    """
    a = as_floating(x)
    b = as_floating(y)
    if a.ndim < 2 or b.ndim < 2 or not may_equal(a.shape[-1], b.shape[-1]):
        raise ShapeError("the operands must be matrices with equally many columns")
    # Expanding the square into a matrix product would cancel the digits of nearby points.
    differences = wrap(a)[..., :, None, :] - wrap(b)[..., None, :, :]
    return vector_norm(differences, p, -1)


@checked
def pdist(x: TensorLike, p: float = 2.0, name: str | None = None) -> Tensor:
    """Compute the `p`-norm distance between rows `i` and `j` of a matrix, for each `i < j`."""
    points = wrap(as_floating(x))
    if points.ndim != 2:
        raise ShapeError("x must be a matrix")
    first, second = np.triu_indices(len(points), 1)
    return vector_norm(points[first] - points[second], p, -1)


@checked
def renorm(x: TensorLike, p: float, axis: int, max_norm: float) -> Tensor:
    """Scale down each slice along `axis` whose `p`-norm is above `max_norm`, to that norm."""
    if not (p > 0 and max_norm >= 0):
        raise ValueError(f"renorm: needs p > 0 and max_norm >= 0, but has {p} and {max_norm}.")
    slices = wrap(as_floating(x)).unsqueeze(-1)  # So that a vector has an axis to reduce.
    axis = normalise_axis(axis, slices.ndim - 1)
    norms = vector_norm(slices, p, [a for a in range(slices.ndim) if a != axis], keepdim=True)
    return (slices * (norms > max_norm).where(max_norm / norms, 1)).squeeze(-1)
