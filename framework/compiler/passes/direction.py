"""Chooses the gradients that go forward.

When rows are independent, column i of a gradient is the forward derivative along column i. Such a
gradient becomes `pending` nodes, which name a derivative without computing it. Nested gradients
then only lengthen a multi-index, and unused columns vanish, before anything is expanded.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import prim
from framework.calculus.gradient_op import GradientRequest, gradient, read_node, used_part
from framework.calculus.masks import Masked
from framework.calculus.operators import single
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.compiler.conditions import Units
from framework.compiler.decisions import Decision
from framework.compiler.effects import has_open_size
from framework.compiler.passes.graph_taylor import EVERY_COLUMN, DeferringTaylor
from framework.compiler.passes.independence import (
    axis_maps,
    keeps_elements_apart,
    result_row_axes,
)
from framework.compiler.passes.markers import pending, variable
from framework.compiler.passes.reasons import GradientReason
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_complex
from prim.families import Elementwise
from prim.layout import add_up, full, reshaped, zeros_like
from prim.value import Value

# With more columns than this, or more pending derivatives to extend, forward mode cannot win.
_MOST_COLUMNS = 512
_MOST_DERIVATIVES = 20_000
# Nor with more targets than this for each gradient in the graph, as each target takes a stream.
_MOST_TARGETS = 16


class Choice(NamedTuple):
    """What became of one gradient. `order` is 0 if it stays in reverse mode."""

    targets: tuple[int, ...]
    order: int
    decision: Decision
    node: GraphNode


class _Ineligible(Exception):
    """Forward mode does not apply. `culprit` is the node in the way, if one is."""

    def __init__(
        self, reason: GradientReason, culprit: GraphNode | None = None, **facts: Any
    ) -> None:
        self.reason = reason
        self.culprit = culprit
        self.facts = facts


class Veto(NamedTuple):
    """A reason for every gradient to stay in reverse mode."""

    reason: GradientReason
    facts: Mapping[str, Any] = MappingProxyType({})


def choose_directions(
    graph: Graph,
    into: Graph,
    too_costly: Mapping[int, Mapping[str, int]],
    units: Units,
    veto: Veto | None = None,
) -> tuple[Graph, list[Choice]]:
    """Replace each gradient that can go forward by pending derivatives.

    `too_costly` has the numbers of the variables to leave in reverse mode, with the costs found.
    With a `veto` they all stay. Either way, derivatives of pending derivatives are joined.
    """
    users = defaultdict(list)
    for node in graph.nodes:
        for symbol in node.inputs:
            users[symbol].append(node)
    returned = set(graph.outputs)
    used = {*users, *returned}
    gradients = sum(node.op is gradient for node in graph.nodes)
    choices = []
    taylor = DeferringTaylor(into, units)

    def visit(node: GraphNode, replay: Replay) -> list[Value | None] | None:
        if node.op is pending:
            directions = node.attrs["directions"]
            result = taylor.dense_derivative(replay.values[node.inputs[0]], single(directions))
            for direction in directions:
                result = _per_unit(result, taylor.step(direction))
            return [result]
        if node.op is not gradient:
            return None
        kept, request = used_part(node, replay.operands(node), used)
        numbers = tuple(x.node.attrs.get("number", -1) for x in request.targets)
        try:
            if veto is not None:
                raise _Ineligible(veto.reason, None, **veto.facts)
            if costs := [too_costly[number] for number in numbers if number in too_costly]:
                raise _Ineligible(GradientReason.COSTLIER, None, **costs[0])
            plans: list[_ForwardGradient] = []
            for target, out in zip(request.targets, kept, strict=True):
                if len(plans) == _MOST_TARGETS * gradients:
                    raise _Ineligible(GradientReason.COSTLIER, streams=len(kept), passes=gradients)
                columns = _columns_used(out, [] if out in returned else users[out])
                plans.append(_ForwardGradient(request._replace(targets=[target]), columns))
        except _Ineligible as refusal:
            results = request.defer()
            facts = {"gradient": node.line, **refusal.facts}
            order = 0
            decision = refusal.reason.about(refusal.culprit or node, **facts)
        else:
            results = [plan.record(taylor) for plan in plans]
            order = max(plan.order for plan in plans)
            decision = GradientReason.FORWARD.about(node, order=order)
        choices.append(Choice(numbers, order, decision, node))
        return list(map(dict(zip(kept, results, strict=True)).get, node.outputs))

    return map_nodes(graph, visit, into), choices


def _columns_used(result: Symbol, users: Sequence[GraphNode]) -> Collection[int] | None:
    """Find the columns of a gradient that are read. None stands for all."""
    only_sliced = all(user.op is prim.slice_axis and user.attrs["axis"] == 1 for user in users)
    if result.ndim != 2 or not users or not only_sliced:
        return None
    windows = [user.attrs for user in users]
    return {w["start"] + k * w["step"] for w in windows for k in range(w["size"])}


class _ForwardGradient:
    """A gradient with one target: forward mode up to where rows first mix, then reverse mode."""

    def __init__(self, request: GradientRequest, columns: Collection[int] | None) -> None:
        (self._target,) = request.targets
        self._request = request
        self._columns = columns
        if request.blocked:
            raise _Ineligible(GradientReason.BLOCKED)
        if request.stacked:
            raise _Ineligible(GradientReason.STACKED_SEEDS)
        if self._target.node.op is not variable or not self._target.ndim or 0 in self._target.shape:
            raise _Ineligible(GradientReason.NO_ROWS)
        if is_complex(self._target):
            raise _Ineligible(GradientReason.COMPLEX_TARGET)
        path: Any = request.path()
        if _is_shared_by_rows(self._target, path.wanted):
            raise _Ineligible(GradientReason.PARAMETER)
        if unsized := next(filter(has_open_size, [self._target.node, *path.wanted]), None):
            raise _Ineligible(GradientReason.SIZE_FROM_DATA, unsized)
        # Going forward, the mean of nothing would turn a derivative of 0 into 0 / 0.
        if empty := next((n for n in path.wanted if any(0 in y.shape for y in n.outputs)), None):
            raise _Ineligible(GradientReason.EMPTY, empty)

        self._row_axes = {self._target: range(1)}
        self._is_diagonal = True
        mixing = self._follow_rows(path.wanted)
        extended = [len(x.node.attrs["directions"]) for x in self._row_axes if x.node.op is pending]
        is_costly = any(node.op in (prim.matmul, pending) for node in mixing)
        if is_costly or (mixing and len(self._row_axes) == 1):
            raise _Ineligible(_why_rows_end(mixing[0]), mixing[0])
        count = math.prod(self._target.shape[1:]) if columns is None else len(columns)
        derivatives = count * (len(extended) + 1)
        is_wide = count > _MOST_COLUMNS or derivatives > _MOST_DERIVATIVES
        if is_wide and not self._is_diagonal:
            raise _Ineligible(GradientReason.TOO_MANY_COLUMNS, columns=count)
        if (flat := _flat_piece(path.wanted)) and not _seeds_are_plain(request, mixing):
            raise _Ineligible(GradientReason.INFINITE_SEED, flat)

        self.order = max(extended, default=0) + 1
        self._mixing = set(mixing)
        ends = [*request.outputs, *(x for node in mixing for x in node.inputs)]
        self._frontier = [y for y in dict.fromkeys(ends) if y in self._row_axes]

    def record(self, taylor: DeferringTaylor) -> Value:
        """Record the gradient, as pending derivatives weighted by their seeds."""
        x = self._target
        seeds = self._frontier_seeds()

        def along(column: int) -> list[tuple[Value, range]]:
            """List the terms of one column, each with the axes of its rows."""
            direction = (x.node.attrs["number"], column)
            terms = []
            for y, seed in seeds.items():
                if (tangent := taylor.derivative(y, single([direction]))) is not None:
                    term = prim.cast(_times_seed(tangent, seed), dtype=x.dtype)
                    terms.append((_per_unit(term, taylor.step(direction)), self._row_axes[y]))
            return terms

        if self._is_diagonal:
            total = add_up([term for term, _ in along(EVERY_COLUMN)])
            return zeros_like(x) if total is None else total
        pieces = []
        for column in range(math.prod(x.shape[1:])):
            terms = along(column) if self._columns is None or column in self._columns else []
            total = add_up([_row_totals(term, axes) for term, axes in terms])
            pieces.append(full((x.shape[0], 1), 0, x.dtype) if total is None else total)
        return reshaped(prim.concat(*pieces, axis=1), x.shape)

    def _follow_rows(self, path: Mapping[GraphNode, tuple[bool, ...]]) -> list[GraphNode]:
        """Note where the rows lie in each value that keeps them apart, and list the other nodes."""
        mixing = []
        for node, varying in path.items():
            assert node.op is not None
            if node.op is gradient:
                raise _Ineligible(GradientReason.THROUGH_GRADIENT, node)
            if node.op is variable:
                raise _Ineligible(GradientReason.THROUGH_TARGET, node)
            found = result_row_axes(node, varying, self._row_axes)
            if found is None or not node.op.has_jvp(node.attrs):
                mixing.append(node)
            else:
                self._row_axes.update(found)
                self._is_diagonal = self._is_diagonal and keeps_elements_apart(node, varying)
        return mixing

    def _frontier_seeds(self) -> dict[Symbol, Any]:
        """Pull the seeds back through the ops that mix rows."""
        roots = [y.source for y in self._request.outputs]
        tail = BackwardSlice(roots, [y.source for y in self._frontier])
        tail.wanted = {node: flags for node, flags in tail.wanted.items() if node in self._mixing}
        found = backpropagate(tail, zip(roots, self._request.seeds, strict=True), read_node)
        return {y: found[y.source] for y in self._frontier if y.source in found}


def _why_rows_end(node: GraphNode) -> GradientReason:
    assert node.op is not None
    if axis_maps(node) is None:
        return GradientReason.NO_AXIS_MAP
    return GradientReason.MIXES_ROWS if node.op.has_jvp(node.attrs) else GradientReason.NO_JVP


def _is_shared_by_rows(x: Symbol, path: Collection[GraphNode]) -> bool:
    """Tell whether `x` is a layer's weights. The proof would fail too, in words that help less."""
    # Under `vmap`, each example has a copy.
    if x.node.inputs[0].node.op is prim.broadcast_to and x.ndim > 2 and x.shape[1] > 1:
        return True
    return x.ndim == 2 and any(node.op is prim.matmul and node.inputs[1] is x for node in path)


def _flat_piece(path: Collection[GraphNode]) -> GraphNode | None:
    """Find a selection or a step, after which a derivative may be exactly zero.

    A matrix product would fill such zeros in.
    """
    if any(node.op is prim.matmul for node in path):
        return None
    for node in path:
        is_step = isinstance(node.op, Elementwise) and None in node.op.partials
        if (is_step and node.op is not pending) or node.op in (prim.maximum, prim.minimum):
            return node
    return None


def _seeds_are_plain(request: GradientRequest, mixing: Sequence[GraphNode]) -> bool:
    """Tell whether the seeds are constants that reach the frontier through linear ops alone."""
    origins = [x.node.inputs[0] if x.node.op is prim.broadcast_to else x for x in request.seeds]
    are_constant = all(x.node.op is prim.constant for x in origins)
    return are_constant and all(node.op and node.op.linear for node in mixing)


def _per_unit(stream: Value, step: float) -> Value:
    return stream if step == 1 else stream * (1 / step)


def _times_seed(tangent: Value, seed: Any) -> Value:
    if isinstance(seed, Masked):
        return prim.where(seed.live, tangent * seed.value, 0)
    return tangent * seed


def _row_totals(term: Value, row_axes: range) -> Value:
    """Sum each row of a term, as a column."""
    others = [axis for axis in range(term.ndim) if axis not in row_axes]
    rows = math.prod(term.shape[axis] for axis in row_axes)
    return reshaped(prim.reduce_sum(term, others, keepdims=True), (rows, 1))
