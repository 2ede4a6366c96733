"""Arguments that several network functions share."""

from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import reshaped
from prim.operand import Value

_CHANNELS_FIRST, _CHANNELS_LAST = ("NC", "NCL", "NCW", "NCHW", "NCDHW"), ("NLC", "NWC", "NHWC", "NDHWC")


def channel_axis(data_format: str, ndim: int) -> int:
    """The axis that holds the channels."""
    if data_format not in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
        raise ValueError(f"data_format must be one of {_CHANNELS_FIRST + _CHANNELS_LAST}, not {data_format!r}.")
    if ndim < 2:
        raise ShapeError(f"The input needs a batch axis and a channel axis, but has {ndim} dimensions.")
    return 1 if data_format in _CHANNELS_FIRST else ndim - 1


def along_channels(what: str, vector: Value, x: Value, axis: int) -> Value:
    """A vector with one entry for each channel of `x`, shaped to broadcast against it."""
    if vector.ndim != 1 or not may_equal(vector.shape[0], x.shape[axis]):
        raise ShapeError(
            f"{what} has shape {list(vector.shape)}, but the input, of shape {list(x.shape)}, "
            f"has {x.shape[axis]} channels along axis {axis}."
        )
    return reshaped(vector, (*vector.shape, *[1] * (x.ndim - axis - 1)))
