"""Look-ups in a table of vectors."""

import prim
from framework.core.tensor import Tensor, wrap
from framework.dygraph.row_gradients import sparse_lookup
from framework.ops.arguments import TensorLike, as_value
from framework.ops.checking import checked
from prim.errors import ShapeError
from prim.layout import expand_dims

__all__ = ["embedding"]


def padding_row(padding_idx: int, rows: int) -> int:
    """Check `padding_idx` against a table of `rows` rows, and count it from the front."""
    if not -rows <= padding_idx < rows:
        raise ValueError(
            f"embedding: padding_idx {padding_idx} is out of range for a table of {rows} rows."
        )
    return int(padding_idx) % rows


@checked
def embedding(
    x: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    *,
    sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Look up the row of `weight` for each integer id in `x`, along a new last axis.

    The id `padding_idx` gives zeros, and its row gets no gradient. With `sparse`, the gradient of
    `weight` holds only the rows that were looked up.
    """
    table = as_value(weight)
    if table.ndim != 2:
        raise ShapeError(
            f"embedding: the weight must be [rows, width], but has shape {list(table.shape)}."
        )
    ids = prim.label_index(as_value(x), count=table.shape[0])
    sparse = sparse and isinstance(weight, Tensor)
    rows = sparse_lookup(weight, ids) if sparse else prim.gather(table, ids)
    if padding_idx is not None:
        is_padding = prim.equal(ids, padding_row(padding_idx, table.shape[0]))
        rows = prim.select(expand_dims(is_padding, -1), 0, rows)
    return wrap(rows)
