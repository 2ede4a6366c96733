"""Affine layers, tables, and layers that only rearrange."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.functional.embeddings import padding_row
from framework.nn.initializer import Initializer, XavierUniform
from framework.nn.layer import Layer
from framework.nn.parameters import as_param_attr
from prim.dtypes import DType

__all__ = ["Bilinear", "Embedding", "Flatten", "Identity", "Linear"]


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

    The id `padding_idx` gives zeros, and its row gets no gradient. With `sparse`, the gradient
    holds only the rows that were looked up.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.sparse = sparse
        attr = as_param_attr(weight_attr)
        if padding_idx is not None:
            row = padding_row(padding_idx, num_embeddings)
            initializer = _WithZeroRow(attr.initializer or XavierUniform(), row)
            attr = dataclasses.replace(attr, initializer=initializer)
        self.weight = self.create_parameter([num_embeddings, embedding_dim], attr)

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx, sparse=self.sparse)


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
