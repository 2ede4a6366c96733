"""The product of a sparse matrix, given as coordinates and values, with a dense one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.dims import Size, may_equal
from prim.dtypes import float16, float32
from prim.errors import ShapeError
from prim.families import Composite
from prim.families.elementwise import NUMBERS, common_dtype
from prim.layout import astype, expand_dims, widened
from prim.op import Flags
from prim.operand import Attrs
from prim.primitives import gather, reduce_sum, scatter_add
from prim.registry import register
from prim.samples import Sample
from prim.value import Value

__all__ = ["sparse_matmul"]

# The rows that are looked up for so many elements stay in the cache.
_CHUNK_ELEMENTS = 2**16


def _check_operands(values: Any, rows: Any, cols: Any, dense: Any) -> None:
    common_dtype((values, dense), NUMBERS)
    if (values.ndim, rows.ndim, cols.ndim, dense.ndim) != (1, 1, 1, 2):
        raise ShapeError("the operands must be three vectors and a matrix")
    if not all(may_equal(index.shape[0], values.shape[0]) for index in (rows, cols)):
        raise ShapeError("there must be one row and one column for each value")


def _decomposition(values: Value, rows: Value, cols: Value, dense: Value, *, size: Size) -> Value:
    """Multiply the matrix of `size` rows that has `values` at (`rows`, `cols`) by a dense one."""
    _check_operands(values, rows, cols, dense)
    terms = expand_dims(widened(values), 1) * widened(gather(dense, cols))
    return astype(scatter_add(terms, rows, shape=(size, dense.shape[1])), dense.dtype)


def _kernel(
    values: np.ndarray, rows: np.ndarray, cols: np.ndarray, dense: np.ndarray, *, size: int
) -> Any:
    from scipy.sparse import coo_array  # Slow to load.

    _check_operands(values, rows, cols, dense)
    dtype = float32 if dense.dtype == float16 else dense.dtype
    try:
        # SciPy multiplies coordinates as they come, so nothing is sorted or converted.
        matrix = coo_array((values.astype(dtype, copy=False), (rows, cols)), (size, len(dense)))
    except ValueError:
        # A negative index counts from the end, and one out of range gets the usual error.
        return _decomposition(values, rows, cols, dense, size=size)
    product = matrix @ dense.astype(dtype, copy=False)
    return np.asarray(product, dense.dtype).reshape(size, dense.shape[1])


def _row_products(x: Any, rows: Any, y: Any, cols: Any) -> np.ndarray:
    """Take the dot product of each `x[row]` with its `y[col]`."""
    out = np.empty(len(rows), x.dtype)
    step = 1 + _CHUNK_ELEMENTS // max(x.shape[1], 1)
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        np.einsum("ij,ij->i", x.take(rows[chunk], 0), y.take(cols[chunk], 0), out=out[chunk])
    return out


def _cotangents(
    cotangent: Value, values: Value, rows: Value, cols: Value, dense: Value, wanted: Flags
) -> tuple[Value | None, ...]:
    of_values: Any = None
    of_dense = None
    if wanted[0] and all(type(x) is np.ndarray for x in (cotangent, rows, cols, dense)):
        of_values = _row_products(cotangent, rows, dense, cols)
    elif wanted[0]:
        of_values = reduce_sum(gather(cotangent, rows) * gather(dense, cols), 1)
    if wanted[3]:
        of_dense = sparse_matmul(values, cols, rows, cotangent, size=dense.shape[0])
    return of_values, None, None, of_dense


class _SparseMatmul(Composite):
    """Its fused rule is told what is wanted: the values' cotangent costs most, and seldom is."""

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        values, rows, cols, dense = operands
        return _cotangents(cotangent, values, rows, cols, dense, wanted)


sparse_matmul: Composite = register(
    _SparseMatmul(
        "sparse_matmul",
        _decomposition,
        kernel=_kernel,
        fused_vjp=_cotangents,
        multiple=False,
        samples=[Sample((4,), np.array([2, 0, 2, 2]), np.array([1, 0, 1, 0]), (2, 2), size=3)],
    )
)
