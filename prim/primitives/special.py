"""Special functions, most with SciPy's kernels."""

import math

import numpy as np

from prim.families import elementwise
from prim.families.elementwise import INEXACT
from prim.op import Op, Rule
from prim.primitives.logic import equal
from prim.primitives.selection import select
from prim.primitives.transcendental import erf_derivative, exp, log
from prim.samples import Draw, Interval, Sample
from prim.value import Value

__all__ = ["bessel_i", "erfc", "erfinv", "lgamma", "logarithm", "polygamma", "xlogy"]

_POSITIVE = Interval(0.8, 3.0)


def _scipy(name: str) -> Rule:
    """Make a kernel of a `scipy.special` function. It keeps the dtype, and passes `order` first."""

    def kernel(*operands: np.ndarray, **attrs: int) -> np.ndarray:
        from scipy import special

        result = getattr(special, name)(*attrs.values(), *operands)
        return np.asarray(result, np.result_type(*operands))

    return kernel


logarithm = elementwise(
    "logarithm",
    doc="Compute the logarithm to `base` 2 or 10, exactly at the base's powers.",
    numpy=lambda x, *, base: {2: np.log2, 10: np.log10}[base](x),
    derivative=lambda x, _out, *, base: 1 / math.log(base) / x,
    samples=[Sample(Draw((2, 3), _POSITIVE), base=base) for base in (2, 10)],
    accepts=INEXACT,
)

erfc = elementwise(
    "erfc",
    doc="Compute 1 - erf(x), accurately in the right tail.",
    numpy=_scipy("erfc"),
    derivative=lambda x, _out: -erf_derivative(x),
)

erfinv = elementwise(
    "erfinv",
    doc="Compute the inverse of the error function.",
    numpy=_scipy("erfinv"),
    derivative=lambda _x, out: math.sqrt(math.pi) / 2 * exp(out * out),
    check_on=Interval(-0.7, 0.7),
)

lgamma = elementwise(
    "lgamma",
    doc="Compute the logarithm of the absolute value of the gamma function.",
    numpy=_scipy("gammaln"),
    derivative=lambda x, _out: polygamma(x, order=0),
    check_on=_POSITIVE,
)

polygamma: Op = elementwise(
    "polygamma",
    doc="Compute derivative number `order` + 1 of `lgamma`.",
    numpy=_scipy("polygamma"),
    derivative=lambda x, _out, *, order: polygamma(x, order=order + 1),
    samples=[Sample(Draw((2, 3), _POSITIVE), order=0), Sample(Draw((3,), _POSITIVE), order=2)],
)

bessel_i: Op = elementwise(
    "bessel_i",
    doc="Compute the modified Bessel function of the first kind, of a whole `order`.",
    numpy=_scipy("iv"),
    derivative=lambda x, _out, *, order: (
        0.5 * (bessel_i(x, order=abs(order - 1)) + bessel_i(x, order=order + 1))
    ),
    samples=[Sample((2, 3), order=0), Sample((3,), order=1)],
)


def _xlogy_partial_y(x: Value, y: Value, _out: Value) -> Value:
    x, y = xlogy.typed((x, y))
    return x / select(equal(x, 0) & equal(y, 0), 1, y)


xlogy: Op = elementwise(
    "xlogy",
    doc="Compute x * log(y), and 0 where x is 0.",
    numpy=_scipy("xlogy"),
    derivative=(lambda _x, y, out: log(xlogy.typed((y, out))[0]), _xlogy_partial_y),
    check_on=(Interval(-2.0, 2.0), _POSITIVE),
)
