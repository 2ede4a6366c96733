"""Checks the operands of row-sparse ops, and prepares them for the backend's row kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from prim.dims import Size, may_equal
from prim.dtypes import DType, float16, float32, int64
from prim.errors import DTypeError, ShapeError, user_line
from prim.shapes import Shape, Type

if TYPE_CHECKING:
    from framework.compiler.backend import Backend


@cache
def host_backend() -> Backend:
    """Return the backend for NumPy's arrays."""
    # Imported here, to keep `import framework` quick.
    from framework.compiler.backend import backend_for

    return backend_for("cpu")


def arithmetic_dtype(dtype: DType) -> DType:
    """Return the dtype in which to update a parameter. Squared gradients underflow in float16."""
    return float32 if dtype == float16 else dtype


def require_shape(what: str, found: Shape, needed: Sequence[Size]) -> None:
    """Refuse a shape that cannot be the needed one."""
    if len(found) != len(needed) or not all(map(may_equal, found, needed)):
        raise ShapeError(f"{what} must have shape {list(needed)}, not {list(found)}")


def require_rows(table: Type, indices: Type, rows: Type, what: str) -> None:
    """Refuse `rows` that are not one row of the table for each index."""
    if indices.dtype.kind not in "iu":
        raise DTypeError("indices must be integers")
    if not table.ndim:
        raise ShapeError("a 0-d tensor has no rows")
    require_shape(what, rows.shape, (*indices.shape, *table.shape[1:]))


def row_numbers(caller: str, indices: np.ndarray, height: int, lowest: int) -> np.ndarray:
    """Check indices into a table, and return them as a flat int64 array with none negative.

    Those from `lowest` to -1 count from the end.
    """
    flat = np.ascontiguousarray(indices, int64).reshape(-1)
    if not flat.size:
        return flat
    least = flat.min()
    most = flat.max()
    if least < lowest or most >= height:
        index = least if least < lowest else most
        raise IndexError(
            f"{caller}: index {index} is out of range for {height} rows (at {user_line()})."
        )
    return flat % height if least < 0 else flat


def flat_rows(rows: np.ndarray, indices: np.ndarray, dtype: DType) -> np.ndarray:
    """Return the rows in row-major order, with the axes of the indices merged into one."""
    return np.asarray(rows, dtype, order="C").reshape(indices.size, *rows.shape[indices.ndim :])
