"""The derivatives and the batched form of a whole graph, as graphs. Ops that hold one build their rules on these."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from framework.calculus.batching import Batched, unbatch
from framework.calculus.forward import make_dual, split_dual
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
    """Which of the values are not None."""
    return tuple(value is not None for value in values)


def given(values: Iterable[Any]) -> list[Any]:
    """The values that are not None."""
    return [value for value in values if value is not None]


def spread(values: Iterable[Any], flags: Flags) -> list[Any]:
    """The values at the places that are flagged, with None at the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def either(a: Flags, b: Flags) -> Flags:
    """The flags that are set in `a` or in `b`."""
    return tuple(x or y for x, y in zip(a, b, strict=True))


def types_of(values: Iterable[Value]) -> list[Type]:
    """The type of each value."""
    return [type_of(value) for value in values]


def vjp_graph(
    graph: Graph, types: Sequence[Type], seeded: Flags, wanted: Flags, masked: bool = False
) -> Graph:
    """From the inputs and the `seeded` outputs' cotangents to the `wanted` inputs' cotangents, both `packed`."""
    pulled = Graph()

    def deferred(*inputs: Value) -> Sequence[Value]:
        outputs = list(compress(evaluate(graph, inputs), seeded))
        seeds = [pulled.add_input(type_of(out)) for out in outputs]
        # `identity` keeps two equal outputs, or an output that is an input, apart.
        return GradientRequest(
            [identity(out) for out in outputs], seeds, list(compress(inputs, wanted))
        ).defer()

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
    """Whether a branch not taken may keep a cotangent from a `wanted` input, or from some of its elements."""
    targets = [x.source for x in compress(graph.inputs, wanted)]
    path = BackwardSlice([y.source for y in compress(graph.outputs, seeded)], targets)
    branches = (node.op is where or getattr(node.op, "takes_masks", False) for node in path.wanted)
    return len(path.targets) < len(targets) or any(branches)


def has_masks(cotangents: Iterable[Any]) -> bool:
    """Whether any of the cotangents came through a branch."""
    return any(type(cotangent) is Masked for cotangent in cotangents)


def packed(cotangents: Iterable[Any], likes: Iterable[Value], masked: bool) -> list[Value]:
    """Cotangents, or None, as plain values. If `masked`, each is followed by the mask of its live elements."""
    values = []
    for cotangent, like in zip(cotangents, likes, strict=True):
        values.append(zeros_like(like) if cotangent is None else unmasked(cotangent))
        if masked:
            live = (
                cotangent.live if type(cotangent) is Masked else np.asarray(cotangent is not None)
            )
            values.append(broadcast(live, values[-1].shape))
    return values


def unpacked(values: Sequence[Value], masked: bool) -> list[Any]:
    """The inverse of `packed`."""
    return list(map(Masked, values[::2], values[1::2]) if masked else values)


def jvp_graph(
    graph: Graph, types: Sequence[Type], moving: Flags, forced: Flags | None = None
) -> tuple[Graph, Flags]:
    """From the inputs and the `moving` ones' tangents to the outputs and their tangents, and which have one.

    A `forced` output has a tangent even if it is identically zero.
    """
    graph, level = expand_gradients(graph), new_level()
    moved: list[bool] = []

    def push_forward(*values: Value) -> list[Value]:
        pairs = zip(values, spread(values[len(types) :], moving), strict=False)
        results = [
            split_dual(out, level)
            for out in evaluate(graph, [make_dual(x, t, level) for x, t in pairs])
        ]
        has_tangent = present(tangent for _, tangent in results)
        moved.extend(either(has_tangent, forced or has_tangent))
        tangents = [zeros_like(out) if t is None else t for out, t in compress(results, moved)]
        return [*(out for out, _ in results), *tangents]

    return trace(push_forward, [*types, *compress(types, moving)]), tuple(moved)


def batch_graph(
    graph: Graph, types: Sequence[Type], batched: Flags, size: Size, forced: Flags | None = None
) -> tuple[Graph, Flags]:
    """`graph` over `size` examples along axis 0 of the `batched` inputs, and which outputs have that axis.

    `types` are those of one example. A `forced` output has the axis even if all its examples are equal.
    """
    graph, level = expand_gradients(graph), new_level()
    varies: list[bool] = []

    def over_examples(*values: Value) -> list[Value]:
        results = evaluate(
            graph,
            [Batched(x, level) if flag else x for x, flag in zip(values, batched, strict=True)],
        )
        has_batch = tuple(type(out) is Batched and out.level == level for out in results)
        varies.extend(either(has_batch, forced or has_batch))
        return [
            unbatch(out, level, size) if flag else out
            for out, flag in zip(results, varies, strict=True)
        ]

    wide = [
        Type((size, *t.shape), t.dtype) if flag else t
        for t, flag in zip(types, batched, strict=True)
    ]
    return trace(over_examples, wide), tuple(varies)


def example_types(operands: Sequence[Value], batched: Flags) -> list[Type]:
    """The type of one example of each operand of a batching rule."""
    return [Type(tuple(x.shape[flag:]), x.dtype) for x, flag in zip(operands, batched, strict=True)]
