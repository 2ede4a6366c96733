"""Forward derivatives that know which of their elements are identically zero.

Reverse mode slices or selects an infinite cotangent away. Going forward, the same graph would
multiply a zero tangent by the infinite slope, so those zeros are tracked and kept exact.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import numpy as np

import prim
from framework.core.symbol import GraphNode
from prim.layout import astype, broadcast, ones_like
from prim.operand import recording
from prim.value import Value


class Stream(NamedTuple):
    """`value` is zero wherever `live`, which broadcasts against it, is false. None is true everywhere.

    The mask is an array if it is known now, as that of a variable's columns is.
    """

    value: Value
    live: Value = None


def masked(value: Value, live: Value) -> Stream | None:
    """A stream, or None if it is known to be all zeros."""
    if not isinstance(live, np.ndarray):
        return Stream(value, live)
    return Stream(value) if live.all() else Stream(value, live) if live.any() else None


def times(a: Stream | None, b: Stream | None) -> Stream | None:
    """The elementwise product."""
    if a is None or b is None:
        return None
    if a.live is None and b.live is None:
        return Stream(a.value * b.value)
    live = reduce(and_, _masks([a, b]))
    return masked(prim.select(live, a.value * b.value, 0), live)


def total(streams: Sequence[Stream | None]) -> Stream | None:
    """The sum."""
    present = [stream for stream in streams if stream is not None]
    if not present:
        return None
    value = sum((stream.value for stream in present[1:]), present[0].value)
    return masked(
        value,
        None if any(stream.live is None for stream in present) else reduce(or_, _masks(present)),
    )


def moved_mask(node: GraphNode, streams: Sequence[Stream | None]) -> Value:
    """The mask of a linear op's result, from those of its operands."""
    op, lives = node.op, [False if stream is None else stream.live for stream in streams]
    assert op is not None
    if op is prim.select or op is prim.where:
        return _chosen_mask(node.inputs[0], *lives[1:])
    if op is prim.cast or op is prim.broadcast_to:
        return lives[0]
    if op is prim.reduce_sum or (op is not prim.unslice and all(live is None for live in lives)):
        return None
    within_rows = op in (prim.slice_axis, prim.unslice, prim.concat) and node.attrs["axis"] > 0
    if within_rows and all(live is None or isinstance(live, bool | np.ndarray) for live in lives):
        shapes = [(1, *map(int, x.shape[1:])) for x in node.inputs]
        with recording(None):
            rows = (
                np.broadcast_to(True if m is None else m, shape)
                for m, shape in zip(lives, shapes, strict=True)
            )
            return op(*rows, **node.attrs)
    marks = [
        None
        if live is False
        else ones_like(x)
        if live is None
        else broadcast(astype(live, x.dtype), x.shape)
        for live, x in zip(lives, node.inputs, strict=True)
    ]
    return op.jvp(marks, node.inputs, node.outputs[0], node.attrs) > 0


def _chosen_mask(condition: Value, first: Value, second: Value) -> Value:
    if first is None and second is None:
        return None
    sides = ((condition, first), (~condition, second))
    return reduce(
        or_, [taken if live is None else taken & live for taken, live in sides if live is not False]
    )


def _masks(streams: Sequence[Stream]) -> list[Value]:
    """The distinct masks."""
    return list(
        {id(stream.live): stream.live for stream in streams if stream.live is not None}.values()
    )
