"""A compiled graph as one op, so that tapes and transforms can pass through it."""

from collections.abc import Sequence
from typing import Any

from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    given,
    has_masks,
    makes_masks,
    packed,
    present,
    spread,
    types_of,
    unpacked,
    vjp_graph,
)
from framework.calculus.graph_tangents import forms_of, pack_streams, tangent_graph, unpack_streams
from framework.compiler import CompiledGraph
from framework.core.graph import Graph
from framework.core.placement import as_array
from framework.core.replay import evaluate
from prim.layout import batch_size
from prim.op import Flags, Op
from prim.operand import RECORDER, Attrs
from prim.shapes import Type
from prim.value import Value


class CompiledCall(Op):
    """Runs the `callee`, a `CompiledGraph`. Each rule calls another, so every order is compiled."""

    multiple = True
    reentrant = True
    takes_masks = True

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        types = tuple(types_of(operands))
        seeds = given(cotangent)
        pullback, masked = attrs["callee"].derive(
            _pullback, types, present(cotangent), wanted, has_masks(seeds)
        )
        cotangents = apply_compiled(pullback, [*operands, *packed(seeds, seeds, masked)])
        return spread(unpacked(cotangents, masked), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        types = tuple(types_of(operands))
        forms = forms_of(tangents)
        pushforward, out_forms = attrs["callee"].derive(tangent_graph, types, forms)
        streams = pack_streams(tangents, operands, forms)
        return unpack_streams(apply_compiled(pushforward, [*operands, *streams]), out_forms)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        callee = attrs["callee"]
        types = tuple(example_types(operands, batched))
        size = batch_size(operands, batched)
        every_output = (True,) * len(callee.graph.outputs)
        batched_callee, _ = callee.derive(batch_graph, types, batched, size, every_output)
        return apply_compiled(batched_callee, operands)


call = CompiledCall(
    "call",
    doc="A compiled function.",
    kernel=lambda *arrays, callee: tuple(callee([*map(as_array, arrays)])),
)


def apply_compiled(callee: CompiledGraph, operands: Sequence[Value]) -> Sequence[Value]:
    """Apply a graph as one op, or inline it in the graph that is being recorded."""
    if RECORDER.get() is None:
        return call(*operands, callee=callee)
    return evaluate(callee.graph, operands)


def _pullback(
    graph: Graph, types: Sequence[Type], seeded: Flags, wanted: Flags, masked: bool
) -> tuple[Graph, bool]:
    masked = masked or makes_masks(graph, seeded, wanted)
    return vjp_graph(graph, types, seeded, wanted, masked), masked
