"""Finds the batches of a graph: the numbers of rows that go through its matrix products."""

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.resizing import as_count
from framework.compiler.tiles.classification import Batch, axis_map_of
from framework.compiler.tiles.stacks import is_stacked
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import is_concrete


def find_batches(graph: Graph, backend: HostBackend) -> dict[Batch, GraphNode]:
    """Find the row counts of the layers' inputs, each with its first product.

    The largest come first, but a stack comes after the batch whose tiles it may join. A product
    whose left factor is transposed is a weight's gradient, and has no rows of its own.
    """
    batches: dict[Batch, GraphNode] = {}
    transposed: set[Symbol] = set()
    for node in graph.nodes:
        if len(node.outputs) != 1 or node.outputs[0].ndim != 2:
            continue
        if node.op is prim.matmul:
            left = node.inputs[0]
            if left not in transposed and is_concrete(left.shape):
                batches.setdefault(Batch(as_count(left.shape[0]), left.dtype, backend), node)
        elif _is_transposed(node, transposed):
            transposed.add(node.outputs[0])

    def rank(batch: Batch) -> tuple[bool, int]:
        left = batches[batch].inputs[0]
        return any(is_stacked(left, other.rows) for other in batches), -batch.rows

    return {batch: batches[batch] for batch in sorted(batches, key=rank)}


def _is_transposed(node: GraphNode, transposed: set[Symbol]) -> bool:
    """Check whether the columns of a matrix were rows, given the earlier ones whose were."""
    if node.op is prim.transpose:
        return node.inputs[0] not in transposed
    if transposed.isdisjoint(node.inputs) or (axis_map := axis_map_of(node)) is None:
        return False
    followed = [x for x, axis in zip(node.inputs, axis_map[1], strict=True) if axis == 1]
    return bool(followed) and transposed.issuperset(followed)


def multiplies_directions(product: GraphNode) -> bool:
    """Check for one row, or constant ones, like the tangents that a batch's points share."""
    left = product.inputs[0]
    return left.shape[0] == 1 or left.node.op is prim.constant
