"""Which frequency lies where in a spectrum."""

from typing import Any

import prim
from framework.core.conversion import dtype_or_default
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, value_like, wrap_distinct
from framework.ops.checking import checked, factory
from framework.ops.sizes import Axis, as_axes, as_single_size
from prim.dims import Size
from prim.dtypes import float64, int64
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.shapes import Type, normalise_axes
from prim.value import Value

__all__ = ["fftfreq", "fftshift", "ifftshift", "rfftfreq"]


def _point_count(n: Any) -> Size:
    count = as_single_size(n)
    if isinstance(count, int) and count < 1:
        raise ShapeError(f"n must be at least 1, not {count}")
    return count


def _per_unit(cycles: Value, count: Size, spacing: TensorLike, dtype: Any) -> Tensor:
    """Turn the numbers of cycles in the whole signal into frequencies."""
    dtype = dtype_or_default(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"frequencies need a floating dtype, not {dtype}")
    if isinstance(spacing, int | float) and spacing == 0:
        raise ValueError("The spacing d of the points cannot be 0.")
    period = value_like(spacing, Type((), float64)) * prim.size_value(size=count, dtype=float64)
    return wrap(astype(prim.divide(astype(cycles, float64), period), dtype))


@factory
def fftfreq(n: int, d: TensorLike = 1.0, dtype: Any = None, name: str | None = None) -> Tensor:
    """List the frequencies of `fft` for `n` points `d` apart: from 0 up, then the negative ones."""
    count = _point_count(n)
    steps = prim.iota(size=count, dtype=int64)
    total = prim.size_value(size=count, dtype=int64)
    return _per_unit(prim.select(2 * steps < total, steps, steps - total), count, d, dtype)


@factory
def rfftfreq(n: int, d: TensorLike = 1.0, dtype: Any = None, name: str | None = None) -> Tensor:
    """List the `n // 2 + 1` frequencies of `rfft` for `n` points `d` apart."""
    count = _point_count(n)
    return _per_unit(prim.iota(size=count // 2 + 1, dtype=int64), count, d, dtype)


def _halves_swapped(x: TensorLike, axes: Axis, longer_first: bool) -> Tensor:
    given = value = as_value(x)
    for axis in normalise_axes(None if axes is None else as_axes(axes), value.ndim):
        size = value.shape[axis]
        cut = (size + longer_first) // 2
        first = prim.slice_axis(value, axis=axis, start=0, size=cut, step=1)
        second = prim.slice_axis(value, axis=axis, start=cut, size=size - cut, step=1)
        value = prim.concat(second, first, axis=axis)
    return wrap_distinct(value, given)


@checked
def fftshift(x: TensorLike, axes: Axis = None, name: str | None = None) -> Tensor:
    """Move frequency 0 to the middle of `axes`, by default all, so that the frequencies rise."""
    return _halves_swapped(x, axes, longer_first=True)


@checked
def ifftshift(x: TensorLike, axes: Axis = None, name: str | None = None) -> Tensor:
    """Undo `fftshift`."""
    return _halves_swapped(x, axes, longer_first=False)
