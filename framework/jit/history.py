"""Puts the results of a compiled call on the tape, so that eager code can differentiate them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from framework.calculus.gradient_op import gradient
from framework.calculus.graph_rules import types_of
from framework.calculus.reverse import Path
from framework.core.graph import Graph, Replay, Symbol, needed_nodes, trace
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node, Source
from framework.core.taped import Taped
from framework.jit.call import Callee, call
from prim.errors import NotConcreteError
from prim.operand import Value
from prim.shapes import type_of

# Bits of a mask that says what a value depends on. Each leaf, and each result that others build on, has a higher one.
_RELEASED, _HOOKED, _FIRST = 1, 2, 4


class _Group(NamedTuple):
    """Results, by position, that depend on the same leaves and `earlier` results.

    It has no callee if `backward()` has used its history up.
    """

    positions: list[int]
    leaves: list[bool]
    earlier: list[int]
    callee: Callee | None


class History:
    """How a trace's `results` depend on its inputs, on the `new_leaves` that outlive it, and on each other.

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
        leaves, joints = [*inputs, *new_leaves], _joints(graph, results)
        origins = [*leaves, *(results[position] for position in joints)]
        bits = {x.source: _FIRST << k for k, x in enumerate(origins) if type(x) is Taped}
        masks = _masks(list(results.values()), bits, released)
        by_mask: dict[int, list[int]] = {}
        for position, result in results.items():
            by_mask.setdefault(masks.get(result.source[0], bits.get(result.source, 0)), []).append(position)
        self._groups = []
        # A joint's bit is above all that it depends on, so this order puts its group before those that use it.
        for mask, positions in sorted(by_mask.items()):
            if mask & (_HOOKED | _RELEASED) == _HOOKED and mask >= _FIRST:
                raise NotConcreteError("A hook inside a compiled function cannot serve a gradient taken outside it")
            uses = [bool(mask & _FIRST << k) for k in range(len(origins))]
            earlier = [position for k, position in enumerate(joints, len(leaves)) if uses[k]]
            given = [innermost(x) for x in (*leaves, *(results[k] for k in earlier))]
            callee = Callee(partial(_part, graph, given, [results[k].inner for k in positions]))
            self._groups.append(_Group(positions, uses[: len(leaves)], earlier, None if mask & _RELEASED else callee))

    def attach(self, leaves: Sequence[Value], results: list[Value]) -> None:
        """Replace arrays among `results` with values on the tape. `leaves` are this call's inputs and new leaves."""
        for positions, wanted, earlier, callee in self._groups:
            joints = [results[k] for k in earlier]
            sources = [x.source if flag else None for x, flag in zip(leaves, wanted, strict=True)]
            sources += [x.source for x in joints]
            saved = None if callee is None else [x.inner if type(x) is Taped else x for x in (*leaves, *joints)]
            node = Node(call, saved, {"callee": callee}, [type_of(results[k]) for k in positions], tuple(sources))
            for index, position in enumerate(positions):
                results[position] = Taped(results[position], (node, index), BASE_TAPE)


def _joints(graph: Graph, results: dict[int, Taped]) -> list[int]:
    """The results at which the graph may be cut, oldest first. A cut would break a `gradient` node's path."""
    differentiated = set(needed_nodes(graph.nodes, [node.outputs[0] for node in graph.nodes if node.op is gradient]))
    free = [k for k, result in results.items() if result.source[0].op and result.inner.node not in differentiated]
    return sorted(free, key=lambda k: results[k].source[0].serial)


def _masks(results: Sequence[Taped], bits: dict[Source, int], released: set[Node]) -> dict[Node, int]:
    masks: dict[Node, int] = {}
    for node in Path([result.source for result in results]).ancestors:
        if node.op is not None:
            is_hooked = any(slot.hooks for slot in (node.slots or {}).values())
            masks[node] = _RELEASED * (node in released) | _HOOKED * is_hooked
            for source in filter(None, node.sources):
                masks[node] |= bits.get(source) or masks.get(source[0], 0)
    return masks


def _part(graph: Graph, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> Graph:
    """The graph that computes `outputs` from `inputs`, which begin with those of `graph`. It has no other effects."""
    needed, cut, nodes = set(outputs), set(inputs), []
    for node in reversed(graph.nodes):
        if any(symbol in needed and symbol not in cut for symbol in node.outputs):
            needed.update(node.inputs)
            nodes.append(node)

    def replayed(*values: Value) -> list[Value]:
        replay, given = Replay(graph, values[: len(graph.inputs)]), dict(zip(inputs, values, strict=True))
        replay.values.update(given)
        for node in reversed(nodes):
            replay.step(node)
            replay.values.update({symbol: given[symbol] for symbol in node.outputs if symbol in given})
        return [replay.values[symbol] for symbol in outputs]

    return trace(replayed, types_of(inputs))
