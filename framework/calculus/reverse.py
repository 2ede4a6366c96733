"""Reverse mode: one walk over nodes, for tapes and graphs alike. It never recurses along the graph."""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.calculus.masks import Masked, accumulate, masked_vjp, multiple_vjp
from framework.core.graph import Graph, trace
from framework.core.node import Node, Source
from framework.core.replay import Replay
from prim.families import Composite, Elementwise
from prim.op import Flags, Op
from prim.operand import Attrs, Operand
from prim.shapes import type_of
from prim.value import Value

# Gives the operands and the results that a node's rule is to see.
Reader: TypeAlias = Callable[[Any], tuple[Sequence[Value], Sequence[Value]]]


class BackwardSlice:
    """The nodes through which `roots` depend on `targets`, oldest first. Without targets, on any slot.

    Nothing flows into a `blocked` source from the ops that use it.
    """

    def __init__(
        self,
        roots: Iterable[Source],
        targets: Iterable[Source] | None = None,
        blocked: Collection[Source] = (),
    ) -> None:
        roots, self.blocked = list(roots), blocked
        wanted = None if targets is None else list(targets)
        oldest = min((node.serial for node, _ in wanted or ()), default=0)
        self.ancestors = _ancestors(roots, blocked, oldest)
        if wanted is None:
            wanted = [
                (node, k)
                for node in self.ancestors
                if node.slots
                for k, s in node.slots.items()
                if s.keeps
            ]
        self.wanted: dict[Node, Flags] = {}
        reached = self._mark_wanted(set(wanted)).union(roots)
        self.targets = dict.fromkeys(target for target in wanted if target in reached)

    def _mark_wanted(self, targets: set[Source]) -> set[Source]:
        """Note which operands of each node lead to a target. Returns the targets that some node uses."""
        wanted, blocked, used = self.wanted, self.blocked, set()
        for node in self.ancestors:
            flags = []
            for source in node.sources:
                if source is None or (blocked and source in blocked):
                    flags.append(False)
                elif source in targets:
                    used.add(source)
                    flags.append(True)
                else:
                    flags.append(source[0] in wanted)
            if True in flags:
                wanted[node] = tuple(flags)
        return used

    def carries(self, source: Source) -> bool:
        """Whether a cotangent at `source` can reach a target."""
        return source[0] in self.wanted or source in self.targets


def _ancestors(roots: list[Source], blocked: Collection[Source], oldest: int) -> list[Node]:
    seen = {node for node, _ in roots}
    found = list(seen)
    for user in found:  # It grows as it is read.
        for source in user.sources:
            if source is not None:
                node = source[0]
                if (
                    node not in seen
                    and node.serial >= oldest
                    and not (blocked and source in blocked)
                ):
                    seen.add(node)
                    found.append(node)
    return sorted(found, key=attrgetter("serial"))


def backpropagate(
    path: BackwardSlice,
    seeds: Iterable[tuple[Source, Any]],
    read: Reader,
    on_arrival: Callable[[Source, Any], Any] | None = None,
) -> dict[Source, Any]:
    """The cotangent, perhaps `Masked`, of each target that gets one.

    `on_arrival` sees the finished cotangent of each target and each result of a node with slots,
    and may replace it.
    """
    pending: dict[Source, Any] = {}
    for source, seed in seeds:
        pending[source] = accumulate(pending[source], seed) if source in pending else seed
    results = {}

    def arrive(source: Source) -> Any:
        cotangent = pending.pop(source, None)
        if cotangent is not None:
            if on_arrival and path.carries(source):
                cotangent = on_arrival(source, cotangent)
            if source in path.targets:
                results[source] = cotangent
        return cotangent

    watched, wanted_by = {node for node, _ in path.targets}, path.wanted
    with np.errstate(all="ignore"):
        for node in reversed(path.ancestors):
            op: Any = node.op
            wanted = wanted_by.get(node)
            if len(node.outputs) == 1:
                cotangent = (
                    arrive((node, 0))
                    if node.slots or node in watched
                    else pending.pop((node, 0), None)
                )
                if cotangent is None or wanted is None:
                    continue
                operands, outputs = read(node)
                if (
                    type(op) is Elementwise and type(cotangent) is not Masked
                ):  # Most nodes: skip the case analysis.
                    sent = op.vjp(cotangent, operands, outputs[0], wanted, node.attrs)
                else:
                    sent = pull_back(op, [cotangent], operands, outputs, wanted, node.attrs)
            else:
                cotangents = [arrive((node, index)) for index in range(len(node.outputs))]
                if wanted is None or all(cotangent is None for cotangent in cotangents):
                    continue
                sent = pull_back(op, cotangents, *read(node), wanted, node.attrs)
            origin: Any
            for k, origin in enumerate(node.sources):
                if wanted[k] and (cotangent := sent[k]) is not None:
                    earlier = pending.get(origin)
                    pending[origin] = (
                        cotangent if earlier is None else accumulate(earlier, cotangent)
                    )
    return results


def pull_back(
    op: Op,
    cotangents: list[Any],
    operands: Sequence[Value],
    outputs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Sequence[Any]:
    """The operands' cotangents for one application of `op`."""
    if isinstance(op, Composite) and not _fused_rule_serves(op, cotangents, operands):
        operands = op.typed(operands)

        def decomposition(*inputs: Value) -> Sequence[Value]:
            result = op.decompose(inputs, attrs)
            return result if op.multiple else [result]

        return graph_vjp(trace(decomposition, map(type_of, operands)), operands, cotangents, wanted)
    if op.takes_masks:
        return op.vjp(cotangents, operands, outputs, wanted, attrs)
    if op.multiple:
        return multiple_vjp(op, cotangents, operands, outputs, wanted, attrs)
    if type(cotangents[0]) is Masked or op is prim.where:
        return masked_vjp(op, cotangents[0], operands, outputs[0], wanted, attrs)
    return op.vjp(cotangents[0], operands, outputs[0], wanted, attrs)


def _fused_rule_serves(op: Composite, cotangents: list[Any], operands: Sequence[Value]) -> bool:
    return op.fused_vjp is not None and not any(
        isinstance(x, Operand | Masked) for x in (*cotangents, *operands)
    )


def graph_vjp(
    graph: Graph, inputs: Sequence[Value], cotangents: Sequence[Any], wanted: Flags
) -> list[Any]:
    """Run `graph` on any engine's values and pull the outputs' cotangents back to the wanted inputs.

    The graph holds no `gradient` node. A cotangent, given or returned, may be None or `Masked`.
    """
    replay = Replay(graph, inputs)
    for node in graph.nodes:
        replay.step(node)
    seeds = [
        (out.source, seed)
        for out, seed in zip(graph.outputs, cotangents, strict=True)
        if seed is not None
    ]
    targets = [
        symbol.source for symbol, is_wanted in zip(graph.inputs, wanted, strict=True) if is_wanted
    ]
    found = backpropagate(
        BackwardSlice([source for source, _ in seeds], targets),
        seeds,
        lambda node: (replay.operands(node), [replay.values[out] for out in node.outputs]),
    )
    return [found.get(symbol.source) for symbol in graph.inputs]
