"""Multiplies repeated rows once: `concat([x, table[i]]) @ w` is `x @ w1 + (table @ w2)[i]`.

A graph network joins each edge to the features of its ends, and a set network each element to their
mean. Only rounding differs, while the rows of a table that nothing looks up are of moderate size.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.compiler.conditions import Rewritten, is_moderate, regroup
from framework.compiler.effects import after_effects
from framework.compiler.passes.contractions import is_plain_product, is_worth_saving
from framework.compiler.passes.reasons import ProductReason
from framework.compiler.resizing import as_count
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, broadcast, reshaped
from prim.primitives.matrix_product import matmul_rows
from prim.shapes import element_count
from prim.value import Value


class _Piece(NamedTuple):
    """Some columns of a product's first operand, and the fewer rows that they repeat, if any."""

    columns: Symbol
    distinct: Symbol | None


def multiply_rows_once(graph: Graph, into: Graph) -> Rewritten:
    """Split each product whose first operand has columns that a broadcast or a look-up repeats."""
    products = [node for node in graph.nodes if node.op is prim.matmul and is_plain_product(node)]
    pieces = {node: _pieces(node.inputs[0]) for node in products}
    savings = {node: saving for node in products if (saving := _saving(node, pieces[node]))}
    # The condition must be known before any effect.
    late = after_effects(graph) if savings else set()
    savings = {node: saving for node, saving in savings.items() if node.outputs[0] not in late}
    if not savings:
        return Rewritten(graph)
    conditions: list[Value] = []

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if node not in savings:
            return None
        weights = replay.values[node.inputs[1]]
        product = _in_pieces(pieces[node], weights, replay, conditions)
        return [reshaped(product, node.outputs[0].shape)]

    decisions = [ProductReason.ROWS_ONCE.about(n, saving=saving) for n, saving in savings.items()]
    return regroup(graph, visit, conditions, into, decisions)


def _pieces(x: Symbol) -> list[_Piece]:
    """List the groups of columns that were joined into a matrix."""
    if x.node.op is prim.reshape and x.node.inputs[0].shape[-1:] == x.shape[-1:]:
        (x,) = x.node.inputs
    is_joined = x.node.op is prim.concat and x.node.attrs["axis"] == x.ndim - 1
    return [_Piece(own, _distinct(own)) for own in (x.node.inputs if is_joined else [x])]


def _distinct(columns: Symbol) -> Symbol | None:
    node = columns.node
    if node.op not in (prim.broadcast_to, prim.gather):
        return None
    source = node.inputs[0]
    is_within_rows = node.op is prim.gather and len(node.inputs) > source.ndim
    if is_within_rows or source.shape[-1:] != columns.shape[-1:]:
        return None
    return source if 2 * _size(source) <= _size(columns) else None


def _size(x: Symbol) -> int:
    return as_count(element_count(x.shape))


def _saving(product: GraphNode, pieces: Sequence[_Piece]) -> int:
    """Count the multiply-adds that the split saves, if it is worth making."""
    if all(piece.distinct is None for piece in pieces):
        return 0
    width = as_count(product.outputs[0].shape[1])
    before = width * _size(product.inputs[0])
    after = width * sum(_size(columns if x is None else x) for columns, x in pieces)
    return before - after if is_worth_saving(before, after) else 0


def _in_pieces(
    pieces: Sequence[_Piece], weights: Value, replay: Replay, conditions: list[Value]
) -> Value:
    widths = [as_count(piece.columns.shape[-1]) for piece in pieces]
    starts = itertools.accumulate(widths, initial=0)
    terms = []
    for (columns, distinct), width, start in zip(pieces, widths, starts, strict=False):
        own = prim.slice_axis(weights, axis=0, start=start, size=width, step=1)
        rows = replay.values[columns if distinct is None else distinct]
        term = matmul_rows(rows, own)
        if distinct is not None and columns.node.op is prim.gather:
            # In the weights' gradient, a row that nothing looks up meets a zero.
            conditions.append(is_moderate(rows))
            term = prim.gather(term, *replay.operands(columns.node)[1:])
        terms.append(term)
    return broadcast(add_up(terms), (*pieces[0].columns.shape[:-1], weights.shape[1]))
