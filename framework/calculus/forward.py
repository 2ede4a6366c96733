"""Forward mode: a value that carries its tangent along. It is the first order of Taylor mode."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.streams import (
    Stream,
    through_linear,
    through_partial,
    through_quotient,
    through_rule,
    times,
    total,
)
from framework.core.levels import Wrapper, refuse_escaped
from prim.dtypes import is_inexact
from prim.families import Composite, Elementwise
from prim.kernel_context import KernelSettings
from prim.layout import broadcast
from prim.observed_arrays import apply_rule
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class Dual(Wrapper):
    """`inner` and its `tangent`, which is exactly zero outside `live`, as in a `Stream`.

    A value whose tangent is identically zero is simply not wrapped.
    """

    __slots__ = ("dtype", "live", "shape", "tangent")

    def __init__(self, inner: Value, tangent: Value, level: int, live: Value | None = None) -> None:
        self.inner = inner
        self.tangent = tangent
        self.live = live
        self.level = level
        self.shape = inner.shape
        self.dtype = inner.dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        refuse_escaped(self)
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        primals = list(operands)
        streams: list[Stream | None] = [None] * len(operands)
        for k, x in enumerate(operands):
            if type(x) is Dual and x.level == self.level:
                primals[k] = x.inner
                streams[k] = Stream(x.tangent, x.live)
        result = op(*primals, **attrs)
        if not op.differentiable or not (op.multiple or is_inexact(result.dtype)):
            return result
        with KernelSettings():
            found = apply_rule("jvp", op, result_streams, op, streams, primals, result, attrs)
        duals = tuple(
            out if stream is None else Dual(out, stream.value, self.level, stream.live)
            for out, stream in zip(result if op.multiple else [result], found, strict=True)
        )
        return duals if op.multiple else duals[0]


def result_streams(
    op: Op, streams: Sequence[Stream | None], primals: Sequence[Any], result: Any, attrs: Attrs
) -> list[Stream | None]:
    """Give the tangent of each result of a primitive that has been applied."""
    if op.linear and not op.multiple:
        return [through_linear(op, streams, primals, result, attrs)]
    if op is prim.divide and streams[1]:
        stream = through_quotient(streams[0], times(Stream(result), streams[1]), primals[1])
        return [stream and Stream(broadcast(stream.value, result.shape), stream.live)]
    if isinstance(op, Elementwise):
        terms = []
        for k, stream in enumerate(streams):
            if stream and (partial := op.partial(k, primals, result, attrs)) is not None:
                terms.append(through_partial(op, k, partial, stream, primals))
        stream = total(terms)
        return [stream and Stream(broadcast(stream.value, result.shape), stream.live)]
    return through_rule(op, streams, primals, result, attrs)


def make_dual(primal: Value, tangent: Value | None, level: int) -> Value:
    """Give `primal` a tangent, unless that is None."""
    return primal if tangent is None else Dual(primal, tangent, level)


def split_dual(value: Value, level: int) -> tuple[Value, Value | None]:
    """Take a value apart into its primal, and its tangent at that level or None."""
    primal, stream = split_stream(value, level)
    return primal, stream and stream.value


def split_stream(value: Value, level: int) -> tuple[Value, Stream | None]:
    """Do as `split_dual` does, but keep the tangent's mask."""
    if type(value) is Dual and value.level == level:
        return value.inner, Stream(value.tangent, value.live)
    return value, None
