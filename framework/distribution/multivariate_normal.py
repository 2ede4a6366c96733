"""The normal distribution over vectors."""

from collections.abc import Sequence

import prim
from framework import ops
from framework.core.tensor import Tensor
from framework.distribution.base import Distribution, Parametric, of_family
from framework.distribution.continuous import HALF_LOG_TWO_PI
from framework.ops import linalg
from framework.ops.arguments import TensorLike
from prim.errors import ShapeError


class MultivariateNormal(Parametric):
    """The normal distribution over vectors, with mean `loc`.

    Give exactly one matrix: the covariance, its inverse (the precision), or a lower triangular
    `scale_tril` for which the covariance is `scale_tril @ scale_tril.T`. It is factored here, so
    make a new distribution after it changes. The matrix takes the dtype of `loc`.
    """

    def __init__(
        self,
        loc: TensorLike,
        covariance_matrix: TensorLike = None,
        precision_matrix: TensorLike = None,
        scale_tril: TensorLike = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError(
                "MultivariateNormal: give exactly one of covariance_matrix, precision_matrix and "
                "scale_tril."
            )
        mean, matrix = self._promote(loc, given[0])
        if isinstance(loc, Tensor) and loc.dtype.kind == "f":
            (mean,) = self._promote(loc)
            matrix = self._as_own(matrix)
        mean = ops.atleast_1d(mean)
        size = matrix.shape[-1] if matrix.ndim else None
        if matrix.shape[-2:] != [size, size] or mean.shape[-1] not in (1, size):
            raise ShapeError(
                f"MultivariateNormal: a loc of shape {mean.shape} needs square matrices as wide as "
                f"its last axis, not the shape {matrix.shape}."
            )
        if covariance_matrix is not None:
            self._factor = linalg.cholesky(matrix)
        elif precision_matrix is not None:
            # With the axes reversed, Cholesky's factor gives the precision as upper @ upper.T.
            upper = ops.flip(linalg.cholesky(ops.flip(matrix, [-2, -1])), [-2, -1])
            self._factor = _inverse(_transposed(upper))
        else:
            self._factor = ops.tril(matrix)
        self.loc = ops.broadcast_to(mean, ops.broadcast_shape(mean.shape, matrix.shape[:-1]))
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:])

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular factor of the covariance."""
        return ops.broadcast_to(self._factor, [*self.loc.shape, *self.event_shape])

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of a draw's elements."""
        return ops.matmul(self.scale_tril, self.scale_tril, transpose_y=True)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        whitening = _inverse(self.scale_tril)
        return ops.matmul(whitening, whitening, transpose_x=True)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return ops.sum(ops.square(self.scale_tril), -1)

    def rsample(self, shape: Sequence[int] = ()) -> Tensor:
        return self.loc + _times_vectors(self._factor, self._noise(prim.random_normal, shape))

    def log_prob(self, value: TensorLike) -> Tensor:
        x = self._as_own(value)
        if x.ndim and x.shape[-1] not in (1, *self.event_shape):
            raise ShapeError(
                f"MultivariateNormal.log_prob: a value of shape {x.shape} does not end in the "
                f"event shape {list(self.event_shape)}."
            )
        return -self._squared_distance(x) / 2 - self._log_normaliser()

    def entropy(self) -> Tensor:
        return self._for_each(self._log_normaliser() + self.event_shape[0] / 2)

    def kl_divergence(self, other: Distribution) -> Tensor:
        other = of_family(other, MultivariateNormal)
        if other.event_shape != self.event_shape:
            raise ShapeError(
                f"MultivariateNormal.kl_divergence: the event shapes {list(self.event_shape)} and "
                f"{list(other.event_shape)} differ."
            )
        trace = ops.sum(ops.square(_inverse(other._factor) @ self._factor), [-2, -1])
        quadratic = trace - self.event_shape[0] + other._squared_distance(self.loc)
        return quadratic / 2 + (other._log_normaliser() - self._log_normaliser())

    def _squared_distance(self, x: Tensor) -> Tensor:
        """Compute the square of Mahalanobis's distance from the mean."""
        # One inverse serves all the points, where a solve would take the factor anew for each.
        return ops.sum(ops.square(_times_vectors(_inverse(self._factor), x - self.loc)), -1)

    def _log_normaliser(self) -> Tensor:
        diagonal = ops.diagonal(self._factor, axis1=-2, axis2=-1)
        return ops.sum(ops.log(ops.abs(diagonal)) + HALF_LOG_TWO_PI, -1)


def _transposed(matrix: Tensor) -> Tensor:
    return ops.swapaxes(matrix, -2, -1)


def _inverse(lower: Tensor) -> Tensor:
    identity = ops.diag_embed(ops.ones_like(lower[..., 0]))
    return linalg.triangular_solve(lower, identity, upper=False)


def _times_vectors(matrix: Tensor, vectors: Tensor) -> Tensor:
    if matrix.ndim == 2:  # One large product, in place of a small one for each vector.
        return vectors @ _transposed(matrix)
    return ops.squeeze(matrix @ ops.unsqueeze(vectors, -1), -1)
