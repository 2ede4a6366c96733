"""A GPU's implementation of `Backend`."""

import operator
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import prim
from framework.compiler.backend import EagerKernel, Executable, RowRule
from framework.compiler.cuda.code_cache import Signature, load_kernels
from framework.compiler.cuda.eager import run_op
from framework.compiler.cuda.executable import CUDAExecutable
from framework.compiler.cuda.rows import row_write_launch, updated_rows
from framework.compiler.native.ops import add_at, take
from framework.compiler.resizing import PlannedGraph
from framework.core.atomic import NativeCall
from framework.core.cuda_driver import DEVICES, OPTIONS
from framework.core.device_array import dense_copy
from framework.core.graph import Graph
from framework.core.places import CUDAPlace
from prim.dtypes import float16
from prim.layout import astype
from prim.op import Op


class CUDABackend:
    """Generates PTX for one GPU, and runs it there with cuBLAS and cuSOLVER."""

    copy = staticmethod(dense_copy)

    def __init__(self, place: CUDAPlace) -> None:
        self.place = place

    @property
    def target(self) -> Hashable:
        return self.place, OPTIONS.tf32

    def eager_kernel(self, op: Op) -> EagerKernel:
        return EagerKernel(partial(run_op, op), min_size=0)

    def compile(self, graph: Graph | PlannedGraph, conditions: int = 0) -> Executable:
        if isinstance(graph, PlannedGraph):
            graph = graph.template(graph.slots)
        assert isinstance(graph, Graph)
        return CUDAExecutable(graph, self.place, conditions)

    def prepare_row_write(self, table: Any, indices: Any, rows: Any) -> NativeCall:
        calls: list[NativeCall] = []
        if rows.size:
            device = DEVICES[self.place.device_id]
            launch = row_write_launch(rows.shape, rows.dtype)
            signature = Signature(launch.kernel, (False,) * 3, len(launch.integers))
            kernel = load_kernels(device, [signature])[signature]
            arguments = [indices.address, rows.address, table.address, *launch.integers]
            calls = device.launch_as_calls(kernel, launch.grid, launch.threads, arguments)
        # The last call does nothing but keep the operands' memory until the launch is queued.
        return deque, starmap(operator.call, [*calls, (id, (indices, rows))]), 0

    def sum_rows_by_index(self, indices: Any, rows: Any) -> Any:
        # Each index's first place among the sorted ones numbers it, with no table of all rows.
        ordered = take(indices, prim.argsort(indices, axis=0, descending=False))
        numbers = prim.searchsorted(ordered, indices, right=False)
        return take(add_at(rows, numbers, shape=rows.shape, dtype=rows.dtype), numbers)

    def update_rows(
        self, rule: RowRule, tables: Sequence[Any], indices: Any, gradients: Any, scalars: Any
    ) -> list[Any]:
        rows = [astype(take(table, indices), gradients.dtype) for table in tables]
        if not gradients.size:
            return rows
        is_half = tuple(table.dtype == float16 for table in tables)
        return list(updated_rows(indices, gradients, scalars, *rows, rule=rule, is_half=is_half))
