"""The boundary between planning, which gives plain data, and the code that knows a processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

from framework.compiler.decisions import Decision
from framework.compiler.resizing import PlannedGraph
from framework.core.atomic import NativeCall
from framework.core.graph import Graph
from framework.core.placement import Array
from framework.core.places import CUDAPlace, Place
from framework.core.symbol import GraphNode
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value

# Takes a row of each table, a gradient and some 0-d values, and returns the tables' new rows.
# A row is flat, or 0-d in a table with one number for each row. The rule is written in elementwise
# ops and sums over the row. Code is cached by the function's identity.
RowRule: TypeAlias = Callable[..., Sequence[Value]]

# The interpreter is the reference that generated code is checked against, so it turns this off.
EAGER_KERNELS_ENABLED: ContextVar[bool] = ContextVar("eager_kernels_enabled", default=True)


class Lowering(NamedTuple):
    """How generated code computes one elementwise op. An op that has one fuses.

    Attributes:
        emit: Takes a register for each operand, then the op's attributes, and returns a register.
        cost: Roughly how many vector instructions it runs; 0 if it is cheaper than a load.
        eager_size: From how many elements it beats NumPy as an op on its own, if it ever does.
        cache_derivatives: Whether eager mode should compute each of the op's derivatives once,
            as a fused formula. The op must be smooth, and its rule must read only the operand.
        accepts: Given the operands' dtypes and the attributes, whether `emit` can handle them.
        approximate: Whether the last digits of a result may differ from those of the op's kernel.
        branches: Whether its code has a path of its own for rare operands.
    """

    emit: Callable[..., Any]
    cost: int
    eager_size: int | None = None
    cache_derivatives: bool = False
    accepts: Callable[[Sequence[DType], Attrs], bool] | None = None
    approximate: bool = False
    branches: bool = False

    @property
    def is_cheap(self) -> bool:
        """Whether computing the result again costs less than keeping it in memory."""
        return self.cost == 0

    @property
    def size(self) -> int:
        """Roughly how many instructions it adds to a loop. The costliest ops are only calls."""
        return min(max(self.cost, 1), 24)


class EagerKernel(NamedTuple):
    """Generated code for one op, worth trying once an operand has `min_size` elements.

    `run(operands, attrs)` returns the result, or None to leave the op to its own kernel.
    """

    run: Callable[[Sequence[Any], Attrs], Array | None]
    min_size: int


class TileLimits(NamedTuple):
    """What row tiles can do faster than ordinary loops.

    Attributes:
        weight_bytes: The largest matrix that stays in cache from one tile to the next.
        widest_rearranged: The most features that are rearranged faster in a tile than in place.
        narrow_width: Wider layers need enough rows to pay for each thread's own gradients.
        most_rows: No tile has more rows.
    """

    weight_bytes: int
    widest_rearranged: int
    narrow_width: int
    most_rows: int


class KernelLimits(NamedTuple):
    """Up to where generated code beats the kernels of some ops.

    Attributes:
        table_bytes: The largest table for a `gather`.
        matrix_size: The most rows of a matrix that is solved, or whose determinant is taken.
        right_hand_sides: The most columns that it is solved for.
        qr_rows: The most rows of a matrix whose QR factors are found.
    """

    table_bytes: float
    matrix_size: int
    right_hand_sides: int
    qr_rows: int

    @property
    def in_loops(self) -> KernelLimits:
        """The limits inside a native loop, which cannot call an op's own kernel."""
        return self._replace(table_bytes=math.inf)


class Executable(Protocol):
    """A graph compiled for one set of types.

    Arguments may have any layout, and are never written to. A result may share memory with an
    argument or a constant, but no later call changes it. Threads may share one.
    """

    @property
    def nbytes(self) -> int:
        """Roughly how much memory it holds between calls, apart from machine code."""

    def __call__(self, arguments: Sequence[Array], /) -> list[Array]:
        """Check the arguments' shapes and dtypes, and run."""

    def run(self, arguments: Sequence[Array], /) -> list[Array]:
        """Run on arguments of types that a call has accepted before."""

    def decisions(self) -> list[Decision]:
        """List what runs as native code, and why each other op does not."""


class Backend(Protocol):
    """All that the rest of the framework knows of a place's processor."""

    @property
    def place(self) -> Place: ...

    @property
    def target(self) -> Hashable:
        """What code is generated for now. Executables for different targets are cached apart."""

    def eager_kernel(self, op: Op) -> EagerKernel | None:
        """Find the generated code that eager mode uses for `op`, if any."""

    def compile(self, graph: Graph | PlannedGraph, conditions: int = 0) -> Executable:
        """Compile a graph of primitives and `ElementwiseComposite`s, with concrete inputs.

        Its last `conditions` results are 0-d bools, which come back as NumPy arrays.
        `resizing.lower` applies a function to either kind.
        """

    def copy(self, array: Array) -> Array:
        """Copy an array into new memory of its own, in row-major order."""

    # For the three row kernels, `indices` is a flat int64 array of rows that the tables have, and
    # the rows or gradients are row-major, one for each index.

    def prepare_row_write(self, table: Array, indices: Array, rows: Array) -> NativeCall:
        """Prepare the call that does `table[indices] = rows` on a row-major table.

        Rows with the same index must be equal, since they are written in any order.
        """

    def sum_rows_by_index(self, indices: Array, rows: Array) -> Array:
        """Give each row the sum of all the rows that have its index, added in order."""

    def update_rows(
        self,
        rule: RowRule,
        tables: Sequence[Array],
        indices: Array,
        gradients: Array,
        scalars: Array,
    ) -> list[Array]:
        """Return each table's rows at `indices`, updated by `rule` with each gradient in turn.

        Rows with the same index take all of its gradients, and so end up equal. The arithmetic
        and the results have the gradients' dtype, but a float16 table is rounded after each turn.
        """


class HostBackend(Backend, Protocol):
    """The CPU's, which also has row tiles, native loops and threads."""

    @property
    def tile_limits(self) -> TileLimits: ...

    @property
    def kernel_limits(self) -> KernelLimits: ...

    def runs_natively(self, node: GraphNode) -> bool:
        """Tell whether a node becomes generated code, and so can be part of a `loop`."""

    def lowering(self, op: Op, dtypes: Sequence[DType], attrs: Attrs) -> Lowering | None:
        """Find how generated code computes an elementwise op on these dtypes, if it can."""

    def blas_threads(self, multiply_adds: int) -> AbstractContextManager[None]:
        """Keep the threads of BLAS from competing with ours, in a block with so much work."""

    def get_num_threads(self) -> int: ...

    def set_num_threads(self, count: int) -> None: ...


def backend_for(place: Place) -> Backend:
    """Return the backend of a place."""
    return device_backend(place) if isinstance(place, CUDAPlace) else host_backend()


# Each is imported late, because a backend builds on the records above.


@functools.cache
def host_backend() -> HostBackend:
    """Return the backend of the CPU."""
    from framework.compiler.cpu.backend import CPUBackend

    return CPUBackend()


@functools.cache
def device_backend(place: CUDAPlace) -> Backend:
    """Return the backend of a GPU."""
    from framework.compiler.cuda.backend import CUDABackend

    return CUDABackend(place)


def get_num_threads() -> int:
    """Return how many threads generated code uses.

    At first that is `OMP_NUM_THREADS`, or else the number of cores that this process may use,
    within its cgroup's CPU quota.
    """
    return host_backend().get_num_threads()


def set_num_threads(count: int) -> None:
    """Set how many threads generated code uses, in the whole process.

    The same count always gives the same bits.
    """
    host_backend().set_num_threads(count)
