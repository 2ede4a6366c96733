"""Forward derivatives that know which of their elements are identically zero.

Reverse mode slices or selects an infinite cotangent away. Going forward, the same ops would
multiply a zero tangent by an infinite partial derivative, so such zeros are kept exact.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

import prim
from prim.dtypes import in_every_part, is_complex, is_inexact
from prim.families import Elementwise, LinearOp, Reduction
from prim.layout import astype, broadcast, ones_like, zeros_like
from prim.op import Op
from prim.operand import LITERALS, RECORDER, Attrs, recording
from prim.shapes import is_concrete, type_of
from prim.value import Value


class Stream(NamedTuple):
    """One derivative of a value. It is zero wherever `live`, which broadcasts against it, is false.

    A mask of None is true everywhere, and a stream that is zero everywhere is itself None.
    """

    value: Value
    live: Value | None = None


def masked(value: Value, live: Value | None) -> Stream | None:
    """Make a stream, simplified if its mask is a constant of the graph that is being recorded."""
    # Eager masks are data. The ranks of a collective must take the same steps whatever theirs hold.
    if RECORDER.get() is None or not isinstance(live, np.ndarray):
        return Stream(value, live)
    if live.all():
        return Stream(value)
    return Stream(value, live) if live.any() else None


def times(a: Stream | None, b: Stream | None) -> Stream | None:
    """Multiply two streams element by element."""
    if a is None or b is None:
        return None
    product = prim.multiply(a.value, b.value)
    if a.live is None and b.live is None:
        return Stream(product)
    return _within(product, reduce(and_, _distinct_masks([a, b])))


def total(streams: Sequence[Stream | None]) -> Stream | None:
    """Add streams up."""
    present = [stream for stream in streams if stream is not None]
    if not present:
        return None
    value = reduce(prim.add, [stream.value for stream in present])
    return masked(value, live_in_any(present))


def through_quotient(numerator: Stream | None, known: Stream | None, y: Value) -> Stream | None:
    """Solve a derivative of `out * y = x` for that of `out`, given x's and the other terms.

    The partial derivatives would divide by ever higher powers of `y`, which soon leave the range.
    """
    rest = total([numerator, known and Stream(prim.negative(known.value), known.live)])
    return rest and times(rest, Stream(prim.divide(1, y)))


def through_partial(
    op: Elementwise, k: int, partial: Any, stream: Stream | None, operands: Sequence[Any]
) -> Stream | None:
    """Multiply the stream of operand `k` by the op's partial derivative along that operand."""
    if stream is None:
        return None
    if type(partial) in LITERALS:
        return stream if partial == 1 else Stream(prim.multiply(stream.value, partial), stream.live)
    return times(Stream(partial, op.takes_part(k, operands)), stream)


def through_rule(
    op: Op, streams: Sequence[Stream | None], operands: Sequence[Any], out: Any, attrs: Attrs
) -> list[Stream | None]:
    """Apply the op's own forward rule, and list a stream for each result."""
    if op.takes_masks:
        return list(op.jvp(streams, operands, out, attrs))
    found = op.jvp([stream and stream.value for stream in streams], operands, out, attrs)
    live = _switch(op, streams)
    return [None if x is None else _within(x, live) for x in (found if op.multiple else [found])]


def through_bilinear(op: Op, a: Stream | None, b: Stream | None, attrs: Attrs) -> Stream | None:
    """Apply a product such as `matmul` to two streams."""
    if a is None or b is None:
        return None
    switches = [live for live in _distinct_masks([a, b]) if not live.ndim]
    return _within(op(a.value, b.value, **attrs), reduce(and_, switches) if switches else None)


def live_in_any(streams: Sequence[Stream | None]) -> Value | None:
    """Join the masks of some streams, of which at least one is not None."""
    present = [stream for stream in streams if stream is not None]
    if any(stream.live is None for stream in present):
        return None
    return reduce(or_, _distinct_masks(present))


def _switch(op: Op, streams: Sequence[Stream | None]) -> Value | None:
    """Give a 0-d mask that is false where all the streams are zero throughout, if they have one."""
    is_switched = all(s is None or (s.live is not None and not s.live.ndim) for s in streams)
    # A collective, or an op that may hold one, also takes the streams of other ranks.
    return live_in_any(streams) if is_switched and not (op.effectful or op.reentrant) else None


def _within(value: Value, live: Value | None) -> Stream | None:
    return Stream(value) if live is None else masked(prim.select(live, value, 0), live)


def through_linear(
    op: Op, streams: Sequence[Stream | None], operands: Sequence[Any], out: Value, attrs: Attrs
) -> Stream | None:
    """Apply a linear op to its operands' streams, and to their masks."""
    if not any(streams):
        return None
    value = op.jvp([stream and stream.value for stream in streams], operands, out, attrs)
    return masked(value, _result_mask(op, streams, op.typed(operands), out, attrs))


def _result_mask(
    op: Op, streams: Sequence[Stream | None], operands: Sequence[Value], out: Value, attrs: Attrs
) -> Value | None:
    if op is prim.select or op is prim.where:
        return _selected_mask(operands[0], *streams[1:])
    data = [stream for stream, x in zip(streams, operands, strict=True) if is_inexact(x.dtype)]
    if op is prim.cast or op is prim.broadcast_to:
        return data[0].live if data[0] else None
    # A sum is rarely all zeros, and a collective must not run again for a mask.
    if isinstance(op, Reduction) or op.effectful or (isinstance(op, LinearOp) and op.mixes):
        return _switch(op, streams)
    if not (isinstance(op, LinearOp) and op.fills_zeros) and all(data):
        masks = [stream and stream.live for stream in data]
        if all(live is masks[0] and (live is None or not live.ndim) for live in masks):
            return masks[0]
    if _is_same_for_all_rows(op, streams, operands, attrs):
        # One row serves, and it is known now, so a recorded graph holds the mask as a constant.
        with recording(None):
            rows = [
                _indicator(stream, np.empty((1, *x.shape[1:]), x.dtype))
                for stream, x in zip(streams, operands, strict=True)
            ]
            return _is_reached(op(*rows, **attrs))
    indicators = [
        stream and _indicator(stream, x) for stream, x in zip(streams, operands, strict=True)
    ]
    return _is_reached(op.jvp(indicators, operands, out, attrs))


def _is_reached(indicator: Value) -> Value:
    return prim.not_equal(indicator, 0) if is_complex(indicator) else indicator > 0


def _indicator(stream: Stream | None, like: Value) -> Value:
    """Give 1 where the stream is live, and 0 elsewhere."""
    if stream is None:
        return zeros_like(like)
    flags = ones_like(like) if stream.live is None else astype(stream.live, like.dtype)
    return broadcast(
        flags * in_every_part(1, like.dtype) if is_complex(like) else flags, like.shape
    )


def _is_same_for_all_rows(
    op: Op, streams: Sequence[Stream | None], operands: Sequence[Value], attrs: Attrs
) -> bool:
    axis_map = op.axis_map(list(map(type_of, operands)), attrs)
    if not axis_map or "shape" in attrs or any(axis != 0 for axis in axis_map[0]):
        return False
    for stream, x in zip(streams, operands, strict=True):
        if not is_inexact(x.dtype) or not is_concrete(x.shape[1:]):
            return False
        if stream is not None and (live := stream.live) is not None:
            has_rows = live.ndim == x.ndim and live.shape[0] != 1
            if has_rows or not isinstance(live, np.ndarray):
                return False
    return is_concrete(attrs.values())


def _selected_mask(condition: Value, first: Stream | None, second: Stream | None) -> Value | None:
    if first and second and first.live is None and second.live is None:
        return None
    sides = []
    for stream, taken in ((first, condition), (second, ~condition)):
        if stream is not None:
            sides.append(taken if stream.live is None else taken & stream.live)
    return reduce(or_, sides)


def _distinct_masks(streams: Sequence[Stream]) -> list[Value]:
    return list({id(live): live for _, live in streams if live is not None}.values())
