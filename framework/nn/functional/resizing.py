"""Resampling of sequences, images and volumes."""

from fractions import Fraction
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import channels_last, check_choice
from framework.ops import gather
from framework.ops.arguments import TensorLike, as_value, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import as_shape, is_sequence
from prim.dims import Size
from prim.dtypes import float64, int64
from prim.errors import ShapeError
from prim.layout import astype, expand_dims, move_axis
from prim.value import Value

__all__ = ["interpolate"]

_SPATIAL_AXES = {"linear": 1, "bilinear": 2, "trilinear": 3}


@checked
def interpolate(
    x: TensorLike,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> Tensor:
    """Resample the spatial axes of a batch to `size`, or by `scale_factor`.

    Args:
        size: The new size: one number, or one for each spatial axis.
        scale_factor: The factor on each size, given likewise. The new size is rounded down.
        mode: "nearest", or "linear", "bilinear" or "trilinear" for 1, 2 or 3 spatial axes.
        align_corners: Whether the first and last samples stay in place. Otherwise the outer edges
            of their cells do or, with `align_mode=1`, the first sample alone.
        data_format: Where the channels are. By default they follow the batch axis.
    """
    mode = mode.lower()
    given = as_value(x)
    check_choice("interpolate: mode", mode, ("nearest", *_SPATIAL_AXES))
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give one of size and scale_factor.")
    if align_mode not in (0, 1) or (align_corners and mode == "nearest"):
        raise ValueError(
            "interpolate: align_mode must be 0 or 1, and align_corners needs a linear mode."
        )
    axes = _SPATIAL_AXES.get(mode, min(max(given.ndim - 2, 1), 3))
    data_format = data_format or ("NCW", "NCHW", "NCDHW")[axes - 1]
    value, channels = channels_last("interpolate", given, axes, data_format)
    for axis, (count, factor) in enumerate(_targets(value.shape[1:-1], size, scale_factor), 1):
        length = value.shape[axis]
        steps = wrap(prim.iota(size=count, dtype=float64))
        # Multiplying first keeps a position that is a whole number exact.
        old, new = (length, count) if factor is None else (1, factor)
        if mode == "nearest":
            nearest = (steps * old / new).clip(max=length - 1).astype(int64)
            value = gather(value, nearest, axis).value
            continue
        if align_corners:
            positions = steps * (length - 1) / wrap(as_value(count - 1)).maximum(1)
        elif align_mode:
            positions = steps * old / new
        else:
            positions = (steps + 0.5) * old / new - 0.5
        value = _sample_linear(value, axis, positions)
    return wrap_distinct(move_axis(value, -1, channels), given)


def _targets(
    lengths: tuple[Size, ...], size: Any, scale_factor: Any
) -> list[tuple[Size, float | None]]:
    """Return the new length of each axis, with its scale factor if one was given."""
    setting = scale_factor if size is None else size
    each = list(setting) if is_sequence(setting) else [setting] * len(lengths)
    if len(each) != len(lengths):
        raise ShapeError(f"{setting!r} must be one number or {len(lengths)}")
    factors = [float(item) if size is None else None for item in each]
    if size is None:
        each = list(map(_scaled_length, lengths, map(float, each)))
    counts = as_shape(each)
    if 0 in counts or 0 in lengths:
        raise ShapeError(f"{list(lengths)} cannot be resampled to {list(counts)}")
    return list(zip(counts, factors, strict=True))


def _scaled_length(length: Size, factor: float) -> Size:
    # As a fraction, so that a length not known until run time rounds as a known one does.
    numerator, denominator = Fraction(factor).limit_denominator(2**16).as_integer_ratio()
    return length * numerator // denominator


def _sample_linear(x: Value, axis: int, positions: Tensor) -> Value:
    """Interpolate linearly at fractional positions along `axis`, clamped to its ends."""
    last = x.shape[axis] - 1
    positions = positions.clip(0, last)
    low, high = (
        gather(x, rounded.astype(int64), axis).value
        for rounded in (positions.floor(), positions.ceil())
    )
    weights = astype(positions.frac().value, x.dtype)
    return prim.lerp(low, high, expand_dims(weights, range(1, x.ndim - axis)))
