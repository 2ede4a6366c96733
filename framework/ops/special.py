"""Special functions that are built on the elementwise ones of `maths`."""

import math
import operator

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, promote
from framework.ops.arithmetic import add_n
from framework.ops.checking import checked
from prim.layout import widened
from prim.primitives.probability import incomplete_gamma

__all__ = ["gammainc", "gammaincc", "i0e", "i1e", "multigammaln"]

# From here on, this many terms of the asymptotic series of a Bessel function give all digits.
_ASYMPTOTIC_FROM = 50
_ASYMPTOTIC_TERMS = 12


def _scaled_bessel(x: TensorLike, order: int) -> Tensor:
    value = as_floating(x)
    point = wrap(widened(value))
    is_far = point.abs() > _ASYMPTOTIC_FROM
    near = is_far.where(0, point)
    direct = wrap(prim.bessel_i(near.value, order=order)) * (-near.abs()).exp()
    # Far out, the function itself would overflow before it could be scaled.
    inverse = 1 / is_far.where(point.abs(), _ASYMPTOTIC_FROM)
    series: TensorLike = 1
    for k in range(_ASYMPTOTIC_TERMS, 0, -1):
        series = 1 + series * inverse * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    asymptotic = series * inverse.sqrt() / math.sqrt(2 * math.pi)
    return is_far.where(asymptotic * point.sign() if order else asymptotic, direct).astype(
        value.dtype
    )


@checked
def i0e(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `i0(x) * exp(-abs(x))`, without overflow."""
    return _scaled_bessel(x, 0)


@checked
def i1e(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `i1(x) * exp(-abs(x))`, without overflow."""
    return _scaled_bessel(x, 1)


@checked
def gammainc(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the regularised lower incomplete gamma function of shape `x`, up to `y`."""
    return wrap(incomplete_gamma(*promote(x, y, floating=True), order=0, upper=False))


@checked
def gammaincc(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `1 - gammainc(x, y)`, accurately in the tail."""
    return wrap(incomplete_gamma(*promote(x, y, floating=True), order=0, upper=True))


@checked
def multigammaln(x: TensorLike, p: int, name: str | None = None) -> Tensor:
    """Compute the logarithm of the multivariate gamma function of dimension `p`."""
    if operator.index(p) < 1:
        raise ValueError(f"multigammaln: p must be at least 1, not {p}.")
    value = wrap(as_floating(x))
    total = add_n([(value - k / 2).lgamma() for k in range(p)])
    return total + p * (p - 1) / 4 * math.log(math.pi)
