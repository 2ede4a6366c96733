"""Affine layers, tables, and layers that only rearrange."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from framework import ops
from framework.core.parameter import Parameter
from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.functional.embeddings import padding_row
from framework.nn.initializer import Assign, Initializer, XavierUniform, global_initializer
from framework.nn.layer import Layer
from framework.nn.layers.function_layer import FunctionLayer
from framework.nn.parameters import as_param_attr
from prim.dtypes import DType
from prim.errors import ShapeError

__all__ = ["Bilinear", "Embedding", "Flatten", "Identity", "Linear", "Unflatten"]


class Linear(Layer):
    """Compute `x @ weight + bias`, where `weight` is [in_features, out_features].

    `weight_attr` and `bias_attr` each take a `ParamAttr` or an initializer. `bias_attr=False` or
    `bias=False` leaves out the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = self.create_parameter([in_features, out_features], as_param_attr(weight_attr))
        self.bias = self.create_parameter(
            [out_features], bias_attr if bias else False, is_bias=True
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Bilinear(Layer):
    """Compute `out[n, o] = x1[n] @ weight[o] @ x2[n] + bias[o]`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.weight = self.create_parameter([out_features, in1_features, in2_features], weight_attr)
        self.bias = self.create_parameter([1, out_features], bias_attr, is_bias=True)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.bilinear(x1, x2, self.weight, self.bias)


class _WithZeroRow(Initializer):
    def __init__(self, initializer: Initializer, row: int) -> None:
        self.initializer = initializer
        self.row = row

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        table = self.initializer.sample(shape, dtype)
        is_other_row = ops.arange(shape[0]) != self.row
        return table * ops.unsqueeze(is_other_row, 1)


class Embedding(Layer):
    """Look up integer ids in a trained table of [num_embeddings, embedding_dim].

    The settings are those of `functional.embedding`. `_weight` is the table to start from, which is
    shared if it is a parameter, and `_freeze` keeps the table from being trained.
    """

    # For layers from pickles that are older than these settings.
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype if _weight is None else _weight.dtype)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.sparse = sparse
        shape = [num_embeddings, embedding_dim]
        attr = as_param_attr(weight_attr)
        row = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        if _weight is not None and list(_weight.shape) != shape:
            raise ShapeError(f"Embedding: _weight must have shape {shape}, not {_weight.shape}.")
        if isinstance(_weight, Parameter):
            self.weight = _weight
        else:
            initializer = attr.initializer if _weight is None else Assign(_weight)
            if row is not None:
                initializer = _WithZeroRow(
                    initializer or global_initializer(False) or XavierUniform(), row
                )
            self.weight = self.create_parameter(
                shape, dataclasses.replace(attr, initializer=initializer)
            )
        if _freeze:
            self.weight.trainable = False
        if device is not None:
            self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(
            x,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.sparse,
            self.scale_grad_by_freq,
        )


class Identity(Layer):
    """Return the input. The constructor ignores its arguments, so this can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Merge the axes from `start_axis` to `stop_axis`: by default, all but the batch axis."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis = start_axis
        self.stop_axis = stop_axis

    def forward(self, input: Tensor) -> Tensor:
        return ops.flatten(input, self.start_axis, self.stop_axis)


class Unflatten(FunctionLayer, function=ops.unflatten):
    """Split one axis into several, as `fw.unflatten` does."""
