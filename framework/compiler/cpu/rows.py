"""Native loops that move the rows of a table, and the parts that other row kernels are made of.

Rows picked at random miss the cache, so each loop asks for a row some turns before it needs it.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.compiler.cpu.llvm.builder import POINTER, Builder, Index, Module, Register
from framework.compiler.cpu.llvm.engine import CompiledModule, compile_module
from framework.compiler.cpu.llvm.target import use_target
from framework.compiler.cpu.threads import get_num_threads, parallel_address
from framework.core.atomic import NativeCall
from prim.dtypes import DType, int32, int64, uint8

# Gives the address of a kernel's k-th array.
Arrays: TypeAlias = Callable[[int], Register]
Kernel: TypeAlias = tuple[CompiledModule, int]

_BYTES_PER_THREAD = 128 << 10
_CACHE_LINE = 64
_ROWS_AHEAD = 16
_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def take_rows(table: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """`prim.gather`, natively where many rows are taken from a row-major table."""
    at, size = indices[0], row_bytes(table)
    is_large = len(indices) == 1 and size >= _CACHE_LINE and at.size * size >= 2 * _BYTES_PER_THREAD
    if not (is_large and table.flags.c_contiguous and at.min() >= 0 and at.max() < len(table)):
        return prim.gather.run([table, *indices], {})
    rows = np.empty((*at.shape, *table.shape[1:]), table.dtype)
    make(
        call(
            kernel(_emit_move, size, False),
            at.size,
            rows.nbytes,
            table,
            np.ascontiguousarray(at, int64),
            rows,
        )
    )
    return rows


def write_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> NativeCall:
    """The call for `table[indices] = rows`, with int64 indices known to be in range.

    Rows with one index must be equal, since threads take them in any order.
    """
    return call(
        kernel(_emit_move, row_bytes(table), True), len(indices), rows.nbytes, table, indices, rows
    )


def row_bytes(rows: np.ndarray) -> int:
    """The size of one row, or 0 if there are none."""
    return rows.nbytes // max(len(rows), 1)


@lru_cache(maxsize=64)
def kernel(emit: Callable[..., None], *options: Any) -> Kernel:
    """Compile `emit(b, begin, end, arrays, *options)`, which handles one thread's range of the items."""
    with use_target("host"):
        module = Module()
        b = module.function("rows", [POINTER, int64, int64])
        record, part, parts = b.arguments
        count = b.field(record, 0, int64)
        emit(
            b,
            count * part // parts,
            count * (part + 1) // parts,
            lambda k: b.field(record, k + 1),
            *options,
        )
        code = compile_module(str(module))
    return code, code.address("rows")


def call(compiled: Kernel, items: int, work: int, *arrays: np.ndarray) -> NativeCall:
    """A call of a kernel, on as many threads as `work` bytes are worth."""
    assert all(array.flags.c_contiguous for array in arrays)
    record: Any = (ctypes.c_int64 * (len(arrays) + 1))(
        items, *(array.ctypes.data for array in arrays)
    )
    record.keeps_alive = compiled, arrays
    threads = max(1, min(get_num_threads(), work // _BYTES_PER_THREAD))
    return _PARALLEL(parallel_address()), compiled[1], record, threads


def make(prepared: NativeCall) -> None:
    """Carry a call out."""
    prepared[0](*prepared[1:])


def entry(b: Builder, integers: Register, k: Index) -> Register:
    """`integers[k]`, of an int64 array."""
    return b.load(b.offset(integers, k, int64), int64)


def along_row(b: Builder, width: int, dtype: DType, body: Callable[[Index, int], None]) -> None:
    """Emit `body(column, lanes)` for each vector of a row."""
    lanes = b.target.lanes(dtype)
    whole = width - width % lanes
    with b.loop(0, whole, lanes) as loop:
        body(loop.index, lanes)
    if whole < width:
        body(whole, width - whole)


def copy_row(b: Builder, source: Register, destination: Register, width: int, dtype: DType) -> None:
    """Emit a copy of `width` elements."""

    def piece(column: Index, lanes: int) -> None:
        b.store(
            b.load(b.offset(source, column, dtype), dtype, lanes),
            b.offset(destination, column, dtype),
        )

    along_row(b, width, dtype, piece)


def _emit_move(
    b: Builder, begin: Register, end: Register, arrays: Arrays, size: int, into_table: bool
) -> None:
    table, indices, rows = map(arrays, range(3))
    with b.loop(begin, end) as loop:
        ahead = b.offset(
            table, entry(b, indices, b.minimum(loop.index + _ROWS_AHEAD, end - 1)) * size
        )
        for byte in range(0, min(size + _CACHE_LINE - 1, 16 * _CACHE_LINE), _CACHE_LINE):
            b.call(
                "llvm.prefetch.p0",
                b.offset(ahead, byte),
                *(b.constant(k, int32) for k in (into_table, 3, 1)),
            )
        inside, outside = (
            b.offset(table, entry(b, indices, loop.index) * size),
            b.offset(rows, loop.index * size),
        )
        copy_row(b, *((outside, inside) if into_table else (inside, outside)), size, uint8)
