"""The op behind `cond`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.calculus.graph_rules import (
    batch_graph,
    either,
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
from framework.control.graph_op import GraphOp, Runner
from framework.core.bodies import Body
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.layout import batch_size, expand_dims
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class Cond(GraphOp):
    """`if_true` or `if_false` of the other operands, as the first one, a bool scalar, says."""

    takes_masks = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["if_true"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body(side, attrs[side], types[1:]) for side in ("if_true", "if_false")]

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        return prepare(attrs["if_true" if arrays[0] else "if_false"])(arrays[1:])

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        types, seeded = types_of(operands[1:]), present(cotangent)
        masked = has_masks(cotangent) or any(
            makes_masks(graph, seeded, wanted[1:]) for graph in attrs.values()
        )
        pulled = {
            side: vjp_graph(graph, types, seeded, wanted[1:], masked)
            for side, graph in attrs.items()
        }
        seeds = packed(given(cotangent), given(cotangent), masked)
        return spread(unpacked(self(*operands, *seeds, **pulled), masked), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        types, moving = types_of(operands[1:]), present(tangents[1:])
        moved = either(*(jvp_graph(graph, types, moving)[1] for graph in attrs.values()))
        if not any(moved):
            return [None] * len(moved)
        pushed = {side: jvp_graph(graph, types, moving, moved)[0] for side, graph in attrs.items()}
        pushed = {
            side: prune(g, g.outputs[len(moved) :], keep_effects=False)
            for side, g in pushed.items()
        }
        return spread(self(*operands, *given(tangents), **pushed), moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        types, size = example_types(operands[1:], batched[1:]), batch_size(operands, batched)
        every = (True,) * len(attrs["if_true"].outputs)
        wide = {
            side: batch_graph(graph, types, batched[1:], size, every)[0]
            for side, graph in attrs.items()
        }
        if not batched[0]:
            return self(*operands, **wide)
        return by_example(
            operands[0],
            evaluate(wide["if_true"], operands[1:]),
            evaluate(wide["if_false"], operands[1:]),
        )


def by_example(chosen: Value, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
    """For each example along axis 0, its values in `if_true` if it is `chosen`, and else those in `if_false`."""
    return [
        prim.where(expand_dims(chosen, range(1, a.ndim)), a, b)
        for a, b in zip(if_true, if_false, strict=True)
    ]


cond = Cond("cond")
