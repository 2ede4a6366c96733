"""Functions of how a floating number is held: its sign, its exponent and its neighbours."""

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_value, promote
from framework.ops.checking import checked
from framework.ops.searching import searchsorted
from prim.dtypes import DType

__all__ = ["frexp", "ldexp", "nextafter", "signbit"]


@checked
def signbit(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is negative or -0.0."""
    value = prim.stop_gradient(as_floating(x))
    # The reciprocal tells -0.0 from 0.0.
    return wrap((value < 0) | (prim.divide(1, value) < 0))


def _exponents(dtype: DType) -> np.ndarray:
    """List the exponent of each power of two that the dtype holds."""
    limits = np.finfo(dtype)
    return np.arange(limits.minexp - limits.nmant, limits.maxexp)


def _powers_of_two(exponents: np.ndarray, dtype: DType) -> Tensor:
    return wrap(as_value(np.ldexp(1.0, exponents).astype(dtype)))


@checked
def frexp(x: TensorLike, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Split `x` into `mantissa * 2**exponent`, with `0.5 <= abs(mantissa) < 1`.

    Both have the dtype of `x`. Zero, infinity and NaN are their own mantissa, with exponent 0.
    """
    number = wrap(as_floating(x))
    exponents = _exponents(number.dtype)
    powers = _powers_of_two(exponents, number.dtype)
    is_ordinary = number.isfinite() & (number != 0)
    # A search is exact, where a logarithm would round just below a power of two.
    position = searchsorted(powers, is_ordinary.where(number.abs(), 0.5), right=True) - 1
    exponent = position + int(exponents[0]) + 1
    return number / powers[position] / 2, exponent.astype(number.dtype)


@checked
def ldexp(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Compute `x * 2**y` elementwise."""
    mantissa, exponent = map(wrap, prim.pow.typed(promote(x, y, floating=True)))
    # In three factors, since `2**y` alone may be out of range where the product is not.
    reach = len(_exponents(exponent.dtype))
    third = (exponent.detach().clip(-reach, reach) / 3).trunc()
    factor = 2**third
    return mantissa * factor * factor * 2 ** (exponent - 2 * third)


@checked
def nextafter(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Return the floating number that is next to `x` in the direction of `y`."""
    start, goal = map(wrap, prim.add.typed(promote(x, y, floating=True)))
    limits = np.finfo(start.dtype)
    exponents = _exponents(start.dtype)
    powers = _powers_of_two(exponents, start.dtype)
    spacings = _powers_of_two(np.maximum(exponents - limits.nmant, exponents[0]), start.dtype)
    direction = (goal > start).astype(start.dtype) - (goal < start).astype(start.dtype)
    # Below a power of two, the numbers lie twice as close as above it.
    size = start.abs()
    shrinks = start * direction < 0
    position = shrinks.where(searchsorted(powers, size), searchsorted(powers, size, right=True))
    moved = start + direction * spacings[(position - 1).clip(0)]
    moved = (start.isinf() & shrinks).where(-direction * float(limits.max), moved)
    return ((goal == start) | goal.isnan()).where(goal, moved)
