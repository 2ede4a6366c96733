"""Normalisation layers.

`weight_attr=False` leaves out the scale, and `bias_attr=False` leaves out the shift.
"""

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
        weight = self.create_parameter([size], weight_attr, default_initializer=Constant(1.0))
        self.add_parameter(weight_name, weight)
        self.bias = self.create_parameter([size], bias_attr, is_bias=True)

    def _check_rank(self, x: Tensor, ranks: Sequence[int]) -> None:
        if x.ndim not in ranks:
            allowed = " or ".join(map(str, ranks))
            raise ShapeError(
                f"{type(self).__name__} takes {allowed} dimensions, but got shape {x.shape}."
            )


class LayerNorm(_Norm):
    """Normalise to mean 0 and variance 1 over the last axes, then scale and shift each element.

    `normalized_shape` gives the sizes of those axes. `bias=False` leaves out the shift, and
    `elementwise_affine=False` the scale as well.
    """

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
        if not elementwise_affine:
            weight_attr = bias_attr = False
        bias_attr = bias and bias_attr
        super().__init__(math.prod(shape), epsilon, weight_attr, bias_attr)
        self.normalized_shape = shape

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)


class RMSNorm(LayerNorm):
    """Normalise to a mean square of 1 over the last axes, then scale each element."""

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
    """Normalise each example within each group of channels, then scale and shift each channel.

    `affine=False` leaves out the scale and the shift.
    """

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
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.data_format = data_format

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
        self.num_features = num_features
        self.data_format = data_format

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input, self._ranks)
        return F.instance_norm(
            input, weight=self.scale, bias=self.bias, eps=self.epsilon, data_format=self.data_format
        )


class InstanceNorm1D(_InstanceNorm):
    """Normalise each channel of each sequence, then scale and shift it."""

    _ranks = (3,)


class InstanceNorm2D(_InstanceNorm):
    """Normalise each channel of each image, then scale and shift it."""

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
        self.num_features = num_features
        self.momentum = momentum
        self.data_format = data_format
        self.use_global_stats = use_global_stats
        zeros = ParamAttr(initializer=Constant(0.0), trainable=False)
        ones = ParamAttr(initializer=Constant(1.0), trainable=False)
        self._mean = self.create_parameter([num_features], zeros)
        self._variance = self.create_parameter([num_features], ones)

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input, self._ranks)
        return F.batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training,
            self.momentum,
            self.epsilon,
            self.data_format,
            self.use_global_stats,
        )


class BatchNorm1D(_BatchNorm):
    """Apply `functional.batch_norm` to [batch, channels] or [batch, channels, length].

    The layer keeps the running statistics, as `_mean` and `_variance`.
    """

    _ranks = (2, 3)


class BatchNorm2D(_BatchNorm):
    """Apply `functional.batch_norm` to [batch, channels, height, width].

    The layer keeps the running statistics, as `_mean` and `_variance`.
    """

    _ranks = (4,)


class BatchNorm3D(_BatchNorm):
    """Apply `functional.batch_norm` to [batch, channels, depth, height, width].

    The layer keeps the running statistics, as `_mean` and `_variance`.
    """

    _ranks = (5,)
