"""Activation layers. Each takes the settings of the function that it names."""

from typing import Any

from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.initializer import Constant
from framework.nn.layer import Layer
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Swish",
    "Tanh",
    "Tanhshrink",
    "ThresholdedReLU",
]


class CELU(FunctionLayer, function=F.celu):
    """`functional.celu` as a layer."""


class ELU(FunctionLayer, function=F.elu):
    """`functional.elu` as a layer."""


class GELU(FunctionLayer, function=F.gelu):
    """`functional.gelu` as a layer."""


class GLU(FunctionLayer, function=F.glu):
    """`functional.glu` as a layer."""


class Hardshrink(FunctionLayer, function=F.hardshrink):
    """`functional.hardshrink` as a layer."""


class Hardsigmoid(FunctionLayer, function=F.hardsigmoid):
    """`functional.hardsigmoid` as a layer."""


class Hardswish(FunctionLayer, function=F.hardswish):
    """`functional.hardswish` as a layer."""


class Hardtanh(FunctionLayer, function=F.hardtanh):
    """`functional.hardtanh` as a layer."""


class LeakyReLU(FunctionLayer, function=F.leaky_relu):
    """`functional.leaky_relu` as a layer."""


class LogSigmoid(FunctionLayer, function=F.log_sigmoid):
    """`functional.log_sigmoid` as a layer."""


class LogSoftmax(FunctionLayer, function=F.log_softmax):
    """`functional.log_softmax` as a layer."""


class Mish(FunctionLayer, function=F.mish):
    """`functional.mish` as a layer."""


class ReLU(FunctionLayer, function=F.relu):
    """`functional.relu` as a layer."""


class ReLU6(FunctionLayer, function=F.relu6):
    """`functional.relu6` as a layer."""


class SELU(FunctionLayer, function=F.selu):
    """`functional.selu` as a layer."""


class Sigmoid(FunctionLayer, function=F.sigmoid):
    """`functional.sigmoid` as a layer."""


class Silu(FunctionLayer, function=F.silu):
    """`functional.silu` as a layer."""


class Softmax(FunctionLayer, function=F.softmax):
    """`functional.softmax` as a layer."""


class Softplus(FunctionLayer, function=F.softplus):
    """`functional.softplus` as a layer."""


class Softshrink(FunctionLayer, function=F.softshrink):
    """`functional.softshrink` as a layer."""


class Softsign(FunctionLayer, function=F.softsign):
    """`functional.softsign` as a layer."""


class Swish(FunctionLayer, function=F.swish):
    """`functional.swish` as a layer."""


class Tanh(FunctionLayer, function=F.tanh):
    """`functional.tanh` as a layer."""


class Tanhshrink(FunctionLayer, function=F.tanhshrink):
    """`functional.tanhshrink` as a layer."""


class ThresholdedReLU(FunctionLayer, function=F.thresholded_relu):
    """`functional.thresholded_relu` as a layer."""


SiLU = Silu


class PReLU(Layer):
    """`LeakyReLU` with a trainable slope: one, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        weight_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.data_format = data_format
        self._weight = self.create_parameter(
            [num_parameters], weight_attr, default_initializer=Constant(init)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self._weight, self.data_format)
