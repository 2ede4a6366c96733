"""Restates, for a GPU, the ops that it has no kernel of their own for."""

import math
from collections.abc import Callable, Sequence

import prim
from framework.compiler.conditions import Rewritten
from framework.compiler.native.draws import lower_draw
from framework.compiler.native.guarded import Guarded, replace_guarded
from framework.compiler.native.kernels import lower_gather, lower_scatter_add, row_numbers
from framework.compiler.native.ops import take
from framework.compiler.native.reasons import Lowered
from framework.compiler.resizing import as_count
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType, float16, float32, float64, int64
from prim.errors import ShapeError
from prim.layout import astype, broadcast, drop_axes, expand_dims, move_axis, reshaped, widened
from prim.op import Op
from prim.shapes import element_count, is_concrete
from prim.value import Value

# One thread walks a sequence, so a longer sum is cut into blocks.
_LONGEST_WALK = 256


def restate_for_device(graph: Graph, into: Graph) -> Rewritten:
    """Replace each such op whose values have known sizes, and some elements."""

    def replace(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
        values = (*node.inputs, *node.outputs)
        if node.op in RESTATED and all(is_concrete(x.shape) and 0 not in x.shape for x in values):
            return RESTATED[node.op](node, operands)
        return None

    if not any(node.op in RESTATED for node in graph.nodes):
        return Rewritten(graph)
    return replace_guarded(graph, replace, into)


def _restated(node: GraphNode, result: Value, conditions: Sequence[Value] = ()) -> Guarded:
    return Guarded([result], conditions, Lowered.RESTATED.about(node))


def _gather(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    return lower_gather(node, operands) if len(operands) > 1 else _restated(node, operands[0])


def _scatter_add(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    updates, *indices = operands
    indexed = prim.gather.result_type([*node.outputs, *indices], {})
    if updates.ndim > indexed.ndim:
        raise ShapeError(f"scatter_add: the updates do not broadcast to {list(indexed.shape)}.")
    if not indices:
        return _restated(node, broadcast(updates, indexed.shape))
    return lower_scatter_add(node, operands)


def _draw(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    (key,) = operands
    if key.dtype != int64 or key.shape[-1:] != (2,):
        raise ShapeError(f"{node.type}: a key is two int64, not {key.dtype}{list(key.shape)}.")
    return lower_draw(node, operands, _box_muller)


def _box_muller(pairs: Value, *, dtype: DType) -> Value:
    axis = pairs.ndim - 1
    first, second = (
        drop_axes(prim.slice_axis(pairs, axis=axis, start=k, size=1, step=1), axis) for k in (0, 1)
    )
    # The angle is rounded as the op's own kernel rounds it.
    angle = astype(2 * math.pi * second, float64 if dtype == float64 else float32)
    cosine = astype(prim.cos(angle), float64)
    return astype(prim.sqrt(-2 * prim.log1p(-first)) * cosine, dtype)


def _argmax(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    (x,) = operands
    axis = node.attrs["axis"] % x.ndim
    size = x.shape[axis]
    is_largest = prim.equal(x, prim.reduce_max(x, axis, keepdims=True)) | prim.not_equal(x, x)
    positions = expand_dims(prim.iota(size=size, dtype=int64), range(1, x.ndim - axis))
    return _restated(
        node, prim.reduce_min(prim.select(is_largest, positions, as_count(size)), axis)
    )


def _last_write(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    (positions,) = operands
    (out,) = node.outputs
    size = node.attrs["size"]
    rows = element_count(positions.shape[:-1])
    count = positions.shape[-1]
    places, conditions = row_numbers([reshaped(positions, (rows, count))], (size,))
    starts = expand_dims(prim.iota(size=rows, dtype=int64), 1) * as_count(count)

    def along_rows(x: Value, columns: Value) -> Value:
        return take(reshaped(x, (rows * count,)), starts + columns)

    # The sort is stable, so the last of a place's run is the last write to it.
    order = prim.argsort(places, axis=1, descending=False)
    ordered = along_rows(places, order)
    every = expand_dims(prim.iota(size=size, dtype=int64), 0)
    last = prim.maximum(prim.searchsorted(ordered, every, right=True) - 1, 0)
    found = prim.select(prim.equal(along_rows(ordered, last), every), along_rows(order, last), -1)
    return _restated(node, reshaped(found, out.shape), conditions)


def _cumsum(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
    (x,) = operands
    axis = node.attrs["axis"]
    if x.shape[axis] <= _LONGEST_WALK:
        return None
    wide = astype(x, float64) if x.dtype.kind == "f" else x
    sums = _sum_in_blocks(move_axis(wide, axis, 0), node.attrs.get("reverse", False))
    return _restated(node, astype(move_axis(sums, 0, axis), x.dtype))


def _sum_in_blocks(x: Value, reverse: bool) -> Value:
    """Sum cumulatively along axis 0: within each block, and then over the blocks' totals."""
    length, *rest = x.shape
    if length <= _LONGEST_WALK:
        return prim.cumsum(x, axis=0, reverse=reverse)
    blocks = -(-length // _LONGEST_WALK)
    padded = prim.unslice(x, axis=0, start=0, length=blocks * _LONGEST_WALK, step=1)
    within = prim.cumsum(reshaped(padded, (blocks, _LONGEST_WALK, *rest)), axis=1, reverse=reverse)
    totals = prim.slice_axis(
        within, axis=1, start=0 if reverse else _LONGEST_WALK - 1, size=1, step=1
    )
    passed = prim.slice_axis(totals, axis=0, start=int(reverse), size=blocks - 1, step=1)
    before = prim.unslice(
        _sum_in_blocks(passed, reverse), axis=0, start=int(not reverse), length=blocks, step=1
    )
    sums = reshaped(within + before, padded.shape)
    return prim.slice_axis(sums, axis=0, start=0, size=length, step=1)


def _matmul(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
    if operands[0].dtype != float16:
        return None
    return _restated(node, astype(prim.matmul(*map(widened, operands)), float16))


def _supremum(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    return _restated(node, prim.reduce_max(operands[0], **node.attrs))


RESTATED: dict[Op | None, Callable[[GraphNode, Sequence[Symbol]], Guarded | None]] = {
    prim.gather: _gather,
    prim.scatter_add: _scatter_add,
    prim.random_uniform: _draw,
    prim.random_normal: _draw,
    prim.argmax: _argmax,
    prim.last_write: _last_write,
    prim.cumsum: _cumsum,
    prim.matmul: _matmul,
    prim.supremum: _supremum,
}
