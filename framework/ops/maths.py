"""Elementwise functions. Integers give the default floating dtype."""

import math
import operator
from collections.abc import Callable

import prim
from framework.core.shortcut import apply_unary
from framework.core.tensor import Tensor, stored, wrap
from framework.ops.arguments import TensorLike, as_floating, as_inexact, as_option, binary, promote
from framework.ops.checking import check_name, checked
from prim.op import Op

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "deg2rad",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "expm1",
    "gammaln",
    "hypot",
    "i0",
    "i1",
    "lerp",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logit",
    "polygamma",
    "rad2deg",
    "reciprocal",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "stanh",
    "tan",
    "tanh",
    "xlogy",
]


def real_function(op: Op) -> Callable[..., Tensor]:
    """Make the public function for a floating op of one operand."""

    def function(x: TensorLike, name: str | None = None) -> Tensor:
        if name is not None:
            check_name(name)
        result = apply_unary(op, stored(x)) if isinstance(x, Tensor) else None
        return wrap(op(as_inexact(x)) if result is None else result)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    return function


acos = real_function(prim.acos)
acosh = real_function(prim.acosh)
asin = real_function(prim.asin)
asinh = real_function(prim.asinh)
atan = real_function(prim.atan)
atanh = real_function(prim.atanh)
cos = real_function(prim.cos)
cosh = real_function(prim.cosh)
erfc = real_function(prim.erfc)
erfinv = real_function(prim.erfinv)
lgamma = real_function(prim.lgamma)
sinc = real_function(prim.sinc)
sinh = real_function(prim.sinh)
tan = real_function(prim.tan)
erf = real_function(prim.erf)
exp = real_function(prim.exp)
expm1 = real_function(prim.expm1)
log = real_function(prim.log)
log1p = real_function(prim.log1p)
sigmoid = real_function(prim.sigmoid)
sin = real_function(prim.sin)
sqrt = real_function(prim.sqrt)
tanh = real_function(prim.tanh)


def rsqrt(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `1 / sqrt(x)` elementwise."""
    check_name(name)
    return wrap(prim.divide(1, prim.sqrt(as_inexact(x))))


def reciprocal(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute `1 / x` elementwise."""
    check_name(name)
    return wrap(prim.divide(1, as_inexact(x)))


def log2(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the base-2 logarithm of each element."""
    check_name(name)
    return wrap(prim.logarithm(as_inexact(x), base=2))


def log10(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the base-10 logarithm of each element."""
    check_name(name)
    return wrap(prim.logarithm(as_inexact(x), base=10))


def logit(x: TensorLike, eps: float | None = None, name: str | None = None) -> Tensor:
    """Compute `log(x / (1 - x))`, the inverse of `sigmoid`.

    If `eps` is given, `x` is first clipped to `[eps, 1 - eps]`.
    """
    check_name(name)
    value = as_floating(x)
    if eps is not None:
        value = prim.clip(value, as_option("eps", eps), 1 - float(eps))
    return wrap(prim.log(prim.divide(value, prim.subtract(1, value))))


def digamma(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the digamma function, the derivative of `lgamma`."""
    check_name(name)
    return polygamma(x, 0)


def polygamma(x: TensorLike, n: int, name: str | None = None) -> Tensor:
    """Compute the `n`-th derivative of `digamma`, for `n >= 0`."""
    check_name(name)
    if operator.index(n) < 0:
        raise ValueError(f"polygamma: n must be at least 0, not {n}.")
    return wrap(prim.polygamma(as_floating(x), order=int(n)))


def i0(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the modified Bessel function of the first kind, of order 0."""
    check_name(name)
    return wrap(prim.bessel_i(as_floating(x), order=0))


def i1(x: TensorLike, name: str | None = None) -> Tensor:
    """Compute the modified Bessel function of the first kind, of order 1."""
    check_name(name)
    return wrap(prim.bessel_i(as_floating(x), order=1))


def deg2rad(x: TensorLike, name: str | None = None) -> Tensor:
    """Convert angles from degrees to radians."""
    check_name(name)
    return wrap(prim.multiply(as_floating(x), math.pi / 180))


def rad2deg(x: TensorLike, name: str | None = None) -> Tensor:
    """Convert angles from radians to degrees."""
    check_name(name)
    return wrap(prim.multiply(as_floating(x), 180 / math.pi))


def atan2(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the angle whose tangent is `x / y`, in the quadrant that the two signs give."""
    check_name(name)
    return binary(prim.atan2, x, y, floating=True)


@checked
def hypot(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `sqrt(x**2 + y**2)` without overflow in the squares."""
    return binary(prim.hypot, x, y, floating=True)


@checked
def logaddexp(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `log(exp(x) + exp(y))` without overflow."""
    return binary(prim.logaddexp, x, y, floating=True)


def xlogy(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * log(y)`, which is taken to be 0 where `x` is 0."""
    check_name(name)
    return binary(prim.xlogy, x, y, floating=True)


@checked
def lerp(x: TensorLike, y: TensorLike, weight: TensorLike, name: str | None = None) -> Tensor:
    """Interpolate linearly from `x` to `y`: `x + weight * (y - x)`."""
    return wrap(prim.lerp(*promote(x, y, weight, floating=True)))


def stanh(
    x: TensorLike, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Tensor:
    """Compute the scaled hyperbolic tangent `scale_b * tanh(scale_a * x)`."""
    check_name(name)
    return tanh(wrap(as_inexact(x)) * scale_a) * scale_b


gammaln = lgamma
