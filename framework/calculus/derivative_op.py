"""A forward derivative as one node of a graph.

Left whole until the compiler sees everything, nested ones share their streams and sums collapse.
"""

from collections.abc import Sequence
from typing import Any

from framework.calculus.batching import Batched, Shared, unbatch
from framework.calculus.graph_rules import batch_graph, example_types
from framework.calculus.jets import Jet, Seed
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.operators import Operator
from framework.core.graph import Graph
from framework.core.levels import Wrapper, new_level
from framework.core.replay import evaluate
from prim.families import Composite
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
) -> tuple[Value, ...]:
    """What each operator, in turn, makes of a graph's results.

    The operands are the inputs of `body`, and then the derivatives of those that `seeds` name.
    """
    is_transformed = any(isinstance(x, Wrapper) for x in operands)
    note_expansion(transform, Cause.OUTER_TRANSFORM if is_transformed else Cause.DECOMPOSED)
    count = len(body.inputs)
    jet = Jet(new_level(), operators)
    arguments = jet.start(operands[:count], dict(zip(seeds, operands[count:], strict=True)))
    return tuple(value for row in jet.finish(evaluate(body, arguments)) for value in row)


class Derivative(Composite):
    """To all but the compiler and `vmap` it is a composite, so no stored file ever holds one."""

    is_pending = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(map(type_of, attrs["body"].outputs)) * len(attrs["operators"])

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        count = len(attrs["body"].inputs)
        size = batch_size(operands, batched)
        tangents = []
        for k, seed in enumerate(attrs["seeds"], count):
            if batched[k] and not batched[seed.argument]:
                return self._batch_directions(operands, batched, attrs)
            tangents.append(broadcast(operands[k], operands[seed.argument].shape))
        types = example_types(operands[:count], batched[:count])
        body, has_batch = batch_graph(attrs["body"], types, batched[:count], size)
        results = self(*operands[:count], *tangents, **{**attrs, "body": body})
        flags = has_batch * len(attrs["operators"])
        return tuple(x if flag else Shared(x) for x, flag in zip(results, flags, strict=True))

    def _batch_directions(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        """Expand now, so that all the directions share one pass for the values."""
        level = new_level()
        pairs = zip(operands, batched, strict=True)
        results = self.decompose([Batched(x, level) if flag else x for x, flag in pairs], attrs)
        size = batch_size(operands, batched)
        return tuple(
            unbatch(x, level, size) if type(x) is Batched and x.level == level else Shared(x)
            for x in results
        )

    def __reduce__(self) -> Any:
        return "derivative"


derivative = Derivative("derivative", _expand, kernel=None, fused_vjp=None, multiple=True)
add_engine_node(derivative.name)
