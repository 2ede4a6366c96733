"""Convolution layers."""

import math
from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.nn.functional.arguments import (
    as_padding,
    channel_axis,
    channels_last,
    check_choice,
    per_axis,
    window_spans,
)
from framework.nn.functional.convolution import convolve, convolve_transposed
from framework.nn.initializer import Normal
from framework.nn.layer import Layer

__all__ = ["Conv1D", "Conv1DTranspose", "Conv2D", "Conv2DTranspose", "Conv3D", "Conv3DTranspose"]


class _ConvBase(Layer):
    """The settings that a convolution and its transpose share."""

    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
        data_format: str | None,
        dtype: Any = None,
    ) -> None:
        super().__init__(dtype=dtype)
        what = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{what}: groups={groups} must divide both {in_channels} and {out_channels} "
                "channels."
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(f"{what}: kernel_size", kernel_size, self._axes)
        self.stride = per_axis(f"{what}: stride", stride, self._axes)
        self.dilation = per_axis(f"{what}: dilation", dilation, self._axes)
        self.padding = padding
        self.groups = groups
        self.data_format = data_format or ("NCL", "NCHW", "NCDHW")[self._axes - 1]
        channel_axis(self.data_format, self._axes + 2)


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            data_format,
            dtype,
        )
        check_choice(
            f"{type(self).__name__}: padding_mode",
            padding_mode,
            ("zeros", "reflect", "replicate", "circular"),
        )
        self.padding_mode = padding_mode
        normal = Normal(0.0, math.sqrt(2 / (in_channels * math.prod(self.kernel_size))))
        self.weight = self.create_parameter(
            [out_channels, in_channels // groups, *self.kernel_size],
            weight_attr,
            default_initializer=normal,
        )
        self.bias = self.create_parameter(
            [out_channels], bias_attr if bias else False, is_bias=True
        )
        if device is not None:
            self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = self._padded(x)
            padding = 0
        return convolve(
            self._axes,
            x,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            self.data_format,
        )

    def _padded(self, x: Tensor) -> Tensor:
        what = type(self).__name__
        value, axis = channels_last(what, x, self._axes, self.data_format)
        spans = window_spans(self.kernel_size, self.dilation)
        pairs = as_padding(what, self.padding, value.shape[1:-1], spans, self.stride, axis)
        # `pad` takes the last spatial axis first.
        amounts = [size for pair in pairs[::-1] for size in pair]
        return ops.pad(x, amounts, self.padding_mode, data_format=self.data_format)


class Conv1D(_Conv):
    """Apply `functional.conv1d` to [batch, channels, length], with a trained kernel.

    The weight is [out channels, in channels / groups, size]. `padding_mode` is as for `Conv2D`.
    """

    _axes = 1


class Conv2D(_Conv):
    """Apply `functional.conv2d` to [batch, channels, height, width], with a trained kernel.

    The weight is [out channels, in channels / groups, height, width]. `padding_mode` is "zeros",
    "reflect", "replicate" or "circular". `data_format="NHWC"` takes the channels last.
    """

    _axes = 2


class Conv3D(_Conv):
    """Apply `functional.conv3d` to [batch, channels, depth, height, width], as `Conv2D` does."""

    _axes = 3


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, data_format
        )
        self.output_padding = output_padding
        self.weight = self.create_parameter(
            [in_channels, out_channels // groups, *self.kernel_size], weight_attr
        )
        self.bias = self.create_parameter([out_channels], bias_attr, is_bias=True)

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        output_padding = self.output_padding if output_size is None else 0
        return convolve_transposed(
            self._axes,
            x,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            output_padding,
            self.dilation,
            self.groups,
            output_size,
            self.data_format,
        )


class Conv1DTranspose(_ConvTranspose):
    """Apply `functional.conv1d_transpose`, with a trained kernel.

    As in Paddle, `groups` comes before `dilation` in this layer alone.
    """

    _axes = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, output_padding
        super().__init__(*sizes, dilation, groups, weight_attr, bias_attr, data_format)


class Conv2DTranspose(_ConvTranspose):
    """Apply `functional.conv2d_transpose`, with a trained kernel.

    The weight is [in channels, out channels / groups, height, width]. An `output_size` given to a
    call takes the place of `output_padding`.
    """

    _axes = 2


class Conv3DTranspose(_ConvTranspose):
    """Apply `functional.conv3d_transpose`, with a trained kernel, as `Conv2DTranspose` does."""

    _axes = 3
