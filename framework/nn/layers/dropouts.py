"""Dropout layers. They act only in training mode."""

from typing import Any

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = ["AlphaDropout", "Dropout", "Dropout2D", "Dropout3D", "FeatureAlphaDropout"]


class Dropout(FunctionLayer, function=F.dropout, settings="p inplace axis mode name"):
    """Apply `functional.dropout`. After `p`, a bool is `inplace` and anything else is `axis`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) > 1 and not isinstance(args[1], bool):
            args = (args[0], kwargs.pop("inplace", False), *args[1:])
        super().__init__(*args, **kwargs)


class _ChannelDropout(FunctionLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A flag after `p` is torch's `inplace`.
        if len(args) > 1 and isinstance(args[1], bool):
            args = (args[0], *args[2:])
        super().__init__(*args, **kwargs)


class Dropout2D(_ChannelDropout, function=F.dropout2d):
    """Apply `functional.dropout2d` with the constructor's settings."""


class Dropout3D(_ChannelDropout, function=F.dropout3d):
    """Apply `functional.dropout3d` with the constructor's settings."""


class AlphaDropout(FunctionLayer, function=F.alpha_dropout):
    """Apply `functional.alpha_dropout` with the constructor's settings."""


class FeatureAlphaDropout(FunctionLayer, function=F.feature_alpha_dropout):
    """Apply `functional.feature_alpha_dropout` with the constructor's settings."""
