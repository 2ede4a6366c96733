"""The backward pass of a function transform as one node of a graph.

Unlike a `gradient` node it holds its function, so it can be batched and differentiated whole. The
compiler turns it into a `gradient` node, which may then go forward.
"""

from collections.abc import Sequence
from typing import Any

from framework.calculus.batching import Batched, Shared, unbatch
from framework.calculus.gradient_op import over_stacked_seeds
from framework.calculus.graph_rules import batch_graph, example_types, with_batch
from framework.calculus.masks import unmasked
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.reverse import graph_vjp
from framework.core.graph import Graph
from framework.core.levels import Wrapper, new_level
from prim.families import Composite
from prim.layout import batch_all, batch_size, move_axis, zeros_like
from prim.op import Flags
from prim.operand import Attrs
from prim.registry import add_engine_node
from prim.shapes import Type, element_count
from prim.value import HasType, Value

# The compiler gives each element of a point its own code. More travel as one batch.
_MOST_UNROLLED = 32


def is_point(values: Sequence[HasType]) -> bool:
    """Tell whether some values have few enough elements for each to be a direction of its own."""
    count = sum(element_count(x.shape) for x in values)
    return isinstance(count, int) and 0 < count <= _MOST_UNROLLED


class Pending(Composite):
    """To all but the compiler and the transforms it is a composite, so no stored file holds one.

    Its name is that of its global in its module, by which it is pickled.
    """

    is_pending = True

    def __reduce__(self) -> Any:
        return self.name


def holds_derivative(body: Graph) -> bool:
    """Tell whether a graph has a pending node."""
    return any(isinstance(node.op, Pending) for node in body.nodes)


def note_decomposition(transform: str, operands: Sequence[Value]) -> None:
    """Note that a pending node is being expanded as it is written."""
    is_transformed = any(isinstance(x, Wrapper) for x in operands)
    note_expansion(transform, Cause.OUTER_TRANSFORM if is_transformed else Cause.DECOMPOSED)


def _expand(
    *operands: Value, body: Graph, targets: tuple[int, ...], stacked: int, transform: str, **_: Any
) -> tuple[Value, ...]:
    """The cotangents of a graph's inputs at the positions `targets`.

    The operands are the inputs of `body`, and then a seed for each of its results. The seeds, and
    so the cotangents, have `stacked` more leading axes than what they stand for. `at_point` says
    that each example's targets were a point before any batching.
    """
    note_decomposition(transform, operands)
    inputs = operands[: len(body.inputs)]

    def pull_back(seeds: Sequence[Value]) -> list[Value]:
        found = graph_vjp(body, inputs, seeds, tuple(k in targets for k in range(len(inputs))))
        return [zeros_like(inputs[k]) if found[k] is None else unmasked(found[k]) for k in targets]

    return tuple(over_stacked_seeds(pull_back, operands[len(inputs) :], stacked))


class _Pullback(Pending):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        stack = types[-1].shape[: attrs["stacked"]]
        return tuple(Type((*stack, *types[k].shape), types[k].dtype) for k in attrs["targets"])

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        body = attrs["body"]
        stacked = attrs["stacked"]
        count = len(body.inputs)
        if not any(batched[:count]):
            seeds = batch_all(operands[count:], batched[count:])
            return self(*operands[:count], *seeds, **{**attrs, "stacked": stacked + 1})

        # Each example gets its own copy of a target that they share. That only pays if some
        # derivative can then go forward.
        is_shared = not all(batched[k] for k in attrs["targets"])
        if is_shared and not (attrs["at_point"] or holds_derivative(body)):
            return self._batch_as_written(operands, batched, attrs)
        flags = tuple(flag or k in attrs["targets"] for k, flag in enumerate(batched[:count]))
        types = example_types(operands[:count], batched[:count])
        every_result = (True,) * len(body.outputs)
        size = batch_size(operands, batched)
        body, _ = batch_graph(body, types, flags, size, every_result)
        repeated = with_batch(operands, batched, (*flags, *every_result), size)
        inputs = repeated[:count]
        seeds = [move_axis(seed, 0, stacked) for seed in repeated[count:]]
        results = self(*inputs, *seeds, **{**attrs, "body": body})
        return tuple(move_axis(x, stacked, 0) for x in results)

    def _batch_as_written(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        """Expand now, for a batch that the node cannot stand for."""
        level = new_level()
        pairs = zip(operands, batched, strict=True)
        results = self.decompose([Batched(x, level) if flag else x for x, flag in pairs], attrs)
        size = batch_size(operands, batched)
        return tuple(
            unbatch(x, level, size) if type(x) is Batched and x.level == level else Shared(x)
            for x in results
        )


pullback = _Pullback("pullback", _expand, kernel=None, fused_vjp=None, multiple=True)
add_engine_node(pullback.name)
