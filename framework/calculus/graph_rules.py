"""The backward pass and the batched form of a graph, for the rules of ops that hold one."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from framework.calculus.batching import Batched, unbatch
from framework.calculus.gradient_op import GradientRequest, expand_gradients
from framework.calculus.masks import Masked, unmasked
from framework.calculus.reverse import BackwardSlice, graph_vjp
from framework.core.graph import Graph, trace
from framework.core.levels import new_level
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.dims import Size
from prim.dtypes import bool_
from prim.layout import broadcast, zeros_like
from prim.op import Flags
from prim.primitives import identity, where
from prim.shapes import Type, type_of
from prim.value import Value


def present(values: Iterable[Any]) -> Flags:
    """Flag the values that are not None."""
    return tuple(value is not None for value in values)


def given(values: Iterable[Any]) -> list[Any]:
    """List the values that are not None."""
    return [value for value in values if value is not None]


def spread(values: Iterable[Any], flags: Flags) -> list[Any]:
    """Put the values at the places that are flagged, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def either(a: Flags, b: Flags) -> Flags:
    """Flag what is flagged in `a` or in `b`."""
    return tuple(x or y for x, y in zip(a, b, strict=True))


def types_of(values: Iterable[Value]) -> list[Type]:
    """List the values' types."""
    return [type_of(value) for value in values]


def vjp_graph(
    graph: Graph, types: Sequence[Type], seeded: Flags, wanted: Flags, masked: bool = False
) -> Graph:
    """Build the graph of a backward pass.

    It takes the inputs and the `seeded` outputs' cotangents, and gives the `wanted` inputs'
    cotangents. Cotangents go in and out `packed`.
    """
    pulled = Graph()

    def deferred(*inputs: Value) -> Sequence[Value]:
        outputs = list(compress(evaluate(graph, inputs), seeded))
        seeds = [pulled.add_input(type_of(out)) for out in outputs]
        # `identity` keeps two equal outputs, or an output that is an input, apart.
        distinct = [identity(out) for out in outputs]
        return GradientRequest(distinct, seeds, list(compress(inputs, wanted))).defer()

    def with_masks(*inputs: Value) -> Sequence[Value]:
        plain = expand_gradients(trace(lambda *values: evaluate(graph, values), types))
        outputs = list(compress(plain.outputs, seeded))
        seeds = [
            Masked(pulled.add_input(type_of(y)), pulled.add_input(Type(y.shape, bool_)))
            for y in outputs
        ]
        found = graph_vjp(plain, inputs, spread(seeds, seeded), wanted)
        return packed(compress(found, wanted), compress(inputs, wanted), masked)

    return prune(trace(with_masks if masked else deferred, types, pulled), keep_effects=False)


def makes_masks(graph: Graph, seeded: Flags, wanted: Flags) -> bool:
    """Tell whether a branch not taken may keep a cotangent from elements of a `wanted` input."""
    targets = [x.source for x in compress(graph.inputs, wanted)]
    path = BackwardSlice([y.source for y in compress(graph.outputs, seeded)], targets)
    branches = (node.op is where or (node.op and node.op.takes_masks) for node in path.wanted)
    return len(path.targets) < len(targets) or any(branches)


def has_masks(cotangents: Iterable[Any]) -> bool:
    """Tell whether any of the cotangents came through a branch."""
    return any(type(cotangent) is Masked for cotangent in cotangents)


def packed(cotangents: Iterable[Any], likes: Iterable[Value], masked: bool) -> list[Value]:
    """Turn cotangents, or None, into plain values. If `masked`, each is followed by its mask."""
    values = []
    for cotangent, like in zip(cotangents, likes, strict=True):
        values.append(zeros_like(like) if cotangent is None else unmasked(cotangent))
        if masked:
            is_masked = type(cotangent) is Masked
            live = cotangent.live if is_masked else np.asarray(cotangent is not None)
            values.append(broadcast(live, values[-1].shape))
    return values


def unpacked(values: Sequence[Value], masked: bool) -> list[Any]:
    """Undo `packed`."""
    return list(map(Masked, values[::2], values[1::2]) if masked else values)


def batch_graph(
    graph: Graph, types: Sequence[Type], batched: Flags, size: Size, forced: Flags | None = None
) -> tuple[Graph, Flags]:
    """Build `graph` for `size` examples along axis 0, and flag the outputs that have that axis.

    `types` are those of one example, and the `batched` inputs have the axis. A `forced` output has
    it even if all its examples are equal.
    """
    graph = expand_gradients(graph)
    level = new_level()
    gets_batch: list[bool] = []

    def over_examples(*values: Value) -> list[Value]:
        inputs = [Batched(x, level) if flag else x for x, flag in zip(values, batched, strict=True)]
        results = evaluate(graph, inputs)
        found = tuple(type(out) is Batched and out.level == level for out in results)
        gets_batch.extend(either(found, forced or found))
        pairs = zip(results, gets_batch, strict=True)
        return [unbatch(out, level, size) if flag else out for out, flag in pairs]

    pairs = zip(types, batched, strict=True)
    batch_types = [Type((size, *t.shape), t.dtype) if flag else t for t, flag in pairs]
    return trace(over_examples, batch_types), tuple(gets_batch)


def example_types(operands: Sequence[Value], batched: Flags) -> list[Type]:
    """List the type of one example of each operand of a batching rule."""
    return [Type(tuple(x.shape[flag:]), x.dtype) for x, flag in zip(operands, batched, strict=True)]


def with_batch(
    values: Sequence[Value], has_batch: Flags, needs_batch: Flags, size: Size
) -> list[Value]:
    """Repeat each value that needs a batch axis and has none. Further flags are ignored."""
    return [
        broadcast(x, (size, *x.shape)) if needs and not has else x
        for x, has, needs in zip(values, has_batch, needs_batch, strict=False)
    ]


def split(items: Sequence[Any], *counts: int) -> list[Any]:
    """Cut `items` into consecutive groups of these sizes, and then the rest."""
    groups = []
    start = 0
    for count in counts:
        groups.append(items[start : start + count])
        start += count
    return [*groups, items[start:]]
