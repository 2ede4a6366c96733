"""Puts the results of a compiled call on the tape, so that eager code can differentiate them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from framework.calculus.gradient_op import GradientRequest, expand_gradients, gradient
from framework.calculus.graph_rules import types_of
from framework.calculus.reverse import BackwardSlice
from framework.core.graph import Graph, trace
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node, Source
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from framework.core.taped import Taped
from framework.jit.call import Callee, call
from prim.errors import NotConcreteError
from prim.shapes import type_of
from prim.value import Value

# Bits of a mask that says what a value depends on. Each leaf and each joint, a computed result, has a higher one.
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
        leaves, read = [*inputs, *new_leaves], _read_by_gradients(graph)
        joints = sorted(
            (k for k, y in results.items() if y.source[0].op),
            key=lambda k: results[k].source[0].serial,
        )
        origins = [*leaves, *(results[position] for position in joints)]
        bits = {x.source: _FIRST << k for k, x in enumerate(origins) if type(x) is Taped}
        unread = {results[k].source for k in joints if results[k].inner not in read}
        masks = _masks(list(results.values()), bits, unread, released)
        by_mask: dict[int, list[int]] = {}
        for position, result in results.items():
            by_mask.setdefault(masks.get(result.source[0], bits.get(result.source, 0)), []).append(
                position
            )
        self._groups = []
        # A joint's bit is above all that it depends on, so this order puts its group before those that use it.
        for mask, positions in sorted(by_mask.items()):
            if mask & (_HOOKED | _RELEASED) == _HOOKED and mask >= _FIRST:
                raise NotConcreteError(
                    "A hook inside a compiled function cannot serve a gradient taken outside it"
                )
            uses = [bool(mask & _FIRST << k) for k in range(len(origins))]
            earlier = [position for k, position in enumerate(joints, len(leaves)) if uses[k]]
            cuts, outputs = (
                [results[k].inner for k in earlier],
                [results[k].inner for k in positions],
            )
            build = _part if read.isdisjoint(cuts) else _expanded_part
            callee = Callee(partial(build, graph, [innermost(x) for x in leaves], cuts, outputs))
            self._groups.append(
                _Group(
                    positions, uses[: len(leaves)], earlier, None if mask & _RELEASED else callee
                )
            )

    def attach(self, leaves: Sequence[Value], results: list[Value]) -> None:
        """Replace arrays among `results` with values on the tape. `leaves` are this call's inputs and new leaves."""
        for positions, wanted, earlier, callee in self._groups:
            joints = [results[k] for k in earlier]
            sources = [x.source if flag else None for x, flag in zip(leaves, wanted, strict=True)]
            sources += [x.source for x in joints]
            saved = (
                None
                if callee is None
                else [x.inner if type(x) is Taped else x for x in (*leaves, *joints)]
            )
            node = Node(
                call,
                saved,
                {"callee": callee},
                [type_of(results[k]) for k in positions],
                tuple(sources),
            )
            for index, position in enumerate(positions):
                results[position] = Taped(results[position], (node, index), BASE_TAPE)


def _read_by_gradients(graph: Graph) -> set[Symbol]:
    """The values that the result of a `gradient` node may be computed from. A linear layer's output is not one."""
    read: set[Symbol] = set()
    for node in _needed(
        graph.nodes, [node.outputs[0] for node in graph.nodes if node.op is gradient], ()
    ):
        assert node.op is not None
        if node.op is gradient:
            read.update(GradientRequest.of(node.inputs, node.attrs).seeds)
            continue
        reads, reads_result = node.op.saves((True,) * len(node.inputs))
        if reads_result:
            read.update(node.outputs)
        read.update(compress(node.inputs, reads) if read.isdisjoint(node.outputs) else node.inputs)
    return read


def _masks(
    results: Sequence[Taped],
    bits: dict[Source, int],
    unread: Collection[Source],
    released: set[Node],
) -> dict[Node, int]:
    """What each node depends on, up to the nearest joints. A gradient also uses what lies behind those."""
    masks: dict[Node, int] = {}
    behind: dict[Node, int] = {}
    for node in BackwardSlice([result.source for result in results]).ancestors:
        if node.op is not None:
            is_hooked = any(slot.hooks for slot in (node.slots or {}).values())
            masks[node] = behind[node] = _RELEASED * (node in released) | _HOOKED * is_hooked
            for source in filter(None, node.sources):
                masks[node] |= bits.get(source) or masks.get(source[0], 0)
                behind[node] |= behind.get(source[0], 0) | (
                    0 if source in unread else bits.get(source, 0)
                )
            if node.op is gradient:
                masks[node] = behind[node]
    return masks


def _part(
    graph: Graph, leaves: Sequence[Symbol], joints: Sequence[Symbol], outputs: Sequence[Symbol]
) -> Graph:
    """The graph from `leaves`, which begin with the inputs of `graph`, and `joints` to `outputs`, with no other effect.

    A cut would break the path of a `gradient` node, so those work on a copy that is not cut at the joints.
    """
    nodes = _needed(graph.nodes, outputs, {*leaves, *joints})
    uncut = set(
        _needed(
            graph.nodes,
            [x for node in nodes if node.op is gradient for x in node.inputs],
            set(leaves),
        )
    )
    steps = uncut.union(nodes)

    def replayed(*values: Value) -> list[Value]:
        given = dict(zip(leaves, values, strict=False))
        changed = dict(zip(joints, values[len(leaves) :], strict=True))
        whole, cut = (
            Replay(graph, values[: len(graph.inputs)]),
            Replay(graph, values[: len(graph.inputs)]),
        )
        fixed = given | changed
        whole.values.update(given)
        cut.values, cut.sizes = ChainMap(changed, whole.values), whole.sizes  # type: ignore[assignment]
        for node in filter(steps.__contains__, graph.nodes):
            follows_a_cut = node.op is not gradient and any(x in changed for x in node.inputs)
            if node in uncut or not follows_a_cut:
                whole.step(node)
                whole.values.update({x: given[x] for x in node.outputs if x in given})
            if follows_a_cut:
                cut.step(node)
                changed.update({x: fixed[x] for x in node.outputs if x in fixed})
        return [cut.values[symbol] for symbol in outputs]

    return prune(trace(replayed, types_of([*leaves, *joints])), keep_effects=False)


def _expanded_part(
    graph: Graph, leaves: Sequence[Symbol], joints: Sequence[Symbol], outputs: Sequence[Symbol]
) -> Graph:
    """`_part` for joints that a gradient is computed from. That shows only once it is expanded, in reverse mode."""
    new_leaves = leaves[len(graph.inputs) :]
    plain = expand_gradients(prune(graph, [*new_leaves, *joints, *outputs]))
    symbols, end = [*plain.inputs, *plain.outputs], len(leaves) + len(joints)
    return _part(plain, symbols[: len(leaves)], symbols[len(leaves) : end], symbols[end:])


def _needed(
    nodes: Sequence[GraphNode], outputs: Sequence[Symbol], given: Collection[Symbol]
) -> list[GraphNode]:
    """The nodes that lead from what is `given` to `outputs`, newest first."""
    needed, found = set(outputs), []
    for node in reversed(nodes):
        if any(symbol in needed and symbol not in given for symbol in node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found
