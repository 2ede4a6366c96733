"""Random tensors, from the stream that `seed` restarts."""

from typing import Any

import prim
from framework.core.conversion import dtype_or_default
from framework.core.random import next_key
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_shape
from prim.errors import DTypeError
from prim.op import Op

__all__ = ["normal", "rand", "randn", "uniform"]


def _draw(op: Op, shape: Any, dtype: Any) -> Tensor:
    shape, dtype = as_shape(shape), dtype_or_default(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"{op.name}: the dtype must be floating, not {dtype}.")
    return wrap(op(next_key(), shape=shape, dtype=dtype))


def rand(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Uniform draws from [0, 1)."""
    return _draw(prim.random_uniform, shape, dtype)


def randn(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Standard normal draws."""
    return _draw(prim.random_normal, shape, dtype)


def uniform(shape: Any, dtype: Any = None, min: float = -1.0, max: float = 1.0, name: str | None = None) -> Tensor:
    """Uniform draws between `min` and `max`."""
    return rand(shape, dtype) * (max - min) + min


def normal(mean: float = 0.0, std: float = 1.0, shape: Any = (), name: str | None = None) -> Tensor:
    """Normal draws."""
    return randn(shape) * std + mean
