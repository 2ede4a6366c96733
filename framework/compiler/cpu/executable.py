"""A graph compiled for one set of shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.compiler.cpu.reasons import Native
from framework.compiler.cpu.routine import Routine, make_routine
from framework.compiler.cpu.scratch import borrow_scratch, release_scratch_with, return_scratch
from framework.compiler.cpu.stages import NativeStage, PythonStage, read_view
from framework.compiler.cpu.threads import get_num_threads
from framework.compiler.decisions import Decision, list_launches
from framework.compiler.fusion.op_calls import check_arguments
from framework.compiler.llvm.target import current_target, use_target
from framework.compiler.resizing import PlannedGraph, lower
from framework.core.graph import Graph
from framework.core.places import CPU
from prim.dims import Size

# What the nodes of the graph behind one launch or call take, on average.
_BYTES_PER_STEP = 8192


class CPUExecutable:
    """Native code for a graph whose inputs have concrete shapes. See `backend.Executable`.

    An op that cannot be lowered runs by its own kernel, between native calls.
    """

    def __init__(self, graph: Graph | PlannedGraph) -> None:
        self._graph = graph
        self._target = current_target()
        self._runs_here = self._target.runs_here()
        self._routine = self._lower()
        release_scratch_with(self, self.scratch_bytes)

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._runs_here:
            raise RuntimeError("This code was compiled for another processor, and cannot run here.")
        check_arguments(arguments, self._routine.argument_types)
        return self.run(arguments)

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        routine = self._routine
        if routine.threads != get_num_threads():
            routine = self._routine = self._lower()
        scratch = borrow_scratch(routine.scratch_bytes) if routine.kernel_count else None
        arrays: list[Any] = [scratch, *arguments, *routine.later_arrays]
        sizes: dict[str, Size] = {}
        try:
            for stage in routine.stages:
                stage.run(arrays, sizes)
                for slot in stage.released:
                    arrays[slot] = None
        finally:
            if scratch is not None:
                return_scratch(scratch)
        results = list(map(np.asarray, map(arrays.__getitem__, routine.output_slots)))
        for position, view in routine.output_views:
            results[position] = read_view(view, arrays)
        return results

    @property
    def nbytes(self) -> int:
        routine = self._routine
        steps = sum(len(x.labels) if isinstance(x, NativeStage) else 1 for x in routine.stages)
        constants = [array for array in routine.later_arrays if array is not None]
        return steps * _BYTES_PER_STEP + sum(array.nbytes for array in constants)

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call needs for intermediate values."""
        return self._routine.scratch_bytes

    def decisions(self) -> list[Decision]:
        """List the native launches, and what each op outside them runs as, with the reason."""
        routine = self._routine
        calls = [stage.call for stage in routine.stages if isinstance(stage, PythonStage)]
        explained = [decision for call in calls for decision in call.explain(CPU)]
        return [*routine.decisions, _summarise_launches(routine), *explained]

    def _lower(self) -> Routine:
        with use_target(self._target):
            return lower(make_routine, self._graph, get_num_threads())


def _summarise_launches(routine: Routine) -> Decision:
    stages = [stage for stage in routine.stages if isinstance(stage, NativeStage)]
    labels = [label for stage in stages for label in stage.labels]
    summary = Native.SUMMARY.about(
        launches=len(labels),
        kernels=routine.kernel_count,
        calls=len(stages),
        scratch_bytes=routine.scratch_bytes,
    )
    return summary._replace(inside=list_launches(labels))
