"""Expands the derivatives along batches of directions, in Taylor mode where the graph allows.

A Laplacian is often written as the sum over `v` of `v . jvp(grad(f), v)`, as that of `jvp(jvp(f))`,
or as the trace of a Hessian. Each term is a second derivative along a line, and if only their sum
is read they travel as one stream. So `d` directions cost `d + 2` passes, and not `2d + 2`.
"""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import NamedTuple, TypeAlias

import numpy as np

import prim
from framework.calculus.derivative_op import derivative
from framework.calculus.gradient_op import gradient
from framework.calculus.jets import along
from framework.calculus.mapped_derivative_op import (
    batch_shape,
    differentiate_examples,
    mapped_derivative,
)
from framework.calculus.operators import single
from framework.calculus.pullback_op import pullback
from framework.compiler.decisions import Decision
from framework.compiler.effects import is_ordered
from framework.compiler.passes.axis_flow import SummedAxes, origin_of
from framework.compiler.passes.independence import axis_maps
from framework.compiler.passes.markers import pending
from framework.compiler.passes.reasons import TransformReason
from framework.core.graph import Graph, trace, use_counts
from framework.core.pruning import prune
from framework.core.replay import Replay, evaluate
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.dims import Size
from prim.layout import add_up, broadcast, reshaped
from prim.operand import Attrs, recording
from prim.shapes import element_count, is_concrete, type_of
from prim.value import Value

# For each axis of some value, the axis of a node's result that it stands for, if any.
_Labels: TypeAlias = tuple[int | None, ...]


class _Contraction(NamedTuple):
    """A node that takes `v . H v` from the Hessian-vector products of a `source` node.

    Its result may have the terms of those sums still apart. `attrs` are those of a node that gives
    the sums themselves.
    """

    source: GraphNode
    attrs: Attrs
    labels: _Labels


def expand_direction_batches(
    graph: Graph, new_graph: Callable[[], Graph], collapse: bool
) -> tuple[Graph, list[Decision]]:
    """Replace every `mapped_derivative` node by primitives."""
    expander = _Expander(graph, collapse)
    try:
        return map_nodes(graph, expander, new_graph()), expander.decisions
    except NotImplementedError:
        # Some op has only a reverse rule, or a forward rule that is written in such an op.
        return map_nodes(graph, lambda *_: None, new_graph()), []


class _Expander:
    def __init__(self, graph: Graph, collapse: bool) -> None:
        self.decisions: list[Decision] = []
        self._collapse = collapse
        self._uses = use_counts(graph)
        self._sums = SummedAxes(graph)
        found = {node: self._as_contraction(node) for node in graph.nodes}
        self._contractions = {node: x for node, x in found.items() if x is not None}
        self._skipped = {x.source for x in self._contractions.values()}

    def __call__(self, node: GraphNode, replay: Replay) -> Sequence[Value | None] | None:
        if node in self._contractions:
            return [self._contracted(node, replay)]
        if node in self._skipped or any(replay.values[x] is None for x in node.inputs):
            return [None] * len(node.outputs)
        return self._collapsed(node, replay) if node.op is mapped_derivative else None

    def _collapsed(self, node: GraphNode, replay: Replay) -> list[Value] | None:
        """Sum over the directions early, in each higher derivative that is only read so."""
        attrs = _unnested(node)
        count = len(attrs["body"].outputs)
        axis = len(attrs["batches"]) - 1
        summed = []
        for k, operator in enumerate(attrs["operators"]):
            results = [y for y in node.outputs[k * count : (k + 1) * count] if self._uses[y]]
            is_summed = bool(results) and all(self._sums.is_summed(y, axis) for y in results)
            if is_summed and len(operator[0].directions) > 1:
                summed.append(k)
        if not (summed and self._collapse) or not _can_collapse(node, attrs):
            return None
        found = self._differentiate(node, replay, attrs, summed)
        return [_spread(x, out) for x, out in zip(found, node.outputs, strict=True)]

    def _contracted(self, node: GraphNode, replay: Replay) -> Value:
        source, attrs, labels = self._contractions[node]
        (out,) = node.outputs
        depth = len(attrs["batches"])
        is_summed = depth - 1 in labels and self._sums.is_summed(out, labels.index(depth - 1))
        summed = [0] if is_summed and self._collapse and _can_collapse(source, attrs) else []
        (forms,) = self._differentiate(source, replay, attrs, summed)
        order = [axis for axis in labels if axis in range(depth)]
        order += [axis for axis in range(depth) if axis not in order]
        sizes: dict[int | None, Size] = dict(enumerate(forms.shape))
        shape = [sizes.get(axis, 1) for axis in labels]
        return _spread(reshaped(prim.transpose(forms, perm=tuple(order)), shape), out)

    def _differentiate(
        self, node: GraphNode, replay: Replay, attrs: Attrs, summed: Sequence[int]
    ) -> list[Value]:
        order = max(len(operator[0].directions) for operator in attrs["operators"])
        facts = {"transform": attrs["transform"], "order": order}
        self.decisions.append(TransformReason.TAYLOR.about(node, **facts))
        if summed:
            count = batch_shape(node.inputs, attrs["batches"])[-1]
            self.decisions.append(TransformReason.SUMMED.about(node, directions=count))
        return differentiate_examples(replay.operands(node), attrs, summed)

    def _as_contraction(self, node: GraphNode) -> _Contraction | None:
        if node.op not in (prim.multiply, prim.matmul, prim.gather):
            return None
        for position, x in enumerate(node.inputs):
            products, axes, path = origin_of(x)
            source = products.node
            if source.op is not mapped_derivative or any(self._uses[y] != 1 for y in path):
                continue
            if (attrs := _without_gradient(source)) is None:
                continue
            if node.op is prim.gather:
                labels = _of_diagonal(node, source, axes)
            else:
                labels = _of_product(node, position, source, axes)
            if labels is not None and self._sums_terms(node, labels, len(attrs["batches"])):
                return _Contraction(source, attrs, labels)
        return None

    def _sums_terms(self, node: GraphNode, labels: _Labels, depth: int) -> bool:
        """Tell whether the result is summed along the point's axes, and repeated along none."""
        (out,) = node.outputs
        return all(
            out.shape[k] == 1 if axis is None else axis < depth or self._sums.is_summed(out, k)
            for k, axis in enumerate(labels)
        )


def _spread(total: Value, like: Symbol) -> Value:
    """Share sums out evenly along the axes that they were taken over."""
    return broadcast(total / (element_count(like.shape) // element_count(total.shape)), like.shape)


def _can_collapse(node: GraphNode, attrs: Attrs) -> bool:
    """Tell whether the values are the same for all the directions."""
    body = attrs["body"]
    uses = use_counts(body)
    flags = zip(body.inputs, attrs["batches"][-1], strict=False)
    has_elements = all(is_concrete(y.shape) and 0 not in y.shape for y in node.outputs)
    return has_elements and not any(flag and uses[x] for x, flag in flags)


def _line_order(attrs: Attrs) -> int:
    """Give the order of a node that takes one derivative along one straight line, or else 0."""
    if len(attrs["seeds"]) != 1 or attrs["seeds"][0].order != 1 or len(attrs["operators"]) != 1:
        return 0
    (operator,) = attrs["operators"]
    return len(operator[0].directions) if len(operator) == 1 else 0


def _inner_node(attrs: Attrs) -> GraphNode | None:
    """Find the node that gives a body's one result, if nothing else reads the moving point."""
    body = attrs["body"]
    if not _line_order(attrs) or len(body.outputs) != 1:
        return None
    point = body.inputs[attrs["seeds"][0].argument]
    (result,) = body.outputs
    inner = origin_of(result).value.node
    is_whole = [element_count(y.shape) for y in inner.outputs] == [element_count(result.shape)]
    return inner if is_whole and use_counts(body)[point] == 1 and point in inner.inputs else None


def _one_order_up(
    attrs: Attrs, inner: GraphNode, orders: int, compute: Callable[[list[Value]], Value]
) -> Attrs:
    """Restate a node for more orders, of what `compute` makes of the operands of `inner`."""
    body = prune(attrs["body"], inner.inputs, keep_effects=False)
    function = trace(lambda *xs: [compute(evaluate(body, xs))], map(type_of, body.inputs))
    operator = single(along(attrs["seeds"][0].curve, _line_order(attrs) + orders))
    return {**attrs, "body": prune(function), "operators": (operator,)}


def _unnested(node: GraphNode) -> Attrs:
    """Join the derivatives that are taken one inside another along the same line."""
    attrs = node.attrs
    while (inner := _inner_node(attrs)) and inner.op is derivative and _line_order(inner.attrs):
        inputs = attrs["body"].inputs
        point = inner.inputs[inner.attrs["seeds"][0].argument]
        tangent = inner.inputs[-1]
        if inner.outputs != tuple(attrs["body"].outputs) or tangent not in inputs:
            break
        k = inputs.index(tangent)
        is_mapped_alike = all(flags[k] == flags[-1] for flags in attrs["batches"])
        is_same_line = node.inputs[k] is node.inputs[-1] and is_mapped_alike
        if point is not inputs[attrs["seeds"][0].argument] or not is_same_line:
            break

        def function(operands: list[Value], body: Graph = inner.attrs["body"]) -> Value:
            return evaluate(body, operands[:-1])[0]

        attrs = _one_order_up(attrs, inner, _line_order(inner.attrs), function)
    return attrs


def _without_gradient(node: GraphNode) -> Attrs | None:
    """Restate the derivative of a gradient as one order more of the function itself."""
    attrs = node.attrs
    inner = _inner_node(attrs)
    if inner is None or inner.op is not pullback:
        return None
    body = inner.attrs["body"]
    point = attrs["body"].inputs[attrs["seeds"][0].argument]
    (result,) = attrs["body"].outputs
    (target,) = inner.attrs["targets"]
    kept = [axis for axis in origin_of(result).axes if axis is not None]
    is_laid_out_alike = result.shape == point.shape and kept == sorted(kept)
    if inner.inputs[target] is not point or not is_laid_out_alike:
        return None
    if not is_concrete(node.outputs[0].shape) or 0 in node.outputs[0].shape:
        return None

    def potential(operands: list[Value]) -> Value:
        count = len(body.inputs)
        pairs = zip(evaluate(body, operands[:count]), operands[count:], strict=True)
        terms = [y * reshaped(seed, y.shape) for y, seed in pairs]
        return add_up([prim.reduce_sum(term, range(term.ndim)) for term in terms])

    return _one_order_up(attrs, inner, 1, potential)


def _of_product(node: GraphNode, position: int, source: GraphNode, axes: _Labels) -> _Labels | None:
    """Label the result of a product, if it pairs each element with its own of the tangents."""
    tangents = origin_of(source.inputs[-1])
    factor = origin_of(node.inputs[1 - position])
    if factor.value is not tangents.value:
        return None
    # The axes of the source's result that its tangents have, by the axis that they came from.
    batches = source.attrs["batches"]
    own = [k for k in range(source.outputs[0].ndim) if k >= len(batches) or batches[k][-1]]
    expected: dict[int | None, int | None] = dict(zip(own, tangents.axes, strict=True))
    (axis_map,) = axis_maps(node) or [()]
    pairs = list(axis_map)
    if node.op is prim.matmul:
        pairs.append((node.inputs[0].ndim - 1, node.inputs[1].ndim - 2))
    labels = []
    for pair in pairs:
        ours, theirs = pair[position], pair[1 - position]
        label = None if ours is None else axes[ours]
        if expected.get(label) != (None if theirs is None else factor.axes[theirs]):
            return None
        labels.append(label)
    # A matrix product must sum over the point's elements, and nothing else.
    if node.op is prim.matmul and (labels.pop() or 0) < len(batches):
        return None
    return tuple(labels)


def _of_diagonal(node: GraphNode, source: GraphNode, axes: _Labels) -> _Labels | None:
    """Label the result of a gather, if it takes the diagonal of a Hessian."""
    depth = len(source.attrs["batches"])
    shape = source.outputs[0].shape
    if len(node.inputs) != 3 or len(shape) != depth + 1 or set(axes[:2]) != {depth - 1, depth}:
        return None
    size = int(shape[-1])
    known: list[tuple[Symbol, np.ndarray]] = [(index, np.arange(size)) for index in node.inputs[1:]]
    known.append((source.inputs[-1], np.eye(size, dtype=bool)))
    is_diagonal = source.attrs["batches"][-1][-1] and all(starmap(_is_known_as, known))
    return (depth - 1, *axes[2:]) if is_diagonal else None


def _is_known_as(x: Symbol, expected: np.ndarray) -> bool:
    """Tell whether `x` is computed from constants alone, and equals an array."""
    part = prune(x.graph, [x], [], keep_effects=False)
    reads_input = any(y.node.op is None for node in part.nodes for y in node.inputs)
    if x.node.op is None or reads_input or x.shape != expected.shape:
        return False
    if any(is_ordered(node) or node.op in (gradient, pending) for node in part.nodes):
        return False
    with recording(None):
        return np.array_equal(np.asarray(evaluate(part, [])[0]), expected)
