"""Padding."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_value, value_like, wrap_distinct
from framework.ops.checking import checked
from framework.ops.gathering import gather
from framework.ops.sizes import as_sizes
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import broadcast, reshaped
from prim.shapes import with_size
from prim.value import Value

__all__ = ["pad"]

MODES = ("constant", "reflect", "replicate", "circular")


@checked
def pad(
    x: TensorLike,
    pad: Any,
    mode: str = "constant",
    value: TensorLike = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
    name: str | None = None,
) -> Tensor:
    """Add elements before and after some axes of `x`. A negative amount crops.

    `pad` is a flat list with a (before, after) pair for each padded axis. If every axis has a pair,
    they run from the first axis, or from the last if `pad_from_left_axis` is false. Fewer pairs run
    backwards from the last axis, skipping it if `data_format` ends in "C".

    `mode` is "constant" (fill with `value`), "reflect" (mirror, without repeating the edge),
    "replicate" (repeat the edge) or "circular" (wrap around).
    """
    if mode not in MODES:
        raise ValueError(f"pad: mode must be one of {', '.join(MODES)}, not {mode!r}.")
    original = result = as_value(x)
    amounts = as_sizes(pad)
    axes = _padded_axes(original.ndim, len(amounts), data_format, pad_from_left_axis)
    for k, axis in enumerate(axes):
        before, after = amounts[2 * k : 2 * k + 2]
        if before != 0 or after != 0:
            result = _pad_axis(result, axis, before, after, mode, value)
    return wrap_distinct(result, original)


def _padded_axes(
    ndim: int, amounts: int, data_format: str | None, from_left: bool
) -> Sequence[int]:
    """Return the axis that each pair of amounts belongs to."""
    if amounts % 2 or amounts > 2 * ndim:
        raise ShapeError(
            f"pad needs two amounts for each of at most {ndim} axes, but has {amounts}"
        )
    if amounts == 2 * ndim:
        return range(ndim) if from_left else range(ndim)[::-1]
    channels_last = data_format is not None and data_format.upper().endswith("C")
    return range(ndim - channels_last)[::-1][: amounts // 2]


def _pad_axis(x: Value, axis: int, before: Size, after: Size, mode: str, fill: TensorLike) -> Value:
    length = x.shape[axis]
    total = before + length + after
    if isinstance(total, int) and total < 0:
        raise ShapeError(
            f"amounts {before} and {after} crop more than the {length} elements of axis {axis}"
        )
    if mode == "constant":
        head, tail = (
            0 if isinstance(amount, int) and amount < 0 else amount for amount in (before, after)
        )
        filler = reshaped(value_like(fill, x), ())
        first, last = (broadcast(filler, with_size(x.shape, axis, size)) for size in (head, tail))
        padded = prim.concat(first, x, last, axis=axis)
        if (head, tail) == (before, after):
            return padded
        return prim.slice_axis(padded, axis=axis, start=head - before, size=total, step=1)
    positions = wrap(prim.iota(size=total, dtype=int64)) - before
    if mode == "reflect":
        period = wrap(prim.size_value(size=2 * length - 2, dtype=int64)).maximum(1)
        positions = (positions % period).minimum(-positions % period)
    elif mode == "circular":
        positions = positions % length
    else:
        positions = positions.clip(0, length - 1)
    return gather(x, positions, axis).value
