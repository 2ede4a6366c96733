"""The matrix product."""

import numpy as np

from prim.axis_maps import AxisMap, broadcast_axes
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.families import BilinearOp, bilinear
from prim.families.elementwise import NUMBERS, common_dtype
from prim.layout import align_batch, matrix_transpose, reshaped, unbroadcast
from prim.op import Flags
from prim.samples import Sample
from prim.shapes import Type, broadcast_shapes, element_count
from prim.value import Value

__all__ = ["matmul", "matmul_rows"]


def _matmul(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # NumPy's own loop for an outer product is several times slower than a broadcast.
    if x.shape[-1:] == (1,) == y.shape[-2:-1]:
        return np.multiply(x, y, casting="no")
    return np.matmul(x, y, casting="no")


def _infer_matmul(x: Type, y: Type) -> Type:
    if x.ndim < 2 or y.ndim < 2:
        raise ShapeError("both operands need at least 2 dimensions")
    if not may_equal(x.shape[-1], y.shape[-2]):
        raise ShapeError(
            f"the first operand has {x.shape[-1]} columns but the second has {y.shape[-2]} rows"
        )
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return Type((*batch, x.shape[-2], y.shape[-1]), common_dtype((x, y), NUMBERS))


def _matmul_axes(x: Type, y: Type) -> AxisMap:
    return (*broadcast_axes([x.shape[:-2], y.shape[:-2]]), (x.ndim - 2, None), (None, y.ndim - 1))


def matmul_rows(x: Value, matrix: Value) -> Value:
    """Multiply every row of `x`, of any rank, by one matrix, in a single 2-D product.

    The matrix's gradient is then one product too, not one for each batch entry and a sum.
    """
    rows = reshaped(x, (element_count(x.shape[:-1]), x.shape[-1]))
    return reshaped(matmul(rows, matrix), (*x.shape[:-1], matrix.shape[-1]))


def _batch_matmul(batched: Flags, x: Value, y: Value) -> Value:
    if not batched[1] and y.ndim == 2:
        return matmul_rows(x, y)
    return matmul(*align_batch((x, y), batched))


matmul: BilinearOp = bilinear(
    "matmul",
    doc="Multiply matrices over the last two axes; the others broadcast.",
    numpy=_matmul,
    infer=_infer_matmul,
    axis_map=_matmul_axes,
    transposes=(
        lambda g, x, y: unbroadcast(matmul(g, matrix_transpose(y)), x.shape),
        lambda g, x, y: unbroadcast(matmul(matrix_transpose(x), g), y.shape),
    ),
    batch=_batch_matmul,
    samples=[Sample((2, 3), (3, 2)), Sample((2, 1, 2, 3), (2, 3, 1))],
)
