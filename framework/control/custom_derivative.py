"""The op behind a traced `PyLayer`: a graph, with graphs of the user's for its derivatives."""

from collections.abc import Container, Sequence
from typing import Any

from framework.calculus.gradient_op import expand_gradients
from framework.calculus.graph_rules import batch_graph, given, spread, types_of
from framework.control.graph_op import GraphOp, Prepare
from framework.core.bodies import Body
from framework.core.graph import Graph
from framework.core.placement import Array
from framework.core.replay import evaluate
from prim.layout import batch_all, batch_size, zeros_like
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class CustomDerivative(GraphOp):
    """Applies `forward`. Its derivatives are `backward` and `tangent`; either may be None.

    The operands are the state, the layer's tensor arguments (from `start` to `stop`) and constants.
    A derivative takes the state, the arguments, the results, its seeds, and the constants. It gives
    the state, and then the cotangents that `pulled` flags or the tangents that `pushed` flags.
    """

    is_call = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["forward"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("forward", attrs["forward"], types)]

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        return prepare(attrs["forward"])(arrays)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), True

    def has_jvp(self, attrs: Attrs) -> bool:
        return attrs["tangent"] is not None

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if attrs["backward"] is None:
            return [None] * len(operands)
        start = attrs["start"]
        seeds = _filled(cotangent[start:], out[start:])
        cotangents = _apply_derivative(attrs["backward"], operands, out, seeds, attrs)
        return _padded(spread(cotangents, attrs["pulled"]), start, len(operands))

    def withholds(self, attrs: Attrs) -> Container[int]:
        flags = enumerate(attrs["pulled"], start=attrs["start"])
        return [position for position, is_pulled in flags if not is_pulled]

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        arguments = slice(attrs["start"], attrs["stop"])
        if not given(tangents[arguments]):
            return [None] * len(out)
        if attrs["tangent"] is None:
            raise no_jvp_error(attrs["name"])
        seeds = _filled(tangents[arguments], operands[arguments])
        out_tangents = _apply_derivative(attrs["tangent"], operands, out, seeds, attrs)
        return _padded(spread(out_tangents, attrs["pushed"]), attrs["start"], len(out))

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        size = batch_size(operands, batched)

        def fully_batched(graph: Graph) -> Graph:
            every_input = (True,) * len(graph.inputs)
            every_output = (True,) * len(graph.outputs)
            return batch_graph(graph, types_of(graph.inputs), every_input, size, every_output)[0]

        stacks = batch_all(operands, batched)
        graphs = {key: fully_batched(x) for key, x in attrs.items() if isinstance(x, Graph)}
        return self(*stacks, **{**attrs, **graphs})


pylayer = CustomDerivative("pylayer")


def no_jvp_error(name: str) -> NotImplementedError:
    """Make the error for forward mode through a layer that has only a `backward`."""
    return NotImplementedError(
        f"{name} has no forward derivative. Give it a static method jvp(ctx, *tangents)."
    )


def _apply_derivative(
    derivative: Graph,
    operands: Sequence[Value],
    out: Sequence[Value],
    seeds: Sequence[Value],
    attrs: Attrs,
) -> list[Value]:
    start = attrs["start"]
    stop = attrs["stop"]
    inputs = [*operands[:stop], *out[start:], *seeds, *operands[stop:]]
    return evaluate(expand_gradients(derivative), inputs)[start:]


def _filled(seeds: Sequence[Value | None], primals: Sequence[Value]) -> list[Value]:
    return [zeros_like(x) if seed is None else seed for seed, x in zip(seeds, primals, strict=True)]


def _padded(derivatives: Sequence[Value | None], start: int, count: int) -> list[Value | None]:
    """Place the derivatives at `start` in a list of `count`, with None elsewhere."""
    return [*[None] * start, *derivatives, *[None] * (count - start - len(derivatives))]
