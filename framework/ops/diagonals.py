"""Triangles and diagonals. Offset 0 is the main diagonal, and positive ones lie above it."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.placement import creation_place, moved
from framework.core.tensor import Tensor, wrap
from framework.core.views import as_view
from framework.ops.arguments import TensorLike, as_option, as_value, promote, value_like
from framework.ops.checking import checked
from framework.ops.indexing import SLICE, getitem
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


_DIAGONAL = SLICE._replace(
    strides=lambda shape, strides, _: (*strides[:-2], strides[-2] + strides[-1])
)


def _keep_where(x: Value, keep: Value, fill: float = 0) -> Tensor:
    return wrap(prim.where(keep, x, value_like(fill, x)))


@checked
def tril(x: TensorLike, diagonal: int = 0, name: str | None = None) -> Tensor:
    """Keep the lower triangle of the last two axes, and set the rest to zero.

    `diagonal` is the last diagonal that is kept: 0 is the main one, and positive ones lie above it.
    """
    value = as_value(x)
    return _keep_where(value, diagonal_offsets(value.shape) <= int(diagonal))


@checked
def triu(x: TensorLike, diagonal: int = 0, name: str | None = None) -> Tensor:
    """Keep the upper triangle of the last two axes, and set the rest to zero.

    `diagonal` is the first diagonal that is kept: 0 is the main one, and positive ones lie above
    it.
    """
    value = as_value(x)
    return _keep_where(value, diagonal_offsets(value.shape) >= int(diagonal))


def diagonal_key(matrices: Value, offset: int) -> tuple[Any, ...]:
    """Make the key that takes diagonal `offset` of the last two axes."""
    rows, columns = matrices.shape[-2:]
    offset = operator.index(offset)
    first_row = max(-offset, 0)
    first_column = max(offset, 0)
    count = min_size(rows - first_row, columns - first_column)
    steps = prim.iota(size=max_size(count, 0) if offset else count, dtype=int64)
    return ..., steps + first_row, steps + first_column


@checked
def diagonal(
    x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """Take a diagonal of the matrices over `axis1` and `axis2`, as a new last axis.

    A positive `offset` is above the main diagonal, and a negative one below it.
    """
    matrices = moveaxis(x, [axis1, axis2], [-2, -1])
    key = diagonal_key(matrices.value, offset)
    return as_view(getitem(matrices.value, key), matrices, matrices.value.shape, _DIAGONAL, key)


@checked
def trace(
    x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """Sum the elements that `diagonal` takes with the same arguments."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def _embed_diagonal(x: Value, offset: int, fill: float) -> Tensor:
    """Make matrices with the last axis of `x` on a diagonal, and `fill` elsewhere."""
    if not x.ndim:
        raise ShapeError("at least 1 dimension is needed")
    offset = operator.index(offset)
    size = x.shape[-1] + abs(offset)
    if offset:
        x = prim.unslice(x, axis=x.ndim - 1, start=max(offset, 0), length=size, step=1)
    rows = expand_dims(x, -2)
    on_diagonal = prim.equal(diagonal_offsets((size, size)), offset)
    return _keep_where(rows, on_diagonal, fill)


@checked
def diag_embed(input: TensorLike, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Make square matrices with the last axis of `input` on diagonal `offset`.

    Their rows and columns become axes `dim1` and `dim2` of the result.
    """
    return moveaxis(_embed_diagonal(as_value(input), offset, 0), [-2, -1], [dim1, dim2])


@checked
def diag(
    x: TensorLike, offset: int = 0, padding_value: float = 0, name: str | None = None
) -> Tensor:
    """Make a matrix with a vector on diagonal `offset`, or take that diagonal of a matrix.

    `padding_value` fills the rest of a matrix that is made.
    """
    value = as_value(x)
    if value.ndim not in (1, 2):
        raise ShapeError("1 or 2 dimensions are needed; for more, use diagonal or diag_embed")
    if value.ndim == 2:
        return diagonal(value, offset)
    return _embed_diagonal(value, offset, as_option("padding_value", padding_value))


@checked
def diagflat(x: TensorLike, offset: int = 0, name: str | None = None) -> Tensor:
    """Make a square matrix with the flattened `x` on diagonal `offset`."""
    return diag(flatten(x), offset)


def _triangle_indices(
    find: Callable[..., Any], row: int, col: int | None, offset: int, dtype: Any
) -> Tensor:
    # As Python's ints, because NumPy's own arithmetic on an unsigned one would wrap.
    positions = find(*map(int, (row, offset, row if col is None else col)))
    return wrap(moved(as_value(np.array(positions, as_dtype(dtype))), creation_place()))


def tril_indices(row: int, col: int | None = None, offset: int = 0, dtype: Any = "int64") -> Tensor:
    """Return the positions that `tril` keeps in a matrix of `row` by `col`.

    The result has shape `[2, n]`: the row indices, then the column indices. `col` defaults to
    `row`.
    """
    return _triangle_indices(np.tril_indices, row, col, offset, dtype)


def triu_indices(row: int, col: int | None = None, offset: int = 0, dtype: Any = "int64") -> Tensor:
    """Return the positions that `triu` keeps in a matrix of `row` by `col`.

    The result has shape `[2, n]`: the row indices, then the column indices. `col` defaults to
    `row`.
    """
    return _triangle_indices(np.triu_indices, row, col, offset, dtype)


@checked
def block_diag(inputs: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """Make a block-diagonal matrix from the given matrices. A vector counts as a row."""
    values = promote(*map(as_value, inputs))
    blocks = [expand_dims(value, range(2 - value.ndim)) for value in values]
    if any(block.ndim > 2 for block in blocks):
        raise ShapeError("at most 2 dimensions are allowed")
    *starts, width = itertools.accumulate((block.shape[1] for block in blocks), initial=0)
    bands = (
        prim.unslice(block, axis=1, start=start, length=width, step=1)
        for block, start in zip(blocks, starts, strict=True)
    )
    return wrap(prim.concat(*bands, axis=0))
