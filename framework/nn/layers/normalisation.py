"""Normalisation layers.

`weight_attr=False` leaves out the scale, and `bias_attr=False` leaves out the shift.
"""

import math
from collections.abc import Sequence
from typing import Any

from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.functional.normalisation import as_matrix, over_singular_value, power_iteration
from framework.nn.initializer import Constant, Normal
from framework.nn.layer import Layer
from framework.nn.layers.function_layer import FunctionLayer
from framework.nn.parameters import ParamAttr
from framework.ops.arguments import as_value
from framework.ops.sizes import as_shape
from prim.errors import ShapeError
from prim.shapes import normalise_axis, same_shape

__all__ = [
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "GroupNorm",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "InstanceNorm3D",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "SpectralNorm",
]


class _Norm(Layer):
    def __init__(
        self,
        size: int,
        epsilon: float,
        weight_attr: Any,
        bias_attr: Any,
        weight_name: str = "weight",
        dtype: Any = None,
    ) -> None:
        super().__init__(dtype=dtype)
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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        shape = tuple(map(int, as_shape(normalized_shape)))
        if not elementwise_affine:
            weight_attr = bias_attr = False
        bias_attr = bias and bias_attr
        super().__init__(math.prod(shape), epsilon, weight_attr, bias_attr, dtype=dtype)
        self.normalized_shape = shape
        if device is not None:
            self.to(device)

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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups."
            )
        super().__init__(
            num_channels, epsilon, affine and weight_attr, affine and bias_attr, dtype=dtype
        )
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.data_format = data_format
        if device is not None:
            self.to(device)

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


class InstanceNorm3D(_InstanceNorm):
    """Normalise each channel of each volume, then scale and shift it."""

    _ranks = (5,)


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
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, epsilon, weight_attr, bias_attr, dtype=dtype)
        self.num_features = num_features
        self.momentum = momentum
        self.data_format = data_format
        self.use_global_stats = use_global_stats
        zeros = ParamAttr(initializer=Constant(0.0), trainable=False)
        ones = ParamAttr(initializer=Constant(1.0), trainable=False)
        self._mean = self.create_parameter([num_features], zeros)
        self._variance = self.create_parameter([num_features], ones)

    def forward(self, input: Tensor) -> Tensor:
        return self._normalise(input, self.training)

    def _normalise(self, input: Tensor, training: bool) -> Tensor:
        self._check_rank(input, self._ranks)
        return F.batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            training,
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


class BatchNorm(_BatchNorm):
    """Apply `functional.batch_norm` to 2 to 5 dimensions, with Paddle's older arguments.

    `act` names a function of `functional` to apply to the result, and `is_test` starts the layer
    in evaluation mode. With `trainable_statistics` it acts as in training, whatever its mode.
    `in_place` and `do_model_average_for_mean_and_var` have no effect, as in Paddle's eager mode.
    """

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        param_attr: Any = None,
        bias_attr: Any = None,
        dtype: Any = "float32",
        data_layout: str = "NCHW",
        in_place: bool = False,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        do_model_average_for_mean_and_var: bool = True,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        if act is not None and act not in F.activations.__all__:
            raise ValueError(f"BatchNorm: act must name an activation function, not {act!r}.")
        super().__init__(
            num_channels,
            momentum,
            epsilon,
            param_attr,
            bias_attr,
            data_layout,
            use_global_stats or None,
            dtype=dtype,
        )
        self._mean.name = moving_mean_name or self._mean.name
        self._variance.name = moving_variance_name or self._variance.name
        self.act = act
        self.trainable_statistics = trainable_statistics
        self.training = not is_test

    def forward(self, input: Tensor) -> Tensor:
        result = self._normalise(input, self.training or self.trainable_statistics)
        return result if self.act is None else getattr(F, self.act)(result)


class LocalResponseNorm(FunctionLayer, function=F.local_response_norm):
    """Apply `functional.local_response_norm` with the constructor's settings."""


class SpectralNorm(Layer):
    """Divide the weight that it is called with by an estimate of its largest singular value.

    The weight counts as a matrix with a row for each index along `dim`. Every call takes
    `power_iters` steps of power iteration from the same random `weight_u` and `weight_v`, and
    derivatives pass through those steps. `nn.utils.spectral_norm` improves its estimate from call
    to call instead.
    """

    def __init__(
        self,
        weight_shape: Sequence[int],
        dim: int = 0,
        power_iters: int = 1,
        eps: float = 1e-12,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        self.weight_shape = tuple(map(int, as_shape(weight_shape)))
        if 0 in self.weight_shape or power_iters < 0:
            raise ValueError(
                "SpectralNorm needs a weight with elements and power_iters of at least 0, "
                f"but got {list(self.weight_shape)} and {power_iters}."
            )
        self.dim = normalise_axis(dim, len(self.weight_shape))
        self.power_iters = power_iters
        self.eps = eps
        rows = self.weight_shape[self.dim]
        random = ParamAttr(initializer=Normal(), trainable=False)
        self.weight_u = self.create_parameter([rows], random)
        self.weight_v = self.create_parameter([math.prod(self.weight_shape) // rows], random)

    def forward(self, x: Tensor) -> Tensor:
        weight = as_value(x)
        if not same_shape(weight.shape, self.weight_shape):
            raise ShapeError(
                f"SpectralNorm was made for a weight of shape {list(self.weight_shape)}, "
                f"but got {list(weight.shape)}."
            )
        start = self.weight_u.value, self.weight_v.value
        u, v = power_iteration(as_matrix(weight, self.dim), *start, self.power_iters, self.eps)
        return over_singular_value(weight, self.dim, u, v).astype(weight.dtype)
