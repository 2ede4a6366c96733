"""Arguments that several network functions share."""

from collections.abc import Sequence
from typing import Any

from framework.ops.arguments import TensorLike, as_floating
from framework.ops.sizes import as_sizes
from prim.composites.convolution import Ints, Padding
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, move_axis, reshaped
from prim.shapes import Shape
from prim.value import Value

_CHANNELS_FIRST, _CHANNELS_LAST = (
    ("NC", "NCL", "NCW", "NCHW", "NCDHW"),
    ("NLC", "NWC", "NHWC", "NDHWC"),
)


def channel_axis(data_format: str, ndim: int) -> int:
    """The axis that holds the channels."""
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
    """A vector with one entry for each channel of `x`, in its dtype and shaped to broadcast against it."""
    if vector.ndim != 1 or not may_equal(vector.shape[0], x.shape[axis]):
        raise ShapeError(
            f"{what} has shape {list(vector.shape)}, but the input, of shape {list(x.shape)}, "
            f"has {x.shape[axis]} channels along axis {axis}."
        )
    return reshaped(astype(vector, x.dtype), (*vector.shape, *[1] * (x.ndim - axis - 1)))


def check_choice(what: str, choice: Any, allowed: Sequence[str]) -> None:
    """Refuse a misspelt option."""
    if choice not in allowed:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, allowed))}, not {choice!r}.")


def channels_last(what: str, x: TensorLike, axes: int, data_format: str) -> tuple[Value, int]:
    """A batch with `axes` spatial axes as [batch, *sizes, channels], and where its channels were."""
    value = as_floating(x)
    if value.ndim != axes + 2:
        raise ShapeError(
            f"{what}: the input must have {axes + 2} dimensions ({data_format}), but has shape {list(value.shape)}."
        )
    axis = channel_axis(data_format, value.ndim)
    return move_axis(value, axis, -1), axis


def per_axis(what: str, setting: Any, axes: int, least: int = 1) -> Ints:
    """One whole number for each spatial axis, from one for all or a sequence."""
    numbers = tuple(map(int, as_sizes(setting)))
    if len(numbers) not in (1, axes) or min(numbers) < least:
        raise ValueError(
            f"{what} must be one number or {axes}, each at least {least}, but is {setting!r}."
        )
    return numbers * axes if len(numbers) == 1 else numbers


def as_padding(
    what: str, padding: Any, sizes: Shape, reach: Sequence[int], stride: Ints, axis: int
) -> Padding:
    """A (before, after) pair for each spatial axis, from any of Paddle's spellings.

    `reach` is how many elements a window spans, and `axis` is where the caller's channels are.
    """
    axes = len(sizes)
    if isinstance(padding, str):
        check_choice(f"{what}: padding", padding.upper(), ("SAME", "VALID"))
        if padding.upper() == "VALID":
            return ((0, 0),) * axes
        geometry = zip(sizes, reach, stride, strict=True)
        totals = [
            max(span - (0 if step == 1 else (int(size) - 1) % step) - 1, 0)
            for size, span, step in geometry
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    if isinstance(padding, Sequence) and all(isinstance(pair, Sequence) for pair in padding):
        pairs = list(padding)
        if len(pairs) == axes + 2 and (any(pairs.pop(axis)) or any(pairs.pop(0))):
            raise ValueError(
                f"{what}: the batch and channel axes cannot be padded, but padding is {padding!r}."
            )
        padding = [size for pair in pairs for size in pair]
    if isinstance(padding, Sequence) and len(padding) == 2 * axes:
        flat = per_axis(f"{what}: padding", padding, 2 * axes, least=0)
        return tuple(zip(flat[::2], flat[1::2], strict=True))
    return tuple((size, size) for size in per_axis(f"{what}: padding", padding, axes, least=0))
