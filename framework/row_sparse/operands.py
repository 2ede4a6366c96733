"""Checks the operands of row-sparse ops, and prepares them for the backend's row kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

import prim
from framework.core.device_array import DeviceArray, dense, download
from framework.core.placement import Array, as_array, place_of
from framework.core.places import Place
from prim.dims import Size
from prim.dtypes import DType, float16, float32, int64
from prim.errors import DTypeError, ShapeError, user_line
from prim.layout import astype, reshaped
from prim.shapes import Shape, Type, same_shape

if TYPE_CHECKING:
    from framework.compiler.backend import Backend


def backend_of(array: Array) -> Backend:
    """Return the backend of an array's place."""
    return _backends()(place_of(array))


@cache
def _backends() -> Callable[[Place], Backend]:
    # Imported here, to keep `import framework` quick.
    from framework.compiler.backend import backend_for

    return backend_for


def arithmetic_dtype(dtype: DType) -> DType:
    """Return the dtype in which to update a parameter. Squared gradients underflow in float16."""
    return float32 if dtype == float16 else dtype


def require_shape(what: str, found: Shape, needed: Sequence[Size]) -> None:
    """Refuse a shape that cannot be the needed one."""
    if not same_shape(found, needed):
        raise ShapeError(f"{what} must have shape {list(needed)}, not {list(found)}")


def require_rows(table: Type, indices: Type, rows: Type, what: str) -> None:
    """Refuse `rows` that are not one row of the table for each index."""
    if indices.dtype.kind not in "iu":
        raise DTypeError("indices must be integers")
    if not table.ndim:
        raise ShapeError("a 0-d tensor has no rows")
    require_shape(what, rows.shape, (*indices.shape, *table.shape[1:]))


def row_numbers(caller: str, indices: Array, height: int, lowest: int) -> Array:
    """Check indices into a table, and return them as a flat int64 array with none negative.

    Those from `lowest` to -1 count from the end.
    """
    flat = flat_rows(indices, indices, int64)
    if not flat.size:
        return flat
    if type(flat) is DeviceArray:
        least, most = (download(extreme(flat)) for extreme in (prim.reduce_min, prim.reduce_max))
    else:
        least, most = flat.min(), flat.max()
    if least < lowest or most >= height:
        index = least if least < lowest else most
        raise IndexError(
            f"{caller}: index {index} is out of range for {height} rows (at {user_line()})."
        )
    return prim.remainder(flat, height) if least < 0 else flat


def flat_rows(rows: Array, indices: Array, dtype: DType) -> Array:
    """Return the rows in row-major order, with the axes of the indices merged into one."""
    shape = (indices.size, *rows.shape[indices.ndim :])
    if type(rows) is DeviceArray:
        return dense(as_array(reshaped(astype(rows, dtype), shape)))
    return np.asarray(rows, dtype, order="C").reshape(shape)
