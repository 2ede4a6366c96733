"""Functions of whole numbers: shifts, divisors and multiples."""

import math

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, promote
from framework.ops.checking import checked
from framework.ops.creation import delivered
from prim.dtypes import int64
from prim.errors import DTypeError

__all__ = ["bitwise_left_shift", "bitwise_right_shift", "gcd", "lcm"]


def _as_integers(x: TensorLike, y: TensorLike) -> list[Tensor]:
    values = prim.add.typed(promote(x, y))
    if values[0].dtype.kind not in "iu":
        raise DTypeError("the operands must be integers")
    return [wrap(as_value(value)) for value in values]


def _shift_factor(places: Tensor, factors: list[int]) -> Tensor:
    """Look up an int64 for each shift. The last serves those that are negative or too long."""
    last = len(factors) - 1
    table = wrap(as_value(np.array(factors, np.uint64).view(int64)))
    return table[((places >= 0) & (places < last)).where(places.astype(int64), last)]


@checked
def bitwise_left_shift(
    x: TensorLike,
    y: TensorLike,
    is_arithmetic: bool = True,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Compute `x << y` elementwise. A shift that is negative or too long gives 0.

    To the left, arithmetic and logical shifts are the same.
    """
    number, places = _as_integers(x, y)
    bits = np.iinfo(number.dtype).bits
    factor = _shift_factor(places, [*(1 << k for k in range(bits)), 0])
    return delivered((number.astype(int64) * factor).astype(number.dtype), out)


@checked
def bitwise_right_shift(
    x: TensorLike,
    y: TensorLike,
    is_arithmetic: bool = True,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Compute `x >> y` elementwise. A shift that is negative or too long drops every bit.

    The bits that come in are copies of the sign, or zeros if `is_arithmetic` is false.
    """
    number, places = _as_integers(x, y)
    bits = np.iinfo(number.dtype).bits
    # In two steps, because int64 cannot hold 2**63.
    shifted = number.astype(int64)
    shifted = shifted // _shift_factor(places, [*(1 << k // 2 for k in range(bits)), 1 << 32])
    shifted = shifted // _shift_factor(places, [*(1 << k - k // 2 for k in range(bits)), 1 << 32])
    if not is_arithmetic:
        shifted = shifted & _shift_factor(places, [(1 << bits - k) - 1 for k in range(bits + 1)])
    return delivered(shifted.astype(number.dtype), out)


@checked
def gcd(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the greatest common divisor of each pair of integers. That of two zeros is 0."""
    divisor, rest = (tensor.abs() for tensor in _as_integers(x, y))
    # Euclid's algorithm is slowest on Fibonacci numbers, which gain 0.69 bits a step.
    for _ in range(math.ceil(np.iinfo(rest.dtype).bits / 0.69)):
        is_done = rest == 0
        remainder = divisor % is_done.where(1, rest)
        divisor = is_done.where(divisor, rest)
        rest = remainder
        if isinstance(rest.value, np.ndarray) and not rest.value.any():
            break
    return divisor.abs()


@checked
def lcm(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute the least common multiple of each pair of integers. It is 0 if either is."""
    first, second = _as_integers(x, y)
    return (first // gcd(first, second).clip(1) * second).abs()
