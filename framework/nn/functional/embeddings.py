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
    """`padding_idx` counted from the front."""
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
    """The rows of `weight` that the ids in `x` name. The id `padding_idx` gives zeros, and trains nothing.

    With `sparse`, the table's gradient holds only the rows that were looked up.
    """
    table = as_value(weight)
    if table.ndim != 2:
        raise ShapeError(
            f"embedding: the weight must be [rows, width], but has shape {list(table.shape)}."
        )
    ids = prim.label_index(as_value(x), count=table.shape[0])
    rows = (
        sparse_lookup(weight, ids)
        if sparse and isinstance(weight, Tensor)
        else prim.gather(table, ids)
    )
    if padding_idx is not None:
        rows = prim.select(
            expand_dims(prim.equal(ids, padding_row(padding_idx, table.shape[0])), -1), 0, rows
        )
    return wrap(rows)
