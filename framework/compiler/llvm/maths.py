"""Transcendental functions as straight-line vector code, because calls to libm do not vectorise.

Each is within a few units in the last place over the whole range, with or without FMA. That is not
enough near a bound: `acosh(cosh(x))` and `sqrt(x - tanh(x))` are NaN if the error has the wrong
sign. So each also keeps within its range, and on its own side of its tangent at 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from framework.compiler.llvm import extended, polynomials
from framework.compiler.llvm.builder import Register, RegisterOrNumber
from framework.compiler.llvm.polynomials import ERFC_CENTRE, HALF_PI, LN2, fit, split
from prim.dtypes import DType, float32, float64, int32, int64

# Beyond this, repeated multiplication loses more than a few units in the last place.
_LARGEST_MULTIPLIED_POWER = 16
# `_decay` counts in units of 2**-64, so that nothing underflows before a result does.
_ONE_BITS = 64
_ONE = 2.0**_ONE_BITS


class _FloatFormat(NamedTuple):
    """A float type's layout, and how many terms each polynomial needs to fill its mantissa."""

    integer: DType
    mantissa: int
    bias: int
    exp_limit: float  # Beyond this, in either direction, exp is 0 or infinite.
    tanh_limit: float  # Below this, NumPy's tanh may be less than 1.
    exp_terms: int
    log_terms: int
    sin_terms: int
    erf_terms: int
    erfc_terms: int


_FORMATS = {
    float32: _FloatFormat(
        int32,
        mantissa=23,
        bias=127,
        exp_limit=110.0,
        tanh_limit=10.0,
        exp_terms=5,
        log_terms=3,
        sin_terms=3,
        erf_terms=7,
        erfc_terms=10,
    ),
    float64: _FloatFormat(
        int64,
        mantissa=52,
        bias=1023,
        exp_limit=750.0,
        tanh_limit=19.1,
        exp_terms=11,
        log_terms=7,
        sin_terms=6,
        erf_terms=13,
        erfc_terms=23,
    ),
}


def fabs(x: Register) -> Register:
    return x.builder.intrinsic("fabs", x)


def copysign(magnitude: Register, sign: Register) -> Register:
    return magnitude.builder.intrinsic("copysign", magnitude, sign)


def _bits(x: Register) -> Register:
    return x.builder.convert("bitcast", x, _FORMATS[x.dtype].integer)


def _from_bits(bits: Register) -> Register:
    return bits.builder.convert("bitcast", bits, float32 if bits.dtype == int32 else float64)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = x.builder.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = x.builder.fma(total, x, coefficient)
    return total


def _reduce_range(x: Register, parts: Sequence[float], plus: int = 0) -> tuple[Register, Register]:
    """Write x as `n * sum(parts) + r`. Return r, and an integer with the low bits of `n + plus`."""
    # Adding a number whose last place is 1 rounds to a whole number, and leaves it in the mantissa.
    rounder = 1.5 * 2.0 ** _FORMATS[x.dtype].mantissa + plus
    shifted = x.builder.fma(x, 1 / sum(parts), rounder)
    n = shifted - rounder
    for part in parts:
        x = x.builder.fma(n, -part, x)
    return x, _bits(shifted)


def _ln2(float_format: _FloatFormat) -> tuple[float, ...]:
    """Split ln 2 in two, the first part so short that its product with any exponent is exact."""
    return split(LN2, (float_format.mantissa - 11, float_format.mantissa + 1))


def _expm1_near_zero(r: Register, radius: float = 0.347) -> Register:
    coefficients = fit(polynomials.exp_remainder, -radius, radius, _FORMATS[r.dtype].exp_terms)
    return r.builder.fma(r * r, polynomial(r, coefficients), r)


def _exp_parts(x: Register, plus: int) -> tuple[Register, Register]:
    """Write exp(x) as `2**n * (1 + q)`. Return q, and n as `_reduce_range` does."""
    r, n = _reduce_range(x, _ln2(_FORMATS[x.dtype]), plus)
    return _expm1_near_zero(r), n


def _power_of_two(n: Register) -> Register:
    float_format = _FORMATS[float32 if n.dtype == int32 else float64]
    return _from_bits((n + float_format.bias) << float_format.mantissa)


def _exp_factors(x: Register, low: Register | None = None) -> tuple[Register, Register, Register]:
    """Write exp(x), or exp(x + low), as `(1 + q) * s * t`, and return q, s and t.

    `s` and `t` are powers of two. A single one would overflow or underflow too soon.
    """
    b = x.builder
    limit = _FORMATS[x.dtype].exp_limit
    r, n = _reduce_range(b.maximum(-limit, b.minimum(limit, x)), _ln2(_FORMATS[x.dtype]))
    q = _expm1_near_zero(r if low is None else r + b.select(fabs(x) < limit, low, 0))
    half = b.binary("lshr", n, 1)
    return q, _power_of_two(half), _power_of_two(n - half)


def exp(x: Register) -> Register:
    q, s, t = _exp_factors(x)
    return x.builder.fma(q, s, s) * t


def expm1(x: Register) -> Register:
    b = x.builder
    (q, s, t) = _exp_factors(x)
    scale = s * t
    return b.select(fabs(x) > 4, exp(x) - 1, copysign(b.fma(q, scale, scale - 1), x))


def _decay(x: Register) -> tuple[Register, Register, Register]:
    """Return `e`, `_ONE - e` and `1 / (e + _ONE)` for `e = exp(-2|x|) * _ONE`, to every digit."""
    b = x.builder
    float_format = _FORMATS[x.dtype]
    argument = b.maximum(-float_format.exp_limit, fabs(x) * -2)
    q, biased_exponent = _exp_parts(argument, plus=float_format.bias + _ONE_BITS)
    scale = _from_bits(biased_exponent << float_format.mantissa)
    e = b.fma(q, scale, scale)
    return e, b.fma(-q, scale, _ONE - scale), 1 / (e + _ONE)


def tanh(x: Register) -> Register:
    b = x.builder
    float_format = _FORMATS[x.dtype]
    _, one_minus_e, inverse = _decay(x)
    # This rounds to the float below 1 until `tanh_limit`, so that log(1 - tanh(x)) stays finite.
    gap = 2.0 ** -(float_format.mantissa + 1)
    ceiling = b.fma(fabs(x), gap / 2 / float_format.tanh_limit, 1 - gap)
    return copysign(b.minimum(b.minimum(fabs(x), ceiling), one_minus_e * inverse), x)


def sech_squared(x: Register) -> Register:
    e, one_minus_e, inverse = _decay(x)
    t = one_minus_e * inverse
    # Near 0, 1 - tanh(x)**2 is exact to rounding, and the product is several ulps off.
    return x.builder.select(t < 0.625, x.builder.fma(-t, t, 1), e * (4 * _ONE * inverse) * inverse)


def sigmoid(x: Register) -> Register:
    # Its derivative is sech_squared(x / 2) / 4, so the two share everything up to here.
    e, _, inverse = _decay(x * 0.5)
    return x.builder.select(x < 0, e, _ONE) * inverse


def _binade(x: Register) -> tuple[Register, Register]:
    """Write a positive x as `2**k * (1 + f)`, with 1 + f between sqrt(1/2) and sqrt(2)."""
    b = x.builder
    float_format = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - float_format.bias)
    bits = _bits(b.select(subnormal, x * 2.0**64, x))
    whole = (bits - _bits(b.constant(math.sqrt(0.5), x.dtype))) >> float_format.mantissa
    f = _from_bits(bits - (whole << float_format.mantissa)) - 1
    if whole.dtype != int32:
        whole = b.convert("trunc", whole, int32)
    k = b.convert("sitofp", whole, x.dtype)
    return b.select(subnormal, k - 64, k), f


def log(x: Register) -> Register:
    b = x.builder
    float_format = _FORMATS[x.dtype]
    k, f = _binade(x)
    # log(1 + f) = 2 atanh(s), and 2s = f - s * f keeps the leading term exact.
    s = f / (2 + f)
    z = s * s
    coefficients = fit(polynomials.atanh_remainder, 0.0, 0.0295, float_format.log_terms)
    correction = s * b.fma(z, polynomial(z, coefficients), -f)
    high, low = _ln2(float_format)
    return _in_domain_of_log(x, b.fma(k, high, f + b.fma(k, low, correction)))


def _in_domain_of_log(x: Register, result: Register) -> Register:
    """Return `result` where x is positive and finite, and elsewhere what any logarithm is."""
    b = x.builder
    special = b.select(x < 0, math.nan, b.select(b.compare("==", x, 0), -math.inf, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def logarithm(x: Register, *, base: int) -> Register:
    """Compute the logarithm to base 2 or 10, exactly at the base's powers."""
    b = x.builder
    if not b.target.is_gpu:
        return from_libm(f"log{base}", x)
    wide = b.as_float(x, float64)
    factor = extended.Pair.of(b, 1 / {2: LN2, 10: polynomials.LN10}[base])
    high, low = extended.log_pair(*_binade(wide)).times(factor)
    return b.as_float(_in_domain_of_log(wide, high + low), x.dtype)


def log1p(x: Register) -> Register:
    b = x.builder
    rounded = 1 + x
    # To first order, this is what rounding the sum took from its logarithm.
    correction = b.select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    result = log(rounded) + correction
    return b.select(result >= x, x, result)


def _circular(name: str, x: Register, quarter_turns: int) -> Register:
    """Compute `sin(x + quarter_turns * pi / 2)`. For a huge x, a CPU calls `name` in libm."""
    b = x.builder
    float_format = _FORMATS[x.dtype]
    digits = float_format.mantissa + 1
    if b.target.has_fma:
        range_bits = digits * 2 // 3
        part_bits: tuple[int, ...] = (digits,) * 3
    else:
        # A part of pi / 2 must then be short enough for its product with n to be exact.
        range_bits = digits // 2 - 1
        part_bits = (digits - range_bits,) * 3 + (digits,)
    reduced = list(_reduce_range(x, split(HALF_PI, part_bits)))
    huge = fabs(x) > 2.0**range_bits
    if b.target.is_gpu:
        with b.when(huge, reduced, rare=True):
            reduced[:] = extended.reduce_angle(x)
    r, n = reduced
    z = r * r
    sin_coefficients = fit(polynomials.sin_remainder, 0.0, 0.63, float_format.sin_terms)
    cos_coefficients = fit(polynomials.cos_remainder, 0.0, 0.63, float_format.sin_terms + 1)
    sine = b.fma(r * z, polynomial(z, sin_coefficients), r)
    cosine = b.fma(z, polynomial(z, cos_coefficients), 1)
    quadrant = n + quarter_turns
    unsigned = b.select(b.compare("==", quadrant & 1, 0), sine, cosine)
    # Bit 1 of the quadrant flips the sign.
    signed = _from_bits(_bits(unsigned) ^ ((quadrant & 2) << (8 * x.dtype.itemsize - 2)))
    if b.target.is_gpu:
        return signed
    result = [signed]
    with b.when(b.any_lane(huge), result, rare=True):
        result[0] = b.select(huge, from_libm(name, x), signed)
    return result[0]


def sin(x: Register) -> Register:
    is_zero = x.builder.compare("==", x, 0)  # A zero keeps its sign.
    return x.builder.select(is_zero, x, _circular("sin", x, 0))


def cos(x: Register) -> Register:
    return _circular("cos", x, 1)


def _erfc_of_abs(x: Register) -> Register:
    """Compute `erfc(abs(x))`."""
    b = x.builder
    float_format = _FORMATS[x.dtype]
    limit = math.sqrt(float_format.exp_limit)
    magnitude = b.minimum(limit, fabs(x))
    inverse = 1 / (magnitude + ERFC_CENTRE)
    upper_end = (limit - ERFC_CENTRE) / (limit + ERFC_CENTRE)
    coefficients = fit(polynomials.erfc_scaled, -1.0, upper_end, float_format.erfc_terms)
    scaled = polynomial((magnitude - ERFC_CENTRE) * inverse, coefficients)
    # exp would magnify the rounding of x**2. So square the leading half of the digits, which is
    # exact, and add the rest after the range reduction.
    head = _from_bits(_bits(magnitude) & -(1 << (float_format.mantissa // 2 + 1)))
    r, n = _reduce_range(-(head * head), _ln2(float_format))
    r = b.fma(head - magnitude, head + magnitude, r)
    q = _expm1_near_zero(r, radius=0.42)
    half = b.binary("lshr", n, 1)
    factor = scaled * inverse
    return b.fma(q, factor, factor) * _power_of_two(half) * _power_of_two(n - half)


def erf(x: Register) -> Register:
    b = x.builder
    z = x * x
    coefficients = fit(polynomials.erf_remainder, 0.0, 1.0, _FORMATS[x.dtype].erf_terms)
    near_zero = b.fma(x, polynomial(z, coefficients), x)
    is_small = z < 1
    tail = _erfc_of_abs(b.minimum(6, fabs(x)))
    return b.select(is_small, near_zero, copysign(1 - tail, x))


def erfc(x: Register) -> Register:
    tail = _erfc_of_abs(x.builder.maximum(-6, x))
    return x.builder.select(x < 0, 2 - tail, tail)


def _half_exp(x: Register) -> Register:
    """Compute `exp(|x|) / 2`, which overflows later than `exp`."""
    q, s, t = _exp_factors(fabs(x))
    return x.builder.fma(q, s, s) * (t * 0.5)


def sinh(x: Register) -> Register:
    b = x.builder
    z = -(x * x)  # The series of sin, at an imaginary argument.
    coefficients = fit(polynomials.sin_remainder, -1.0, 0.0, _FORMATS[x.dtype].sin_terms + 1)
    near_zero = b.fma(x * z, polynomial(z, coefficients), x)
    half = _half_exp(x)
    return b.select(z > -1, near_zero, copysign(half - 0.25 / half, x))


def cosh(x: Register) -> Register:
    b = x.builder
    z = -(x * x)
    coefficients = fit(polynomials.cos_remainder, -1.0, 0.0, _FORMATS[x.dtype].sin_terms + 1)
    near_zero = b.fma(z, polynomial(z, coefficients), 1)
    half = _half_exp(x)
    return b.select(z > -1, near_zero, half + 0.25 / half)


def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def whole_power(x: Register, exponent: int) -> Register:
    """Raise a float or an integer to a non-negative integer power, by repeated squaring."""
    if exponent < 2:
        return x if exponent else x.builder.constant(1, x.dtype, x.lanes)
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: Register, exponent: float) -> Register:
    """Raise `x` to a constant power, calling libm only where no inline form is accurate."""
    b = x.builder
    magnitude = abs(exponent)
    if exponent == 0.5:
        return b.intrinsic("sqrt", x)
    if magnitude <= _LARGEST_MULTIPLIED_POWER and (2 * magnitude) % 1 == 0:
        return _inverse_power(x, magnitude) if exponent < 0 else _multiplied_power(x, exponent)
    if x.dtype == float32 and magnitude < 2**23:
        rounded = float(float32.type(exponent))
        if rounded % 1:
            # float64 has the digits that exp(log(x) * exponent) loses.
            wide = b.convert("fpext", _fractional_base(x), float64)
            return b.convert("fptrunc", exp(log(wide) * rounded), float32)
    return general_power(*b.alike(x, exponent))


def general_power(x: Register, y: Register) -> Register:
    """Compute C's `pow`."""
    b = x.builder
    if not b.target.is_gpu:
        return from_libm("pow", x, y)
    base = b.as_float(fabs(x), float64)
    high, low = extended.log_pair(*_binade(base))
    logarithm = extended.Pair(_in_domain_of_log(base, high), low)
    q, s, t = _exp_factors(*logarithm.times(extended.as_pair(b.as_float(y, float64))))
    magnitude = b.as_float(b.fma(q, s, s) * t, x.dtype)
    is_whole = b.compare("==", b.intrinsic("floor", y), y)
    is_odd = is_whole & b.compare("!=", b.intrinsic("floor", y * 0.5), y * 0.5)
    is_unit = b.compare("==", x, 1) | (b.compare("==", x, -1) & is_whole) | b.compare("==", y, 0)
    magnitude = b.select(is_unit, 1, magnitude)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return b.select(is_complex, math.nan, b.select(is_odd, copysign(magnitude, x), magnitude))


def _multiplied_power(x: Register, exponent: float) -> Register:
    """Raise `x` to a non-negative multiple of 1/2."""
    if exponent % 1 == 0:
        return whole_power(x, int(exponent))
    x = _fractional_base(x)
    return x.builder.intrinsic("sqrt", x) * whole_power(x, int(exponent))


def _inverse_power(x: Register, exponent: float) -> Register:
    """Compute `1 / x**exponent`, for a positive multiple of 1/2."""
    if exponent <= 1:
        return 1 / _multiplied_power(x, exponent)
    # The power overflows before its inverse is 0, so a large x first shrinks by a power of 4.
    b = x.builder
    factor = 4.0 ** -math.ceil(_FORMATS[x.dtype].mantissa / (2 * exponent))
    is_large = fabs(x) > 1
    one = b.constant(1, x.dtype, x.lanes)
    denominator = _multiplied_power(b.select(is_large, x * factor, x), exponent)
    return b.select(is_large, factor**exponent, one) / denominator


def _fractional_base(x: Register) -> Register:
    """Replace -inf with inf and -0 with 0, which have the same fractional powers."""
    return x.builder.select(x.builder.compare("==", x, -math.inf), math.inf, x + 0.0)


def from_libm(name: str, *operands: RegisterOrNumber) -> Register:
    """Call a C library function lane by lane, out of line so that the caller stays small."""
    b = next(x.builder for x in operands if isinstance(x, Register))
    assert not b.target.is_gpu, "LLVM would abort the process"
    arguments = b.alike(*operands)
    x = arguments[0]
    helper = f"libm.{name}.{x.suffix}"
    intrinsic = f"llvm.{name}.{x.suffix}"
    parameters = ", ".join(f"{x.type} %a{k}" for k in range(len(arguments)))
    b.module.declarations[helper] = (
        f"declare {x.type} @{intrinsic}({parameters})\n"
        f"define internal {x.type} @{helper}({parameters}) noinline nounwind {{\n"
        f"%result = call {x.type} @{intrinsic}({parameters})\nret {x.type} %result\n}}"
    )
    return b.pure_call(helper, arguments, x.dtype, x.lanes)
