"""A graph compiled for one set of shapes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.loops.kernels import Launch, compile_kernels
from framework.compiler.cpu.loops.memory import (
    borrow_scratch,
    place,
    release_scratch_with,
    return_scratch,
)
from framework.compiler.cpu.loops.schedule import Fallback, Schedule
from framework.compiler.cpu.loops.stages import FallbackStage, NativeStage, Table, mismatch, read
from framework.compiler.cpu.loops.views import Buffer, View
from framework.compiler.cpu.threads import get_num_threads
from framework.compiler.decisions import Decision, as_decisions
from framework.core.graph import Graph
from prim.dims import Size

_LISTED_KERNELS = 40


class Plan:
    """Native code for a graph whose inputs have concrete shapes. What cannot be lowered runs by its kernel.

    Arguments may have any layout, and are never written to. A result may share memory with an
    argument or a constant, but no later call changes it. Threads may share a plan.
    """

    def __init__(self, graph: Graph) -> None:
        schedule = Schedule(graph)
        self._inputs, self._outputs = schedule.inputs, schedule.outputs
        self._launches: list[Launch] = [
            step for step in schedule.steps if not isinstance(step, Fallback)
        ]
        self._code = compile_kernels(self._launches)
        self._runs_here = current_target().runs_here()
        self._stages: list[NativeStage | FallbackStage] = []
        for is_fallback, run in itertools.groupby(
            schedule.steps, lambda step: isinstance(step, Fallback)
        ):
            steps: list[Any] = list(run)
            self._stages += (
                map(FallbackStage, steps) if is_fallback else [NativeStage(steps, self._code)]
            )
        self._arrays = self._assign_slots(schedule.constants)
        self._planned_bytes = place(
            [[x.buffer for x in step.views if not x.buffer.slot] for step in self._launches]
        )
        self._prepared = self._prepare(get_num_threads())
        release_scratch_with(self, self._planned_bytes)

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._runs_here:
            raise RuntimeError("This plan was compiled for another processor, and cannot run here.")
        arrays, as_array = self._arrays.copy(), np.asarray
        for buffer, array in zip(self._inputs, arguments, strict=True):
            if array.shape != buffer.shape or array.dtype != buffer.dtype:
                raise mismatch(f"Argument {buffer.slot - 1}", array, buffer)
            arrays[buffer.slot] = array
        threads, scratch_bytes, tables = self._prepared
        if threads != get_num_threads():
            threads, scratch_bytes, tables = self._prepared = self._prepare(get_num_threads())
        scratch = arrays[0] = borrow_scratch(scratch_bytes) if tables else None
        sizes: dict[str, Size] = {}
        try:
            for stage in self._stages:
                if isinstance(stage, NativeStage):
                    stage.run(arrays, tables[stage])
                else:
                    stage.run(arrays, sizes)
                for slot in stage.released:
                    arrays[slot] = None
        finally:
            if scratch is not None:
                return_scratch(scratch)
        return [
            as_array(arrays[x.slot]) if type(x) is Buffer else read(x, arrays)
            for x in self._outputs
        ]

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call needs for intermediate values."""
        return self._prepared[1]

    def decisions(self) -> list[Decision]:
        return as_decisions([self.describe()])

    def describe(self) -> str:
        """What fused, what fell back to NumPy, and how much scratch a call needs."""
        calls = sum(isinstance(stage, NativeStage) for stage in self._stages)
        lines = [
            f"Native code: {len(self._launches)} launches of {len(self._code)} kernels in {calls} calls, "
            f"with {self.scratch_bytes:,} bytes of scratch."
        ]
        labels = Counter(launch.label for launch in self._launches)
        lines += [
            f"  {count} x {label}"
            for label, count in itertools.islice(labels.items(), _LISTED_KERNELS)
        ]
        if len(labels) > _LISTED_KERNELS:
            lines.append(f"  and {len(labels) - _LISTED_KERNELS} more")
        names = Counter(
            stage.step.op.name for stage in self._stages if isinstance(stage, FallbackStage)
        )
        listed = ", ".join(f"{count} x {name}" for name, count in names.items())
        return "\n".join([*lines, f"Run by NumPy or the op's own kernel: {listed or 'nothing'}."])

    def _assign_slots(self, constants: dict[Buffer, np.ndarray]) -> list[Any]:
        """Give a slot to each buffer that Python sees, and return the list that each call starts from.

        The others keep slot 0, the scratch. Python code may hold on to an array, so none is in scratch.
        """
        fallbacks = [stage.step for stage in self._stages if isinstance(stage, FallbackStage)]
        received = dict.fromkeys(
            [*self._inputs, *(buffer for step in fallbacks for buffer in step.results)]
        )
        returned = dict.fromkeys(map(_buffer_of, self._outputs))
        handed = [_buffer_of(operand) for step in fallbacks for operand in step.operands]
        buffers = list(dict.fromkeys([*received, *constants, *handed, *returned]))
        for slot, buffer in enumerate(buffers, 1):
            buffer.slot = slot

        last_use: dict[Buffer, NativeStage | FallbackStage] = {}
        ready = set(constants)
        for stage in self._stages:
            if isinstance(stage, FallbackStage):
                used = [*map(_buffer_of, stage.step.operands), *stage.step.results]
            else:
                used = list(
                    dict.fromkeys(
                        x.buffer for step in stage.launches for x in step.views if x.buffer.slot
                    )
                )
                stage.received = [
                    buffer.slot for buffer in used if buffer in received and buffer not in ready
                ]
                stage.create(
                    [buffer for buffer in used if buffer not in received and buffer not in ready]
                )
                ready.update(used)
            last_use.update(dict.fromkeys(used, stage))
        for buffer, stage in last_use.items():
            if buffer not in returned and buffer not in constants and stage is not self._stages[-1]:
                stage.released.append(buffer.slot)
        return [None, *map(constants.get, buffers)]

    def _prepare(self, threads: int) -> tuple[int, int, dict[NativeStage, Table]]:
        """A thread count, with the scratch bytes and the tables for it."""
        native = [stage for stage in self._stages if isinstance(stage, NativeStage)]
        tables = {stage: stage.table(threads, self._planned_bytes) for stage in native}
        return (
            threads,
            self._planned_bytes
            + max((table.workspace_bytes for table in tables.values()), default=0),
            tables,
        )


def _buffer_of(value: View | Buffer) -> Buffer:
    return value if isinstance(value, Buffer) else value.buffer
