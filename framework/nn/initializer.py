"""Rules for a parameter's first value.

An initializer can be reused, and calling it on a parameter overwrites that in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.conversion import as_unmasked_array
from framework.core.tensor import Tensor
from framework.ops.write_back import overwrite
from framework.programs.mode import default_startup_program, static_program
from prim.dtypes import DType
from prim.errors import ShapeError
from prim.operand import recording

__all__ = [
    "Assign",
    "Bilinear",
    "Constant",
    "Dirac",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "calculate_gain",
    "set_global_initializer",
]


class Initializer:
    """Give a parameter its first value. A subclass implements `sample`."""

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """Return a first value of this shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must implement sample(shape, dtype).")

    def __call__(self, param: Tensor, block: Any = None) -> None:
        """Overwrite `param`: now or, in static mode, when the startup program runs."""
        with recording(None if static_program() is None else default_startup_program()):
            overwrite(param, self.sample(param.shape, param.dtype).value)


class Constant(Initializer):
    """Fill a parameter with one value."""

    def __init__(self, value: float = 0.0) -> None:
        self.value = value

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.to_tensor(np.full(shape, self.value, dtype))


class Assign(Initializer):
    """Copy an array, a list or a tensor, which has the parameter's shape or is flat."""

    def __init__(self, value: Any, name: str | None = None) -> None:
        with recording(None):
            self.value = np.array(as_unmasked_array(value))

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        fits_flat = self.value.ndim <= 1 and self.value.size == math.prod(shape)
        if self.value.shape != tuple(shape) and not fits_flat:
            raise ShapeError(
                f"Assign: the value has shape {list(self.value.shape)}, "
                f"the parameter {list(shape)}."
            )
        return ops.to_tensor(self.value.reshape(shape), dtype)


class Uniform(Initializer):
    """Sample uniformly from `[low, high)`."""

    def __init__(self, low: float = -1.0, high: float = 1.0, name: str | None = None) -> None:
        self.low = low
        self.high = high

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.uniform(shape, dtype, self.low, self.high)


class Normal(Initializer):
    """Sample from the normal distribution with the given `mean` and `std`."""

    def __init__(self, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> None:
        self.mean = mean
        self.std = std

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.randn(shape, dtype) * self.std + self.mean


class TruncatedNormal(Initializer):
    """Sample from a normal distribution that is cut off below `a` and above `b`.

    The bounds are values, not multiples of `std`.
    """

    def __init__(
        self,
        mean: float = 0.0,
        std: float = 1.0,
        a: float = -2.0,
        b: float = 2.0,
        name: str | None = None,
    ) -> None:
        if not (a < b and std > 0):
            raise ValueError(
                f"TruncatedNormal needs a < b and std > 0, but got a={a}, b={b}, std={std}."
            )
        self.mean = mean
        self.std = std
        self.a = a
        self.b = b

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        from scipy.special import ndtr, ndtri

        low, high = (ndtr((bound - self.mean) / self.std) for bound in (self.a, self.b))
        with recording(None):
            quantiles = ops.uniform(shape, "float64", low, high).numpy()
        samples = self.mean + self.std * ndtri(quantiles)
        return ops.to_tensor(np.clip(samples, self.a, self.b), dtype)


class Orthogonal(Initializer):
    """Sample a matrix with orthonormal rows or columns, and multiply it by `gain`.

    The axes after the first count as one.
    """

    def __init__(self, gain: float = 1.0, name: str | None = None) -> None:
        self.gain = gain

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        if len(shape) < 2:
            raise ShapeError(
                "Orthogonal needs at least 2 dimensions, "
                f"but the parameter has shape {list(shape)}."
            )
        rows = shape[0]
        columns = math.prod(shape[1:])
        with recording(None):
            tall = ops.randn([max(rows, columns), min(rows, columns)], "float64").numpy()
        q, r = np.linalg.qr(tall)
        q = q * np.sign(np.diag(r))  # Without this the distribution is not uniform.
        return ops.to_tensor(self.gain * (q if rows >= columns else q.T).reshape(shape), dtype)


class Dirac(Initializer):
    """Make a convolution copy its input channels, as many as fit in each of `groups`."""

    def __init__(self, groups: int = 1, name: str | None = None) -> None:
        self.groups = groups

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        if len(shape) < 3 or self.groups < 1 or shape[0] % self.groups:
            raise ShapeError(
                f"Dirac needs a kernel whose output channels divide into {self.groups} groups, "
                f"but the parameter has shape {list(shape)}."
            )
        kernel = np.zeros(shape)
        centre: Any = (..., *(size // 2 for size in shape[2:]))
        kernel[centre] = np.tile(np.eye(shape[0] // self.groups, shape[1]), (self.groups, 1))
        return ops.to_tensor(kernel, dtype)


class Bilinear(Initializer):
    """Make each square kernel of a transposed convolution interpolate bilinearly.

    For a stride `s`, the kernel's size is `2 * s - s % 2`.
    """

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ShapeError(
                f"Bilinear needs square 2-D kernels, but the parameter has shape {list(shape)}."
            )
        size = shape[3]
        tent = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
        return ops.to_tensor(np.broadcast_to(np.outer(tent, tent), shape), dtype)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    """Return fan-in and fan-out. A matrix is [in, out], and a kernel is [out, in, *window]."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


class _VarianceScaling(Initializer):
    """Sample with mean 0 and a standard deviation that follows from the shape."""

    uniform = False

    def deviation(self, fan_in: float, fan_out: float) -> float:
        """Return the standard deviation for a parameter with these fans."""
        raise NotImplementedError

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        fan_in, fan_out = _fans(shape)
        std = self.deviation(max(fan_in, 1), max(fan_out, 1))
        if self.uniform:
            bound = math.sqrt(3) * std
            return Uniform(-bound, bound).sample(shape, dtype)
        return Normal(0.0, std).sample(shape, dtype)


class XavierNormal(_VarianceScaling):
    """Sample normally, with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    A fan that is not given follows from the parameter's shape.
    """

    def __init__(
        self,
        fan_in: float | None = None,
        fan_out: float | None = None,
        gain: float = 1.0,
        name: str | None = None,
    ) -> None:
        self.fan_in = fan_in
        self.fan_out = fan_out
        self.gain = gain

    def deviation(self, fan_in: float, fan_out: float) -> float:
        return self.gain * math.sqrt(2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out)))


class XavierUniform(XavierNormal):
    """Sample uniformly within `gain * sqrt(6 / (fan_in + fan_out))` of 0.

    A fan that is not given follows from the parameter's shape.
    """

    uniform = True


class KaimingNormal(_VarianceScaling):
    """Sample normally, with standard deviation `gain / sqrt(fan)`.

    The gain is `calculate_gain(nonlinearity, negative_slope)`. The fan is `fan_in` if that is
    given, and otherwise the parameter's "fan_in" or "fan_out", as `mode` says.
    """

    def __init__(
        self,
        fan_in: float | None = None,
        negative_slope: float = 0.0,
        nonlinearity: str = "relu",
        mode: str = "fan_in",
    ) -> None:
        if mode not in ("fan_in", "fan_out"):
            raise ValueError(
                f"{type(self).__name__}: mode must be 'fan_in' or 'fan_out', not {mode!r}."
            )
        self.fan_in = fan_in
        self.mode = mode
        self.gain = calculate_gain(nonlinearity, negative_slope)

    def deviation(self, fan_in: float, fan_out: float) -> float:
        return self.gain / math.sqrt(self.fan_in or (fan_in if self.mode == "fan_in" else fan_out))


class KaimingUniform(KaimingNormal):
    """Sample uniformly within `gain * sqrt(3 / fan)` of 0. The arguments are `KaimingNormal`'s."""

    uniform = True


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on a weight's standard deviation that makes up for an activation.

    `param` is the negative slope for "leaky_relu", by default 0.01.
    """
    slope = 0.01 if param is None else param
    gains = {
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
        "selu": 0.75,
    }
    convolutions = [f"conv{axes}d{kind}" for axes in (1, 2, 3) for kind in ("", "_transpose")]
    gains |= dict.fromkeys(("sigmoid", "linear", *convolutions), 1.0)
    if nonlinearity not in gains:
        raise ValueError(
            f"calculate_gain: no gain is known for {nonlinearity!r}; "
            f"choose from {', '.join(gains)}."
        )
    return gains[nonlinearity]


# By whether the parameter is a bias.
_global_initializers: dict[bool, Initializer | None] = {False: None, True: None}


def set_global_initializer(
    weight_init: Initializer | None, bias_init: Initializer | None = None
) -> None:
    """Replace every layer's own default, for the parameters made from now on. None restores it.

    An initializer in a parameter's `ParamAttr` still comes first.
    """
    for initializer in (weight_init, bias_init):
        if not isinstance(initializer, Initializer | None):
            raise TypeError(
                f"set_global_initializer takes initializers or None, not {initializer!r}."
            )
    _global_initializers.update({False: weight_init, True: bias_init})


def global_initializer(is_bias: bool) -> Initializer | None:
    """Return what `set_global_initializer` set for weights or for biases."""
    return _global_initializers[bool(is_bias)]
