"""Bounds the Gramian engine's working memory, by computing a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

import prim
from framework.control.loops import apply_scan
from framework.core.graph import Graph, trace
from framework.core.replay import evaluate
from framework.core.symbol import Symbol
from prim.dims import Size
from prim.dtypes import int64
from prim.layout import astype, reshaped
from prim.shapes import Type, type_of
from prim.value import HasType, Value

# The most that Jacobians, or cotangents for every loss, may take at one time.
JACOBIAN_BYTES = 256 * 2**20
# The most that the intermediate values of one chunk may take.
CHUNK_BYTES = 64 * 2**20
# What a size is taken to be while it is symbolic.
_ASSUMED_SIZE = 1024
# The rows in a chunk when there may be only a few, since a loop computes whole chunks.
_CHUNK_OF_UNKNOWN = 64

# The numbers of some rows, or None for all of them.
Rows: TypeAlias = Value | None


def estimate(*sizes: Size) -> int:
    """Multiply sizes, of which some may be symbolic."""
    return math.prod(size if isinstance(size, int) else _ASSUMED_SIZE for size in sizes)


def bytes_of(value: HasType) -> int:
    """Estimate the memory that a value takes."""
    return estimate(*value.shape) * value.dtype.itemsize


def take(value: Value, rows: Rows) -> Value:
    """Select rows along the first axis."""
    return value if rows is None else prim.gather(value, rows)


def map_chunks(
    function: Callable[[Rows], Value], count: Size, row_bytes: int, as_loop: bool
) -> Value:
    """Compute a matrix of `count` rows by calling `function` on chunks of them.

    `row_bytes` is the working memory that each row needs. With `as_loop`, the function is recorded
    once, as the body of a loop, and so must work on plain symbols.
    """
    size = max(1, CHUNK_BYTES // max(1, row_bytes))
    if not isinstance(count, int):
        size = min(size, _CHUNK_OF_UNKNOWN)
        return _in_loop(function, count, size) if as_loop else function(None)
    if size >= count:
        return function(None)
    if as_loop:
        return _in_loop(function, count, size)
    chunks = [
        function(prim.iota(size=min(size, count - start), dtype=int64) + start)
        for start in range(0, count, size)
    ]
    return prim.concat(*chunks, axis=0)


def jacobian_in_blocks(
    jacobians: Callable[[Rows, list[int]], list[Value]],
    count: Size,
    parameters: Sequence[HasType],
    row_bytes: int,
    as_loop: bool,
) -> Iterator[Value]:
    """Yield a Jacobian's columns in blocks that fit in memory, each computed in chunks of rows.

    `jacobians(rows, positions)` gives those rows for the parameters at those positions, as
    matrices. The other arguments are those of `map_chunks`.
    """

    def rows_of(block: dict[int, range], rows: Rows) -> Value:
        matrices = zip(jacobians(rows, list(block)), block.values(), strict=True)
        return join_columns(
            [prim.slice_axis(x, axis=1, start=at.start, size=len(at), step=1) for x, at in matrices]
        )

    for block in _column_blocks(parameters, JACOBIAN_BYTES // estimate(count)):
        gradient_bytes = sum(bytes_of(parameters[k]) for k in block)
        yield map_chunks(partial(rows_of, block), count, row_bytes + gradient_bytes, as_loop)


def _column_blocks(parameters: Sequence[HasType], row_bytes: int) -> list[dict[int, range]]:
    """Cut the parameters' elements into blocks of `row_bytes`, each by parameter's position."""
    blocks: list[dict[int, range]] = []
    room = 0
    for position, parameter in enumerate(parameters):
        itemsize = parameter.dtype.itemsize
        rest = range(estimate(*parameter.shape))
        while rest:
            if room < itemsize:
                blocks.append({})
                room = max(row_bytes, itemsize)
            taken = blocks[-1][position] = rest[: room // itemsize]
            room -= len(taken) * itemsize
            rest = rest[len(taken) :]
    return blocks


def join_columns(matrices: list[Value]) -> Value:
    """Put matrices side by side, in the widest of their dtypes."""
    dtype = np.result_type(*(x.dtype for x in matrices))
    return prim.concat(*(astype(x, dtype) for x in matrices), axis=1)


class _Closure(Graph):
    """A graph that makes an input of each outside symbol that it uses."""

    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[Symbol, Symbol] = {}

    def own(self, value: Value) -> Symbol:
        if not isinstance(value, Symbol) or value.graph is self:
            return super().own(value)
        if value not in self.captured:
            self.captured[value] = self.add_input(type_of(value))
        return self.captured[value]


def _in_loop(function: Callable[[Rows], Value], count: Size, size: int) -> Value:
    steps = (count + size - 1) // size
    # The last chunk is filled up with repeats of the last row, which are then cut off.
    last = prim.size_value(size=count - 1, dtype=int64)
    numbers = prim.minimum(prim.iota(size=steps * size, dtype=int64), last)
    body = _Closure()
    trace(lambda rows: [function(rows)], [Type((size,), int64)], body)
    (chunks,) = apply_scan(
        lambda *inputs: evaluate(body, inputs),
        [],
        [reshaped(numbers, (steps, size))],
        list(body.captured),
        steps,
        False,
    )
    rows = reshaped(chunks, (steps * size, chunks.shape[2]))
    return prim.slice_axis(rows, axis=0, start=0, size=count, step=1)
