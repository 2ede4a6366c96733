"""Arithmetic with more digits than a float has, for targets without a C library."""

import functools
import math
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from framework.compiler.llvm.builder import Builder, Register, signed
from framework.compiler.llvm.polynomials import LN2, split
from prim.dtypes import float64, int32, int64

_MANTISSA = 52
# Of 2 / pi: a word before the point, and as many after it as the largest float64 needs.
_WORDS = 20
_SIGN = -(2**63)


class Pair(NamedTuple):
    """A number as the sum of two float64, the second of which holds what the first has rounded."""

    high: Register
    low: Register

    @staticmethod
    def of(b: Builder, number: Fraction) -> "Pair":
        return Pair(*(b.constant(part, float64) for part in split(number, (53, 53))))

    def plus(self, other: "Pair") -> "Pair":
        total = _exact_sum(self.high, other.high)
        return _exact_sum(total.high, total.low + (self.low + other.low))

    def times(self, other: "Pair") -> "Pair":
        b = self.high.builder
        high = self.high * other.high
        low = b.fma(self.high, other.high, -high)
        return Pair(high, b.fma(self.low, other.high, b.fma(self.high, other.low, low)))


def _exact_sum(x: Register, y: Register) -> Pair:
    """Add, and find the rounding error too (Knuth's TwoSum)."""
    total = x + y
    from_y = total - x
    return Pair(total, (x - (total - from_y)) + (y - from_y))


def as_pair(x: Register) -> Pair:
    """Make a pair of a float64."""
    return Pair(x, x.builder.constant(0, float64))


def log_pair(k: Register, f: Register) -> Pair:
    """Compute `log(2**k * (1 + f))` to some 64 bits, for 1 + f between sqrt(1/2) and sqrt(2)."""
    b = f.builder
    # log(1 + f) = 2s + 2s**3 / 3 + 2s**5 / 5 + ..., where s = f / (2 + f).
    divisor = _exact_sum(b.constant(2, float64), f)
    quotient = f / divisor.high
    rest = b.fma(-quotient, divisor.low, b.fma(-quotient, divisor.high, f))
    s = Pair(quotient, rest / divisor.high)
    square = s.times(s)
    tail = b.constant(0, float64)
    for odd in range(27, 3, -2):
        tail = (tail + 2 / odd) * square.high
    cubic = square.times(s).times(Pair.of(b, Fraction(2, 3)).plus(as_pair(tail)))
    return as_pair(k).times(Pair.of(b, LN2)).plus(Pair(2 * s.high, 2 * s.low).plus(cubic))


def fmod(x: Register, y: Register) -> Register:
    """Compute C's `fmod` exactly, by long division. LLVM's own is inexact on a GPU."""
    b = x.builder
    dividend = b.intrinsic("fabs", x)
    divisor = b.intrinsic("fabs", y)
    is_defined = (dividend < math.inf) & (divisor > 0)
    rest = [dividend]
    with b.when(is_defined & (dividend >= divisor), rest):
        # Doubling is exact, and an overflow only ends the search.
        with b.repeat(divisor) as doubling:
            doubled = doubling.index + doubling.index
            doubling.next = [doubled, doubled <= dividend]
        left = b.stack(8)
        b.store(dividend, left)
        with b.repeat(doubling.index) as halving:
            multiple = halving.index
            before = b.load(left, x.dtype)
            b.store(b.select(before >= multiple, before - multiple, before), left)
            halving.next = [multiple * 0.5, multiple > divisor]
        rest[0] = b.load(left, x.dtype)
    return b.select(is_defined, b.intrinsic("copysign", rest[0], x), math.nan)


def reduce_angle(x: Register) -> tuple[Register, Register]:
    """Write a large `x` as `n * pi / 2 + r`. Return r, and an integer with n's low two bits.

    This is Payne and Hanek's method: only 192 bits of 2 / pi matter for any one exponent.
    """
    b = x.builder
    wide = b.as_float(x, float64)
    bits = b.convert("bitcast", b.intrinsic("fabs", wide), int64)
    mantissa = (bits & (2**_MANTISSA - 1)) | 2**_MANTISSA
    # Earlier bits of the table would only add whole turns.
    first_bit = (bits >> _MANTISSA) - (1023 + _MANTISSA) + 62
    table = b.offset(b.table(_two_over_pi(), "_two_over_pi"), first_bit >> 6, int64)
    words = [b.load(b.offset(table, k, int64), int64) for k in range(4)]
    shift = first_bit & 63
    window = [
        (word << shift) | _shifted_down(_shifted_down(following, 1), 63 - shift)
        for word, following in pairwise(words)
    ]
    carried = b.multiply_high(mantissa, window[2])
    middle = mantissa * window[1] + carried
    has_carry = (middle ^ _SIGN) < (carried ^ _SIGN)
    top = mantissa * window[0] + b.multiply_high(mantissa, window[1])
    top = top + b.convert("zext", has_carry, int64)

    # Read as signed, the bits below the top two are the distance to the nearest quarter turn.
    n = _shifted_down(top + 2**61, 62)
    pieces = [
        ((top << 2) >> 11, -53),
        (((top & 511) << 44) | _shifted_down(middle, 20), -106),
        (middle & (2**20 - 1), -126),
    ]
    first, second, third = (b.convert("sitofp", z, float64) * 2.0**power for z, power in pieces)
    # The last term makes it NaN for an infinite x.
    r = (first + second + third) * (math.pi / 2) + (wide - wide)
    r = b.select(x < 0, -r, r)
    n = b.select(x < 0, -n, n)
    return b.as_float(r, x.dtype), n if x.dtype == float64 else b.convert("trunc", n, int32)


def _shifted_down(x: Register, count: Register | int) -> Register:
    return x.builder.binary("lshr", x, count)


@functools.cache
def _two_over_pi() -> list[int]:
    """List the bits of 2 / pi as signed words, from Machin's formula."""
    bits = 64 * (_WORDS - 1)
    one = 1 << (bits + 64)

    def arccot(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    number = (2 * one << bits) // (16 * arccot(5) - 4 * arccot(239))
    return [signed(number >> (64 * k)) for k in reversed(range(_WORDS))]
