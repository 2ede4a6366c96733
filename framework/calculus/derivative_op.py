"""A forward derivative as one node of a graph.

Left whole until the compiler sees everything, nested ones share their streams and sums collapse.
"""

from collections.abc import Sequence
from typing import Any

from framework.calculus.batching import Shared
from framework.calculus.graph_rules import batch_graph, example_types, with_batch
from framework.calculus.jets import Seed, differentiate_graph
from framework.calculus.mapped_derivative_op import mapped_derivative
from framework.calculus.operators import Operator
from framework.calculus.pullback_op import Pending, holds_derivative, note_decomposition
from framework.core.graph import Graph
from prim.layout import batch_size, broadcast
from prim.op import Flags
from prim.operand import Attrs
from prim.registry import add_engine_node
from prim.shapes import Type, type_of
from prim.value import Value


def _expand(
    *operands: Value,
    body: Graph,
    seeds: tuple[Seed, ...],
    operators: tuple[Operator, ...],
    transform: str,
    **_: Any,
) -> tuple[Value, ...]:
    """What each operator, in turn, makes of a graph's results.

    The operands are the inputs of `body`, and then the derivatives of those that `seeds` name.
    """
    note_decomposition(transform, operands)
    rows = differentiate_graph(body, operands, seeds, operators)
    return tuple(value for row in rows for value in row)


class _Derivative(Pending):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(map(type_of, attrs["body"].outputs)) * len(attrs["operators"])

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        count = len(attrs["body"].inputs)
        size = batch_size(operands, batched)
        seeds = dict(enumerate(attrs["seeds"], count))
        if any(batched[k] and not batched[seed.argument] for k, seed in seeds.items()):
            return mapped_derivative(*operands, **attrs, batches=(batched,))
        # An inner derivative gives each example a copy of the point, and should move this one.
        moved = {seed.argument for seed in seeds.values() if holds_derivative(attrs["body"])}
        flags = tuple(flag or k in moved for k, flag in enumerate(batched[:count]))
        inputs = with_batch(operands[:count], batched[:count], flags, size)
        tangents = [
            broadcast(operands[k], inputs[seed.argument].shape) for k, seed in seeds.items()
        ]
        types = example_types(operands[:count], batched[:count])
        body, has_batch = batch_graph(attrs["body"], types, flags, size)
        results = self(*inputs, *tangents, **{**attrs, "body": body})
        pairs = zip(results, has_batch * len(attrs["operators"]), strict=True)
        return tuple(x if flag else Shared(x) for x, flag in pairs)


derivative = _Derivative("derivative", _expand, kernel=None, fused_vjp=None, multiple=True)
add_engine_node(derivative.name)
