"""Triangles and diagonals."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_option, as_value, promote, value_like
from framework.ops.checking import checked
from framework.ops.shaping import flatten, moveaxis
from prim.composites.lookups import diagonal_offsets
from prim.dims import max_size, min_size
from prim.dtypes import as_dtype, int64
from prim.errors import ShapeError
from prim.layout import expand_dims
from prim.value import Value

__all__ = [
    "block_diag",
    "diag",
    "diag_embed",
    "diagflat",
    "diagonal",
    "trace",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
]


def _kept(x: Value, keep: Value, fill: float = 0) -> Tensor:
    return wrap(prim.where(keep, x, value_like(fill, x)))


@checked
def tril(x: TensorLike, diagonal: int = 0, name: str | None = None) -> Tensor:
    """`x` with zeros above the given diagonal of its last two axes."""
    value = as_value(x)
    return _kept(value, diagonal_offsets(value.shape) <= int(diagonal))


@checked
def triu(x: TensorLike, diagonal: int = 0, name: str | None = None) -> Tensor:
    """`x` with zeros below the given diagonal of its last two axes."""
    value = as_value(x)
    return _kept(value, diagonal_offsets(value.shape) >= int(diagonal))


@checked
def diagonal(
    x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """A diagonal of two axes, as a new last axis."""
    matrices = moveaxis(x, [axis1, axis2], [-2, -1])
    rows, columns = matrices.value.shape[-2:]
    down, across = max(-offset, 0), max(offset, 0)
    count = min_size(rows - down, columns - across)
    steps = wrap(prim.iota(size=max_size(count, 0) if offset else count, dtype=int64))
    return matrices[..., steps + down, steps + across]


@checked
def trace(
    x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """The sum of a diagonal of two axes."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def _embedded(x: Value, offset: int, fill: float) -> Tensor:
    if not x.ndim:
        raise ShapeError("at least 1 dimension is needed")
    size = x.shape[-1] + abs(offset)
    row = (
        prim.unslice(x, axis=x.ndim - 1, start=max(offset, 0), length=size, step=1) if offset else x
    )
    return _kept(
        expand_dims(row, -2), prim.equal(diagonal_offsets((size, size)), int(offset)), fill
    )


@checked
def diag_embed(input: TensorLike, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over two new axes, with the last axis of `input` on a diagonal."""
    return moveaxis(_embedded(as_value(input), offset, 0), [-2, -1], [dim1, dim2])


@checked
def diag(
    x: TensorLike, offset: int = 0, padding_value: float = 0, name: str | None = None
) -> Tensor:
    """A matrix with a vector on a diagonal, or that diagonal of a matrix."""
    value = as_value(x)
    if value.ndim not in (1, 2):
        raise ShapeError("1 or 2 dimensions are needed; for more, use diagonal or diag_embed")
    return (
        _embedded(value, offset, as_option("padding_value", padding_value))
        if value.ndim == 1
        else diagonal(value, offset)
    )


@checked
def diagflat(x: TensorLike, offset: int = 0, name: str | None = None) -> Tensor:
    """A matrix with the flattened `x` on a diagonal."""
    return diag(flatten(x), offset)


def tril_indices(row: int, col: int | None = None, offset: int = 0, dtype: Any = "int64") -> Tensor:
    """The rows, and under them the columns, of the places that `tril` keeps."""
    return wrap(as_value(np.array(np.tril_indices(row, offset, col), as_dtype(dtype))))


def triu_indices(row: int, col: int | None = None, offset: int = 0, dtype: Any = "int64") -> Tensor:
    """The rows, and under them the columns, of the places that `triu` keeps."""
    return wrap(as_value(np.array(np.triu_indices(row, offset, col), as_dtype(dtype))))


@checked
def block_diag(inputs: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """A matrix with the given matrices along its diagonal, a vector counting as a row."""
    blocks = [
        expand_dims(block, range(2 - block.ndim)) for block in promote(*map(as_value, inputs))
    ]
    if any(block.ndim > 2 for block in blocks):
        raise ShapeError("at most 2 dimensions are allowed")
    *starts, width = itertools.accumulate((block.shape[1] for block in blocks), initial=0)
    bands = (
        prim.unslice(b, axis=1, start=start, length=width, step=1)
        for b, start in zip(blocks, starts, strict=True)
    )
    return wrap(prim.concat(*bands, axis=0))
