"""Reverse mode: one walk over nodes, for tapes and graphs alike, with no recursion along them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import prim
from framework.calculus.masks import Masked, accumulate, masked_vjp, multiple_vjp
from framework.core.graph import Graph, trace
from framework.core.node import Node, Source
from framework.core.replay import Replay, attribute_to, keeping_line
from framework.core.symbol import GraphNode
from prim.families import Composite, Elementwise
from prim.kernel_context import KernelSettings
from prim.observed_arrays import apply_rule, with_observed_arrays
from prim.observers import OBSERVERS
from prim.op import Flags, Op
from prim.operand import RECORDER, Attrs, Operand
from prim.shapes import type_of
from prim.value import Value

# Gives the operands and the results that a node's rule is to see.
Reader: TypeAlias = Callable[[Any], tuple[Sequence[Value], Sequence[Value]]]


class BackwardSlice:
    """The nodes through which `roots` depend on `targets`.

    Without targets, they are all the values whose slots keep a gradient. Nothing flows into a
    `blocked` source from the ops that use it.

    Attributes:
        ancestors: The nodes under the roots, oldest first, as far back as the oldest target.
        wanted: For each of them that leads to a target, which of its operands do.
        targets: Those of the targets that the roots depend on, as an ordered set.
    """

    def __init__(
        self,
        roots: Iterable[Source],
        targets: Iterable[Source] | None = None,
        blocked: Collection[Source] = (),
    ) -> None:
        roots = list(roots)
        self.blocked = blocked
        if targets is None:
            self.ancestors = nodes_under(roots, blocked, oldest=0)
            targets = [
                (node, k)
                for node in self.ancestors
                if node.slots
                for k, slot in node.slots.items()
                if slot.keeps
            ]
        else:
            targets = list(targets)
            oldest = min((node.serial for node, _ in targets), default=0)
            self.ancestors = nodes_under(roots, blocked, oldest)
        self.wanted: dict[Node, Flags] = {}
        reached = self._mark_wanted(set(targets)).union(roots)
        self.targets = dict.fromkeys(target for target in targets if target in reached)

    def _mark_wanted(self, targets: set[Source]) -> set[Source]:
        """Note which operands of each node lead to a target, and return the targets so used."""
        wanted = self.wanted
        blocked = self.blocked
        used = set()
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
        """Tell whether a cotangent at `source` can reach a target."""
        return source[0] in self.wanted or source in self.targets


def nodes_under(roots: list[Source], blocked: Collection[Source], oldest: float) -> list[Node]:
    """List the roots' nodes and their ancestors back to the serial `oldest`, oldest first."""
    seen = {node for node, _ in roots}
    found = list(seen)
    for user in found:  # It grows as it is read.
        for source in user.sources:
            if source is None:
                continue
            node = source[0]
            if node not in seen and node.serial >= oldest and not (blocked and source in blocked):
                seen.add(node)
                found.append(node)
    return sorted(found, key=attrgetter("serial"))


def backpropagate(
    path: BackwardSlice,
    seeds: Iterable[tuple[Source, Any]],
    read: Reader,
    on_arrival: Callable[[Source, Any], Any] | None = None,
) -> dict[Source, Any]:
    """Pull the seeds back, and return the cotangent, perhaps `Masked`, of each target with one.

    `on_arrival` sees the finished cotangent of each target and each result of a node with slots,
    and may replace it. What is recorded for a graph's node carries that node's line.
    """
    observed = bool(OBSERVERS)
    recorded = RECORDER.get() is not None
    add = partial(with_observed_arrays, accumulate) if observed else accumulate
    pending: dict[Source, Any] = {}
    for source, seed in seeds:
        pending[source] = add(pending[source], seed) if source in pending else seed
    results = {}

    def arrive(source: Source) -> Any:
        cotangent = pending.pop(source, None)
        if cotangent is not None:
            if on_arrival and path.carries(source):
                cotangent = on_arrival(source, cotangent)
            if source in path.targets:
                results[source] = cotangent
        return cotangent

    target_nodes = {node for node, _ in path.targets}
    wanted_by = path.wanted
    with KernelSettings(), keeping_line():
        for node in reversed(path.ancestors):
            wanted = wanted_by.get(node)
            if len(node.outputs) == 1:
                is_watched = node.slots or node in target_nodes
                cotangent = arrive((node, 0)) if is_watched else pending.pop((node, 0), None)
                if wanted is None or cotangent is None:
                    continue
                cotangents = [cotangent]
            else:
                cotangents = [arrive((node, index)) for index in range(len(node.outputs))]
                if wanted is None or all(cotangent is None for cotangent in cotangents):
                    continue
            if recorded and isinstance(node, GraphNode):
                attribute_to(node)
            op: Any = node.op
            operands, outputs = read(node)
            if observed:
                rule = partial(_wanted_cotangents, node, wanted)
                sent = apply_rule("vjp", op, rule, cotangents, operands, outputs, node=node)
            elif type(op) is Elementwise and type(cotangents[0]) is not Masked:
                # Most nodes: skip the case analysis.
                sent = op.vjp(cotangents[0], operands, outputs[0], wanted, node.attrs)
            else:
                sent = pull_back(op, cotangents, operands, outputs, wanted, node.attrs)
            origin: Any
            for k, origin in enumerate(node.sources):
                if wanted[k] and (cotangent := sent[k]) is not None:
                    earlier = pending.get(origin)
                    pending[origin] = cotangent if earlier is None else add(earlier, cotangent)
    return results


def _wanted_cotangents(
    node: Node,
    wanted: Flags,
    cotangents: list[Any],
    operands: Sequence[Value],
    outputs: Sequence[Value],
) -> Sequence[Any]:
    """Call `pull_back` and drop what is not wanted, so that observers judge only what is used."""
    assert node.op is not None
    sent = pull_back(node.op, cotangents, operands, outputs, wanted, node.attrs)
    return [sent[k] if is_wanted else None for k, is_wanted in enumerate(wanted)]


def pull_back(
    op: Op,
    cotangents: list[Any],
    operands: Sequence[Value],
    outputs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Sequence[Any]:
    """Compute the operands' cotangents for one application of `op`."""
    if isinstance(op, Composite) and not _fused_rule_serves(op, cotangents, operands):
        operands = op.typed(operands)

        def decomposition(*inputs: Value) -> Sequence[Value]:
            result = op.decompose(inputs, attrs)
            return result if op.multiple else [result]

        graph = trace(decomposition, map(type_of, operands))
        return graph_vjp(graph, operands, cotangents, wanted)
    if op.takes_masks:
        return op.vjp(cotangents, operands, outputs, wanted, attrs)
    if op.multiple:
        return multiple_vjp(op, cotangents, operands, outputs, wanted, attrs)
    if type(cotangents[0]) is Masked or op is prim.where:
        return masked_vjp(op, cotangents[0], operands, outputs[0], wanted, attrs)
    return op.vjp(cotangents[0], operands, outputs[0], wanted, attrs)


def _fused_rule_serves(op: Composite, cotangents: list[Any], operands: Sequence[Value]) -> bool:
    """Tell whether the fused rule applies. It takes only arrays, and is never differentiated."""
    return op.fused_vjp is not None and not any(
        isinstance(x, Operand | Masked) for x in (*cotangents, *operands)
    )


def graph_vjp(
    graph: Graph, inputs: Sequence[Value], cotangents: Sequence[Any], wanted: Flags
) -> list[Any]:
    """Run `graph` on any engine's values, and pull the outputs' cotangents back to wanted inputs.

    The graph holds no `gradient` node. A cotangent, given or returned, may be None or `Masked`.
    """
    replay = Replay(graph, inputs)
    replay.run()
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
