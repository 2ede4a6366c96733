"""Writes the determinants of 2 by 2 and 3 by 3 matrices, and their derivatives, as polynomials.

They are then elementwise work, which a row tile can carry.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import TypeAlias

import prim
from framework.compiler.conditions import Rewritten, is_within, moderate_limit
from framework.compiler.native.guarded import Guarded, replace_guarded
from framework.compiler.native.kernels import has_plain_types
from framework.compiler.native.reasons import Lowered
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import float32, float64
from prim.layout import add_up, astype, reshaped
from prim.shapes import element_count
from prim.value import Value

# A matrix as rows of entries. Each entry is a column, with a number for each matrix of the batch.
_Entries: TypeAlias = Sequence[Sequence[Value]]

# Fewer matrices would not repay compiling the polynomials.
_FEWEST_MATRICES = 32


def expand_small_determinants(graph: Graph, into: Graph) -> Rewritten:
    """Replace each `det` and `cofactors` of a batch of such matrices."""
    if not any(map(_is_small, graph.nodes)):
        return Rewritten(graph)
    return replace_guarded(graph, _expand, into)


def _is_small(node: GraphNode) -> bool:
    if node.op not in (prim.det, prim.cofactors) or not has_plain_types(node):
        return False
    *batch, size, _ = node.inputs[0].shape
    has_terms = len(node.inputs) <= size
    return size in (2, 3) and has_terms and element_count(batch) >= _FEWEST_MATRICES


def _expand(node: GraphNode, operands: Sequence[Symbol]) -> Guarded | None:
    if not _is_small(node):
        return None
    (out,) = node.outputs
    *batch, last, _ = operands[0].shape
    size = int(last)
    flat = [astype(reshaped(x, (element_count(batch), size * size)), float64) for x in operands]
    a, *directions = [_entries(x, size) for x in flat]
    cofactors = _cofactors(a, directions)
    if node.op is prim.det:
        result = add_up([x * y for x, y in zip(a[0], cofactors[0], strict=True)])
    else:
        result = prim.concat(*(x for row in cofactors for x in row), axis=1)
    conditions = [_are_moderate(x) for x in flat]
    decision = Lowered.POLYNOMIAL.about(node, size=size)
    return Guarded([reshaped(astype(result, out.dtype), out.shape)], conditions, decision)


def _entries(flat: Value, size: int) -> _Entries:
    columns = [prim.slice_axis(flat, axis=1, start=k, size=1, step=1) for k in range(size * size)]
    return [columns[start : start + size] for start in range(0, size * size, size)]


def _cofactors(a: _Entries, directions: Sequence[_Entries]) -> _Entries:
    """Give the cofactors of `a`, differentiated along each of the directions."""
    if len(a) == 2:
        ((p, q), (r, s)) = directions[0] if directions else a
        return [[s, -r], [-q, p]]
    # Each is bilinear, so a direction takes the place of either factor.
    pairs = list(permutations([a, *directions][-2:])) if directions else [(a, a)]

    def cofactor(i: int, j: int) -> Value:
        return add_up(
            [
                x[i - 2][j - 2] * y[i - 1][j - 1] - x[i - 2][j - 1] * y[i - 1][j - 2]
                for x, y in pairs
            ]
        )

    return [[cofactor(i, j) for j in range(3)] for i in range(3)]


def _are_moderate(x: Value) -> Value:
    """Tell whether no product of three entries leaves the range. Tiles can add this up."""
    is_moderate = is_within(abs(x), moderate_limit(float64)) | prim.equal(x, 0)
    return prim.equal(prim.reduce_sum(astype(~is_moderate, float32), (0, 1)), 0)
