"""A forward derivative along a batch of directions, as one node of a graph.

All the directions share one pass for the values. The node keeps the body of one example, so that
the compiler can see where only a sum over the directions is needed.
"""

from collections.abc import Collection, Sequence
from typing import Any

from framework.calculus.batching import Batched, unbatch
from framework.calculus.jets import differentiate_graph
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.operators import DirectionBatch
from framework.calculus.pullback_op import Pending
from framework.core.levels import new_level
from prim.layout import batch_size, expand_dims
from prim.op import Flags
from prim.operand import Attrs
from prim.registry import add_engine_node
from prim.shapes import Shape, Type
from prim.value import HasType, Value


def batch_shape(operands: Sequence[HasType], batches: Sequence[Flags]) -> Shape:
    """Give the size of each batch."""
    sizes = []
    for depth, flags in enumerate(batches):
        k = flags.index(True)
        sizes.append(operands[k].shape[sum(outer[k] for outer in batches[:depth])])
    return tuple(sizes)


def differentiate_examples(
    operands: Sequence[Value], attrs: Attrs, summed: Collection[int] = ()
) -> list[Value]:
    """Compute the results of a `mapped_derivative` node.

    Those of the operators at the positions `summed` are added up over the directions, whose axis
    then has size 1. The body must not read a value that differs between the directions.
    """
    batches = []
    for flags in attrs["batches"]:
        batches.append(batch := DirectionBatch(new_level(), batch_size(operands, flags)))
        pairs = zip(operands, flags, strict=True)
        operands = [Batched(x, batch.level) if flag else x for x, flag in pairs]
    *examples, directions = batches
    operators = [
        tuple(term._replace(stack=directions) for term in operator) if k in summed else operator
        for k, operator in enumerate(attrs["operators"])
    ]
    results = []
    rows = differentiate_graph(attrs["body"], operands, attrs["seeds"], operators)
    for k, row in enumerate(rows):
        for result in row:
            result = expand_dims(result, 0) if k in summed else unbatch(result, *directions)
            for batch in reversed(examples):
                result = unbatch(result, *batch)
            results.append(result)
    return results


def _expand(*operands: Value, **attrs: Any) -> tuple[Value, ...]:
    """A `derivative` under nested `vmap` calls, of which the innermost maps the tangents.

    `batches` flags, from the outermost call in, the operands that have its axis. Every result has
    all those axes.
    """
    note_expansion(attrs["transform"], Cause.BATCHED_DIRECTIONS)
    return tuple(differentiate_examples(operands, attrs))


class _MappedDerivative(Pending):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        batch = batch_shape(types, attrs["batches"])
        results = [Type((*batch, *y.shape), y.dtype) for y in attrs["body"].outputs]
        return tuple(results) * len(attrs["operators"])

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(*operands, **{**attrs, "batches": (batched, *attrs["batches"])})


mapped_derivative = _MappedDerivative(
    "mapped_derivative", _expand, kernel=None, fused_vjp=None, multiple=True
)
add_engine_node(mapped_derivative.name)
