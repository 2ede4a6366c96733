"""Puts the results of a compiled call on the tape, so that eager code can differentiate them.

One result may be differentiated with respect to another. So each computed result is a *cut point*:
those that use it take it as an input, and do not compute it again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.reverse import BackwardSlice
from framework.compiler import CompiledGraph
from framework.control.blocks import symbol_of
from framework.core.graph import Graph
from framework.core.levels import BASE_TAPE
from framework.core.node import Node, Source, node_has_hooks
from framework.core.symbol import Symbol
from framework.core.taped import Taped, record
from framework.jit.call import call
from framework.jit.cutting import ancestors, cut_expanded_graph, cut_graph
from framework.jit.obstacles import TraceObstacle
from prim.shapes import type_of
from prim.value import Value

# Bits that say what a value depends on. Each leaf and each cut point has one from `_FIRST` on.
_RELEASED = 1
_HOOKED = 2
_FIRST = 4


class _Group(NamedTuple):
    """Results, by position, that depend on the same leaves and the same cut points.

    It has no callee if `backward()` has used its history up.
    """

    positions: list[int]
    uses_leaf: list[bool]
    cut_points: list[int]
    callee: CompiledGraph | None


class History:
    """How a trace's results depend on its inputs, on new leaves that outlive it, and on each other.

    Nothing is built or compiled until a gradient is asked for.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        new_leaves: Sequence[Taped],
        results: Mapping[int, Taped],
        released: set[Node],
    ) -> None:
        leaves = [*inputs, *new_leaves]
        leaf_symbols = [symbol_of(leaf) for leaf in leaves]
        symbols = {k: symbol_of(result) for k, result in results.items()}
        computed = [k for k, result in results.items() if result.source[0].op]
        computed.sort(key=lambda k: results[k].source[0].serial)
        origins = [*leaves, *(results[k] for k in computed)]
        bits = {x.source: _FIRST << k for k, x in enumerate(origins) if type(x) is Taped}
        read = _read_by_gradients(graph)
        unread = {results[k].source for k in computed if symbols[k] not in read}
        dependencies = _dependencies(list(results.values()), bits, unread, released)

        by_dependencies: dict[int, list[int]] = {}
        for position, result in results.items():
            mask = dependencies.get(result.source[0], bits.get(result.source, 0))
            by_dependencies.setdefault(mask, []).append(position)

        self._groups = []
        # A cut point's bit is above all that it depends on, so its group precedes its users'.
        for mask, positions in sorted(by_dependencies.items()):
            if mask & (_HOOKED | _RELEASED) == _HOOKED and mask >= _FIRST:
                raise TraceObstacle.OUTLIVING_HOOK.error(_hooked_line(results[positions[0]]))
            uses = [bool(mask & (_FIRST << k)) for k in range(len(origins))]
            cut_points = list(compress(computed, uses[len(leaves) :]))
            callee = None
            if not mask & _RELEASED:
                cuts = [symbols[k] for k in cut_points]
                outputs = [symbols[k] for k in positions]
                build = cut_graph if read.isdisjoint(cuts) else cut_expanded_graph
                callee = CompiledGraph(partial(build, graph, leaf_symbols, cuts, outputs))
            self._groups.append(_Group(positions, uses[: len(leaves)], cut_points, callee))

    def attach(self, leaves: Sequence[Any], results: list[Any]) -> None:
        """Replace arrays among `results` with values on the tape.

        `leaves` are this call's inputs and then its new leaves.
        """
        for positions, uses_leaf, cut_points, callee in self._groups:
            cuts = [results[k] for k in cut_points]
            sources = [
                x.source if used else None for x, used in zip(leaves, uses_leaf, strict=True)
            ]
            sources += [x.source for x in cuts]
            saved = None
            if callee is not None:
                saved = [x.inner if type(x) is Taped else x for x in (*leaves, *cuts)]
            arrays = [results[k] for k in positions]
            types = list(map(type_of, arrays))
            attrs = {"callee": callee}
            taped = record(call, saved, attrs, types, tuple(sources), arrays, BASE_TAPE)
            for position, value in zip(positions, taped, strict=True):
                results[position] = value


def _read_by_gradients(graph: Graph) -> set[Symbol]:
    """Find the values that the result of a `gradient` node may be computed from.

    A linear layer's output, for example, is not one of them.
    """
    read: set[Symbol] = set()
    gradients = [node.outputs[0] for node in graph.nodes if node.op is gradient]
    for node in ancestors(graph, gradients):
        assert node.op is not None
        if node.op is gradient:
            read.update(GradientRequest.of(node.inputs, node.attrs).seeds)
            continue
        reads_operand, reads_result = node.op.saves((True,) * len(node.inputs))
        if reads_result:
            read.update(node.outputs)
        if read.isdisjoint(node.outputs):
            read.update(compress(node.inputs, reads_operand))
        else:
            read.update(node.inputs)
    return read


def _dependencies(
    results: Sequence[Taped],
    bits: Mapping[Source, int],
    unread: Collection[Source],
    released: set[Node],
) -> dict[Node, int]:
    """Find the bits of what each tape node depends on, up to the nearest cut points.

    A gradient also depends on what lies behind those, but not on the `unread` ones themselves.
    """
    nearest: dict[Node, int] = {}
    behind: dict[Node, int] = {}
    for node in BackwardSlice([result.source for result in results]).ancestors:
        if node.op is None:
            continue
        flags = (_RELEASED if node in released else 0) | (_HOOKED if node_has_hooks(node) else 0)
        nearest[node] = behind[node] = flags
        for source in filter(None, node.sources):
            bit = bits.get(source, 0)
            nearest[node] |= bit or nearest.get(source[0], 0)
            behind[node] |= behind.get(source[0], 0) | (0 if source in unread else bit)
        if node.op is gradient:
            nearest[node] = behind[node]
    return nearest


def _hooked_line(result: Taped) -> str | None:
    """Find the user's line that made the last hooked value behind `result`."""
    nodes = BackwardSlice([result.source]).ancestors
    hooked = [node for node in nodes if node.op is not None and node_has_hooks(node)]
    return symbol_of(hooked[-1].outputs[0]).node.line
