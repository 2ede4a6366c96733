"""Elementary functions that ONNX or its runtime lacks, written in others without losing digits."""

import math
from collections.abc import Callable

import numpy as np

from prim import (
    atan,
    atan2,
    cos,
    equal,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    pow,
    select,
    sign,
    sin,
    sqrt,
)
from prim.dtypes import float32, float64
from prim.layout import astype, ones_like
from prim.value import Value

# Above this, erfc's continued fraction converges quickly; below it, erf's series does.
_ERF_SPLIT = 2.0
# Above this, x * x + 1 rounds to x * x.
_LARGE = 1e9


def _power(x: Value, *, exponent: float) -> Value:
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return pow(x, exponent)


def _expm1(x: Value) -> Value:
    # The rounding of exp(x) cancels in the quotient.
    u = exp(x)
    return select(equal(u, 1), x, select(abs(x) < 1, (u - 1) * (x / log(u)), u - 1))


def _log1p(x: Value) -> Value:
    u = 1 + x
    return select(equal(u, 1), x, select(abs(x) < 1, log(u) * (x / (u - 1)), log(u)))


def _sech_squared(x: Value) -> Value:
    decay = exp(-2 * abs(x))
    return 4 * decay / ((1 + decay) * (1 + decay))


def _atan2(y: Value, x: Value) -> Value:
    angle = select(equal(y, 0) & equal(x, 0), 0, atan(y / x))
    # The reciprocal tells -0 from 0.
    half_turn = select((y < 0) | (1 / y < 0), -math.pi, np.asarray(math.pi, y.dtype))
    return select((x < 0) | (1 / x < 0), angle + half_turn, angle)


def _erfc_tail(x: Value) -> Value:
    fraction = x
    for k in range(60 if x.dtype == float64 else 14, 0, -1):
        fraction = x + (k / 2) / fraction
    return exp(-(x * x)) / (math.sqrt(math.pi) * fraction)


def _erf(x: Value) -> Value:
    square = x * x
    series = ones_like(x)
    for k in range(32, 0, -1):
        series = 1 + series * square * (2 / (2 * k + 1))
    central = 2 / math.sqrt(math.pi) * x * exp(-square) * series
    return select(abs(x) > _ERF_SPLIT, sign(x) * (1 - _erfc_tail(abs(x))), central)


def _atan(x: Value) -> Value:
    # One step refines the float32 answer: it adds tan(error), which rounds to the error itself.
    x = minimum(maximum(x, -1e30), 1e30)
    rough = astype(atan(astype(x, float32)), float64)
    return rough + (x * cos(rough) - sin(rough)) / (cos(rough) + x * sin(rough))


def _asinh(x: Value) -> Value:
    a = abs(x)
    large = log(a) + math.log(2)
    moderate = log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return sign(x) * select(a > _LARGE, large, moderate)


def _acosh(x: Value) -> Value:
    return select(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


FOR_EVERY_DTYPE: dict[str, Callable[..., Value]] = {
    "atan2": _atan2,
    "erfc": lambda x: select(x > _ERF_SPLIT, _erfc_tail(x), 1 - erf(x)),
    "expm1": _expm1,
    "log1p": _log1p,
    "logarithm": lambda x, *, base: log(x) / math.log(base),
    "power": _power,
    "sech_squared": _sech_squared,
    # onnxruntime's own Sigmoid rounds the left tail to zero.
    "sigmoid": lambda x: exp(minimum(x, 0)) / (1 + exp(-abs(x))),
    "xlogy": lambda x, y: select(equal(x, 0) & equal(y, y), 0, x * log(y)),
}

# onnxruntime has these in float32 alone.
FOR_FLOAT64: dict[str, Callable[..., Value]] = {
    "acos": lambda x: atan2(sqrt((1 - x) * (1 + x)), x),
    "acosh": _acosh,
    "asin": lambda x: atan(x / sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": _atan,
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "erf": _erf,
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "tan": lambda x: sin(x) / cos(x),
}
