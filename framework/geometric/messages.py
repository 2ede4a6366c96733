"""Message passing. Edge `e` leads from node `src_index[e]` to node `dst_index[e]`."""

from collections.abc import Callable, Mapping
from typing import Any

import prim
from framework.core.tensor import Tensor, wrap
from framework.geometric.segments import REDUCTIONS, as_ids, as_rows, quotient
from framework.ops.arguments import TensorLike, promote
from framework.ops.checking import checked
from framework.ops.index_arrays import as_index_array, in_range, known_elements, size_from
from prim.composites.sparse import sparse_matmul
from prim.dims import Size, as_size, may_equal
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import astype, expand_dims, full
from prim.shapes import element_count
from prim.value import Value

_MESSAGES: dict[str, Callable[[Value, Value], Value]] = {
    "add": prim.add,
    "sub": prim.subtract,
    "mul": prim.multiply,
    "div": quotient,
}


def _choose(what: str, choice: str, table: Mapping[str, Callable[..., Value]]) -> Any:
    if choice not in table:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, table))}, not {choice!r}.")
    return table[choice]


def _edges(
    src_index: TensorLike, dst_index: TensorLike, sources: Size, targets: Size
) -> tuple[Value, Value]:
    src = as_ids("src_index", src_index)
    dst = as_ids("dst_index", dst_index)
    if not may_equal(src.shape[0], dst.shape[0]):
        raise ShapeError(f"src_index has {src.shape[0]} edges but dst_index has {dst.shape[0]}")
    return in_range("src_index", src, sources), in_range("dst_index", dst, targets)


def _target_count(out_size: Any, default: Size) -> Size:
    """Read `out_size`, for which None, zero and negative numbers mean `default`."""
    if not isinstance(out_size, Tensor):
        size = 0 if out_size is None else as_size(out_size)
        return default if isinstance(size, int) and size <= 0 else size
    count = as_index_array("out_size", out_size)
    if element_count(count.shape) != 1:
        raise ShapeError(f"out_size must be one number, but has shape {list(count.shape)}")
    if (elements := known_elements(count)) is not None:
        return _target_count(elements.item(), default)
    fallback = prim.size_value(size=default, dtype=int64)
    return size_from(prim.select(count > 0, astype(count, int64), fallback))


def _combine(message_op: str, x: Value, y: Value) -> Value:
    """Combine two rows for each edge. The rows broadcast, and have at least one axis."""
    ndim = max(x.ndim, y.ndim, 2)
    aligned = [expand_dims(rows, range(1, 1 + ndim - rows.ndim)) for rows in promote(x, y)]
    return _choose("message_op", message_op, _MESSAGES)(*aligned)


@checked
def send_u_recv(
    x: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    reduce_op: str = "sum",
    out_size: int | Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Send each node's row of `x` along its edges, and reduce what arrives at each node.

    `reduce_op` is "sum", "mean", "max" or "min". A node that receives nothing gets zeros. The
    result has `out_size` rows if that is positive, and otherwise as many as `x`.
    """
    reduce = _choose("reduce_op", reduce_op, REDUCTIONS)
    nodes = as_rows("x", x)
    count = _target_count(out_size, nodes.shape[0])
    src, dst = _edges(src_index, dst_index, nodes.shape[0], count)
    if reduce_op == "sum" and nodes.ndim == 2:
        # As a product with the adjacency matrix, this needs no row for each edge.
        return wrap(sparse_matmul(full(src.shape, 1, nodes.dtype), dst, src, nodes, size=count))
    return wrap(reduce(prim.gather(nodes, src), dst, count))


@checked
def send_ue_recv(
    x: TensorLike,
    y: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    message_op: str = "add",
    reduce_op: str = "sum",
    out_size: int | Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Do as `send_u_recv`, but combine each message with its edge's row of `y` on the way.

    `message_op` is "add", "sub", "mul" or "div".
    """
    reduce = _choose("reduce_op", reduce_op, REDUCTIONS)
    nodes = as_rows("x", x)
    edges = as_rows("y", y)
    count = _target_count(out_size, nodes.shape[0])
    src, dst = _edges(src_index, dst_index, nodes.shape[0], count)
    if not may_equal(edges.shape[0], src.shape[0]):
        raise ShapeError(f"y has {edges.shape[0]} rows for {src.shape[0]} edges")
    return wrap(reduce(_combine(message_op, prim.gather(nodes, src), edges), dst, count))


@checked
def send_uv(
    x: TensorLike,
    y: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    message_op: str = "add",
    name: str | None = None,
) -> Tensor:
    """Combine, for each edge, its source's row of `x` with its destination's row of `y`.

    `message_op` is "add", "sub", "mul" or "div".
    """
    sources = as_rows("x", x)
    targets = as_rows("y", y)
    src, dst = _edges(src_index, dst_index, sources.shape[0], targets.shape[0])
    return wrap(_combine(message_op, prim.gather(sources, src), prim.gather(targets, dst)))
