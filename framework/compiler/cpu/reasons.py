"""What the CPU backend reports about how each part of a graph runs."""

from framework.compiler.decisions import Reason


class Native(Reason):
    """What runs as generated code."""

    SUMMARY = (
        "native code: {launches:launch/launches} of {kernels:kernel/kernels} "
        "in {calls:call/calls}, with {scratch_bytes:,} bytes of scratch"
    )
    TILE_KERNEL = (
        "{rows} rows: a native kernel takes tiles of {tile_rows} rows, with "
        "{fused_ops:elementwise op/elementwise ops} fused into {loops:loop/loops} "
        "and {scratch_bytes:,} bytes of scratch a thread"
    )
    ROW_KERNEL = "{op}: a native row kernel"


class Fallback(Reason):
    """Why an op is left to its own kernel, between native calls."""

    NO_LOWERING = "{op}: run by NumPy, as it has no lowering"
    CALLS_PYTHON = "{op}: runs Python code"
    COMPLEX = "{op}: run by NumPy, as it has no formula in real and imaginary parts"
    FLOAT16 = "{op}: run by NumPy, as generated code has no float16"
    DYNAMIC_SIZE = "{op}: run by NumPy, as a size is known only at run time"
    EMPTY = "{op}: run by NumPy, as an operand or the result has no elements"
    UNSUPPORTED_OPERANDS = "{op}: run by NumPy, as its lowering does not cover {operands}"
    LARGE_WINDOWS = "{op}: run by NumPy, as its windows overlap and have over {limit} elements"
    STRIDED_TABLE = "{op}: run by NumPy, as its table is not in row-major order"
    SMALL_GATHER = "{op}: run by NumPy, which is as fast for so few or such short rows"
