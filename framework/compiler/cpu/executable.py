"""A graph compiled for one set of shapes."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.compiler.compiled_graph import CompiledGraph
from framework.compiler.cpu.calling_convention import Launch
from framework.compiler.cpu.code_cache import compile_launches
from framework.compiler.cpu.driver import LaunchTable
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.reasons import Native
from framework.compiler.cpu.schedule import OpCall, Schedule
from framework.compiler.cpu.scratch import (
    borrow_scratch,
    place_buffers,
    release_scratch_with,
    return_scratch,
)
from framework.compiler.cpu.stages import NativeStage, PythonStage, read_view, type_mismatch
from framework.compiler.cpu.threads import get_num_threads
from framework.compiler.cpu.views import SCRATCH_SLOT, Buffer, View
from framework.compiler.decisions import Decision
from framework.core.bodies import OpWithBodies
from framework.core.graph import Graph
from prim.dims import Size
from prim.shapes import is_concrete, type_of

_LABELS_LISTED = 40


class _ThreadLayout(NamedTuple):
    """All that depends on the thread count."""

    threads: int
    scratch_bytes: int
    tables: dict[NativeStage, LaunchTable]


class CPUExecutable:
    """Native code for a graph whose inputs have concrete shapes. See `backend.Executable`.

    An op that cannot be lowered runs by its own kernel, between native calls.
    """

    def __init__(self, graph: Graph) -> None:
        schedule = Schedule(graph)
        self._inputs = schedule.inputs
        self._outputs = schedule.outputs
        self._decisions = schedule.decisions
        self._calls = [step for step in schedule.steps if isinstance(step, OpCall)]
        self._launches = [step for step in schedule.steps if not isinstance(step, OpCall)]
        self._code = compile_launches(self._launches)
        self._runs_here = current_target().runs_here()
        self._stages = list(_group_into_stages(schedule.steps))
        self._initial_arrays = self._assign_slots(schedule.constants)
        self._plan_lifetimes(schedule.constants)
        self._buffer_bytes = place_buffers(self._launches)
        self._layout = self._lay_out(get_num_threads())
        release_scratch_with(self, self.scratch_bytes)

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._runs_here:
            raise RuntimeError("This code was compiled for another processor, and cannot run here.")
        arrays = self._initial_arrays.copy()
        for buffer, array in zip(self._inputs, arguments, strict=True):
            if array.shape != buffer.shape or array.dtype != buffer.dtype:
                raise type_mismatch(f"Argument {buffer.slot - 1}", array, buffer)
            arrays[buffer.slot] = array
        threads, scratch_bytes, tables = self._layout
        if threads != get_num_threads():
            threads, scratch_bytes, tables = self._layout = self._lay_out(get_num_threads())
        scratch = arrays[SCRATCH_SLOT] = borrow_scratch(scratch_bytes) if tables else None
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
        as_array = np.asarray
        return [
            as_array(arrays[x.slot]) if isinstance(x, Buffer) else read_view(x, arrays)
            for x in self._outputs
        ]

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call needs for intermediate values."""
        return self._layout.scratch_bytes

    def decisions(self) -> list[Decision]:
        """List the native launches, and what each op outside them runs as, with the reason."""
        calls = [decision for call in self._calls for decision in _explain_call(call)]
        return [*self._decisions, self._summarise_launches(), *calls]

    def _summarise_launches(self) -> Decision:
        labels = Counter(launch.label for launch in self._launches)
        listed = [
            Native.LAUNCH.about(label=label)
            for label, count in itertools.islice(labels.items(), _LABELS_LISTED)
            for _ in range(count)
        ]
        if unlisted := len(self._launches) - len(listed):
            listed.append(Native.MORE_LAUNCHES.about(count=unlisted))
        summary = Native.SUMMARY.about(
            launches=len(self._launches),
            kernels=len(self._code),
            calls=len(self._layout.tables),
            scratch_bytes=self.scratch_bytes,
        )
        return summary._replace(inside=tuple(listed))

    def _received(self) -> list[Buffer]:
        """List the buffers whose arrays come from Python."""
        return [*self._inputs, *(buffer for call in self._calls for buffer in call.results)]

    def _assign_slots(self, constants: dict[Buffer, np.ndarray]) -> list[Any]:
        """Give a slot to each buffer that Python sees, and return the list that a call starts from.

        The others stay in scratch. Python code may hold on to an array, so none of these can.
        """
        handed_over = [_buffer_of(x) for call in self._calls for x in call.operands]
        returned = map(_buffer_of, self._outputs)
        buffers = list(dict.fromkeys([*self._received(), *constants, *handed_over, *returned]))
        for slot, buffer in enumerate(buffers, SCRATCH_SLOT + 1):
            buffer.slot = slot
        return [None, *map(constants.get, buffers)]

    def _plan_lifetimes(self, constants: dict[Buffer, np.ndarray]) -> None:
        """Tell each stage which arrays to make or to make contiguous, and which to let go."""
        received = set(self._received())
        ready = set(constants)
        last_use: dict[Buffer, NativeStage | PythonStage] = {}
        for stage in self._stages:
            if isinstance(stage, PythonStage):
                used = [*map(_buffer_of, stage.call.operands), *stage.call.results]
            else:
                buffers = (view.buffer for launch in stage.launches for view in launch.views)
                used = [buffer for buffer in buffers if buffer.slot != SCRATCH_SLOT]
                for buffer in used:
                    if buffer in ready:
                        continue
                    ready.add(buffer)
                    if buffer in received:
                        stage.received.append(buffer.slot)
                    else:
                        stage.create(buffer)
            last_use.update(dict.fromkeys(used, stage))
        kept = {*constants, *map(_buffer_of, self._outputs)}
        for buffer, stage in last_use.items():
            if buffer not in kept and stage is not self._stages[-1]:
                stage.released.append(buffer.slot)

    def _lay_out(self, threads: int) -> _ThreadLayout:
        tables = {
            stage: LaunchTable(stage.launches, self._code, threads, self._buffer_bytes)
            for stage in self._stages
            if isinstance(stage, NativeStage)
        }
        workspace_bytes = max((table.workspace_bytes for table in tables.values()), default=0)
        return _ThreadLayout(threads, self._buffer_bytes + workspace_bytes, tables)


def _group_into_stages(steps: Sequence[Launch | OpCall]) -> Iterator[NativeStage | PythonStage]:
    launches: list[Launch] = []
    for step in steps:
        if not isinstance(step, OpCall):
            launches.append(step)
            continue
        if launches:
            yield NativeStage(launches)
            launches = []
        yield PythonStage(step)
    if launches:
        yield NativeStage(launches)


def _explain_call(call: OpCall) -> Iterator[Decision]:
    """Yield the call's decision or, if its op runs graphs, one for each of those."""
    if call.decision.reason is not Native.BODY:
        yield call.decision
        return
    assert isinstance(call.op, OpWithBodies)
    for body in call.op.bodies([type_of(x) for x in call.operands], call.attrs):
        decision = call.decision._replace(facts={"name": body.name})
        if all(is_concrete(input_type.shape) for input_type in body.types):
            inside = CompiledGraph(body.graph).explain(body.types).decisions
            yield decision._replace(inside=inside)
        else:
            yield decision._replace(reason=Native.DYNAMIC_BODY)


def _buffer_of(value: View | Buffer) -> Buffer:
    return value if isinstance(value, Buffer) else value.buffer
