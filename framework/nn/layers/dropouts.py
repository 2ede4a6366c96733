"""Dropout layers. They act only in training mode."""

from typing import Any

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = ["Dropout", "Dropout2D"]


class _InTraining(FunctionLayer):
    def forward(self, *inputs: Any, **more: Any) -> Any:
        return super().forward(*inputs, training=self.training, **more)


class Dropout(_InTraining, function=F.dropout):
    """`functional.dropout` as a layer."""


class Dropout2D(_InTraining, function=F.dropout2d):
    """`functional.dropout2d` as a layer."""
