"""A `PyLayer` whose methods can be traced, as an op that holds a graph for each of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.autograd.pylayer_call import Invocation, no_jvp
from framework.calculus.gradient_op import expand_gradients
from framework.calculus.graph_rules import batch_graph, given, present, spread, types_of
from framework.control.blocks import Block, Closure
from framework.control.graph_op import GraphOp, Runner
from framework.core.bodies import Body
from framework.core.graph import Graph
from framework.core.replay import evaluate
from framework.core.taped import tape_of
from prim.errors import NotConcreteError
from prim.layout import batch_all, batch_size, zeros_like
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type, type_of
from prim.value import Value


class Custom(GraphOp):
    """`forward` of the operands, with the derivatives `backward` and `tangent`, either of which may be None.

    The operands are the state, the layer's tensor arguments (between `start` and `stop`) and constants. A
    derivative takes the state, the arguments, the results, a change of each result or argument, and the
    constants. It gives the state, and the changes that `pulled` or `pushed` flags.
    """

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["forward"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("forward", attrs["forward"], types)]

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        return prepare(attrs["forward"])(arrays)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), True

    def has_jvp(self, attrs: Attrs) -> bool:
        return attrs["tangent"] is not None

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        start = attrs["start"]
        found = (
            None
            if attrs["backward"] is None
            else _derive("backward", operands, out, cotangent[start:], out[start:], attrs)
        )
        return _padded(spread(found or (), attrs["pulled"]), start, len(operands))

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        start, stop = attrs["start"], attrs["stop"]
        if not given(tangents[start:stop]):
            return [None] * len(out)
        if attrs["tangent"] is None:
            raise no_jvp(attrs["name"])
        found = _derive("tangent", operands, out, tangents[start:stop], operands[start:stop], attrs)
        return _padded(spread(found, attrs["pushed"]), start, len(out))

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        def wide(graph: Graph) -> Graph:
            inputs, outputs = (True,) * len(graph.inputs), (True,) * len(graph.outputs)
            return batch_graph(
                graph, types_of(graph.inputs), inputs, batch_size(operands, batched), outputs
            )[0]

        return self(
            *batch_all(operands, batched),
            **{k: wide(x) if isinstance(x, Graph) else x for k, x in attrs.items()},
        )


pylayer = Custom("pylayer")


def _derive(
    rule: str,
    operands: Sequence[Value],
    out: Value,
    changes: Sequence[Value],
    likes: Sequence[Value],
    attrs: Attrs,
) -> list[Value]:
    start, stop = attrs["start"], attrs["stop"]
    filled = [zeros_like(like) if x is None else x for x, like in zip(changes, likes, strict=True)]
    return evaluate(
        expand_gradients(attrs[rule]), [*operands[:stop], *out[start:], *filled, *operands[stop:]]
    )[start:]


def _padded(changes: list[Value], start: int, count: int) -> list[Value]:
    return [*[None] * start, *changes, *[None] * (count - start - len(changes))]


def apply_traced(invocation: Invocation, values: Sequence[Value]) -> Any:
    """The layer's result. Its derivatives are traced now too, while the tensors they close over can be captured."""
    name, types = invocation.layer.__name__, types_of(values)
    blocks = {"forward": Block(f"{name}.forward")}
    with blocks["forward"].tracing():
        memory = invocation.forward(
            [blocks["forward"].parameter(type_of(x), tape_of(x) is not None) for x in values]
        )
        blocks["forward"].finish(memory.take_results())
    result_types = types_of(blocks["forward"].results)

    def trace_rule(
        key: str, rule: Callable[..., list[Value]], change_types: Sequence[Type]
    ) -> Flags:
        block = blocks[key] = Block(f"a derivative of {name}")
        with block.tracing():
            found = rule(
                *(
                    [block.parameter(t).value for t in group]
                    for group in (types, result_types, change_types)
                )
            )
            block.finish(given(found))
        if block.written:
            raise NotConcreteError(
                f"A derivative of {name} changes a tensor or draws random numbers"
            )
        return present(found)

    needs_gradient = any(tape_of(x) is not None for x in values)
    pulled = trace_rule("backward", memory.backward, result_types) if needs_gradient else ()
    pushed = trace_rule("tangent", memory.jvp, types) if invocation.has_jvp else ()
    closure = Closure(list(blocks.values()))
    graphs = {"backward": None, "tangent": None} | {
        key: closure.graph(block) for key, block in blocks.items()
    }
    start = len(closure.state)
    layout = {"start": start, "stop": start + len(values), "pulled": pulled, "pushed": pushed}
    results = pylayer(
        *closure.initial_state, *values, *closure.constants, name=name, **graphs, **layout
    )
    return memory.returned(closure.commit(results))
