"""`pmap` on threads: the function is traced once, and one op runs the compiled graph for every replica."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import prim
from framework import tree
from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    jvp_graph,
    present,
    spread,
    vjp_graph,
)
from framework.compiler import CompiledGraph
from framework.core import bodies, random
from framework.core.axes import MappedAxis, mapping
from framework.core.graph import Graph
from framework.core.levels import BASE_TAPE, innermost
from framework.core.lru_cache import LRUCache
from framework.core.program import BaseProgram, current_program
from framework.core.pruning import prune
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, new_leaf, tape_of
from framework.core.tensor import wrap
from framework.dygraph import is_grad_enabled
from framework.func.mapping import MappedArguments
from framework.func.scope import Function, numeric_leaves
from framework.ops.arguments import as_value
from framework.parallel.teams import DivergedError, Team
from prim.dims import Size
from prim.dtypes import int64
from prim.layout import batch_size, broadcast, drop_axes, move_axis
from prim.op import Flags
from prim.operand import Attrs, recording
from prim.shapes import Type, is_concrete
from prim.value import Value

_DERIVED_KEPT = 16
# The random state skips more draws than any replica makes, so that it need not depend on what they did.
DRAWS_OF_ONE_CALL = np.array([0, 2**24], np.int64)


class Body:
    """One replica's graph. It keeps its compiled form, and the graphs derived from it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._derived: LRUCache[Hashable, tuple[Body, Any]] = LRUCache(_DERIVED_KEPT)

    @cached_property
    def executable(self) -> CompiledGraph:
        return CompiledGraph(self.graph)

    def derive(
        self, key: Hashable, build: Callable[[Graph], tuple[Graph, Any]]
    ) -> tuple[Body, Any]:
        known = self._derived.get(key)
        if known is None:
            graph, flags = build(self.graph)
            known = self._derived.put(key, (Body(graph), flags))
        return known

    def with_sizes(self, sizes: Mapping[str, Size]) -> Body:
        if all(is_concrete(symbol.shape) for symbol in self.graph.inputs):
            return self
        return self.derive(frozenset(sizes.items()), lambda graph: (graph.with_sizes(sizes), None))[
            0
        ]


class Replicated(bodies.OpWithBodies):
    """Runs `body` on each slice along axis 0 of the operands. Each rule is this op again, on a derived body."""

    multiple = reentrant = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(
            Type((attrs["axis"].size, *out.shape), out.dtype) for out in attrs["body"].graph.outputs
        )

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[bodies.Body]:
        return [bodies.Body("body", attrs["body"].graph, _slices(types))]

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        seeded = present(cotangent)
        body, _ = attrs["body"].derive(
            ("vjp", seeded, wanted),
            lambda g: (vjp_graph(g, _slices(operands), seeded, wanted), None),
        )
        seeds = [seed for seed in cotangent if seed is not None]
        return spread(self(*operands, *seeds, body=body, axis=attrs["axis"]), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        moving = present(tangents)
        body, moved = attrs["body"].derive(
            ("jvp", moving), lambda graph: jvp_graph(graph, _slices(operands), moving)
        )
        results = self(
            *operands, *(t for t in tangents if t is not None), body=body, axis=attrs["axis"]
        )
        return spread(results[len(out) :], moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        size, types = batch_size(operands, batched), _slices(example_types(operands, batched))
        every = (True,) * len(attrs["body"].graph.outputs)
        body, _ = attrs["body"].derive(
            ("batch", batched, size), lambda g: batch_graph(g, types, batched, size, every)
        )
        swapped = [
            move_axis(x, 0, 1) if has_batch else x
            for x, has_batch in zip(operands, batched, strict=True)
        ]
        return [move_axis(result, 1, 0) for result in self(*swapped, body=body, axis=attrs["axis"])]


def _slices(stacks: Sequence[Value]) -> list[Type]:
    return example_types(stacks, (True,) * len(stacks))


def _run_replicas(*stacks: np.ndarray, body: Body, axis: MappedAxis) -> tuple[np.ndarray, ...]:
    executable = body.executable
    results = Team(axis.name, int(axis.size)).run(
        lambda rank: executable([stack[rank, ...] for stack in stacks])
    )
    if len(shapes := {tuple(x.shape for x in own) for own in results}) > 1:
        raise DivergedError(
            f"pmap: the replicas' results must have the same shapes, but they have {sorted(shapes)}."
        )
    return tuple(np.stack(of_all) for of_all in zip(*results, strict=True))


replicated = Replicated(
    "pmap", doc="A graph, run for each replica on a thread of its own.", kernel=_run_replicas
)


def call_on_threads(
    fun: Function, arguments: MappedArguments, name: Hashable
) -> tuple[list[Value], tree.Structure]:
    """The results of all replicas, each stacked along axis 0, and the structure of one replica's."""
    axis, program = MappedAxis(name, arguments.size, "threads"), BaseProgram(current_program())
    stacks = [prim.iota(size=axis.size, dtype=int64), *arguments.stacks.values()]
    position, *slices = map(program.add_input, _slices(stacks))
    examples = {
        k: wrap(symbol if tape_of(stack) is None else new_leaf(symbol, BASE_TAPE))
        for (k, stack), symbol in zip(arguments.stacks.items(), slices, strict=True)
    }
    args, kwargs = arguments.rebuilt(examples)
    # A replica has a tape of its own, whatever transform is around the call.
    tokens = PAUSED_UP_TO.set(0 if is_grad_enabled() else BASE_TAPE), CURRENT_TAPE.set(BASE_TAPE)
    try:
        with recording(program), mapping(axis, position):
            leaves, structure = numeric_leaves("pmap: the function's result", fun(*args, **kwargs))
            outputs = [program.own(innermost(as_value(leaf))) for leaf in leaves]
    finally:
        for token in tokens:
            token.var.reset(token)

    has_drawn = program.written.pop(random.STATE, None) is not None
    if program.written or program.written_gradients:
        raise RuntimeError(
            "pmap: the function changes a tensor or a .grad from outside it, which replicas on threads share. "
            "Return the new values instead, and take gradients with fw.grad or fw.func.grad."
        )
    shared = [capture.read() for capture in program.captures]
    stacks += [broadcast(value, (axis.size, *value.shape)) for value in shared]
    results = list(replicated(*stacks, body=Body(prune(program, outputs)), axis=axis))
    if has_drawn:
        random.STATE.rebind(prim.add(random.STATE.value, DRAWS_OF_ONE_CALL))
    return results, structure


def of_first_replica(stack: Value) -> Value:
    """Entry 0 along axis 0."""
    return drop_axes(prim.slice_axis(stack, axis=0, start=0, size=1, step=1), 0)
