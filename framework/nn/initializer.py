"""Rules for a parameter's first value. An instance can be reused, and `init(param)` overwrites in place."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.static import default_startup_program, static_program
from prim.dtypes import DType
from prim.errors import ShapeError
from prim.operand import recording

__all__ = [
    "Assign",
    "Constant",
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
]


class Initializer:
    """A subclass implements `sample`."""

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """A first value of this shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must implement sample(shape, dtype).")

    def __call__(self, param: Tensor, block: Any = None) -> None:
        """Overwrite `param`: now or, in static mode, when the startup program runs."""
        with recording(None if static_program() is None else default_startup_program()):
            param.overwrite(self.sample(param.shape, param.dtype).value)


class Constant(Initializer):
    """One value everywhere."""

    def __init__(self, value: float = 0.0) -> None:
        self.value = value

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.to_tensor(np.full(shape, self.value, dtype))


class Assign(Initializer):
    """A copy of an array, a list or a tensor."""

    def __init__(self, value: Any, name: str | None = None) -> None:
        with recording(None):
            self.value = np.array(value)

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        if self.value.shape != tuple(shape) and (
            self.value.ndim > 1 or self.value.size != math.prod(shape)
        ):
            raise ShapeError(
                f"Assign: the value has shape {list(self.value.shape)}, the parameter {list(shape)}."
            )
        return ops.to_tensor(self.value.reshape(shape), dtype)


class Uniform(Initializer):
    """Uniform draws between `low` and `high`."""

    def __init__(self, low: float = -1.0, high: float = 1.0, name: str | None = None) -> None:
        self.low, self.high = low, high

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.uniform(shape, dtype, self.low, self.high)


class Normal(Initializer):
    """Normal draws."""

    def __init__(self, mean: float = 0.0, std: float = 1.0, name: str | None = None) -> None:
        self.mean, self.std = mean, std

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return ops.randn(shape, dtype) * self.std + self.mean


class TruncatedNormal(Initializer):
    """Normal draws that lie between `a` and `b`."""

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
        self.mean, self.std, self.a, self.b = mean, std, a, b

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        from scipy.special import ndtr, ndtri

        low, high = (ndtr((bound - self.mean) / self.std) for bound in (self.a, self.b))
        with recording(None):
            quantiles = ops.uniform(shape, "float64", low, high).numpy()
        return ops.to_tensor(
            np.clip(self.mean + self.std * ndtri(quantiles), self.a, self.b), dtype
        )


class Orthogonal(Initializer):
    """A random matrix with orthonormal rows or columns; the axes after the first count as one."""

    def __init__(self, gain: float = 1.0, name: str | None = None) -> None:
        self.gain = gain

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        if len(shape) < 2:
            raise ShapeError(
                f"Orthogonal needs at least 2 dimensions, but the parameter has shape {list(shape)}."
            )
        rows, columns = shape[0], math.prod(shape[1:])
        with recording(None):
            q, r = np.linalg.qr(
                ops.randn([max(rows, columns), min(rows, columns)], "float64").numpy()
            )
        q = q * np.sign(np.diag(r))  # Without this the distribution is not uniform.
        return ops.to_tensor(self.gain * (q if rows >= columns else q.T).reshape(shape), dtype)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    """A matrix is [in, out]; a convolution's kernel is [out, in, *window]."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


class _Scaled(Initializer):
    """Draws with mean 0 and a deviation that follows from the shape."""

    uniform = False

    def deviation(self, fan_in: float, fan_out: float) -> float:
        raise NotImplementedError

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        std = self.deviation(*(max(fan, 1) for fan in _fans(shape)))
        bound = math.sqrt(3) * std
        return (Uniform(-bound, bound) if self.uniform else Normal(0.0, std)).sample(shape, dtype)


class XavierNormal(_Scaled):
    """Normal draws with deviation gain * sqrt(2 / (fan_in + fan_out))."""

    def __init__(
        self,
        fan_in: float | None = None,
        fan_out: float | None = None,
        gain: float = 1.0,
        name: str | None = None,
    ) -> None:
        self.fan_in, self.fan_out, self.gain = fan_in, fan_out, gain

    def deviation(self, fan_in: float, fan_out: float) -> float:
        return self.gain * math.sqrt(2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out)))


class XavierUniform(XavierNormal):
    """Uniform draws within gain * sqrt(6 / (fan_in + fan_out))."""

    uniform = True


class KaimingNormal(_Scaled):
    """Normal draws with deviation gain / sqrt(fan), where the gain is that of `nonlinearity`."""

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
        self.fan_in, self.mode, self.gain = (
            fan_in,
            mode,
            calculate_gain(nonlinearity, negative_slope),
        )

    def deviation(self, fan_in: float, fan_out: float) -> float:
        return self.gain / math.sqrt(self.fan_in or (fan_in if self.mode == "fan_in" else fan_out))


class KaimingUniform(KaimingNormal):
    """Uniform draws within gain * sqrt(3 / fan)."""

    uniform = True


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for an activation. `param` is leaky_relu's slope."""
    slope = 0.01 if param is None else param
    gains = {
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
        "selu": 0.75,
    }
    gains |= dict.fromkeys(
        ("sigmoid", "linear", "conv1d", "conv2d", "conv1d_transpose", "conv2d_transpose"), 1.0
    )
    if nonlinearity not in gains:
        raise ValueError(
            f"calculate_gain: no gain is known for {nonlinearity!r}; choose from {', '.join(gains)}."
        )
    return gains[nonlinearity]
