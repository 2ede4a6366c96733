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
    """The p-norm of x - y."""
    return vector_norm(wrap(as_floating(x)) - y, p)


@checked
def cdist(x: TensorLike, y: TensorLike, p: float = 2.0, *, name: str | None = None) -> Tensor:
    """The p-norm distance from each row of `x` to each row of `y`."""
    a, b = as_floating(x), as_floating(y)
    if a.ndim < 2 or b.ndim < 2 or not may_equal(a.shape[-1], b.shape[-1]):
        raise ShapeError("the operands must be matrices with equally many columns")
    # Differences, not the expansion through a matrix product, which cancels the digits of near points.
    return vector_norm(wrap(a)[..., :, None, :] - wrap(b)[..., None, :, :], p, -1)
