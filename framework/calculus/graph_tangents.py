"""Forward mode over a whole graph, for the rules of ops that hold one.

Streams cross the boundary of a graph as plain values, each followed by its mask if it has one.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TypeAlias

import numpy as np

from framework.calculus.forward import Dual, split_stream
from framework.calculus.gradient_op import expand_gradients
from framework.calculus.streams import Stream
from framework.core.graph import Graph, trace
from framework.core.levels import new_level
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.dtypes import bool_
from prim.layout import broadcast, zeros_like
from prim.shapes import Type
from prim.value import Value


class Form(IntEnum):
    """How a stream is passed."""

    ZERO = 0
    DENSE = 1
    # With a 0-d mask, as when only one branch gives a tangent. Such a mask passes through any op.
    SWITCHED = 2
    MASKED = 3

    @property
    def width(self) -> int:
        """The number of values that it takes."""
        return min(self, 2)


Forms: TypeAlias = tuple[Form, ...]


def forms_of(streams: Iterable[Stream | None]) -> Forms:
    """Give the simplest form that holds each stream."""
    return tuple(map(_form_of, streams))


def _form_of(stream: Stream | None) -> Form:
    if stream is None:
        return Form.ZERO
    if stream.live is None:
        return Form.DENSE
    return Form.MASKED if stream.live.ndim else Form.SWITCHED


def common_forms(first: Forms, second: Forms) -> Forms:
    """Give the forms that hold the streams of both."""
    pairs = zip(first, second, strict=True)
    return tuple(a if a is b else max(a, b, Form.SWITCHED) for a, b in pairs)


def packed_count(forms: Iterable[Form]) -> int:
    """Count the values that streams of these forms take."""
    return sum(form.width for form in forms)


def pack_streams(
    streams: Iterable[Stream | None], likes: Iterable[Value], forms: Forms
) -> list[Value]:
    """Turn the streams of the values in `likes` into plain values."""
    values = []
    for stream, like, form in zip(streams, likes, forms, strict=True):
        if form is not Form.ZERO:
            values.append(zeros_like(like) if stream is None else stream.value)
        if form.width == 2:
            live = None if stream is None else stream.live
            live = np.asarray(stream is not None) if live is None else live
            values.append(broadcast(live, like.shape) if form is Form.MASKED else live)
    return values


def unpack_streams(values: Iterable[Value], forms: Forms) -> list[Stream | None]:
    """Undo `pack_streams`."""
    remaining = iter(values)
    groups = [[next(remaining) for _ in range(form.width)] for form in forms]
    return [Stream(*group) if group else None for group in groups]


def _packed_types(types: Sequence[Type], forms: Forms) -> Iterator[Type]:
    for type_, form in zip(types, forms, strict=True):
        mask = Type(type_.shape if form is Form.MASKED else (), bool_)
        yield from (type_, mask)[: form.width]


def jvp_graph(
    graph: Graph, types: Sequence[Type], forms: Forms, forced: Forms = ()
) -> tuple[Graph, Forms]:
    """Build the graph of forward mode, and give the forms of its outputs' streams.

    It takes the inputs and then their streams, and gives the outputs and then theirs. The leading
    outputs take forms that also hold the `forced` ones.
    """
    graph = expand_gradients(graph)
    level = new_level()
    out_forms: list[Form] = []

    def push_forward(*values: Value) -> list[Value]:
        pairs = zip(values, unpack_streams(values[len(types) :], forms), strict=False)
        duals = [x if s is None else Dual(x, s.value, level, s.live) for x, s in pairs]
        results = [split_stream(y, level) for y in evaluate(graph, duals)]
        outputs = [y for y, _ in results]
        streams = [stream for _, stream in results]
        found = forms_of(streams)
        out_forms.extend(common_forms(found, forced + found[len(forced) :]))
        return [*outputs, *pack_streams(streams, outputs, tuple(out_forms))]

    return trace(push_forward, [*types, *_packed_types(types, forms)]), tuple(out_forms)


def tangent_graph(
    graph: Graph, types: Sequence[Type], forms: Forms, forced: Forms = ()
) -> tuple[Graph, Forms]:
    """Do as `jvp_graph` does, but give the streams alone, and repeat no effect."""
    both, out_forms = jvp_graph(graph, types, forms, forced)
    return prune(both, both.outputs[len(out_forms) :], keep_effects=False), out_forms
