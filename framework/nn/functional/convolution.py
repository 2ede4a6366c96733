"""Convolution and its transpose. Each is one matrix product over the input's windows."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import (
    along_channels,
    as_padding,
    channels_last,
    per_axis,
    window_spans,
)
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from framework.ops.sizes import as_sizes
from prim.composites.convolution import Ints
from prim.dims import Size, may_equal
from prim.errors import ShapeError
from prim.layout import move_axis
from prim.value import Value

__all__ = ["conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose"]


def _checked_weight(
    what: str, weight: TensorLike, x: Value, groups: int, transposed: bool
) -> Value:
    kernel = as_value(weight)
    layout = (
        "[in channels, out channels / groups, *window]"
        if transposed
        else "[out channels, in channels / groups, *window]"
    )
    if (
        kernel.ndim != x.ndim
        or groups < 1
        or kernel.shape[0] % groups
        or not may_equal(kernel.shape[0] if transposed else kernel.shape[1] * groups, x.shape[-1])
    ):
        raise ShapeError(
            f"{what}: the weight must be {layout}, "
            f"but has shape {list(kernel.shape)} for an input of "
            f"{x.shape[-1]} channels and groups={groups}."
        )
    return kernel


def _finish(what: str, result: Value, bias: TensorLike, axis: int) -> Tensor:
    """Add the bias to a channels-last result, and move the channels back to `axis`."""
    if bias is not None:
        result = result + along_channels(f"{what}: bias", as_value(bias), result, result.ndim - 1)
    return wrap(move_axis(result, -1, axis))


def convolve(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    data_format: str,
) -> Tensor:
    """Compute `conv1d`, `conv2d` or `conv3d`, according to the number of spatial `axes`."""
    what = f"conv{axes}d"
    value, axis = channels_last(what, x, axes, data_format)
    kernel = _checked_weight(what, weight, value, groups, transposed=False)
    stride = per_axis(f"{what}: stride", stride, axes)
    dilation = per_axis(f"{what}: dilation", dilation, axes)
    spans = window_spans(kernel.shape[2:], dilation)
    padding = as_padding(what, padding, value.shape[1:-1], spans, stride, axis)
    result = prim.convolution(
        value, kernel, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    return _finish(what, result, bias, axis)


def convolve_transposed(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
    output_size: Any,
    data_format: str,
) -> Tensor:
    """Compute `conv1d_transpose` or a sibling, according to the number of spatial `axes`."""
    what = f"conv{axes}d_transpose"
    value, axis = channels_last(what, x, axes, data_format)
    kernel = _checked_weight(what, weight, value, groups, transposed=True)
    stride = per_axis(f"{what}: stride", stride, axes)
    dilation = per_axis(f"{what}: dilation", dilation, axes)
    spans = window_spans(kernel.shape[2:], dilation)
    padding = as_padding(what, padding, value.shape[1:-1], spans, stride, axis)
    geometry = zip(value.shape[1:-1], stride, spans, padding, strict=True)
    smallest = [
        (size - 1) * step + span - before - after for size, step, span, (before, after) in geometry
    ]
    sizes = _output_sizes(what, smallest, output_padding, output_size, stride, dilation)
    start = tuple(before for before, _ in padding)
    result = prim.convolution_transpose(
        value, kernel, sizes=sizes, stride=stride, start=start, dilation=dilation, groups=groups
    )
    return _finish(what, result, bias, axis)


def _output_sizes(
    what: str,
    smallest: list[Size],
    output_padding: Any,
    output_size: Any,
    stride: Ints,
    dilation: Ints,
) -> tuple[Size, ...]:
    """Choose a transposed convolution's output sizes, which a stride above 1 leaves open."""
    axes = len(smallest)
    extra: Sequence[Size] = per_axis(f"{what}: output_padding", output_padding, axes, minimum=0)
    if output_size is not None:
        if any(extra):
            raise ValueError(f"{what}: give output_padding or output_size, not both.")
        requested = as_sizes(output_size)
        if len(requested) == 1:
            requested *= axes
        extra = [size - low for size, low in zip(requested, smallest, strict=True)]
    sizes = tuple(low + more for low, more in zip(smallest, extra, strict=True))
    for size, more, step, gap in zip(sizes, extra, stride, dilation, strict=True):
        is_empty = isinstance(size, int) and size < 1
        out_of_range = isinstance(more, int) and not 0 <= more < max(step, gap)
        if is_empty or out_of_range:
            raise ShapeError(
                f"{what}: an output of {list(sizes)} is impossible. "
                f"It must be positive, and exceed {smallest} by less than the stride."
            )
    return sizes


@checked
def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCL",
    name: str | None = None,
) -> Tensor:
    """Cross-correlate a batch of sequences with `weight`.

    `weight` is [out channels, in channels / groups, length], and `data_format` is "NCL" or "NLC".
    The other arguments are those of `conv2d`.
    """
    return convolve(1, x, weight, bias, stride, padding, dilation, groups, data_format)


@checked
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Cross-correlate a batch of images with `weight`.

    Args:
        weight: The kernels, as [out channels, in channels / groups, height, width].
        bias: A value to add to each output channel.
        stride: The step between windows: one number, or one for each axis.
        padding: The zeros around each image: one number, one for each axis, [top, bottom, left,
            right], "SAME" or "VALID".
        dilation: The step between the elements of a window: one number, or one for each axis.
        groups: The number of groups of channels. An output channel reads only its own group.
        data_format: "NCHW", or "NHWC" for channels last.
    """
    return convolve(2, x, weight, bias, stride, padding, dilation, groups, data_format)


@checked
def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Tensor:
    """Cross-correlate a batch of volumes with `weight`.

    `weight` is `[out channels, in channels / groups, *window]`, and `data_format` is "NCDHW"
    or "NDHWC". The other arguments are those of `conv2d`.
    """
    return convolve(3, x, weight, bias, stride, padding, dilation, groups, data_format)


@checked
def conv1d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_size: Any = None,
    data_format: str = "NCL",
    name: str | None = None,
) -> Tensor:
    """Apply the transpose of `conv1d`, which is its gradient with respect to the input.

    `weight` is [in channels, out channels / groups, length]. The other arguments are those of
    `conv2d_transpose`, but `groups` comes before `dilation`.
    """
    return convolve_transposed(
        1,
        x,
        weight,
        bias,
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        output_size,
        data_format,
    )


@checked
def conv2d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Apply the transpose of `conv2d`, which is its gradient with respect to the input.

    `weight` is [in channels, out channels / groups, height, width]. With a stride above 1, several
    output sizes fit: `output_padding` adds to the smallest, or `output_size` names one. The other
    arguments are those of `conv2d`.
    """
    return convolve_transposed(
        2,
        x,
        weight,
        bias,
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        output_size,
        data_format,
    )


@checked
def conv3d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_size: Any = None,
    data_format: str = "NCDHW",
    name: str | None = None,
) -> Tensor:
    """Apply the transpose of `conv3d`, which is its gradient with respect to the input.

    `weight` is `[in channels, out channels / groups, *window]`. The other arguments are those of
    `conv2d_transpose`, but `groups` comes before `dilation`.
    """
    return convolve_transposed(
        3,
        x,
        weight,
        bias,
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        output_size,
        data_format,
    )
