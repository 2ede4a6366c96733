"""The coefficients that `maths` uses, computed from the functions' definitions to 60 digits."""

import functools
import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction

_PRECISE = Context(prec=60)
_PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")

HALF_PI = Fraction(_PI) / 2
LN2 = Fraction(_PRECISE.ln(Decimal(2)))
LN10 = Fraction(_PRECISE.ln(Decimal(10)))

# The variable of `erfc_scaled` is (x - ERFC_CENTRE) / (x + ERFC_CENTRE), which maps the long tail
# to a short interval.
ERFC_CENTRE = 3.0


@functools.cache
def fit(
    function: Callable[[Decimal], Decimal], low: float, high: float, terms: int
) -> tuple[float, ...]:
    """Interpolate `function` at Chebyshev nodes, which is close to the minimax polynomial.

    Return the `terms` coefficients, the constant first.
    """
    with localcontext(_PRECISE):
        angles = [math.pi * (k + 0.5) / terms for k in range(terms)]
        nodes = [Decimal((low + high) / 2 + (high - low) / 2 * math.cos(angle)) for angle in angles]
        # Newton's divided differences.
        differences = [function(node) for node in nodes]
        for order in range(1, terms):
            for k in range(terms - 1, order - 1, -1):
                span = nodes[k] - nodes[k - order]
                differences[k] = (differences[k] - differences[k - 1]) / span
        # Multiply Newton's form out, from the innermost factor.
        coefficients: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [lower - node * same for lower, same in pairs]
        return tuple(map(float, coefficients))


@functools.cache
def split(number: Fraction, bits: tuple[int, ...]) -> tuple[float, ...]:
    """Split `number` into floats that add up to it, with the given numbers of significant bits."""
    parts = []
    for width in bits:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        parts.append(round(number / unit) * unit)
        number -= parts[-1]
    return tuple(map(float, parts))


def _series(x: Decimal, denominator: Callable[[int], int]) -> Decimal:
    """Sum `x**k / denominator(k)` over k."""
    total = Decimal(0)
    power = Decimal(1)
    for k in range(160):
        total = total + power / denominator(k)
        power = power * x
    return total


def exp_remainder(r: Decimal) -> Decimal:
    """Compute `(exp(r) - 1 - r) / r**2`."""
    return _series(r, lambda k: math.factorial(k + 2))


def atanh_remainder(z: Decimal) -> Decimal:
    """Compute `2 * (atanh(s) - s) / s**3` at `z = s**2`."""
    return 2 * _series(z, lambda k: 2 * k + 3)


def atan_remainder(z: Decimal) -> Decimal:
    """Compute `(atan(t) - t) / t**3` at `z = t**2`, by Euler's series, which is fast even at 1."""
    total = Decimal(0)
    term = 1 / (1 + z)
    for k in range(1, 120):
        total = total + term
        term = term * 2 * k * z / ((2 * k + 1) * (1 + z))
    return (total - 1) / z


def sin_remainder(z: Decimal) -> Decimal:
    """Compute `(sin(r) - r) / r**3` at `z = r**2`."""
    return -_series(-z, lambda k: math.factorial(2 * k + 3))


def cos_remainder(z: Decimal) -> Decimal:
    """Compute `(cos(r) - 1) / r**2` at `z = r**2`."""
    return -_series(-z, lambda k: math.factorial(2 * k + 2))


def erf_remainder(z: Decimal) -> Decimal:
    """Compute `erf(x) / x - 1` at `z = x**2`."""
    return 2 / _PI.sqrt() * _series(-z, lambda k: math.factorial(k) * (2 * k + 1)) - 1


def erfc_scaled(u: Decimal) -> Decimal:
    """Compute `(x + c) * exp(x**2) * erfc(x)` at `u = (x - c) / (x + c)`, for `c = ERFC_CENTRE`."""
    centre = Decimal(ERFC_CENTRE)
    x = centre * (1 + u) / (1 - u)
    if x < 4:
        return (x + centre) * (x * x).exp() * (1 - x * (1 + erf_remainder(x * x)))
    # The series cancels badly out here, where Laplace's continued fraction converges fast.
    denominator = x
    for k in range(100, 0, -1):
        denominator = x + k / (2 * denominator)
    return (x + centre) / (_PI.sqrt() * denominator)
