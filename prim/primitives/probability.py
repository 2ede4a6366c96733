"""Distribution functions, and the inverse ones that turn a uniform draw into a sample.

The derivatives of the incomplete gamma function along the shape `a` have no closed form. Each is
the integral of the like derivative of the gamma density, so one op with an `order` holds them all.
"""

import math
from typing import Any

import numpy as np

from prim.families import elementwise
from prim.layout import astype, widened
from prim.op import Op
from prim.primitives.special import lgamma, polygamma, xlogy
from prim.primitives.transcendental import exp, log
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["binomial_quantile", "gamma_quantile", "incomplete_gamma", "poisson_quantile"]

_FRACTION = Interval(0.2, 0.8)
_POSITIVE = Interval(0.8, 3.0)

# The exp-sinh rule (Takahasi and Mori, 1974), for an integrand that decays from 0 to infinity.
_STEP = 1 / 24
_GRID = np.arange(-4, 3.5, _STEP)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_WEIGHTS = _STEP * np.pi / 2 * np.cosh(_GRID) * _NODES


def _relative_derivative(log_x: Any, polygammas: list[Any]) -> Any:
    """Compute a derivative of the density along `a`, divided by the density.

    Its order is the number of `polygammas` of `a`. This is the Bell polynomial of the derivatives
    of the density's logarithm.
    """
    slopes = [log_x - polygammas[0], *(-term for term in polygammas[1:])]
    ratios: list[Any] = [1]
    for n in range(len(slopes)):
        ratios.append(sum(math.comb(n, k) * slopes[k] * ratios[n - k] for k in range(n + 1)))
    return ratios[-1]


def _derivative_along_a(a: np.ndarray, x: np.ndarray, order: int) -> np.ndarray:
    """Differentiate the lower function, by integrating over the logarithm of `x`."""
    from scipy import special

    # The two tails have opposite derivatives, and the one that leads away from the peak decays.
    side = np.where(x > np.maximum(a, 1), 1.0, -1.0)
    width = 1 / (abs(a - x) + np.sqrt(x))
    log_x = np.log(x)
    polygammas = [special.polygamma(k, a) for k in range(order)]
    total = np.zeros(side.shape)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        shift = side * width * node
        decay = np.exp(a * shift - x * np.expm1(shift))
        total += weight * decay * _relative_derivative(log_x + shift, polygammas)
    scale = -side * width * np.exp(a * log_x - x - special.gammaln(a))
    return np.where((x == 0) | (x == np.inf), 0, scale * total)


def _kernel(a: np.ndarray, x: np.ndarray, *, order: int, upper: bool) -> np.ndarray:
    from scipy import special

    dtype = np.result_type(a, x)
    if not order:
        return np.asarray((special.gammaincc if upper else special.gammainc)(a, x), dtype)
    lower = _derivative_along_a(np.asarray(a, np.float64), np.asarray(x, np.float64), order)
    return np.asarray(-lower if upper else lower, dtype)


def _density(a: Value, x: Value) -> Value:
    a, x = xlogy.typed((a, x))
    return exp(xlogy(a - 1, x) - x - lgamma(a))


def _along_x(a: Value, x: Value, _out: Value, *, order: int, upper: bool) -> Value:
    a, x = xlogy.typed((a, x))
    slope = _density(a, x)
    if order:
        slope = slope * _relative_derivative(log(x), [polygamma(a, order=k) for k in range(order)])
    return -slope if upper else slope


incomplete_gamma: Op = elementwise(
    "incomplete_gamma",
    doc="Compute derivative `order`, along a, of the gamma distribution's mass below or above x.",
    numpy=_kernel,
    derivative=(
        lambda a, x, _out, *, order, upper: incomplete_gamma(a, x, order=order + 1, upper=upper),
        _along_x,
    ),
    samples=[
        Sample(Draw((2, 3), _POSITIVE), Draw((3,), _POSITIVE), order=k, upper=upper)
        for k, upper in ((0, False), (1, True))
    ],
)


def _gamma_quantile(fraction: np.ndarray, a: np.ndarray) -> np.ndarray:
    from scipy import special

    return np.asarray(special.gammaincinv(a, fraction), np.result_type(fraction, a))


def _quantile_along_fraction(_fraction: Value, a: Value, out: Value) -> Value:
    # Higher derivatives divide by powers of the density, which float16 cannot hold.
    a, x = map(widened, xlogy.typed((a, out)))
    return astype(1 / _density(a, x), out.dtype)


def _quantile_along_a(_fraction: Value, a: Value, out: Value) -> Value:
    a, x = map(widened, xlogy.typed((a, out)))
    return astype(-incomplete_gamma(a, x, order=1, upper=False) / _density(a, x), out.dtype)


gamma_quantile = elementwise(
    "gamma_quantile",
    doc="Find the point below which a fraction of the gamma distribution of shape a lies.",
    numpy=_gamma_quantile,
    derivative=(_quantile_along_fraction, _quantile_along_a),
    check_on=(_FRACTION, _POSITIVE),
)


def _poisson_quantile(fraction: np.ndarray, rate: np.ndarray) -> np.ndarray:
    from scipy import stats

    # SciPy answers -1 for the fraction 0.
    counts = np.maximum(stats.poisson.ppf(fraction, rate), 0)
    return np.asarray(counts, np.result_type(fraction, rate))


def _binomial_quantile(fraction: np.ndarray, trials: np.ndarray, p: np.ndarray) -> np.ndarray:
    from scipy import stats

    counts = np.maximum(stats.binom.ppf(fraction, np.floor(trials), p), 0)
    return np.asarray(counts, np.result_type(fraction, trials, p))


poisson_quantile = elementwise(
    "poisson_quantile",
    doc="Find the least count up to which a fraction of a Poisson distribution lies.",
    numpy=_poisson_quantile,
    derivative=(None, None),
    check_on=(_FRACTION, _POSITIVE),
)

binomial_quantile = elementwise(
    "binomial_quantile",
    doc="Find the least count up to which a fraction of a binomial distribution lies.",
    numpy=_binomial_quantile,
    derivative=(None, None, None),
    samples=[Sample(Draw((2, 3), _FRACTION), np.array([1.5, 4.5, 9.5]), Draw((3,), _FRACTION))],
)
