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
    "Maxout",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softmax2D",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Swish",
    "Tanh",
    "Tanhshrink",
    "ThresholdedReLU",
]


class CELU(FunctionLayer, function=F.celu):
    """Apply `functional.celu` with the constructor's settings."""


class ELU(FunctionLayer, function=F.elu):
    """Apply `functional.elu` with the constructor's settings."""


class GELU(FunctionLayer, function=F.gelu):
    """Apply `functional.gelu` with the constructor's settings."""


class GLU(FunctionLayer, function=F.glu):
    """Apply `functional.glu` with the constructor's settings."""


class Hardshrink(FunctionLayer, function=F.hardshrink):
    """Apply `functional.hardshrink` with the constructor's settings."""


class Hardsigmoid(FunctionLayer, function=F.hardsigmoid):
    """Apply `functional.hardsigmoid` with the constructor's settings."""


class Hardswish(FunctionLayer, function=F.hardswish):
    """Apply `functional.hardswish` with the constructor's settings."""


class Hardtanh(FunctionLayer, function=F.hardtanh):
    """Apply `functional.hardtanh` with the constructor's settings."""


class LeakyReLU(FunctionLayer, function=F.leaky_relu):
    """Apply `functional.leaky_relu` with the constructor's settings."""


class LogSigmoid(FunctionLayer, function=F.log_sigmoid):
    """Apply `functional.log_sigmoid` with the constructor's settings."""


class LogSoftmax(FunctionLayer, function=F.log_softmax):
    """Apply `functional.log_softmax` with the constructor's settings."""


class Maxout(FunctionLayer, function=F.maxout):
    """Apply `functional.maxout` with the constructor's settings."""


class Mish(FunctionLayer, function=F.mish):
    """Apply `functional.mish` with the constructor's settings."""


class ReLU(FunctionLayer, function=F.relu):
    """Apply `functional.relu` with the constructor's settings."""


class ReLU6(FunctionLayer, function=F.relu6):
    """Apply `functional.relu6` with the constructor's settings."""


class RReLU(FunctionLayer, function=F.rrelu):
    """Apply `functional.rrelu` with the constructor's settings."""


class SELU(FunctionLayer, function=F.selu):
    """Apply `functional.selu` with the constructor's settings."""


class Sigmoid(FunctionLayer, function=F.sigmoid):
    """Apply `functional.sigmoid` with the constructor's settings."""


class Silu(FunctionLayer, function=F.silu):
    """Apply `functional.silu` with the constructor's settings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and not isinstance(args[0], bool | int):  # A name may also stand first.
            args = (kwargs.pop("inplace", False), *args)
        super().__init__(*args, **kwargs)


class Softmax(FunctionLayer, function=F.softmax):
    """Apply `functional.softmax` with the constructor's settings."""


class Softmax2D(Layer):
    """Apply `functional.softmax` over the channels of [..., channels, height, width]."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, -3)


class Softplus(FunctionLayer, function=F.softplus):
    """Apply `functional.softplus` with the constructor's settings."""


class Softshrink(FunctionLayer, function=F.softshrink):
    """Apply `functional.softshrink` with the constructor's settings."""


class Softsign(FunctionLayer, function=F.softsign):
    """Apply `functional.softsign` with the constructor's settings."""


class Swish(FunctionLayer, function=F.swish):
    """Apply `functional.swish` with the constructor's settings."""


class Tanh(FunctionLayer, function=F.tanh):
    """Apply `functional.tanh` with the constructor's settings."""


class Tanhshrink(FunctionLayer, function=F.tanhshrink):
    """Apply `functional.tanhshrink` with the constructor's settings."""


class ThresholdedReLU(FunctionLayer, function=F.thresholded_relu):
    """Apply `functional.thresholded_relu` with the constructor's settings."""


SiLU = Silu


class PReLU(Layer):
    """Apply `leaky_relu` with a trainable slope, which starts at `init`.

    `num_parameters` is 1 for a single slope, or the number of channels for one slope each.
    """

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
