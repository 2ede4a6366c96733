"""Dropout layers. They act only in training mode."""

from typing import Any

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = ["Dropout", "Dropout2D"]


class _DropoutBase(FunctionLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A flag after `p` is `inplace`, and must not be read as an axis.
        if len(args) > 1 and isinstance(args[1], bool):
            args = (args[0], *args[2:])
        super().__init__(*args, **kwargs)

    def forward(self, *inputs: Any, **more: Any) -> Any:
        return super().forward(*inputs, training=self.training, **more)


class Dropout(_DropoutBase, function=F.dropout):
    """Apply `functional.dropout` with the constructor's settings."""


class Dropout2D(_DropoutBase, function=F.dropout2d):
    """Apply `functional.dropout2d` with the constructor's settings."""
