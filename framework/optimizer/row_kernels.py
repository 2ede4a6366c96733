"""Native loops over the rows of a table, generated for each row width. Indices are checked before they get here."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from framework.compiler.llvm.builder import POINTER, Builder, Index, Module, Register
from framework.compiler.llvm.engine import CompiledModule, compile_module
from framework.compiler.llvm.target import use_target
from framework.compiler.threads import get_num_threads, parallel_address
from framework.core.row_writes import Call
from prim.dtypes import DType, float32, int32, int64, uint8

_BYTES_PER_THREAD = 128 << 10
_CACHE_LINE = 64
_ROWS_AHEAD = 12
_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def write_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> Call:
    """The call for `table[indices] = rows`. Rows with one index must be equal, since threads take them in any order."""
    return _call(_kernel(_emit_write, _row_bytes(rows)), len(indices), rows.nbytes, table, indices, rows)


def total_rows(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each row, the sum of all the rows that have its index, added in order."""
    order, starts = _runs(indices)
    if len(starts) > len(indices):
        return rows
    totals = np.empty_like(rows)
    kernel = _kernel(_emit_totals, _row_bytes(rows) // rows.itemsize, rows.dtype)
    _make(_call(kernel, len(starts) - 1, rows.nbytes, order, starts, rows, totals))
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
    order, starts = _runs(indices)
    width, row_wise = _row_bytes(grad) // grad.itemsize, moment.ndim < grad.ndim
    kernel = _kernel(_emit_adagrad, width, grad.dtype, row_wise, bool(options[2]), *halves)
    _make(_call(kernel, len(starts) - 1, 4 * grad.nbytes, order, starts, param, moment, grad, options))


def _runs(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions, stably sorted by index, and the bounds of each run of equal indices among them."""
    count = len(indices)
    bits = count.bit_length()
    if int(indices.max(initial=0)).bit_length() + bits < 64:
        # NumPy's fast sort is not stable, but with the position in the key no two keys are equal.
        keys = np.sort(indices << bits | np.arange(count))
        order, ordered = keys & ((1 << bits) - 1), keys >> bits
    else:
        order = np.argsort(indices, kind="stable")
        ordered = indices[order]
    is_bound = np.ones(count + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_bound[1:count])
    return order, np.flatnonzero(is_bound)


def _row_bytes(rows: np.ndarray) -> int:
    return rows.nbytes // max(len(rows), 1)


@lru_cache(maxsize=64)
def _kernel(emit: Callable[..., None], *options: Any) -> tuple[CompiledModule, int]:
    """`emit(b, begin, end, array, *options)` handles a range of the items; `array(k)` is the k-th array's address."""
    with use_target("host"):
        module = Module()
        b = module.function("rows", [POINTER, int64, int64])
        record, part, parts = b.arguments
        count = b.field(record, 0, int64)
        emit(b, count * part // parts, count * (part + 1) // parts, lambda k: b.field(record, k + 1), *options)
        code = compile_module(str(module))
    return code, code.address("rows")


def _call(kernel: tuple[CompiledModule, int], items: int, work: int, *arrays: np.ndarray) -> Call:
    assert all(array.flags.c_contiguous for array in arrays)
    record: Any = (ctypes.c_int64 * (len(arrays) + 1))(items, *(array.ctypes.data for array in arrays))
    record.keeps_alive = kernel, arrays
    return _PARALLEL(parallel_address()), kernel[1], record, max(1, min(get_num_threads(), work // _BYTES_PER_THREAD))


def _make(call: Call) -> None:
    call[0](*call[1:])


def _entry(b: Builder, integers: Register, k: Index) -> Register:
    return b.load(b.offset(integers, k, int64), int64)


def _along_row(b: Builder, width: int, dtype: DType, body: Callable[[Index, int], None]) -> None:
    """Emit `body(column, lanes)` for each vector of a row."""
    lanes = b.target.lanes(dtype)
    whole = width - width % lanes
    with b.loop(0, whole, lanes) as loop:
        body(loop.index, lanes)
    if whole < width:
        body(whole, width - whole)


def _copy(b: Builder, source: Register, destination: Register, width: int, dtype: DType) -> None:
    def piece(column: Index, lanes: int) -> None:
        b.store(b.load(b.offset(source, column, dtype), dtype, lanes), b.offset(destination, column, dtype))

    _along_row(b, width, dtype, piece)


def _prefetch(b: Builder, row: Register, size: int, to_write: bool) -> None:
    for byte in range(0, min(size + _CACHE_LINE - 1, 16 * _CACHE_LINE), _CACHE_LINE):
        b.call("llvm.prefetch.p0", b.offset(row, byte), *(b.constant(k, int32) for k in (to_write, 3, 1)))


def _emit_write(b: Builder, begin: Register, end: Register, array: Callable[[int], Register], size: int) -> None:
    table, indices, rows = map(array, range(3))
    with b.loop(begin, end) as loop:
        ahead = _entry(b, indices, b.minimum(loop.index + _ROWS_AHEAD, end - 1))
        _prefetch(b, b.offset(table, ahead * size), size, to_write=True)
        _copy(b, b.offset(rows, loop.index * size), b.offset(table, _entry(b, indices, loop.index) * size), size, uint8)


class _Run:
    """The positions that share one index."""

    def __init__(self, b: Builder, order: Register, starts: Register, number: Register) -> None:
        self._b, self._order = b, order
        self._begin, self._end = _entry(b, starts, number), _entry(b, starts, number + 1)
        self.first = _entry(b, order, self._begin)

    @contextmanager
    def positions(self, skip: int = 0) -> Iterator[Register]:
        with self._b.loop(self._begin + skip, self._end) as loop:
            yield _entry(self._b, self._order, loop.index)

    def share_first(self, rows: Register, width: int, dtype: DType) -> None:
        """Copy the row at the first position to the others."""
        b = self._b
        with self.positions(skip=1) as k:
            _copy(b, b.offset(rows, self.first * width, dtype), b.offset(rows, k * width, dtype), width, dtype)


def _emit_totals(
    b: Builder, begin: Register, end: Register, array: Callable[[int], Register], width: int, dtype: DType
) -> None:
    order, starts, rows, totals = map(array, range(4))
    with b.loop(begin, end) as loop:
        ahead = _Run(b, order, starts, b.minimum(loop.index + _ROWS_AHEAD, end - 1)).first * width
        _prefetch(b, b.offset(rows, ahead, dtype), width * dtype.itemsize, to_write=False)
        _prefetch(b, b.offset(totals, ahead, dtype), width * dtype.itemsize, to_write=True)
        run = _Run(b, order, starts, loop.index)
        total = b.offset(totals, run.first * width, dtype)
        _copy(b, b.offset(rows, run.first * width, dtype), total, width, dtype)
        with run.positions(skip=1) as k:

            def add(column: Index, lanes: int) -> None:
                at = b.offset(total, column, dtype)
                b.store(b.load(at, dtype, lanes) + b.load(b.offset(rows, k * width + column, dtype), dtype, lanes), at)

            _along_row(b, width, dtype, add)
        run.share_first(totals, width, dtype)


def _emit_adagrad(
    b: Builder,
    begin: Register,
    end: Register,
    array: Callable[[int], Register],
    width: int,
    dtype: DType,
    row_wise: bool,
    decays: bool,
    half_param: bool,
    half_moment: bool,
) -> None:
    order, starts, params, moments, grads, options = map(array, range(6))
    rate, epsilon, decay = (b.load(b.offset(options, k, dtype), dtype) for k in range(3))
    moment_width, lanes_in_full = 1 if row_wise else width, b.target.lanes(dtype)
    squares = b.stack(b.target.vector_bytes)
    with b.loop(begin, end) as loop:
        run = _Run(b, order, starts, loop.index)
        param, moment = b.offset(params, run.first * width, dtype), b.offset(moments, run.first * moment_width, dtype)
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
                p = p + rate * g / (row_root if row_wise else accumulate(b.offset(moment, column, dtype), g * g))
                b.store(_rounded_to_half(p) if half_param else p, b.offset(param, column, dtype))

            if row_wise:
                b.store(b.constant(0, dtype, lanes_in_full), squares)
                _along_row(b, width, dtype, add_squares)
                row_root = accumulate(moment, b.sum_lanes(b.load(squares, dtype, lanes_in_full)) / max(width, 1))
            _along_row(b, width, dtype, move)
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
