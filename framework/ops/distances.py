"""Distances between points."""

from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating
from framework.ops.checking import checked
from framework.ops.linalg import vector_norm
from prim.dims import may_equal
from prim.errors import ShapeError

__all__ = ["cdist", "dist"]


@checked
def dist(x: TensorLike, y: TensorLike, p: float = 2, name: str | None = None) -> Tensor:
    """Compute the `p`-norm of `x - y`, over all elements."""
    return vector_norm(wrap(as_floating(x)) - y, p)


@checked
def cdist(x: TensorLike, y: TensorLike, p: float = 2.0, *, name: str | None = None) -> Tensor:
    """Compute the `p`-norm distance from each row of `x` to each row of `y`.

    Shapes `[..., m, d]` and `[..., n, d]` give `[..., m, n]`.
    """
    a = as_floating(x)
    b = as_floating(y)
    if a.ndim < 2 or b.ndim < 2 or not may_equal(a.shape[-1], b.shape[-1]):
        raise ShapeError("the operands must be matrices with equally many columns")
    # Expanding the square into a matrix product would cancel the digits of nearby points.
    differences = wrap(a)[..., :, None, :] - wrap(b)[..., None, :, :]
    return vector_norm(differences, p, -1)
