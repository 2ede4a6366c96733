"""A compiled graph as one op, so that tapes and transforms can pass through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    given,
    has_masks,
    jvp_graph,
    makes_masks,
    packed,
    present,
    spread,
    types_of,
    unpacked,
    vjp_graph,
)
from framework.compiler import CompiledGraph
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.layout import batch_size
from prim.op import Flags, Op
from prim.operand import RECORDER, Attrs
from prim.value import Value

_DERIVED_KEPT = 16


class Callee:
    """A graph that is built, and compiled, only when it is first needed. It keeps the graphs derived from it."""

    def __init__(self, build: Callable[[], Graph]) -> None:
        self._build = build
        # Not `cached_property`: before Python 3.12 it takes a lock, which a `fork` can leave locked.
        self._graph: Graph | None = None
        self._executable: CompiledGraph | None = None
        self._derived: LRUCache[Hashable, tuple[Callee, Any]] = LRUCache(_DERIVED_KEPT)

    @property
    def graph(self) -> Graph:
        self._graph = self._graph or self._build()
        return self._graph

    @property
    def executable(self) -> CompiledGraph:
        self._executable = self._executable or CompiledGraph(self.graph)
        return self._executable

    def __call__(self, operands: Sequence[Value]) -> Sequence[Value]:
        return (
            call(*operands, callee=self)
            if RECORDER.get() is None
            else evaluate(self.graph, operands)
        )

    def derive(
        self, rule: Callable[..., tuple[Graph, Any]], *settings: Hashable
    ) -> tuple[Callee, Any]:
        """`rule(graph, *settings)`, with its graph as a callee."""
        key = (rule, *settings)
        known = self._derived.get(key)
        if known is None:
            graph, flags = rule(self.graph, *settings)
            known = self._derived.put(key, (Callee(lambda: graph), flags))
        return known


def _pulled_back(
    graph: Graph, types: Any, seeded: Flags, wanted: Flags, masked: bool
) -> tuple[Graph, bool]:
    masked = masked or makes_masks(graph, seeded, wanted)
    return vjp_graph(graph, types, seeded, wanted, masked), masked


def _tangents_alone(graph: Graph, types: Any, moving: Flags) -> tuple[Graph, Flags]:
    both, moved = jvp_graph(graph, types, moving)
    return prune(both, both.outputs[len(moved) :], keep_effects=False), moved


class Call(Op):
    """Each rule is a call of another compiled graph, so every order is compiled. None is ever recorded."""

    multiple = True
    reentrant = True
    takes_masks = True

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        types, seeds = tuple(types_of(operands)), given(cotangent)
        pull_back, masked = attrs["callee"].derive(
            _pulled_back, types, present(cotangent), wanted, has_masks(seeds)
        )
        return spread(
            unpacked(pull_back([*operands, *packed(seeds, seeds, masked)]), masked), wanted
        )

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        push_forward, moved = attrs["callee"].derive(
            _tangents_alone, tuple(types_of(operands)), present(tangents)
        )
        return spread(push_forward([*operands, *given(tangents)]), moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        callee, types = attrs["callee"], tuple(example_types(operands, batched))
        every = (True,) * len(callee.graph.outputs)
        return callee.derive(batch_graph, types, batched, batch_size(operands, batched), every)[0](
            operands
        )


call = Call(
    "call",
    doc="A compiled function.",
    kernel=lambda *arrays, callee: tuple(callee.executable([*map(np.asarray, arrays)])),
)
