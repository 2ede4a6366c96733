"""Restates look-ups, scatters, draws, and small solves, determinants and QR factorisations."""

from collections.abc import Callable, Sequence

import numpy as np

import prim
from framework.compiler.backend import KernelLimits
from framework.compiler.conditions import Rewritten
from framework.compiler.native.draws import lower_draw
from framework.compiler.native.guarded import Guarded, everywhere, replace_guarded
from framework.compiler.native.ops import add_at, eliminate, householder, take
from framework.compiler.native.reasons import Lowered
from framework.compiler.resizing import as_count, byte_count
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import float16, float64, int64, is_complex
from prim.layout import astype, broadcast, expand_dims, matrix_transpose, reshaped
from prim.op import Op
from prim.primitives.solving import identity_like, part_read
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value

# With pivots further apart, a matrix may be singular to LAPACK, which then has the last word.
_PIVOT_RANGE = 2.0**44


def lower_kernels(graph: Graph, limits: KernelLimits, into: Graph) -> Rewritten:
    """Replace each such op that generated code covers."""

    def replace(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
        return _LOWERINGS[node.op](node, operands) if is_lowered(node, limits) else None

    if not any(node.op in _LOWERINGS for node in graph.nodes):
        return Rewritten(graph)
    return replace_guarded(graph, replace, into)


def is_lowered(node: GraphNode, limits: KernelLimits) -> bool:
    """Tell whether `lower_kernels` replaces this node, unless it follows an effect."""
    if node.op not in _LOWERINGS or not has_plain_types(node):
        return False
    x, *others = node.inputs
    if node.op is prim.gather:
        # Rows of a larger table miss the cache, and the kernel that prefetches them is faster.
        return bool(others) and byte_count(x) <= limits.table_bytes
    if node.op is prim.scatter_add:
        (out,) = node.outputs
        indexed = prim.gather.result_type([out, *others], {})
        return bool(others) and out.dtype.kind != "b" and x.ndim <= indexed.ndim
    if node.op in (prim.random_uniform, prim.random_normal):
        return x.dtype == int64 and x.shape[-1:] == (2,)
    if node.op is prim.qr:
        return bool(x.shape[-2] <= limits.qr_rows)
    if node.op is prim.cofactors and others:
        return False
    columns = node.inputs[-1].shape[-1]
    return bool(x.shape[-1] <= limits.matrix_size and columns <= limits.right_hand_sides)


def has_plain_types(node: GraphNode) -> bool:
    """Tell whether all of a node's values are real, with known sizes, elements and no float16."""
    values = (*node.inputs, *node.outputs)
    if any(map(is_complex, values)):
        return False
    return all(is_concrete(x.shape) and 0 not in x.shape and x.dtype != float16 for x in values)


def lower_gather(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    """Restate a `gather` node as a `take`."""
    x, *indices = operands
    rows, conditions = row_numbers(indices, x.shape)
    table = reshaped(x, _as_table(x.shape, len(indices)))
    return Guarded([take(table, rows)], conditions, Lowered.INDEXING.about(node))


def lower_scatter_add(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    """Restate a `scatter_add` node as an `add_at`."""
    updates, *indices = operands
    (out,) = node.outputs
    indexed = prim.gather.result_type([out, *indices], {}).shape
    rows, conditions = row_numbers(indices, out.shape)
    # As the op's own kernel does, so that many updates to one element do not drift.
    count = as_count(element_count(indexed))
    is_crowded = out.dtype.kind == "f" and count > max(256, as_count(element_count(out.shape)) // 4)
    table = add_at(
        broadcast(updates, indexed),
        rows,
        shape=_as_table(out.shape, len(indices)),
        dtype=float64 if is_crowded else out.dtype,
    )
    result = reshaped(astype(table, out.dtype), out.shape)
    return Guarded([result], conditions, Lowered.INDEXING.about(node))


def _as_table(shape: Shape, indexed: int) -> Shape:
    return (element_count(shape[:indexed]), *shape[indexed:])


def row_numbers(indices: Sequence[Value], shape: Shape) -> tuple[Value, list[Value]]:
    """Join indices into row numbers that are in range, and say whether each index was."""
    rows = None
    conditions = []
    for index, size in zip(indices, map(as_count, shape), strict=False):
        index = astype(index, int64)
        wrapped = prim.select(index < 0, index + size, index)
        is_inside = (wrapped >= 0) & (wrapped < size)
        conditions.append(everywhere(is_inside))
        safe = prim.select(is_inside, wrapped, 0)
        rows = safe if rows is None else rows * size + safe
    assert rows is not None
    return rows, conditions


def _qr(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    (a,) = operands
    return Guarded(householder(a), [everywhere(abs(a) < np.inf)], Lowered.MATRICES.about(node))


def _matrices(node: GraphNode, operands: Sequence[Symbol]) -> Guarded:
    a: Value = operands[0]
    dtype = a.dtype
    right = []
    if node.op is prim.solve:
        shape = node.outputs[0].shape
        a = broadcast(part_read(a, node.attrs.get("triangle")), (*shape[:-1], shape[-2]))
        right = [broadcast(operands[1], shape)]
    elif node.op is prim.cofactors:
        right = [broadcast(astype(identity_like(a), float64), a.shape)]
    pivots, *solutions = eliminate(a, *right)
    sizes = abs(pivots)
    # A NaN fails each comparison.
    conditions = [prim.reduce_min(sizes, -1) * _PIVOT_RANGE > prim.reduce_max(sizes, -1)]

    negatives = prim.reduce_sum(astype(pivots < 0, int64), -1)
    sign = astype(1 - 2 * (negatives & 1), float64)
    logarithm = prim.reduce_sum(prim.log(sizes), -1)
    if node.op is prim.solve:
        results = solutions
    elif node.op is prim.slogdet:
        results = [sign, logarithm]
    elif node.op is prim.det:
        results = [sign * prim.exp(logarithm)]
    else:
        determinant = expand_dims(sign * prim.exp(logarithm), (-2, -1))
        results = [determinant * matrix_transpose(solutions[0])]
        conditions.append(abs(determinant) > np.finfo(float64).tiny)
    conditions += [abs(x) < np.inf for x in results]
    narrowed = [astype(x, dtype) for x in results]
    return Guarded(narrowed, list(map(everywhere, conditions)), Lowered.MATRICES.about(node))


_LOWERINGS: dict[Op | None, Callable[..., Guarded]] = {
    prim.qr: _qr,
    prim.random_uniform: lower_draw,
    prim.random_normal: lower_draw,
    prim.gather: lower_gather,
    prim.scatter_add: lower_scatter_add,
    **dict.fromkeys([prim.solve, prim.det, prim.slogdet, prim.cofactors], _matrices),
}
