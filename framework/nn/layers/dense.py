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
    """x @ weight + bias, where `weight` is [in_features, out_features]. `bias_attr=False` leaves out the bias."""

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
        self.in_features, self.out_features = in_features, out_features
        self.weight = self.create_parameter([in_features, out_features], as_param_attr(weight_attr))
        self.bias = self.create_parameter(
            [out_features], bias_attr if bias else False, is_bias=True
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Bilinear(Layer):
    """out[n, o] = x1[n] @ weight[o] @ x2[n] + bias[o]."""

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
        self.initializer, self.row = initializer, row

    def sample(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self.initializer.sample(shape, dtype) * ops.unsqueeze(
            ops.arange(shape[0]) != self.row, 1
        )


class Embedding(Layer):
    """A table of vectors, looked up by id. With `sparse`, a step costs only the rows that were looked up."""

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
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        attr = as_param_attr(weight_attr)
        if padding_idx is not None:
            initializer = _WithZeroRow(
                attr.initializer or XavierUniform(), padding_row(padding_idx, num_embeddings)
            )
            attr = dataclasses.replace(attr, initializer=initializer)
        self.weight = self.create_parameter([num_embeddings, embedding_dim], attr)

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx, sparse=self.sparse)


class Identity(Layer):
    """Returns its input. It accepts any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Merges a range of axes; by default, all but the batch."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: Tensor) -> Tensor:
        return ops.flatten(input, self.start_axis, self.stop_axis)
