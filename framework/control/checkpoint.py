"""The op behind `recompute`."""

from collections.abc import Sequence
from typing import Any

from framework.calculus.gradient_op import expand_gradients
from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    types_of,
)
from framework.calculus.graph_tangents import forms_of, pack_streams, tangent_graph, unpack_streams
from framework.calculus.reverse import graph_vjp
from framework.control.graph_op import GraphOp, Prepare
from framework.core.bodies import Body
from framework.core.placement import Array
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.layout import batch_size
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class Checkpoint(GraphOp):
    """Applies `body` to the operands, which are all that is kept for its gradient."""

    takes_masks = True
    is_call = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["body"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("body", attrs["body"], types)]

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        return prepare(attrs["body"])(arrays)

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        body = prune(expand_gradients(attrs["body"]), keep_effects=False)
        return graph_vjp(body, operands, cotangent, wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        forms = forms_of(tangents)
        pushforward, out_forms = tangent_graph(attrs["body"], types_of(operands), forms)
        streams = pack_streams(tangents, operands, forms)
        return unpack_streams(evaluate(pushforward, [*operands, *streams]), out_forms)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        types = example_types(operands, batched)
        size = batch_size(operands, batched)
        every_output = (True,) * len(attrs["body"].outputs)
        body, _ = batch_graph(attrs["body"], types, batched, size, every_output)
        return self(*operands, body=body)


checkpoint = Checkpoint("checkpoint")
