"""Look-ups in a table of vectors."""

import prim
from framework.core.tensor import Tensor, wrap
from framework.dygraph.row_gradients import sparse_lookup
from framework.ops.arguments import TensorLike, as_option, as_value
from framework.ops.checking import checked
from framework.ops.indexing import with_items
from framework.ops.linalg import vector_norm
from framework.ops.write_back import overwrite
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import astype, expand_dims, full
from prim.value import Value

__all__ = ["embedding"]


def padding_row(padding_idx: int, rows: int) -> int:
    """Check `padding_idx` against a table of `rows` rows, and count it from the front."""
    if not -rows <= padding_idx < rows:
        raise ValueError(
            f"embedding: padding_idx {padding_idx} is out of range for a table of {rows} rows."
        )
    return int(padding_idx) % rows


def _limit_norms(weight: Tensor, ids: Value, max_norm: float, norm_type: float) -> Value:
    """Scale down the rows `ids` that are too long, in place, and return the table."""
    if max_norm < 0 or not isinstance(weight, Tensor):
        raise ValueError("embedding: max_norm must be positive, and needs a tensor as the weight.")
    table = prim.stop_gradient(weight.value)
    rows = wrap(prim.gather(table, ids))
    norms = vector_norm(rows, norm_type, -1, keepdim=True)
    limited = rows * (max_norm / norms.clip(max_norm))
    overwrite(weight, with_items(table, wrap(ids), limited.value))
    return weight.value


@checked
def embedding(
    x: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
    name: str | None = None,
) -> Tensor:
    """Look up the row of `weight` for each integer id in `x`, along a new last axis.

    The id `padding_idx` gives zeros, and its row gets no gradient. With `sparse`, the gradient of
    `weight` holds only the rows that were looked up. With `scale_grad_by_freq`, a row's gradient is
    divided by the number of times that its id occurs. Given `max_norm`, each row to be looked up is
    first scaled, in `weight` itself, so that its `norm_type`-norm is no larger.
    """
    if isinstance(max_norm, bool):
        raise TypeError(f"embedding: the fourth argument is max_norm. Write sparse={max_norm}.")
    table = as_value(weight)
    if table.ndim != 2:
        raise ShapeError(
            f"embedding: the weight must be [rows, width], but has shape {list(table.shape)}."
        )
    ids = prim.label_index(as_value(x), count=table.shape[0])
    norm_type = as_option("norm_type", norm_type)
    if max_norm:
        table = _limit_norms(weight, ids, as_option("max_norm", max_norm), norm_type)
    sparse = sparse and isinstance(weight, Tensor)
    rows = sparse_lookup(weight, ids) if sparse else prim.gather(table, ids)
    if scale_grad_by_freq:
        ones = full(ids.shape, 1, int64)
        counts = prim.gather(prim.scatter_add(ones, ids, shape=table.shape[:1]), ids)
        fixed = prim.stop_gradient(rows)
        rows = fixed + (rows - fixed) / expand_dims(astype(counts, rows.dtype), -1)
    if padding_idx is not None:
        is_padding = prim.equal(ids, padding_row(padding_idx, table.shape[0]))
        rows = prim.select(expand_dims(is_padding, -1), 0, rows)
    return wrap(rows)
