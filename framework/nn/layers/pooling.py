"""Pooling layers. Each takes the settings of the function that it names."""

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveAvgPool3D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AdaptiveMaxPool3D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "LPPool1D",
    "LPPool2D",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnPool1D",
    "MaxUnPool2D",
    "MaxUnPool3D",
]


class AvgPool1D(FunctionLayer, function=F.avg_pool1d):
    """Apply `functional.avg_pool1d` with the constructor's settings."""


class AvgPool2D(FunctionLayer, function=F.avg_pool2d):
    """Apply `functional.avg_pool2d` with the constructor's settings."""


class AvgPool3D(FunctionLayer, function=F.avg_pool3d):
    """Apply `functional.avg_pool3d` with the constructor's settings."""


class MaxPool1D(FunctionLayer, function=F.max_pool1d):
    """Apply `functional.max_pool1d` with the constructor's settings."""


class MaxPool2D(FunctionLayer, function=F.max_pool2d):
    """Apply `functional.max_pool2d` with the constructor's settings."""


class MaxPool3D(FunctionLayer, function=F.max_pool3d):
    """Apply `functional.max_pool3d` with the constructor's settings."""


class AdaptiveAvgPool1D(FunctionLayer, function=F.adaptive_avg_pool1d):
    """Apply `functional.adaptive_avg_pool1d` with the constructor's settings."""


class AdaptiveAvgPool2D(FunctionLayer, function=F.adaptive_avg_pool2d):
    """Apply `functional.adaptive_avg_pool2d` with the constructor's settings."""


class AdaptiveAvgPool3D(FunctionLayer, function=F.adaptive_avg_pool3d):
    """Apply `functional.adaptive_avg_pool3d` with the constructor's settings."""


class AdaptiveMaxPool1D(FunctionLayer, function=F.adaptive_max_pool1d):
    """Apply `functional.adaptive_max_pool1d` with the constructor's settings."""


class AdaptiveMaxPool2D(FunctionLayer, function=F.adaptive_max_pool2d):
    """Apply `functional.adaptive_max_pool2d` with the constructor's settings."""


class AdaptiveMaxPool3D(FunctionLayer, function=F.adaptive_max_pool3d):
    """Apply `functional.adaptive_max_pool3d` with the constructor's settings."""


class LPPool1D(FunctionLayer, function=F.lp_pool1d):
    """Apply `functional.lp_pool1d` with the constructor's settings."""


class LPPool2D(FunctionLayer, function=F.lp_pool2d):
    """Apply `functional.lp_pool2d` with the constructor's settings."""


class MaxUnPool1D(FunctionLayer, function=F.max_unpool1d, inputs=2):
    """Apply `functional.max_unpool1d` with the constructor's settings."""


class MaxUnPool2D(FunctionLayer, function=F.max_unpool2d, inputs=2):
    """Apply `functional.max_unpool2d` with the constructor's settings."""


class MaxUnPool3D(FunctionLayer, function=F.max_unpool3d, inputs=2):
    """Apply `functional.max_unpool3d` with the constructor's settings."""
