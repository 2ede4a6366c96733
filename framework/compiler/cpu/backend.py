"""The CPU's implementation of `Backend`."""

from collections.abc import Sequence

from framework.compiler.backend import EagerKernel, Executable, Lowering, TileLimits
from framework.compiler.cpu import threads
from framework.compiler.cpu.llvm.lowering import find_lowering
from framework.compiler.cpu.llvm.target import Target, current_target
from framework.compiler.cpu.loops import Plan, direct
from framework.core.graph import Graph
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs


class CPUBackend:
    """Generates LLVM code for the host, and runs it on NumPy's arrays with a pool of threads."""

    tile_limits = TileLimits(weight_bytes=256 * 1024, widest_rearranged=1024, narrow_width=128)

    @property
    def target(self) -> Target:
        return current_target()

    def lowering(self, op: Op, dtypes: Sequence[DType], attrs: Attrs) -> Lowering | None:
        return find_lowering(op, dtypes, attrs)

    def eager_kernel(self, op: Op) -> EagerKernel | None:
        return direct.eager_kernel(op)

    def compile(self, graph: Graph) -> Executable:
        return Plan(graph)

    def get_num_threads(self) -> int:
        return threads.get_num_threads()

    def set_num_threads(self, count: int) -> None:
        threads.set_num_threads(count)
