"""Comparisons, logical functions and selection by a condition."""

import math
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    TensorLike,
    as_option,
    as_value,
    binary,
    promote,
    value_like,
    wrap_distinct,
)
from framework.ops.checking import check_name, checked, in_one_place, took_names_place
from framework.ops.creation import delivered
from framework.ops.searching import nonzero
from prim.dtypes import bool_, float32, int64, is_complex, is_inexact
from prim.layout import astype, full
from prim.op import Op
from prim.primitives.complex_numbers import part
from prim.shapes import same_shape
from prim.value import Value

__all__ = [
    "allclose",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "eq",
    "equal",
    "equal_all",
    "ge",
    "greater",
    "greater_equal",
    "greater_than",
    "gt",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "le",
    "less",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "masked_fill",
    "nan_to_num",
    "ne",
    "not_equal",
    "where",
]


def equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x == y` elementwise."""
    check_name(name)
    return _compare(prim.equal, x, y)


def not_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x != y` elementwise."""
    check_name(name)
    return _compare(prim.not_equal, x, y)


def less_than(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x < y` elementwise."""
    check_name(name)
    return _compare(prim.less_than, x, y)


def less_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x <= y` elementwise."""
    check_name(name)
    return _compare(prim.less_equal, x, y)


def greater_than(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x > y` elementwise."""
    check_name(name)
    return _compare(prim.less_than, y, x)


def greater_equal(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test `x >= y` elementwise."""
    check_name(name)
    return _compare(prim.less_equal, y, x)


@took_names_place("out")
def bitwise_and(
    x: TensorLike, y: TensorLike, out: Tensor | None = None, name: str | None = None
) -> Tensor:
    """Compute `x & y` elementwise, for integers or bools."""
    check_name(name)
    return delivered(binary(prim.bitwise_and, x, y), out)


@took_names_place("out")
def bitwise_or(
    x: TensorLike, y: TensorLike, out: Tensor | None = None, name: str | None = None
) -> Tensor:
    """Compute `x | y` elementwise, for integers or bools."""
    check_name(name)
    return delivered(binary(prim.bitwise_or, x, y), out)


@took_names_place("out")
def bitwise_xor(
    x: TensorLike, y: TensorLike, out: Tensor | None = None, name: str | None = None
) -> Tensor:
    """Compute `x ^ y` elementwise, for integers or bools."""
    check_name(name)
    return delivered(binary(prim.bitwise_xor, x, y), out)


@in_one_place
def logical_and(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test elementwise whether both `x` and `y` are non-zero."""
    check_name(name)
    return wrap(prim.bitwise_and(_as_bool(x), _as_bool(y)))


@in_one_place
def logical_or(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test elementwise whether at least one of `x` and `y` is non-zero."""
    check_name(name)
    return wrap(prim.bitwise_or(_as_bool(x), _as_bool(y)))


@in_one_place
def logical_xor(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test elementwise whether exactly one of `x` and `y` is non-zero."""
    check_name(name)
    return wrap(prim.bitwise_xor(_as_bool(x), _as_bool(y)))


@took_names_place("out")
def bitwise_not(x: TensorLike, out: Tensor | None = None, name: str | None = None) -> Tensor:
    """Compute `~x` elementwise, for integers or bools."""
    check_name(name)
    return delivered(wrap(prim.bitwise_not(as_value(x))), out)


def logical_not(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is zero."""
    check_name(name)
    return wrap(prim.bitwise_not(_as_bool(x)))


@in_one_place
def where(
    condition: TensorLike, x: TensorLike = None, y: TensorLike = None, name: str | None = None
) -> Any:
    """Select from `x` where `condition` holds, and from `y` elsewhere.

    The branch not taken adds exactly zero to every derivative. Given the condition alone, return
    `nonzero(condition, as_tuple=True)`.
    """
    check_name(name)
    if x is None and y is None:
        return nonzero(condition, as_tuple=True)
    if x is None or y is None:
        raise ValueError("where: give both x and y, or neither.")
    return wrap(prim.where(_as_bool(condition), *promote(x, y)))


def _as_bool(x: TensorLike) -> Value:
    return astype(as_value(x), bool_)


@checked
def masked_fill(
    x: TensorLike, mask: TensorLike, value: TensorLike, name: str | None = None
) -> Tensor:
    """Return `x` with `value`, cast to its dtype, wherever `mask` holds."""
    kept = as_value(x)
    return wrap(prim.where(_as_bool(mask), value_like(value, kept), kept))


def isnan(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is NaN."""
    check_name(name)
    return not_equal(x, x)


def isinf(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is infinite, of either sign."""
    check_name(name)
    return wrap(prim.equal(_magnitude(x), math.inf))


def isposinf(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is plus infinity."""
    check_name(name)
    return equal(x, math.inf)


def isneginf(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is minus infinity."""
    check_name(name)
    return equal(x, -math.inf)


def isfinite(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether each element is neither infinite nor NaN."""
    check_name(name)
    return wrap(prim.less_than(_magnitude(x), math.inf))


def _magnitude(x: TensorLike) -> Value:
    """Return the size of `x` with no history, in a dtype that can be compared with infinity."""
    value = as_value(x)
    if is_complex(value):
        # The larger part, as the modulus may overflow. An infinite part counts even beside a NaN.
        real, imaginary = (prim.abs(part(prim.stop_gradient(value), k)) for k in (0, 1))
        is_infinite = prim.equal(real, math.inf) | prim.equal(imaginary, math.inf)
        return prim.select(is_infinite, math.inf, prim.maximum(real, imaginary))
    if is_inexact(value.dtype):
        return prim.abs(prim.stop_gradient(value))
    return prim.abs(astype(value, float32))


@in_one_place
def nan_to_num(
    x: TensorLike,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    name: str | None = None,
) -> Tensor:
    """Replace NaN with `nan`, infinity with `posinf` and minus infinity with `neginf`.

    The last two default to the largest and the lowest finite number of the dtype.
    """
    check_name(name)
    result = value = as_value(x)
    if is_complex(value):
        return prim.as_complex(nan_to_num(prim.as_real(value), nan, posinf, neginf))
    if value.dtype.kind == "f":
        largest = float(np.finfo(value.dtype).max)
        nan = as_option("nan", nan)
        posinf = largest if posinf is None else as_option("posinf", posinf)
        neginf = -largest if neginf is None else as_option("neginf", neginf)
        result = prim.where(prim.not_equal(value, value), nan, result)
        result = prim.where(prim.equal(value, math.inf), posinf, result)
        result = prim.where(prim.equal(value, -math.inf), neginf, result)
    return wrap_distinct(result, value)


@checked
def isclose(
    x: TensorLike,
    y: TensorLike,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
    name: str | None = None,
) -> Tensor:
    """Test `abs(x - y) <= atol + rtol * abs(y)` elementwise.

    An infinity is close only to itself. Two NaNs are close only if `equal_nan` is true.
    """
    values = prim.equal.typed(promote(x, y, floating=True))
    a, b = (wrap(prim.stop_gradient(value)) for value in values)
    close = equal(a, b) | (isfinite(b) & (abs(a - b) <= abs(b) * rtol + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@checked
def allclose(
    x: TensorLike,
    y: TensorLike,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
    name: str | None = None,
) -> Tensor:
    """Test whether `isclose` holds for every element. The result is a 0-d tensor."""
    return isclose(x, y, rtol, atol, equal_nan).all()


@in_one_place
def equal_all(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Test whether `x` and `y` have the same shape and elements. The result is a 0-d tensor."""
    check_name(name)
    a = as_value(x)
    b = as_value(y)
    if not same_shape(a.shape, b.shape):
        return wrap(full((), False, bool_))
    return equal(a, b).all()


bitwise_invert = bitwise_not
eq = equal
ge = greater_equal
greater = gt = greater_than
le = less_equal
less = lt = less_than
ne = not_equal


def _compare(op: Op, x: TensorLike, y: TensorLike) -> Tensor:
    # A Python int need not fit a narrow integer dtype to be compared with it, as in `pixels > -1`.
    for tensor, number in ((x, y), (y, x)):
        if type(number) is int and isinstance(tensor, Tensor) and tensor.dtype.kind in "iu":
            wide = wrap(astype(tensor.value, int64))
            return binary(op, wide, y) if tensor is x else binary(op, x, wide)
    return binary(op, x, y)
