"""The op behind `cond`."""

from collections.abc import Sequence
from typing import Any

import prim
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
from framework.calculus.graph_tangents import (
    common_forms,
    forms_of,
    jvp_graph,
    pack_streams,
    tangent_graph,
    unpack_streams,
)
from framework.control.graph_op import GraphOp, Prepare
from framework.core.bodies import Body, BranchOp
from framework.core.placement import Array
from framework.core.replay import evaluate
from prim.layout import batch_size, expand_dims
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class Cond(GraphOp, BranchOp):
    """Applies `if_true` or `if_false` to the other operands, as the first, a bool scalar, says."""

    takes_masks = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["if_true"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body(side, attrs[side], types[1:]) for side in ("if_true", "if_false")]

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        return prepare(attrs["if_true" if arrays[0] else "if_false"])(arrays[1:])

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        types = types_of(operands[1:])
        seeded = present(cotangent)
        masked = has_masks(cotangent) or any(
            makes_masks(graph, seeded, wanted[1:]) for graph in attrs.values()
        )
        pullbacks = {
            side: vjp_graph(graph, types, seeded, wanted[1:], masked)
            for side, graph in attrs.items()
        }
        seeds = packed(given(cotangent), given(cotangent), masked)
        return spread(unpacked(self(*operands, *seeds, **pullbacks), masked), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        types = types_of(operands[1:])
        forms = forms_of(tangents[1:])
        out_forms = common_forms(*(jvp_graph(graph, types, forms)[1] for graph in attrs.values()))
        if not any(out_forms):
            return [None] * len(out_forms)
        pushforwards = {
            side: tangent_graph(graph, types, forms, out_forms)[0] for side, graph in attrs.items()
        }
        streams = pack_streams(tangents[1:], operands[1:], forms)
        return unpack_streams(self(*operands, *streams, **pushforwards), out_forms)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        types = example_types(operands[1:], batched[1:])
        size = batch_size(operands, batched)
        every_output = (True,) * len(attrs["if_true"].outputs)
        branches = {
            side: batch_graph(graph, types, batched[1:], size, every_output)[0]
            for side, graph in attrs.items()
        }
        if not batched[0]:
            return self(*operands, **branches)
        if_true = evaluate(branches["if_true"], operands[1:])
        if_false = evaluate(branches["if_false"], operands[1:])
        return select_examples(operands[0], if_true, if_false)


cond = Cond("cond")


def select_examples(
    predicates: Value, if_true: Sequence[Value], if_false: Sequence[Value]
) -> list[Value]:
    """Take each example along axis 0 from `if_true` or `if_false`, as its predicate says."""
    return [
        prim.where(expand_dims(predicates, range(1, a.ndim)), a, b)
        for a, b in zip(if_true, if_false, strict=True)
    ]
