"""`pmap` on threads: the function is traced once, and one op runs its graph for every replica."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import prim
from framework import tree
from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    given,
    present,
    spread,
    vjp_graph,
)
from framework.calculus.graph_tangents import Form, jvp_graph, unpack_streams
from framework.compiler import CompiledGraph
from framework.control.blocks import on_own_tape
from framework.core import random
from framework.core.bodies import Body, OpWithBodies
from framework.core.graph import Graph
from framework.core.levels import BASE_TAPE, innermost
from framework.core.mapped_axes import MappedAxis, mapping
from framework.core.placement import Array, device_among, on_place, stack_arrays, subarray
from framework.core.program import BaseProgram, current_program
from framework.core.pruning import prune
from framework.core.taped import new_leaf, tape_of
from framework.core.tensor import wrap
from framework.dygraph import is_grad_enabled
from framework.func.arguments import Function, numeric_leaves
from framework.func.mapping import MappedArguments
from framework.ops.arguments import as_value
from framework.parallel.teams import DivergedError, Team
from prim.dtypes import int64
from prim.layout import batch_size, broadcast, drop_axes, move_axis
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import HasType, Value

# A call advances the random state by more draws than any replica makes, whatever they did.
DRAWS_OF_ONE_CALL = np.array([0, 2**24], np.int64)


class Replicated(OpWithBodies):
    """Runs `body`, a `CompiledGraph`, on each slice along axis 0 of the operands.

    Each rule is this op again, on a derived body.
    """

    multiple = True
    reentrant = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        size = attrs["axis"].size
        return tuple(Type((size, *out.shape), out.dtype) for out in attrs["body"].graph.outputs)

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("body", attrs["body"].graph, _slice_types(types))]

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        types = _slice_types(operands)
        pullback, _ = attrs["body"].derive(_pullback, types, present(cotangent), wanted)
        return spread(self(*operands, *given(cotangent), body=pullback, axis=attrs["axis"]), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        types = _slice_types(operands)
        forms = tuple(Form.ZERO if tangent is None else Form.DENSE for tangent in tangents)
        both, out_forms = attrs["body"].derive(jvp_graph, types, forms)
        results = self(*operands, *given(tangents), body=both, axis=attrs["axis"])
        streams = unpack_streams(results[len(out) :], out_forms)
        return [stream and stream.value for stream in streams]

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        size = batch_size(operands, batched)
        types = _slice_types(example_types(operands, batched))
        every_output = (True,) * len(attrs["body"].graph.outputs)
        body, _ = attrs["body"].derive(batch_graph, types, batched, size, every_output)
        # The replicas stay along axis 0, so the examples go to axis 1.
        stacks = [
            move_axis(x, 0, 1) if is_batched else x
            for x, is_batched in zip(operands, batched, strict=True)
        ]
        return [move_axis(result, 1, 0) for result in self(*stacks, body=body, axis=attrs["axis"])]


def _pullback(
    graph: Graph, types: Sequence[Type], seeded: Flags, wanted: Flags
) -> tuple[Graph, None]:
    return vjp_graph(graph, types, seeded, wanted), None


def _slice_types(stacks: Sequence[HasType]) -> tuple[Type, ...]:
    return tuple(Type(tuple(stack.shape[1:]), stack.dtype) for stack in stacks)


def _run_replicas(*stacks: Array, body: CompiledGraph, axis: MappedAxis) -> tuple[Array, ...]:
    team = Team(axis.name, int(axis.size))
    place = device_among("pmap", stacks)
    stacks = tuple(on_place(stack, place) for stack in stacks)
    results = team.run(lambda rank: body([subarray(stack, rank) for stack in stacks]))
    shapes = {tuple(x.shape for x in replica) for replica in results}
    if len(shapes) > 1:
        raise DivergedError(
            "pmap: the replicas' results must have the same shapes, "
            f"but they have {sorted(shapes)}."
        )
    return tuple(stack_arrays(column) for column in zip(*results, strict=True))


replicated = Replicated(
    "pmap", doc="A graph, run for each replica on a thread of its own.", kernel=_run_replicas
)


def call_on_threads(
    function: Function, arguments: MappedArguments, name: Hashable
) -> tuple[list[Value], tree.Structure]:
    """Return all replicas' results, each stacked along axis 0, and the structure of one's."""
    axis = MappedAxis(name, arguments.size, "threads")
    program = BaseProgram(current_program())
    stacks = [prim.iota(size=axis.size, dtype=int64), *arguments.stacks.values()]
    position, *slices = map(program.add_input, _slice_types(stacks))
    examples = {
        k: wrap(symbol if tape_of(stack) is None else new_leaf(symbol, BASE_TAPE))
        for (k, stack), symbol in zip(arguments.stacks.items(), slices, strict=True)
    }
    args, kwargs = arguments.rebuilt(examples)
    # A replica has a tape of its own, whatever transform is around the call.
    with on_own_tape(program, is_grad_enabled()), mapping(axis, position):
        leaves, structure = numeric_leaves("pmap: the function's result", function(*args, **kwargs))
        outputs = [program.own(innermost(as_value(leaf))) for leaf in leaves]

    has_drawn = program.written.pop(random.STATE, None) is not None
    if program.written or program.written_gradients:
        raise RuntimeError(
            "pmap: the function changes a tensor or a .grad from outside it, which replicas on "
            "threads share. Return the new values instead, and take gradients with fw.grad or "
            "fw.func.grad."
        )
    shared = [capture.read() for capture in program.captures]
    stacks += [broadcast(value, (axis.size, *value.shape)) for value in shared]
    results = list(replicated(*stacks, body=CompiledGraph(prune(program, outputs)), axis=axis))
    if has_drawn:
        random.STATE.rebind(prim.add(random.STATE.value, DRAWS_OF_ONE_CALL))
    return results, structure


def of_first_replica(stack: Value) -> Value:
    """Take entry 0 along axis 0."""
    return drop_axes(prim.slice_axis(stack, axis=0, start=0, size=1, step=1), 0)
