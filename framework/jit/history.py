"""Puts the results of a compiled call on the tape, so that eager code can differentiate them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from framework.calculus.graph_rules import types_of, without_spent_effects
from framework.calculus.reverse import Path
from framework.core.graph import Graph, Replay, Symbol, trace
from framework.core.levels import BASE_TAPE
from framework.core.node import Node
from framework.core.taped import Taped
from framework.jit.call import Callee, call
from prim.errors import NotConcreteError
from prim.operand import Value
from prim.shapes import type_of


class _Group(NamedTuple):
    """Results that depend on the same leaves. It has no callee if `backward()` has used its history up."""

    positions: list[int]
    leaves: list[bool]
    callee: Callee | None


class History:
    """How a trace's `results`, by position, depend on its inputs and on the `new_leaves` that outlive it.

    Nothing is built or compiled until a gradient is asked for.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        new_leaves: Sequence[Taped],
        results: dict[int, Taped],
        released: set[Node],
    ) -> None:
        leaves = [*inputs, *new_leaves]
        masks = {leaf.source[0]: 2 << k for k, leaf in enumerate(leaves) if type(leaf) is Taped}
        hooked: set[Node] = set()
        for node in Path([result.source for result in results.values()]).ancestors:
            if node.op is not None:
                parents = [source[0] for source in node.sources if source is not None]
                masks[node] = int(node in released)
                for parent in parents:
                    masks[node] |= masks.get(parent, 0)
                if hooked.intersection(parents) or any(slot.hooks for slot in (node.slots or {}).values()):
                    hooked.add(node)
        by_mask: dict[int, list[int]] = {}
        for position, result in results.items():
            mask = masks.get(result.source[0], 0)
            if result.source[0] in hooked and mask > 1 and not mask & 1:
                raise NotConcreteError("A hook inside a compiled function cannot serve a gradient taken outside it")
            by_mask.setdefault(mask, []).append(position)
        cut = [leaf.inner for leaf in new_leaves]
        self._groups = [
            _Group(
                positions,
                [bool(mask & 2 << k) for k in range(len(leaves))],
                None if mask & 1 else Callee(partial(_part, graph, cut, [results[k].inner for k in positions])),
            )
            for mask, positions in by_mask.items()
        ]

    def attach(self, leaves: Sequence[Value], results: list[Value]) -> None:
        """Replace arrays among `results` with values on the tape. `leaves` are this call's inputs and new leaves."""
        for positions, wanted, callee in self._groups:
            sources = tuple([x.source if flag else None for x, flag in zip(leaves, wanted, strict=True)])
            saved = None if callee is None else [x.inner if type(x) is Taped else x for x in leaves]
            node = Node(call, saved, {"callee": callee}, [type_of(results[k]) for k in positions], sources)
            for index, position in enumerate(positions):
                results[position] = Taped(results[position], (node, index), BASE_TAPE)


def _part(graph: Graph, cut: Sequence[Symbol], outputs: Sequence[Symbol]) -> Graph:
    """The graph of `outputs`, in which the `cut` symbols are further inputs."""

    def replayed(*values: Value) -> list[Value]:
        replay = Replay(graph, values[: len(graph.inputs)])
        given = dict(zip(cut, values[len(graph.inputs) :], strict=True))
        for node in graph.nodes:
            replay.step(node)
            replay.values.update({symbol: given[symbol] for symbol in node.outputs if symbol in given})
        return [replay.values[symbol] for symbol in outputs]

    return without_spent_effects(trace(replayed, types_of([*graph.inputs, *cut])))
