"""Multiplies chains of matrices in a cheaper order.

A DeepONet, for one, multiplies the output of a linear layer by its coefficients. Those can meet
the layer's weights first, once for all the points. Only rounding differs, while the two matrices
that now meet are of moderate size.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import prim
from framework.compiler.conditions import (
    Rewritten,
    is_moderate,
    regroup,
)
from framework.compiler.effects import after_effects
from framework.compiler.passes.reasons import ProductReason
from framework.compiler.resizing import as_count
from framework.core.graph import Graph, use_counts
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from prim.layout import matrix_transpose, reshaped
from prim.shapes import is_concrete
from prim.value import Value

# In multiply-adds. A smaller saving would not repay the check of the sizes.
_LEAST_SAVING = 2_000_000


class _Affine(NamedTuple):
    """`x @ weights + bias`, as the first operand of a product or as the transpose of the second.

    With `is_flipped`, `x` and `weights` are the transposes of those.
    """

    x: Symbol
    weights: Symbol
    bias: Symbol | None
    is_flipped: bool


class _Chain(NamedTuple):
    """A product whose operand at `position` is itself one, and what another order saves."""

    inner: _Affine
    position: int
    saving: int


def reorder_products(graph: Graph, new_graph: Callable[[], Graph]) -> Rewritten:
    """Regroup `(x @ a + b) @ c` as `x @ (a @ c) + b @ c`, and its transposes, where that pays."""
    result = Rewritten(graph)
    while chains := _find_chains(result.graph):
        graph, decisions, risks = _regrouped(result.graph, chains, new_graph())
        result = Rewritten(graph, [*result.decisions, *decisions], [*result.risks, *risks])
    return result


def _find_chains(graph: Graph) -> dict[GraphNode, _Chain]:
    """Find the products to regroup, none of them inside another."""
    products = [node for node in graph.nodes if node.op is prim.matmul and is_plain_product(node)]
    uses = use_counts(graph)
    chains: dict[GraphNode, _Chain] = {}
    for node in products:
        found = []
        for position, operand in enumerate(node.inputs):
            inner = _as_affine(operand, bool(position), uses, chains)
            if inner is not None and (saving := _saving(node, position, inner)):
                found.append(_Chain(inner, position, saving))
        if found:
            chains[node] = max(found, key=lambda chain: chain.saving)
    # The condition must be known before any effect.
    late = after_effects(graph) if chains else set()
    return {node: chain for node, chain in chains.items() if node.outputs[0] not in late}


def is_plain_product(product: GraphNode) -> bool:
    """Tell whether a product is one of two floating matrices of known sizes."""
    return all(x.ndim == 2 and is_concrete(x.shape) and x.dtype.kind == "f" for x in product.inputs)


def _as_affine(
    x: Symbol, is_flipped: bool, uses: Counter[Symbol], taken: dict[GraphNode, _Chain]
) -> _Affine | None:
    """Look for a product behind `x`, through transposes and one bias, that nothing else uses."""
    bias = None
    while uses[x] == 1 and x.ndim == 2:
        node = x.node
        if node.op is prim.matmul and is_plain_product(node) and node not in taken:
            first, second = node.inputs[::-1] if is_flipped else node.inputs
            return _Affine(first, second, bias, is_flipped)
        if node.op is prim.transpose:
            is_flipped ^= node.attrs["perm"] == (1, 0)
            (x,) = node.inputs
        elif node.op is prim.add and bias is None:
            # It must be the same for all the rows of the outer product.
            shapes = [(x.shape[0], 1)] if is_flipped else [x.shape[1:], (1, x.shape[1])]
            product, bias = sorted(node.inputs, key=lambda operand: operand.shape != x.shape)
            if bias.shape not in shapes or product.shape != x.shape:
                return None
            x = product
        else:
            return None
    return None


def _saving(node: GraphNode, position: int, inner: _Affine) -> int:
    """Count the multiply-adds that the other order saves, if it is worth taking."""
    rows, columns = map(as_count, node.outputs[0].shape[:: -1 if position else 1])
    terms, between = map(as_count, inner.weights.shape[:: -1 if inner.is_flipped else 1])
    before = rows * between * (terms + columns)
    after = terms * columns * (between + rows)
    return before - after if is_worth_saving(before, after) else 0


def is_worth_saving(before: int, after: int) -> bool:
    """Tell whether a count of multiply-adds falls by a quarter, and by enough to repay a check."""
    return 4 * after <= 3 * before and before - after >= _LEAST_SAVING


def _regrouped(graph: Graph, chains: dict[GraphNode, _Chain], into: Graph) -> Rewritten:
    conditions: list[Value] = []

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if node not in chains:
            return None
        inner, position, _ = chains[node]
        x = _flipped(replay.values[inner.x], inner.is_flipped)
        weights = _flipped(replay.values[inner.weights], inner.is_flipped)
        other = _flipped(replay.values[node.inputs[1 - position]], bool(position))
        conditions.extend(map(is_moderate, (weights, other)))
        result = prim.matmul(x, prim.matmul(weights, other))
        if inner.bias is not None:
            bias = reshaped(replay.values[inner.bias], (1, other.shape[0]))
            result = result + prim.matmul(bias, other)
        return [_flipped(result, bool(position))]

    decisions = [ProductReason.REORDERED.about(n, saving=x.saving) for n, x in chains.items()]
    return regroup(graph, visit, conditions, into, decisions)


def _flipped(matrix: Value, is_flipped: bool) -> Value:
    return matrix_transpose(matrix) if is_flipped else matrix
