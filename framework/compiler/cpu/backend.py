"""The CPU's implementation of `Backend`."""

import numpy as np

from framework.compiler.backend import Executable, KernelLimits, TileLimits
from framework.compiler.cpu import threads
from framework.compiler.cpu.eager_kernels import find_eager_kernel
from framework.compiler.cpu.executable import CPUExecutable
from framework.compiler.cpu.lapack import blas_threads
from framework.compiler.cpu.rows.moves import prepare_row_write
from framework.compiler.cpu.rows.totals import sum_rows_by_index
from framework.compiler.cpu.rows.updates import update_rows
from framework.compiler.cpu.schedule import runs_natively
from framework.compiler.llvm.lowering import find_lowering
from framework.compiler.llvm.target import Target, current_target
from framework.compiler.resizing import PlannedGraph
from framework.core.graph import Graph
from framework.core.places import CPU


class CPUBackend:
    """Generates LLVM code for the host, and runs it on NumPy's arrays with a pool of threads."""

    place = CPU
    tile_limits = TileLimits(
        weight_bytes=256 * 1024, widest_rearranged=1024, narrow_width=128, most_rows=48
    )
    kernel_limits = KernelLimits(
        table_bytes=4 * 2**20, matrix_size=12, right_hand_sides=32, qr_rows=512
    )

    runs_natively = staticmethod(runs_natively)
    lowering = staticmethod(find_lowering)
    eager_kernel = staticmethod(find_eager_kernel)
    prepare_row_write = staticmethod(prepare_row_write)
    sum_rows_by_index = staticmethod(sum_rows_by_index)
    update_rows = staticmethod(update_rows)
    blas_threads = staticmethod(blas_threads)
    get_num_threads = staticmethod(threads.get_num_threads)
    set_num_threads = staticmethod(threads.set_num_threads)

    @property
    def target(self) -> Target:
        return current_target()

    def compile(self, graph: Graph | PlannedGraph, conditions: int = 0) -> Executable:
        return CPUExecutable(graph)

    def copy(self, array: np.ndarray) -> np.ndarray:
        return np.array(array, order="C")
