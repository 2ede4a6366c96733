"""Native loops over rows that share an index. Indices are int64, and are checked before they get here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from framework.compiler.cpu.llvm.builder import Builder, Index, Register
from framework.compiler.cpu.rows import (
    Arrays,
    along_row,
    call,
    copy_row,
    entry,
    kernel,
    make,
    row_bytes,
)
from prim.dtypes import DType, float32, int32, int64

_DIGIT_BITS = 11


def total_rows(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each row, the sum of all the rows that have its index, added in order."""
    order, bounds = _runs(indices)
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    if not len(repeated):
        return rows
    totals, size = rows.copy(), row_bytes(rows)
    compiled, work = (
        kernel(_emit_totals, size // rows.itemsize, rows.dtype),
        (len(rows) - len(bounds)) * size,
    )
    make(call(compiled, len(repeated), work, order, bounds[repeated], bounds[repeated + 1], totals))
    return totals


def adagrad_in_sequence(
    indices: np.ndarray,
    param: np.ndarray,
    moment: np.ndarray,
    grad: np.ndarray,
    options: np.ndarray,
    halves: Sequence[bool],
) -> None:
    """Update copies of the looked-up rows. Rows with one index take their gradients in turn, and all end up equal.

    `options` holds the rate, epsilon and the weight decay. `halves` says which of `param` and `moment` come from
    float16, and so are rounded after each turn.
    """
    order, bounds = _runs(indices)
    width, row_wise = row_bytes(grad) // grad.itemsize, moment.ndim < grad.ndim
    compiled = kernel(_emit_adagrad, width, grad.dtype, row_wise, bool(options[2]), *halves)
    make(
        call(
            compiled,
            len(bounds) - 1,
            4 * grad.nbytes,
            order,
            bounds,
            bounds[1:],
            param,
            moment,
            grad,
            options,
        )
    )


def _runs(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions, stably sorted by index, and the bounds of each run of equal indices among them."""
    # A radix sort, since NumPy's stable sort of 64-bit keys would cost as much as the update.
    count = len(indices)
    order, spare = np.arange(count, dtype=int64), np.empty(count, int64)
    for shift in range(0, int(indices.max(initial=0)).bit_length(), _DIGIT_BITS):
        make(
            call(
                kernel(_emit_sort, shift),
                count,
                0,
                indices,
                order,
                spare,
                np.zeros(1 << _DIGIT_BITS, int64),
            )
        )
        order, spare = spare, order
    ordered, is_bound = indices[order], np.ones(count + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_bound[1:count])
    return order, np.flatnonzero(is_bound)


def _emit_sort(b: Builder, begin: Register, end: Register, arrays: Arrays, shift: int) -> None:
    """A stable counting sort by one digit, for one thread."""
    indices, order, result, places = map(arrays, range(4))

    def next_place(position: Register) -> Register:
        at = b.offset(
            places, (entry(b, indices, position) >> shift) & ((1 << _DIGIT_BITS) - 1), int64
        )
        place = b.load(at, int64)
        b.store(place + 1, at)
        return place

    with b.loop(begin, end) as loop:
        next_place(loop.index)
    with b.loop(0, 1 << _DIGIT_BITS, carried=[b.index(0)]) as loop:
        loop.next = [loop.values[0] + entry(b, places, loop.index)]
        b.store(loop.values[0], b.offset(places, loop.index, int64))
    with b.loop(begin, end) as loop:
        position = entry(b, order, loop.index)
        b.store(position, b.offset(result, next_place(position), int64))


class _Run:
    """The positions that share one index. A kernel's first arrays are the sorted positions and the runs' bounds."""

    def __init__(self, b: Builder, arrays: Arrays, number: Register) -> None:
        self._b, self._order = b, arrays(0)
        self._begin, self._end = entry(b, arrays(1), number), entry(b, arrays(2), number)
        self.first = entry(b, self._order, self._begin)

    @contextmanager
    def positions(self, skip: int = 0) -> Iterator[Register]:
        with self._b.loop(self._begin + skip, self._end) as loop:
            yield entry(self._b, self._order, loop.index)

    def share_first(self, rows: Register, width: int, dtype: DType) -> None:
        """Copy the row at the first position to the others."""
        b = self._b
        with self.positions(skip=1) as k:
            copy_row(
                b,
                b.offset(rows, self.first * width, dtype),
                b.offset(rows, k * width, dtype),
                width,
                dtype,
            )


def _emit_totals(
    b: Builder, begin: Register, end: Register, arrays: Arrays, width: int, dtype: DType
) -> None:
    rows = arrays(3)
    with b.loop(begin, end) as loop:
        run = _Run(b, arrays, loop.index)
        with run.positions(skip=1) as k:

            def add(column: Index, lanes: int) -> None:
                total, term = (
                    b.offset(rows, position * width + column, dtype) for position in (run.first, k)
                )
                b.store(b.load(total, dtype, lanes) + b.load(term, dtype, lanes), total)

            along_row(b, width, dtype, add)
        run.share_first(rows, width, dtype)


def _emit_adagrad(
    b: Builder,
    begin: Register,
    end: Register,
    arrays: Arrays,
    width: int,
    dtype: DType,
    row_wise: bool,
    decays: bool,
    half_param: bool,
    half_moment: bool,
) -> None:
    params, moments, grads, options = map(arrays, range(3, 7))
    rate, epsilon, decay = (b.load(b.offset(options, k, dtype), dtype) for k in range(3))
    moment_width, lanes_in_full = 1 if row_wise else width, b.target.lanes(dtype)
    squares = b.stack(b.target.vector_bytes)
    with b.loop(begin, end) as loop:
        run = _Run(b, arrays, loop.index)
        param, moment = (
            b.offset(params, run.first * width, dtype),
            b.offset(moments, run.first * moment_width, dtype),
        )
        with run.positions() as k:

            def load(column: Index, lanes: int) -> tuple[Register, Register]:
                p = b.load(b.offset(param, column, dtype), dtype, lanes)
                g = b.load(b.offset(grads, k * width + column, dtype), dtype, lanes)
                return p, g + decay * p if decays else g

            def accumulate(at: Register, square: Register) -> Register:
                h = b.load(at, dtype, square.lanes) + square
                b.store(_rounded_to_half(h) if half_moment else h, at)
                return b.intrinsic("sqrt", h) + epsilon

            def add_squares(column: Index, lanes: int) -> None:
                _, g = load(column, lanes)
                b.store(b.load(squares, dtype, lanes) + g * g, squares)

            def move(column: Index, lanes: int) -> None:
                p, g = load(column, lanes)
                p = p + rate * g / (
                    row_root if row_wise else accumulate(b.offset(moment, column, dtype), g * g)
                )
                b.store(_rounded_to_half(p) if half_param else p, b.offset(param, column, dtype))

            if row_wise:
                b.store(b.constant(0, dtype, lanes_in_full), squares)
                along_row(b, width, dtype, add_squares)
                row_root = accumulate(
                    moment, b.sum_lanes(b.load(squares, dtype, lanes_in_full)) / max(width, 1)
                )
            along_row(b, width, dtype, move)
        run.share_first(params, width, dtype)
        run.share_first(moments, moment_width, dtype)


def _rounded_to_half(x: Register) -> Register:
    """The nearest float16, in the wider dtype. Not every processor has an instruction for it."""
    b, size = x.builder, x.builder.intrinsic("fabs", x)
    integer = int32 if x.dtype == float32 else int64
    exponent_bits = int(np.array(np.inf, x.dtype).view(integer))
    binade = b.convert("bitcast", b.convert("bitcast", size, integer) & exponent_bits, x.dtype)
    # Adding this pushes out exactly the digits that float16 lacks, subnormals included.
    shift = b.minimum(b.maximum(binade, 2.0**-14), 2.0**16) * 2.0 ** (np.finfo(x.dtype).nmant - 10)
    rounded = (size + shift) - shift
    return b.intrinsic("copysign", b.select(rounded > 65504.0, np.inf, rounded), x)
