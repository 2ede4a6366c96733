"""Checks and conversions of the arguments that several network functions share."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.ops.arguments import TensorLike, as_floating
from framework.ops.sizes import as_sizes
from framework.programs.mode import training_flag
from prim.composites.convolution import Ints, Padding
from prim.dims import Size, may_equal
from prim.errors import ShapeError
from prim.layout import astype, move_axis, reshaped
from prim.shapes import Shape
from prim.value import Value

_CHANNELS_FIRST = ("NC", "NCL", "NCW", "NCHW", "NCDHW")
_CHANNELS_LAST = ("NLC", "NWC", "NHWC", "NDHWC")


def channel_axis(data_format: str, ndim: int) -> int:
    """Return the axis that holds the channels under `data_format`."""
    if data_format not in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
        raise ValueError(
            f"data_format must be one of {_CHANNELS_FIRST + _CHANNELS_LAST}, not {data_format!r}."
        )
    if ndim < 2:
        raise ShapeError(
            f"The input needs a batch axis and a channel axis, but has {ndim} dimensions."
        )
    return 1 if data_format in _CHANNELS_FIRST else ndim - 1


def along_channels(what: str, vector: Value, x: Value, axis: int) -> Value:
    """Cast and reshape a vector of per-channel values so that it broadcasts against `x`."""
    if vector.ndim != 1 or not may_equal(vector.shape[0], x.shape[axis]):
        raise ShapeError(
            f"{what} has shape {list(vector.shape)}, but the input, of shape {list(x.shape)}, "
            f"has {x.shape[axis]} channels along axis {axis}."
        )
    return reshaped(astype(vector, x.dtype), (*vector.shape, *[1] * (x.ndim - axis - 1)))


def check_choice(what: str, choice: Any, allowed: Sequence[str]) -> None:
    """Raise a `ValueError` unless `choice` is one of `allowed`."""
    if choice not in allowed:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, allowed))}, not {choice!r}.")


def in_training(value: Value, otherwise: Value) -> Value:
    """Return `value`, for which a Program that is cloned `for_test` takes `otherwise`."""
    flag = training_flag()
    return value if flag is True else prim.select(flag, value, otherwise)


def check_rank(what: str, x: Value, axes: int, data_format: str) -> None:
    """Raise a `ShapeError` unless `x` has a batch, channels and this many spatial `axes`."""
    if x.ndim != axes + 2:
        raise ShapeError(
            f"{what}: the input must have {axes + 2} dimensions ({data_format}), "
            f"but has shape {list(x.shape)}."
        )


def channels_last(what: str, x: TensorLike, axes: int, data_format: str) -> tuple[Value, int]:
    """Rearrange `x` as [batch, *sizes, channels]. Also return where its channels were.

    `axes` is the number of spatial axes that `x` must have.
    """
    value = as_floating(x)
    check_rank(what, value, axes, data_format)
    axis = channel_axis(data_format, value.ndim)
    return move_axis(value, axis, -1), axis


def per_axis(what: str, setting: Any, axes: int, minimum: int = 1) -> Ints:
    """Convert one int, or a sequence of them, to an int for each spatial axis."""
    numbers = tuple(map(int, as_sizes(setting)))
    if len(numbers) not in (1, axes) or min(numbers) < minimum:
        raise ValueError(
            f"{what} must be one number or {axes}, each at least {minimum}, but is {setting!r}."
        )
    return numbers * axes if len(numbers) == 1 else numbers


def window_spans(window: Sequence[int], dilation: Ints) -> list[int]:
    """Return how many input elements a dilated window spans along each axis."""
    return [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]


def as_padding(
    what: str, padding: Any, sizes: Shape, spans: Sequence[int], stride: Ints, axis: int
) -> Padding:
    """Convert any of Paddle's spellings to a (before, after) pair for each spatial axis.

    `spans` is how many elements a window spans, and `axis` is where the caller's channels are.
    """
    axes = len(sizes)
    if isinstance(padding, str):
        check_choice(f"{what}: padding", padding.upper(), ("SAME", "VALID"))
        if padding.upper() == "VALID":
            return ((0, 0),) * axes
        return tuple(_same_padding(*each) for each in zip(sizes, spans, stride, strict=True))
    if isinstance(padding, Sequence) and all(isinstance(pair, Sequence) for pair in padding):
        pairs = list(padding)
        if len(pairs) == axes + 2 and (any(pairs.pop(axis)) or any(pairs.pop(0))):
            raise ValueError(
                f"{what}: the batch and channel axes cannot be padded, but padding is {padding!r}."
            )
        padding = [size for pair in pairs for size in pair]
    if isinstance(padding, Sequence) and len(padding) == 2 * axes:
        flat = per_axis(f"{what}: padding", padding, 2 * axes, minimum=0)
        return tuple(zip(flat[::2], flat[1::2], strict=True))
    return tuple((size, size) for size in per_axis(f"{what}: padding", padding, axes, minimum=0))


def _same_padding(size: Size, span: int, step: int) -> tuple[int, int]:
    """Pad one axis so that it has ceil(size / step) windows. An odd element goes at the end."""
    # A step of 1 leaves nothing over, so the size need not be known.
    left_over = 0 if step == 1 else (int(size) - 1) % step
    total = max(span - left_over - 1, 0)
    return total // 2, total - total // 2
