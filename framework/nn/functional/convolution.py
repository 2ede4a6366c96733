"""Convolution and its transpose. Each is one matrix product over the input's windows."""

from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels, as_padding, channels_last, per_axis
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from framework.ops.sizes import as_sizes
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import move_axis
from prim.value import Value

__all__ = ["conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose"]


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
            f"{what}: the weight must be {layout}, but has shape {list(kernel.shape)} for an input of "
            f"{x.shape[-1]} channels and groups={groups}."
        )
    return kernel


def _finished(what: str, result: Value, bias: TensorLike, axis: int) -> Tensor:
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
    """`conv1d` or `conv2d`, by the number of spatial axes."""
    what = f"conv{axes}d"
    value, axis = channels_last(what, x, axes, data_format)
    kernel = _checked_weight(what, weight, value, groups, transposed=False)
    stride, dilation = (
        per_axis(f"{what}: stride", stride, axes),
        per_axis(f"{what}: dilation", dilation, axes),
    )
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], dilation, strict=True)]
    padding = as_padding(what, padding, value.shape[1:-1], reach, stride, axis)
    result = prim.convolution(
        value, kernel, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    return _finished(what, result, bias, axis)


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
    """`conv1d_transpose` or `conv2d_transpose`, by the number of spatial axes."""
    what = f"conv{axes}d_transpose"
    value, axis = channels_last(what, x, axes, data_format)
    kernel = _checked_weight(what, weight, value, groups, transposed=True)
    stride, dilation = (
        per_axis(f"{what}: stride", stride, axes),
        per_axis(f"{what}: dilation", dilation, axes),
    )
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], dilation, strict=True)]
    padding = as_padding(what, padding, value.shape[1:-1], reach, stride, axis)
    geometry = zip(value.shape[1:-1], stride, reach, padding, strict=True)
    least = [
        (size - 1) * step + span - before - after for size, step, span, (before, after) in geometry
    ]

    extra: Any = per_axis(f"{what}: output_padding", output_padding, axes, least=0)
    if output_size is not None:
        if any(extra):
            raise ValueError(f"{what}: give output_padding or output_size, not both.")
        wanted = as_sizes(output_size)
        extra = [
            size - low
            for size, low in zip(wanted * axes if len(wanted) == 1 else wanted, least, strict=True)
        ]
    sizes = tuple(low + more for low, more in zip(least, extra, strict=True))
    for size, more, step, gap in zip(sizes, extra, stride, dilation, strict=True):
        if (isinstance(size, int) and size < 1) or (
            isinstance(more, int) and not 0 <= more < max(step, gap)
        ):
            raise ShapeError(
                f"{what}: an output of {list(sizes)} is impossible. It must be positive, and exceed {least} by less "
                "than the stride."
            )
    start = tuple(before for before, _ in padding)
    result = prim.convolution_transpose(
        value, kernel, sizes=sizes, stride=stride, start=start, dilation=dilation, groups=groups
    )
    return _finished(what, result, bias, axis)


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
    """Cross-correlation of sequences with a weight of [out channels, in channels / groups, length]."""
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
    """Cross-correlation of images with a weight of [out channels, in channels / groups, height, width].

    `padding` is a number, one for each axis, [top, bottom, left, right], "SAME" or "VALID".
    """
    return convolve(2, x, weight, bias, stride, padding, dilation, groups, data_format)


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
    """The transpose of `conv1d`, with a weight of [in channels, out channels / groups, length]."""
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
    """The transpose of `conv2d`, with a weight of [in channels, out channels / groups, height, width]."""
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
