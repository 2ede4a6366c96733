"""Resampling of sequences, images and volumes."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.adaptive_pooling import average_bins
from framework.nn.functional.arguments import channels_last, check_choice
from framework.ops import gather
from framework.ops.arguments import TensorLike, as_value, wrap_distinct
from framework.ops.checking import checked
from framework.ops.sizes import as_shape, is_sequence
from prim.dims import Size
from prim.dtypes import float64, int64
from prim.errors import ShapeError
from prim.layout import add_up, astype, expand_dims, move_axis
from prim.value import Value

__all__ = ["interpolate", "upsample"]

_SPATIAL_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
# The slope of Keys's cubic at distance 1. Paddle follows OpenCV, and Pillow when it antialiases.
_CUBIC_SLOPE = -0.75
_ANTIALIASED_CUBIC_SLOPE = -0.5


def _in_either_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Take torch's order too, as Paddle does: there the sixth argument is a flag or None."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 5 and isinstance(args[5], bool | None):
            flags = zip(("recompute_scale_factor", "antialias"), args[5:], strict=False)
            return function(*args[:5], **dict(flags), **kwargs)
        return function(*args, **kwargs)

    return call


@checked
@_in_either_order
def interpolate(
    x: TensorLike,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    name: str | None = None,
) -> Tensor:
    """Resample the spatial axes of a batch to `size`, or by `scale_factor`.

    Args:
        size: The new size: one number, or one for each spatial axis.
        scale_factor: The factor on each size, given likewise. The new size is rounded down.
        mode: "nearest"; "linear", "bilinear" or "trilinear" for 1, 2 or 3 spatial axes; "bicubic"
            for 2; or "area", which is adaptive average pooling.
        align_corners: Whether the first and last samples stay in place. Otherwise the outer edges
            of their cells do or, in a linear mode with `align_mode=1`, the first sample alone.
        data_format: Where the channels are. By default they follow the batch axis.
        recompute_scale_factor: Whether samples are placed by the ratio of the rounded sizes, in
            place of `scale_factor` itself.
        antialias: Whether "bilinear" or "bicubic" widens its filter when it shrinks an image.
    """
    mode = mode.lower()
    given = as_value(x)
    _check_options(mode, align_corners, align_mode, antialias)
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give one of size and scale_factor.")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor needs scale_factor, not size.")
    axes = _SPATIAL_AXES.get(mode, min(max(given.ndim - 2, 1), 3))
    data_format = data_format or ("NCW", "NCHW", "NCDHW")[axes - 1]
    value, channels = channels_last("interpolate", given, axes, data_format.upper())
    for axis, (count, factor) in enumerate(_targets(value.shape[1:-1], size, scale_factor), 1):
        length = value.shape[axis]
        # Kept as a fraction, since multiplying first keeps a position that is a whole number exact.
        old, new = (length, count) if factor is None or recompute_scale_factor else (1, factor)
        if mode == "area":
            value = average_bins(value, axis, int(count))
            continue
        if antialias:
            if align_corners:
                old, new = (length - 1, count - 1) if count != 1 else (0, 1)
            value = _sample_antialiased(value, axis, int(count), int(old) / float(new), mode)
            continue
        steps = wrap(prim.iota(size=count, dtype=float64))
        if mode == "nearest":
            nearest = (steps * old / new).clip(max=length - 1).astype(int64)
            value = gather(value, nearest, axis).value
            continue
        if align_corners:
            positions = steps * (length - 1) / wrap(as_value(count - 1)).maximum(1)
        elif align_mode and mode != "bicubic":
            positions = steps * old / new
        else:
            positions = (steps + 0.5) * old / new - 0.5
        value = (_sample_cubic if mode == "bicubic" else _sample_linear)(value, axis, positions)
    return wrap_distinct(move_axis(value, -1, channels), given)


@checked
def upsample(
    x: TensorLike,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Apply `interpolate`, under its older name."""
    return interpolate(x, size, scale_factor, mode, align_corners, align_mode, data_format)


def _check_options(mode: str, align_corners: bool, align_mode: int, antialias: bool) -> None:
    check_choice("interpolate: mode", mode, ("nearest", "area", *_SPATIAL_AXES))
    if align_mode not in (0, 1) or (align_corners and mode == "nearest"):
        raise ValueError(
            "interpolate: align_mode must be 0 or 1, and align_corners needs a linear mode."
        )
    if antialias:
        check_choice("interpolate: with antialias, mode", mode, ("bilinear", "bicubic"))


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


def _cubic(distance: Any, slope: float) -> tuple[Any, Any]:
    """Evaluate the two pieces of Keys's cubic: for distances up to 1, and from 1 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) * (distance - 2)
    return near, far


def _weighted_slices(x: Value, axis: int, indices: TensorLike, weights: TensorLike) -> Value:
    factors = expand_dims(astype(as_value(weights), x.dtype), range(1, x.ndim - axis))
    return gather(x, indices, axis).value * factors


def _sample_cubic(x: Value, axis: int, positions: Tensor) -> Value:
    """Interpolate from the four nearest elements along `axis`, repeating those at its ends."""
    terms = []
    for offset in (-1, 0, 1, 2):
        neighbours = positions.floor() + offset
        near, far = _cubic((positions - neighbours).abs(), _CUBIC_SLOPE)
        indices = neighbours.clip(0, x.shape[axis] - 1).astype(int64)
        terms.append(_weighted_slices(x, axis, indices, near if offset in (0, 1) else far))
    return add_up(terms)


def _sample_antialiased(x: Value, axis: int, count: int, step: float, mode: str) -> Value:
    """Take `count` samples that are `step` elements apart, with a filter at least that wide.

    The part of the filter that falls inside the axis is scaled to sum to 1.
    """
    length = int(x.shape[axis])
    stretch = max(step, 1)
    radius = stretch * (2 if mode == "bicubic" else 1)
    positions = (np.arange(count) + 0.5) * step - 0.5
    indices = np.floor(positions - radius) + 1 + np.arange(math.ceil(2 * radius))[:, None]
    distance = np.abs(indices - positions) / stretch
    if mode == "bicubic":
        near, far = _cubic(distance, _ANTIALIASED_CUBIC_SLOPE)
        weights = np.select([distance < 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    weights *= (indices >= 0) & (indices < length)
    weights /= weights.sum(0)
    taps = zip(indices.clip(0, length - 1).astype(int64), weights, strict=True)
    return add_up([_weighted_slices(x, axis, *tap) for tap in taps])
