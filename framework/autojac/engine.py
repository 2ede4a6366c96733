"""The Gramian of a Jacobian, without the Jacobian."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import prim
from framework.autojac.aggregation.base import as_matrix, gram
from framework.autojac.cotangents import LossBatch, RowBlocks, gramian_of
from framework.autojac.functions import jac
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, Reader, backpropagate
from framework.core.node import Node, Source
from framework.core.pruning import has_effects
from framework.core.symbol import GraphNode, Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from framework.dygraph.backward_pass import BackwardPass, refuse_outside_history
from framework.nn import Layer
from prim.layout import add_up, astype, full, ones_like, reshaped
from prim.shapes import element_count
from prim.value import Value


class Engine:
    """Computes `J @ J.T`, for the Jacobian `J` of some losses in the layers' parameters.

    Where each loss depends on its own rows of a batch, one ordinary backward pass gives it, and a
    weight's term is a product of two small Gram matrices. That is found from the ops themselves, so
    `batch_dim` promises nothing, and coupled rows give the right Gramian at a greater cost.
    """

    def __init__(self, *layers: Layer, batch_dim: int | None) -> None:
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise TypeError(
                "Engine: give one or more layers, whose parameters the Jacobian is taken for."
            )
        self.layers = layers
        self.batch_dim = batch_dim

    def compute_gramian(self, output: Tensor) -> Tensor:
        """Compute the Gramian, with a row and a column for each element of `output`.

        The graph is kept.
        """
        if self.batch_dim is not None and not -output.ndim <= self.batch_dim < output.ndim:
            raise ValueError(
                f"compute_gramian: batch_dim is {self.batch_dim} but the shape is {output.shape}."
            )
        y = output.value
        groups = self._parameter_groups()
        count = element_count(y.shape)
        if type(y) is not Taped:
            raise ValueError(
                "compute_gramian: the output has stop_gradient=True, so it has no Jacobian."
            )
        values = [parameter.value for group in groups for parameter in group]
        parameters = [x for x in values if type(x) is Taped and x.level == y.level]
        refuse_outside_history([y], parameters)
        path = BackwardSlice([y.source], [parameter.source for parameter in parameters])
        if count == 0:
            terms = []
        elif any(map(_calls_user_code, [*path.wanted, *(node for node, _ in path.targets)])):
            terms = [gram(as_matrix(j.value)) for group in groups for j in jac(output, group)]
        else:
            terms = _gramian_terms(y, parameters, path)
        total = add_up([astype(term, y.dtype) for term in terms])
        if total is None:
            return wrap(full((count, count), 0, y.dtype))
        return wrap(prim.stop_gradient(total))

    def _parameter_groups(self) -> list[list[Tensor]]:
        """List the trainable parameters of each layer. A shared one appears once."""
        seen: set[Tensor] = set()
        groups = []
        owners = [owner for layer in self.layers for owner in layer.sublayers(include_self=True)]
        for owner in owners:
            group: list[Tensor] = [
                p for p in owner.parameters(False) if not p.stop_gradient and p not in seen
            ]
            seen.update(group)
            groups.append(group)
        return [group for group in groups if group]


def _calls_user_code(node: Node) -> bool:
    """Tell whether the node has a hook or a PyLayer, which must see an ordinary batch."""
    if any(slot.hooks for slot in (node.slots or {}).values()):
        return True
    return node.op is not None and (node.op.reentrant or has_effects(node))  # type: ignore[arg-type]


def _gramian_terms(y: Taped, parameters: Sequence[Taped], path: BackwardSlice) -> list[Value]:
    """Compute each parameter's term of the Gramian, in one backward pass."""
    batch = LossBatch.of(element_count(y.shape))
    backward_pass = BackwardPass([y], path, y.level, create_graph=False)
    seed = reshaped(RowBlocks(reshaped(ones_like(y), (batch.size,)), 0, batch), y.shape)
    root = y.source
    read: Reader = backward_pass.read
    if backward_pass.deferred:
        root = _without_gradient_nodes(_symbol_of(y)).source
        read = attrgetter("inputs", "outputs")
        path = BackwardSlice([root], [_symbol_of(parameter).source for parameter in parameters])
    _place_leaves_by_first_use(path)
    terms = []

    def reduce(source: Source, cotangent: Any) -> Any:
        if source not in path.targets:
            return cotangent
        term = gramian_of(unmasked(cotangent), batch)
        if term is not None:
            terms.append(term)
        return None

    backpropagate(path, [(root, seed)], read, reduce)
    return terms


def _symbol_of(value: Taped) -> Symbol:
    assert isinstance(value.inner, Symbol)
    return value.inner


def _place_leaves_by_first_use(path: BackwardSlice) -> None:
    """Reorder the slice, so that each parameter's cotangent is freed as soon as it is complete."""
    order: dict[Node, None] = {}
    for node in path.ancestors:
        if node.op is not None:
            leaves = [source[0] for source in node.sources if source and source[0].op is None]
            order.update(dict.fromkeys(leaves))
            order[node] = None
    path.ancestors = list(order) or path.ancestors


def _without_gradient_nodes(loss: Symbol) -> Symbol:
    """Record `loss` again from its first `gradient` node on, expanding each in reverse mode."""
    replaced: dict[Symbol, Any] = {}
    for node in BackwardSlice([loss.source]).ancestors:
        assert isinstance(node, GraphNode)
        operands = [replaced.get(symbol, symbol) for symbol in node.inputs]
        if node.op is gradient:
            results = GradientRequest.of(operands, node.attrs).in_reverse()
        elif node.op is not None and not replaced.keys().isdisjoint(node.inputs):
            result = node.op(*operands, **node.attrs)
            results = result if node.op.multiple else [result]
        else:
            continue
        replaced.update(zip(node.outputs, results, strict=True))
    return replaced.get(loss, loss)
