"""The parts that row kernels are made of."""

import numpy as np

from framework.compiler.cpu.calling_convention import Kernel
from framework.compiler.cpu.driver import prepare_call
from framework.compiler.cpu.threads import get_num_threads
from framework.compiler.llvm.builder import Builder, Index, Register
from framework.compiler.llvm.row_rules import along_row
from framework.core.atomic import NativeCall
from prim.dtypes import DType, int64

BYTES_PER_THREAD = 128 * 1024


def row_bytes(rows: np.ndarray) -> int:
    """Return the size of one row, or 0 if there are none."""
    return rows.nbytes // max(len(rows), 1)


def prepare_over_items(kernel: Kernel, items: int, nbytes: int, *arrays: np.ndarray) -> NativeCall:
    """Prepare a call that splits `items` among as many threads as moving `nbytes` is worth."""
    parts = max(1, min(get_num_threads(), nbytes // BYTES_PER_THREAD))
    return prepare_call(kernel, parts, [items], arrays)


def run_call(call: NativeCall) -> None:
    function, *arguments = call
    function(*arguments)


def load_index(b: Builder, integers: Register, position: Index) -> Register:
    """Emit `integers[position]`, for an int64 array."""
    return b.load(b.offset(integers, position, int64), int64)


def copy_row(b: Builder, source: Register, destination: Register, width: int, dtype: DType) -> None:
    """Emit a copy of `width` elements."""

    def copy_vector(column: Index, lanes: int) -> None:
        vector = b.load(b.offset(source, column, dtype), dtype, lanes)
        b.store(vector, b.offset(destination, column, dtype))

    along_row(b, width, dtype, copy_vector)
