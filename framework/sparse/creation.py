"""Functions that make sparse tensors."""

import operator
from typing import Any

import numpy as np

import prim
from framework.core.placement import requested_place
from framework.core.tensor import Tensor, constant, refuse_detaching, wrap
from framework.ops import cast, to_tensor
from framework.ops.arguments import TensorLike, as_value
from framework.ops.index_arrays import as_index_array, in_range, known_elements, size_to_hold
from framework.ops.sizes import as_shape
from framework.sparse.coordinates import number, part, unravel, unstack
from framework.sparse.pattern import make_pattern
from framework.sparse.tensor import SparseTensor, new_sparse
from prim.dims import Size, may_equal
from prim.dtypes import as_dtype, bool_, int64
from prim.errors import ShapeError
from prim.layout import astype, reshaped
from prim.shapes import Shape, element_count, same_shape
from prim.value import Value


def _as_values(values: TensorLike, dtype: Any, place: Any, stop_gradient: bool) -> Tensor:
    """Convert the values. A tensor that needs a gradient is kept, so that its updates show."""
    if stop_gradient and isinstance(values, Tensor):
        refuse_detaching(values.value, "making a sparse tensor without stop_gradient=False")
    if stop_gradient or not isinstance(values, Tensor):
        return to_tensor(values, dtype, place, stop_gradient)
    if dtype is not None and values.dtype != as_dtype(dtype):
        values = cast(values, dtype)
    if place is not None:
        values = values.to(requested_place(place))
    if values.stop_gradient:
        values = wrap(values.value)
        values.stop_gradient = False
    return values


def sparse_coo_tensor(
    indices: TensorLike,
    values: TensorLike,
    shape: Any = None,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool = True,
) -> SparseTensor:
    """Make a sparse tensor in the coordinate (COO) layout.

    Args:
        indices: Integers of shape `[sparse_dim, nnz]`, in any order. Duplicates add up.
        values: A value for each column of `indices`. Any further axes are the tensor's dense ones.
        shape: By default the smallest that holds the indices.
        stop_gradient: Pass False for gradients to reach the values, whether or not they need one.
    """
    given = as_index_array("sparse_coo_tensor: indices", indices)
    stored = _as_values(values, dtype, place, stop_gradient)
    value_shape = stored.value.shape
    if given.ndim != 2 or given.shape[0] == 0 or not isinstance(given.shape[0], int):
        raise ShapeError(
            f"sparse_coo_tensor: indices must be [sparse_dim, nnz], not {list(given.shape)}."
        )
    if not value_shape or not may_equal(value_shape[0], given.shape[1]):
        raise ShapeError(
            f"sparse_coo_tensor: there are {given.shape[1]} indices, "
            f"but the values have shape {list(value_shape)}."
        )
    known = known_elements(given)
    rows = unstack(given, 0) if known is None else [constant(row) for row in known]
    sizes = (*map(size_to_hold, rows), *value_shape[1:]) if shape is None else as_shape(shape)
    if len(sizes) < len(rows) or not same_shape(sizes[len(rows) :], value_shape[1:]):
        raise ShapeError(
            f"sparse_coo_tensor: the shape {list(sizes)} must have {len(rows)} sparse sizes, "
            f"and then the shape of one value, {list(value_shape[1:])}."
        )
    coordinates = [
        in_range(f"sparse_coo_tensor: row {axis} of indices", row, sizes[axis])
        for axis, row in enumerate(rows)
    ]
    pattern = make_pattern(coordinates, stored.value, sizes, "coo", given.dtype, is_coalesced=False)
    return new_sparse(pattern, stored)


def sparse_csr_tensor(
    crows: TensorLike,
    cols: TensorLike,
    values: TensorLike,
    shape: Any = None,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool = True,
) -> SparseTensor:
    """Make a matrix, or a batch of matrices, in the compressed sparse row (CSR) layout.

    Args:
        crows: Row `i` has the values from `crows[i]` up to `crows[i + 1]`. For a batch, the
            matrices' offsets follow each other, and each starts from 0.
        cols: The column of each value, in any order within a row. Duplicates add up.
        values: A vector.
        shape: By default the smallest that holds the indices.
        stop_gradient: Pass False for gradients to reach the values, whether or not they need one.
    """
    offsets = as_index_array("sparse_csr_tensor: crows", crows)
    columns = as_index_array("sparse_csr_tensor: cols", cols)
    stored = _as_values(values, dtype, place, stop_gradient)
    if (offsets.ndim, columns.ndim, stored.ndim) != (1, 1, 1):
        raise ShapeError("sparse_csr_tensor: crows, cols and values must be vectors.")
    (count,) = stored.value.shape
    if not may_equal(columns.shape[0], count):
        raise ShapeError(
            f"sparse_csr_tensor: there are {columns.shape[0]} cols for {count} values."
        )
    sizes = (*_row_shape(offsets), size_to_hold(columns)) if shape is None else as_shape(shape)
    if len(sizes) not in (2, 3):
        raise ShapeError(f"sparse_csr_tensor: the shape must have 2 or 3 sizes, not {list(sizes)}.")
    coordinates = [
        *_expand_offsets(offsets, sizes[:-1], count),
        in_range("sparse_csr_tensor: cols", columns, sizes[-1]),
    ]
    pattern = make_pattern(
        coordinates, stored.value, sizes, "csr", columns.dtype, is_coalesced=False
    )
    return new_sparse(pattern, stored)


def _row_shape(offsets: Value) -> Shape:
    """Infer all but the last size. A new matrix starts where the offsets fall back."""
    known = known_elements(offsets)
    if known is None:
        raise ShapeError("sparse_csr_tensor: give the shape, as crows is not known until run time.")
    matrices = 1 + int(np.count_nonzero(known[1:] < known[:-1]))
    rows = max(len(known) // matrices - 1, 0)
    return (rows,) if matrices == 1 else (matrices, rows)


def _expand_offsets(offsets: Value, shape: Shape, count: Size) -> list[Value]:
    """Find the matrix, if there is a batch, and the row of each of `count` values."""
    *batch, rows = shape
    grid = (element_count(batch), rows + 1)
    if not may_equal(offsets.shape[0], element_count(grid)):
        raise ShapeError(
            f"sparse_csr_tensor: crows must have {rows} + 1 offsets for each matrix, "
            f"{element_count(grid)} in all, but has {offsets.shape[0]}."
        )
    known = known_elements(offsets)
    if known is not None and isinstance(count, int):
        return unravel(constant(_known_rows(known.reshape(-1, int(rows + 1)), count)), shape)
    return unravel(_symbolic_rows(reshaped(astype(offsets, int64), grid), count), shape)


def _known_rows(offsets: np.ndarray, count: int) -> np.ndarray:
    """Number each value's row, through all the matrices. Each has a row of `offsets`."""
    lengths = np.diff(offsets.astype(int64))
    if offsets[:, 0].any() or (lengths < 0).any() or lengths.sum() != count:
        raise ValueError(
            "sparse_csr_tensor: for each matrix, crows must start at 0, never fall, and end at its "
            f"number of values. There are {count} values in all, and crows is {offsets.ravel()}."
        )
    return np.repeat(np.arange(lengths.size), lengths.ravel())


def _symbolic_rows(offsets: Value, count: Size) -> Value:
    """Do as `_known_rows`, in ops."""
    matrices, width = offsets.shape
    total = matrices * (width - 1)
    lengths = reshaped(part(offsets, 1, width - 1, 1) - part(offsets, 0, width - 1, 1), [total])
    faults = abs(prim.reduce_sum(lengths, 0) - number(count))
    faults = faults + prim.reduce_sum(abs(lengths) - lengths, 0)
    faults = faults + prim.reduce_sum(abs(part(offsets, 0, 1, 1)), (0, 1))
    places = prim.iota(size=count, dtype=int64)
    rows = prim.searchsorted(prim.cumsum(lengths, axis=0), places, right=True)
    # Faulty offsets put every value past the last row, which is an error when the Program runs.
    return in_range("sparse_csr_tensor: crows", prim.select(faults > 0, number(total), rows), total)


def to_sparse_coo(x: TensorLike, sparse_dim: int | None = None) -> SparseTensor:
    """Keep, in the COO layout, the slices along the first `sparse_dim` axes that are not all zero.

    By default every axis is sparse. Gradients reach the elements that are kept.
    """
    value = as_value(x)
    count = value.ndim if sparse_dim is None else operator.index(sparse_dim)
    if not 1 <= count <= value.ndim:
        raise ValueError(
            f"to_sparse_coo: sparse_dim must be from 1 to the tensor's {value.ndim} dimensions, "
            f"not {count}."
        )
    is_kept = astype(prim.stop_gradient(value), bool_)
    if count < value.ndim:
        is_kept = prim.reduce_sum(astype(is_kept, int64), tuple(range(count, value.ndim))) > 0
    coordinates = unstack(prim.nonzero(is_kept), 1)
    values = prim.gather(value, *coordinates)
    pattern = make_pattern(coordinates, values, value.shape, "coo", int64, is_coalesced=True)
    return new_sparse(pattern, wrap(values))
