"""Chooses the gradients that go forward.

When rows are independent, column i of a gradient is the forward derivative along column i. Such a
gradient becomes `pending` nodes, which name a derivative without computing it. Nested gradients
then only lengthen an index, and unused columns vanish, before anything is expanded.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import prim
from framework.calculus.gradient_op import GradientRequest, gradient, used_part
from framework.calculus.masks import Masked
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.calculus.streams import Stream
from framework.calculus.taylor import EVERY_COLUMN, Derivation, Operator, Taylor, single
from framework.compiler.passes.independence import keeps_elements_apart, keeps_rows_apart
from framework.compiler.passes.variables import variable
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.families import Elementwise
from prim.layout import add_up, full, reshaped, zeros_like
from prim.shapes import type_of
from prim.value import Value

# The derivative of the operand along the attribute `index`. It is expanded before anything runs.
pending = Elementwise("pending", doc="", kernel=lambda x, *, index: NotImplemented, partials=[None])

# With more columns than this, or more pending derivatives to extend, forward mode cannot win.
_MOST_COLUMNS, _MOST_DERIVATIVES = 512, 20_000


class Choice(NamedTuple):
    """What became of one gradient. `order` is 0 if it stays in reverse mode."""

    line: str | None
    targets: tuple[int, ...]
    order: int
    reason: str


class _Ineligible(Exception):
    """Forward mode does not apply; the message says why."""


def choose_directions(
    graph: Graph, into: Graph, too_costly: dict[int, str]
) -> tuple[Graph, list[Choice]]:
    """Replace each gradient that can go forward, unless it is for one of the `too_costly` variables."""
    users = defaultdict(list)
    for node in graph.nodes:
        for symbol in node.inputs:
            users[symbol].append(node)
    used, choices = {*users, *graph.outputs}, []
    taylor = _Deferring(into, {})

    def body(*inputs: Value) -> list[Value]:
        replay = Replay(graph, inputs)
        for node in graph.nodes:
            if node.op is not gradient:
                replay.step(node)
                if node.op is variable:
                    taylor.variables[node.attrs["number"]] = replay.values[node.outputs[0]]
                continue
            into.line = node.line
            kept, request = used_part(node, replay.operands(node), used)
            numbers = tuple(x.node.attrs.get("number", -1) for x in request.targets)
            try:
                if refusals := [too_costly[number] for number in numbers if number in too_costly]:
                    raise _Ineligible(refusals[0])
                columns = [
                    _columns_used(out, [] if out in graph.outputs else users[out]) for out in kept
                ]
                plans = [
                    _Forward(request._replace(targets=[x]), c)
                    for x, c in zip(request.targets, columns, strict=True)
                ]
            except _Ineligible as refusal:
                replay.bind(kept, request.defer())
                choices.append(Choice(node.line, numbers, 0, str(refusal)))
            else:
                replay.bind(kept, [plan.emit(taylor) for plan in plans])
                choices.append(
                    Choice(
                        node.line,
                        numbers,
                        max(plan.order for plan in plans),
                        "rows are independent",
                    )
                )
        return [replay.values[symbol] for symbol in graph.outputs]

    return rebuild(body, map(type_of, graph.inputs), into), choices


def _columns_used(result: Symbol, users: Sequence[GraphNode]) -> Collection[int]:
    if (
        result.ndim == 2
        and users
        and all(u.op is prim.slice_axis and u.attrs["axis"] == 1 for u in users)
    ):
        return {
            u.attrs["start"] + k * u.attrs["step"] for u in users for k in range(u.attrs["size"])
        }
    return range(math.prod(map(int, result.shape[1:])))


class _Forward:
    """A gradient with one target: forward mode up to where rows first mix, reverse mode from there on."""

    def __init__(self, request: GradientRequest, columns: Collection[int]) -> None:
        (self.x,), self.request, self.columns = request.targets, request, columns
        if request.blocked or request.stacked:
            raise _Ineligible(
                "it stops at a hook or a constant" if request.blocked else "its seeds are batched"
            )
        if self.x.node.op is not variable or not self.x.ndim or 0 in self.x.shape:
            raise _Ineligible("the target has no rows")
        path: Any = request.path()
        if _is_shared_by_rows(self.x, path):
            raise _Ineligible("every row uses the target, as it does a parameter")
        self.apart, self.diagonal = {self.x}, True
        mixing, extended = [], [0]
        for node, varying in path.wanted.items():
            if node.op is gradient or node.op is variable:
                raise _Ineligible(
                    "it passes through another gradient, or another gradient's target"
                )
            clean = all(
                x in self.apart for x, varies in zip(node.inputs, varying, strict=True) if varies
            )
            if clean and keeps_rows_apart(node, varying):
                self.apart.add(node.outputs[0])
                self.diagonal &= keeps_elements_apart(node, varying)
                extended += [len(node.attrs["index"])] if node.op is pending else []
            else:
                mixing.append(node)
        if any(node.op in (prim.matmul, pending) for node in mixing) or (
            mixing and len(self.apart) == 1
        ):
            raise _Ineligible(f"{mixing[0].type} is not known to keep the target's rows apart")
        if not self.diagonal and (
            len(columns) > _MOST_COLUMNS or len(columns) * len(extended) > _MOST_DERIVATIVES
        ):
            raise _Ineligible(f"the target has too many columns ({len(columns)})")
        if _may_be_flat(path) and not _seeds_are_plain(request, mixing):
            raise _Ineligible("an exact zero might meet an infinite seed")
        self.order = max(extended) + 1
        ends = [*request.outputs, *(x for node in mixing for x in node.inputs)]
        self.frontier = [y for y in dict.fromkeys(ends) if y in self.apart]

    def emit(self, taylor: Taylor) -> Value:
        x, seeds = self.x, self._frontier_seeds()

        def along(column: int) -> list[Value]:
            slopes = [
                (taylor.derivative(y, single(((x.node.attrs["number"], column),))), s)
                for y, s in seeds
            ]
            return [
                prim.cast(_weigh(slope, seed), dtype=x.dtype)
                for slope, seed in slopes
                if slope is not None
            ]

        if self.diagonal:
            total = add_up(along(EVERY_COLUMN))
            return zeros_like(x) if total is None else total
        rows, pieces = x.shape[0], []
        for column in range(math.prod(x.shape[1:])):
            terms = along(column) if column in self.columns else []
            total = add_up(
                [
                    reshaped(prim.reduce_sum(t, range(1, t.ndim), keepdims=True), (rows, 1))
                    for t in terms
                ]
            )
            pieces.append(full((rows, 1), 0, x.dtype) if total is None else total)
        return reshaped(prim.concat(*pieces, axis=1), x.shape)

    def _frontier_seeds(self) -> list[tuple[Symbol, Any]]:
        roots = [y.source for y in self.request.outputs]
        tail = BackwardSlice(roots, [y.source for y in self.frontier])
        tail.wanted = {
            node: flags for node, flags in tail.wanted.items() if node.outputs[0] not in self.apart
        }
        found = backpropagate(
            tail, zip(roots, self.request.seeds, strict=True), lambda n: (n.inputs, n.outputs)
        )
        return [(y, found[y.source]) for y in self.frontier if y.source in found]


def _is_shared_by_rows(x: Symbol, path: Any) -> bool:
    """Whether `x` is a layer's weights. Other proofs would refuse it too, in words that help less."""
    return x.ndim == 2 and any(
        node.op is prim.matmul and node.inputs[1] is x for node in path.wanted
    )


def _may_be_flat(path: BackwardSlice) -> bool:
    """Whether a derivative may be exactly zero, after a selection or a step. A matrix product would fill it in."""
    ops = {node.op for node in path.wanted}
    steps = any(
        isinstance(op, Elementwise) and op is not pending and None in op.partials for op in ops
    )
    return prim.matmul not in ops and (steps or prim.maximum in ops or prim.minimum in ops)


def _seeds_are_plain(request: GradientRequest, mixing: Sequence[GraphNode]) -> bool:
    constants = (
        seed.node.inputs[0] if seed.node.op is prim.broadcast_to else seed for seed in request.seeds
    )
    return all(x.node.op is prim.constant for x in constants) and all(
        node.op and node.op.linear for node in mixing
    )


def _weigh(slope: Value, seed: Any) -> Value:
    return (
        prim.where(seed.live, slope * seed.value, 0) if isinstance(seed, Masked) else slope * seed
    )


class _Deferring(Taylor):
    """Differentiates through expressions of pending derivatives, and leaves all else pending."""

    def __init__(self, graph: Graph, variables: dict[int, Symbol]) -> None:
        super().__init__(graph, variables)
        self._over_pending: set[GraphNode] = set()
        self._checked = 0

    def derive(self, value: Value, operator: Operator) -> Derivation:
        index = operator[0].index_
        if not index or not self.depends_on(value).issuperset(number for number, _ in index):
            return (yield from super().derive(value, operator))
        node = value.node
        if node.op is pending:
            return Stream(pending(node.inputs[0], index=tuple(sorted(node.attrs["index"] + index))))
        if node.op in (variable, prim.reshape) or self._is_over_pending(node):
            return (yield from super().derive(value, operator))
        return Stream(pending(value, index=index))

    def _is_over_pending(self, node: GraphNode) -> bool:
        for new in self.graph.nodes[self._checked :]:
            if new.op is pending or any(
                source and source[0] in self._over_pending for source in new.sources
            ):
                self._over_pending.add(new)
        self._checked = len(self.graph.nodes)
        return node in self._over_pending
