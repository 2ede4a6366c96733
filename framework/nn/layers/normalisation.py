"""Normalisation layers. `weight_attr=False` or `bias_attr=False` leaves out the scale or the shift."""

import math
from collections.abc import Sequence
from typing import Any

from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.initializer import Constant
from framework.nn.layer import Layer
from framework.nn.parameters import ParamAttr
from framework.ops.sizes import as_shape
from prim.errors import ShapeError

__all__ = [
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "GroupNorm",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "LayerNorm",
    "RMSNorm",
]


class _Norm(Layer):
    def __init__(
        self,
        size: int,
        epsilon: float,
        weight_attr: Any,
        bias_attr: Any,
        weight_name: str = "weight",
    ) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.add_parameter(
            weight_name,
            self.create_parameter([size], weight_attr, default_initializer=Constant(1.0)),
        )
        self.bias = self.create_parameter([size], bias_attr, is_bias=True)

    def _check_rank(self, x: Tensor, ranks: Sequence[int]) -> None:
        if x.ndim not in ranks:
            raise ShapeError(
                f"{type(self).__name__} takes {' or '.join(map(str, ranks))} dimensions, but got shape {x.shape}."
            )


class LayerNorm(_Norm):
    """Mean 0 and variance 1 over the last axes, then a scale and a shift for each element."""

    weight: Tensor

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        shape = tuple(map(int, as_shape(normalized_shape)))
        weight_attr, bias_attr = (
            (weight_attr, bias and bias_attr) if elementwise_affine else (False, False)
        )
        super().__init__(math.prod(shape), epsilon, weight_attr, bias_attr)
        self.normalized_shape = shape

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)


class RMSNorm(LayerNorm):
    """Mean square 1 over the last axes, then a scale for each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, weight_attr, bias_attr=False)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.epsilon)


class GroupNorm(_Norm):
    """Each example normalised within each group of channels."""

    weight: Tensor

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
        *,
        affine: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups."
            )
        super().__init__(num_channels, epsilon, affine and weight_attr, affine and bias_attr)
        self.num_groups, self.num_channels, self.data_format = num_groups, num_channels, data_format

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(
            input, self.num_groups, self.epsilon, self.weight, self.bias, self.data_format
        )


class _InstanceNorm(_Norm):
    _ranks: tuple[int, ...]
    scale: Tensor

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,  # Unused, as in Paddle: there are no running statistics.
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__(num_features, epsilon, weight_attr, bias_attr, weight_name="scale")
        self.num_features, self.data_format = num_features, data_format

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input, self._ranks)
        return F.instance_norm(
            input, weight=self.scale, bias=self.bias, eps=self.epsilon, data_format=self.data_format
        )


class InstanceNorm1D(_InstanceNorm):
    """Each channel of each sequence normalised by itself."""

    _ranks = (3,)


class InstanceNorm2D(_InstanceNorm):
    """Each channel of each image normalised by itself."""

    _ranks = (4,)


class _BatchNorm(_Norm):
    _ranks: tuple[int, ...]
    weight: Tensor

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(num_features, epsilon, weight_attr, bias_attr)
        self.num_features, self.momentum, self.data_format = num_features, momentum, data_format
        self.use_global_stats = use_global_stats
        self._mean, self._variance = (
            self.create_parameter(
                [num_features], ParamAttr(initializer=Constant(start), trainable=False)
            )
            for start in (0.0, 1.0)
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input, self._ranks)
        state = self._mean, self._variance, self.weight, self.bias
        return F.batch_norm(
            input,
            *state,
            self.training,
            self.momentum,
            self.epsilon,
            self.data_format,
            self.use_global_stats,
        )


class BatchNorm1D(_BatchNorm):
    """`functional.batch_norm` over [batch, channels] or [batch, channels, length], with its running statistics."""

    _ranks = (2, 3)


class BatchNorm2D(_BatchNorm):
    """`functional.batch_norm` over images, with its running statistics."""

    _ranks = (4,)


class BatchNorm3D(_BatchNorm):
    """`functional.batch_norm` over volumes, with its running statistics."""

    _ranks = (5,)
