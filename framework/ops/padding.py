"""Padding."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_sizes, as_value, derived, value_like
from framework.ops.checking import checked
from framework.ops.gathering import gather
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import broadcast, reshaped
from prim.shapes import with_size
from prim.value import Value

__all__ = ["pad"]

_MODES = ("constant", "reflect", "replicate", "circular")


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
    """`x` with elements added before and after axes; a negative amount crops.

    `pad` holds a pair of amounts for each axis. A pair for every axis runs from the first axis,
    unless `pad_from_left_axis` is false. Fewer pairs run backwards from the last spatial axis.
    """
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    original = result = as_value(x)
    amounts = as_sizes(pad)
    for k, axis in enumerate(
        _padded_axes(original.ndim, len(amounts), data_format, pad_from_left_axis)
    ):
        before, after = amounts[2 * k : 2 * k + 2]
        if before != 0 or after != 0:
            result = _padded(result, axis, before, after, mode, value)
    return derived(result, original)


def _padded_axes(
    ndim: int, amounts: int, data_format: str | None, from_left: bool
) -> Sequence[int]:
    if amounts % 2 or amounts > 2 * ndim:
        raise ShapeError(
            f"pad needs two amounts for each of at most {ndim} axes, but has {amounts}"
        )
    if amounts == 2 * ndim:
        return range(ndim) if from_left else range(ndim)[::-1]
    channels_last = data_format is not None and data_format.upper().endswith("C")
    return range(ndim - channels_last)[::-1][: amounts // 2]


def _padded(x: Value, axis: int, before: Size, after: Size, mode: str, fill: TensorLike) -> Value:
    length = x.shape[axis]
    if isinstance(total := before + length + after, int) and total < 0:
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
    places = wrap(prim.iota(size=total, dtype=int64)) - before
    if mode == "reflect":
        period = wrap(prim.size_value(size=2 * length - 2, dtype=int64)).maximum(1)
        places = (places % period).minimum(-places % period)
    else:
        places = places % length if mode == "circular" else places.clip(0, length - 1)
    return gather(x, places, axis).value
