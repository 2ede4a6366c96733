"""Layers that resample images or move their elements about."""

from functools import partial

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "ChannelShuffle",
    "Fold",
    "PixelShuffle",
    "PixelUnshuffle",
    "Unfold",
    "Upsample",
    "UpsamplingBilinear2D",
    "UpsamplingNearest2D",
]


class Upsample(
    FunctionLayer,
    function=F.interpolate,
    settings="size scale_factor mode align_corners align_mode data_format "
    "recompute_scale_factor name",
):
    """Apply `functional.interpolate` with the constructor's settings."""


class UpsamplingNearest2D(
    FunctionLayer,
    function=partial(F.interpolate, data_format="NCHW"),
    settings="size scale_factor data_format name",
):
    """Resample images by taking the nearest pixel."""


class UpsamplingBilinear2D(
    FunctionLayer,
    function=partial(F.interpolate, mode="bilinear", align_corners=True, data_format="NCHW"),
    settings="size scale_factor data_format name",
):
    """Resample images bilinearly, with the corner pixels kept in place."""


class Unfold(
    FunctionLayer, function=F.unfold, settings="kernel_sizes dilations paddings strides name"
):
    """Apply `functional.unfold`. As in Paddle, `dilations` and `strides` change places."""


class Fold(
    FunctionLayer,
    function=F.fold,
    settings="output_sizes kernel_sizes dilations paddings strides name",
):
    """Apply `functional.fold`. As in Paddle, `dilations` and `strides` change places."""


class PixelShuffle(FunctionLayer, function=F.pixel_shuffle):
    """Apply `functional.pixel_shuffle` with the constructor's settings."""


class PixelUnshuffle(FunctionLayer, function=F.pixel_unshuffle):
    """Apply `functional.pixel_unshuffle` with the constructor's settings."""


class ChannelShuffle(FunctionLayer, function=F.channel_shuffle):
    """Apply `functional.channel_shuffle` with the constructor's settings."""
