"""Transcendental functions as straight-line vector code, because calls to libm do not vectorise.

Each is within a few units in the last place over the whole range, with or without FMA.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from framework.compiler.cpu.llvm import polynomials
from framework.compiler.cpu.llvm.builder import Operand, Register
from framework.compiler.cpu.llvm.polynomials import ERFC_CENTRE, HALF_PI, LN2, fit, split
from prim.dtypes import DType, float32, float64, int32, int64

# Beyond this, repeated multiplication loses more than a few units in the last place.
_LARGEST_MULTIPLIED_POWER = 16


class _Format(NamedTuple):
    """A float type's layout, and how many terms each polynomial needs to fill its mantissa."""

    integer: DType
    mantissa: int
    bias: int
    exp_saturates: float
    exp_terms: int
    log_terms: int
    sin_terms: int
    erf_terms: int
    erfc_terms: int


_FORMATS = {
    float32: _Format(
        int32, 23, 127, 110.0, exp_terms=5, log_terms=3, sin_terms=3, erf_terms=7, erfc_terms=10
    ),
    float64: _Format(
        int64, 52, 1023, 750.0, exp_terms=11, log_terms=7, sin_terms=6, erf_terms=13, erfc_terms=23
    ),
}


def fabs(x: Register) -> Register:
    return x.builder.intrinsic("fabs", x)


def copysign(size: Register, sign: Register) -> Register:
    return size.builder.intrinsic("copysign", size, sign)


def _bits(x: Register) -> Register:
    return x.builder.convert("bitcast", x, _FORMATS[x.dtype].integer)


def _from_bits(bits: Register) -> Register:
    return bits.builder.convert("bitcast", bits, float32 if bits.dtype == int32 else float64)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.builder.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = x.builder.fma(total, x, coefficient)
    return total


def _reduce(x: Register, parts: Sequence[float]) -> tuple[Register, Register]:
    """x as n * sum(parts) + r. Returns r, and an integer whose low bits are those of n."""
    # Adding a number whose last place is 1 rounds to a whole number, and leaves it in the mantissa.
    rounder = 1.5 * 2.0 ** _FORMATS[x.dtype].mantissa
    shifted = x.builder.fma(x, 1 / sum(parts), rounder)
    n = shifted - rounder
    for part in parts:
        x = x.builder.fma(n, -part, x)
    return x, _bits(shifted)


def _ln2(form: _Format) -> tuple[float, ...]:
    """ln 2 in two parts, the first so short that its product with any exponent is exact."""
    return split(LN2, (form.mantissa - 11, form.mantissa + 1))


def _expm1_near_zero(r: Register, reach: float = 0.347) -> Register:
    coefficients = fit(polynomials.exp_remainder, -reach, reach, _FORMATS[r.dtype].exp_terms)
    return r.builder.fma(r * r, polynomial(r, coefficients), r)


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """exp(x) as 2**n * (1 + q). Returns q, and an integer whose low bits are those of n."""
    r, n = _reduce(x, _ln2(_FORMATS[x.dtype]))
    return _expm1_near_zero(r), n


def _two_to(n: Register, plus: int = 0) -> Register:
    form = _FORMATS[float32 if n.dtype == int32 else float64]
    return _from_bits((n + (form.bias + plus)) << form.mantissa)


def _exp_factors(x: Register) -> tuple[Register, Register, Register]:
    """exp(x) as (1 + q) * s * t: a single power of two could overflow or underflow too soon."""
    b, limit = x.builder, _FORMATS[x.dtype].exp_saturates
    q, n = _exp_parts(b.maximum(-limit, b.minimum(limit, x)))
    half = b.binary("lshr", n, 1)
    return q, _two_to(half), _two_to(n - half)


def exp(x: Register) -> Register:
    q, s, t = _exp_factors(x)
    return x.builder.fma(q, s, s) * t


def expm1(x: Register) -> Register:
    b, (q, s, t) = x.builder, _exp_factors(x)
    scale = s * t
    return b.select(x > 40, exp(x), copysign(b.fma(q, scale, scale - 1), x))


def _decay(x: Register) -> tuple[Register, Register, Register]:
    """With e = exp(-2|x|): e, e - 1 and 1 / (1 + e), each to full relative precision."""
    b = x.builder
    q, n = _exp_parts(b.maximum(-_FORMATS[x.dtype].exp_saturates, fabs(x) * -2))
    scale = _two_to(n, 64) * 2.0**-64  # The detour reaches the subnormal numbers.
    e = b.fma(q, scale, scale)
    return e, b.fma(q, scale, scale - 1), 1 / (1 + e)


def tanh(x: Register) -> Register:
    _, below_one, inverse = _decay(x)
    return copysign(below_one * inverse, x)


def sech_squared(x: Register) -> Register:
    e, _, inverse = _decay(x)
    return (e * 4) * (inverse * inverse)


def sigmoid(x: Register) -> Register:
    # Its slope is sech_squared(x / 2) / 4, so the two share everything up to here.
    e, _, inverse = _decay(x * 0.5)
    return x.builder.select(x < 0, e, 1) * inverse


def log(x: Register) -> Register:
    b, form = x.builder, _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(b.select(subnormal, x * 2.0**64, x))
    # x = 2**k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    whole = (bits - _bits(b.constant(math.sqrt(0.5), x.dtype))) >> form.mantissa
    f = _from_bits(bits - (whole << form.mantissa)) - 1
    k = b.convert(
        "sitofp", whole if whole.dtype == int32 else b.convert("trunc", whole, int32), x.dtype
    )
    k = b.select(subnormal, k - 64, k)
    # log(1 + f) = 2 atanh(s), and 2s = f - s * f keeps the leading term exact.
    s = f / (2 + f)
    z = s * s
    correction = s * b.fma(
        z, polynomial(z, fit(polynomials.atanh_remainder, 0.0, 0.0295, form.log_terms)), -f
    )
    high, low = _ln2(form)
    result = b.fma(k, high, f + b.fma(k, low, correction))
    special = b.select(x < 0, math.nan, b.select(b.compare("==", x, 0), -math.inf, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Register) -> Register:
    b, rounded = x.builder, 1 + x
    lost = b.select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return b.select(b.compare("==", rounded, 1), x, log(rounded) + lost)


def _circular(name: str, x: Register, quarter_turns: int) -> Register:
    b, form = x.builder, _FORMATS[x.dtype]
    digits = form.mantissa + 1
    # Without FMA, a part of pi / 2 must be short enough for its product with n to be exact.
    reach = digits * 2 // 3 if b.target.has_fma else digits // 2 - 1
    r, n = _reduce(
        x, split(HALF_PI, (digits,) * 3 if b.target.has_fma else (*(digits - reach,) * 3, digits))
    )
    z = r * r
    sine = b.fma(r * z, polynomial(z, fit(polynomials.sin_remainder, 0.0, 0.63, form.sin_terms)), r)
    cosine = b.fma(
        z, polynomial(z, fit(polynomials.cos_remainder, 0.0, 0.63, form.sin_terms + 1)), 1
    )
    quadrant = n + quarter_turns
    unsigned = b.select(b.compare("==", quadrant & 1, 0), sine, cosine)
    near = _from_bits(_bits(unsigned) ^ ((quadrant & 2) << (8 * x.dtype.itemsize - 2)))
    result, huge = [near], fabs(x) > 2.0**reach
    with b.when(b.any_lane(huge), result, rare=True):
        result[0] = b.select(huge, from_libm(name, x), near)
    return result[0]


def sin(x: Register) -> Register:
    return x.builder.select(x.builder.compare("==", x, 0), x, _circular("sin", x, 0))


def cos(x: Register) -> Register:
    return _circular("cos", x, 1)


def _erfc_of_size(x: Register) -> Register:
    """erfc(|x|)."""
    b, form = x.builder, _FORMATS[x.dtype]
    reach = math.sqrt(form.exp_saturates)
    size = b.minimum(reach, fabs(x))
    inverse, top = 1 / (size + ERFC_CENTRE), (reach - ERFC_CENTRE) / (reach + ERFC_CENTRE)
    scaled = polynomial(
        (size - ERFC_CENTRE) * inverse, fit(polynomials.erfc_scaled, -1.0, top, form.erfc_terms)
    )
    # exp() would magnify the rounding of x**2, so square half of the digits exactly and add the rest later.
    head = _from_bits(_bits(size) & -(1 << (form.mantissa // 2 + 1)))
    r, n = _reduce(-(head * head), _ln2(form))
    q, half = (
        _expm1_near_zero(b.fma(head - size, head + size, r), reach=0.42),
        b.binary("lshr", n, 1),
    )
    factor = scaled * inverse
    return b.fma(q, factor, factor) * _two_to(half) * _two_to(n - half)


def erf(x: Register) -> Register:
    b, z = x.builder, x * x
    small = b.fma(
        x, polynomial(z, fit(polynomials.erf_remainder, 0.0, 1.0, _FORMATS[x.dtype].erf_terms)), x
    )
    return b.select(z < 1, small, copysign(1 - _erfc_of_size(b.minimum(6, fabs(x))), x))


def erfc(x: Register) -> Register:
    tail = _erfc_of_size(x.builder.maximum(-6, x))
    return x.builder.select(x < 0, 2 - tail, tail)


def _half_exp(x: Register) -> tuple[Register, Register, Register]:
    """exp(|x|) / 2, which is finite a little beyond where exp is, then `_decay`'s e and e - 1."""
    q, s, t = _exp_factors(fabs(x))
    e, below_one, _ = _decay(x)
    return x.builder.fma(q, s, s) * (t * 0.5), e, below_one


def sinh(x: Register) -> Register:
    half, _, below_one = _half_exp(x)
    return copysign(half * below_one, x)


def cosh(x: Register) -> Register:
    half, e, _ = _half_exp(x)
    return half * (1 + e)


def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def whole_power(x: Register, exponent: int) -> Register:
    """x to a power that is not negative, by squaring. It serves integers too."""
    if exponent < 2:
        return x if exponent else x.builder.constant(1, x.dtype, x.lanes)
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: Register, exponent: float) -> Register:
    b, size = x.builder, abs(exponent)
    if exponent == 0.5:
        return b.intrinsic("sqrt", x)
    if size <= _LARGEST_MULTIPLIED_POWER and (2 * size) % 1 == 0:
        if size % 1:
            x = _fractional_base(x)
            result = b.intrinsic("sqrt", x) * whole_power(x, int(size))
        else:
            result = whole_power(x, int(size))
        return 1 / result if exponent < 0 else result
    if x.dtype == float32 and size < 2**23 and (rounded := float(float32.type(exponent))) % 1:
        return b.convert(
            "fptrunc", exp(log(b.convert("fpext", _fractional_base(x), float64)) * rounded), float32
        )
    return from_libm("pow", x, exponent)


def _fractional_base(x: Register) -> Register:
    """A fractional power of -inf or -0 is that of inf or 0."""
    return x.builder.select(x.builder.compare("==", x, -math.inf), math.inf, x + 0.0)


def from_libm(name: str, *operands: Operand) -> Register:
    """A C library function, lane by lane. It is kept out of line, to keep the caller small."""
    b = next(x.builder for x in operands if isinstance(x, Register))
    arguments = b.alike(*operands)
    x = arguments[0]
    helper, intrinsic = f"libm.{name}.{x.suffix}", f"llvm.{name}.{x.suffix}"
    parameters = ", ".join(f"{x.type} %a{k}" for k in range(len(arguments)))
    b.module.declarations[helper] = (
        f"declare {x.type} @{intrinsic}({parameters})\n"
        f"define internal {x.type} @{helper}({parameters}) noinline nounwind {{\n"
        f"%result = call {x.type} @{intrinsic}({parameters})\nret {x.type} %result\n}}"
    )
    return b.pure_call(helper, arguments, x.dtype, x.lanes)
