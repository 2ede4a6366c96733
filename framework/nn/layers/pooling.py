"""Pooling layers. Each takes the settings of the function that it names."""

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AvgPool1D",
    "AvgPool2D",
    "MaxPool1D",
    "MaxPool2D",
]


class AvgPool1D(FunctionLayer, function=F.avg_pool1d):
    """Apply `functional.avg_pool1d` with the constructor's settings."""


class AvgPool2D(FunctionLayer, function=F.avg_pool2d):
    """Apply `functional.avg_pool2d` with the constructor's settings."""


class MaxPool1D(FunctionLayer, function=F.max_pool1d):
    """Apply `functional.max_pool1d` with the constructor's settings."""


class MaxPool2D(FunctionLayer, function=F.max_pool2d):
    """Apply `functional.max_pool2d` with the constructor's settings."""


class AdaptiveAvgPool1D(FunctionLayer, function=F.adaptive_avg_pool1d):
    """Apply `functional.adaptive_avg_pool1d` with the constructor's settings."""


class AdaptiveAvgPool2D(FunctionLayer, function=F.adaptive_avg_pool2d):
    """Apply `functional.adaptive_avg_pool2d` with the constructor's settings."""


class AdaptiveMaxPool1D(FunctionLayer, function=F.adaptive_max_pool1d):
    """Apply `functional.adaptive_max_pool1d` with the constructor's settings."""


class AdaptiveMaxPool2D(FunctionLayer, function=F.adaptive_max_pool2d):
    """Apply `functional.adaptive_max_pool2d` with the constructor's settings."""
