"""Lays a scheduled graph out for running: its stages, and the slots of their arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.compiler.cpu.code_cache import compile_launches
from framework.compiler.cpu.driver import launch_table
from framework.compiler.cpu.loop_launch import CompiledBody
from framework.compiler.cpu.recycling import start_recycling
from framework.compiler.cpu.schedule import Schedule
from framework.compiler.cpu.scratch import place_buffers
from framework.compiler.cpu.stages import NativeStage, PythonStage
from framework.compiler.decisions import Decision
from framework.compiler.fusion.op_calls import OpCall, group_steps
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, Sizes, View, buffer_under
from framework.compiler.resizing import computed
from framework.core.graph import Graph
from prim.dtypes import DType


class Routine(NamedTuple):
    """All that a call needs, for one thread count. It is plain data, so it can be resized.

    Attributes:
        later_arrays: What the slots after those of the scratch and the arguments start with.
        output_slots: The slot of each result.
        output_views: By position, the results that are only a view of their slot's array.
        scratch_bytes: The memory for intermediate values.
        work: Roughly how many instructions its launches run.
        bodies: The routines of its loops, which hold their code.
    """

    threads: int
    argument_types: list[tuple[Sizes, DType]]
    later_arrays: list[Any]
    stages: list[NativeStage | PythonStage]
    output_slots: list[int]
    output_views: list[tuple[int, View]]
    scratch_bytes: int
    kernel_count: int
    decisions: list[Decision]
    work: int
    bodies: list["Routine"]


def make_routine(graph: Graph, threads: int, is_body: bool = False) -> Routine:
    """Schedule a graph, compile its kernels and plan its memory."""
    bodies = []

    def compile_body(body: Graph) -> CompiledBody:
        bodies.append(routine := make_routine(body, threads, is_body=True))
        (stage,) = routine.stages
        assert isinstance(stage, NativeStage)
        slots = (routine.later_arrays, routine.output_slots)
        return CompiledBody(stage.table, *slots, routine.scratch_bytes, routine.work)

    schedule = Schedule(graph, compile_body, owns_outputs=is_body)
    launches = [step for step in schedule.steps if not isinstance(step, OpCall)]
    code = compile_launches(launches)
    slotted = _assign_slots(schedule)
    buffer_bytes = place_buffers(launches)
    scratch_bytes = [buffer_bytes]
    stages: list[NativeStage | PythonStage] = []
    uses = []
    for group in group_steps(schedule.steps):
        if isinstance(group, OpCall):
            stages.append(PythonStage(group, released=[]))
            uses.append([*map(buffer_under, group.operands), *group.results])
            continue
        start_recycling()
        table = launch_table(group, code, threads, buffer_bytes)
        scratch_bytes.append(buffer_bytes + table.workspace_bytes)
        labels = [launch.label for launch in group]
        stages.append(NativeStage(table, labels, received=[], created=[], released=[]))
        buffers = (view.buffer for launch in group for view in launch.views)
        uses.append([buffer for buffer in buffers if buffer.slot != SCRATCH_SLOT])
    _plan_lifetimes(schedule, stages, uses)
    return Routine(
        threads,
        argument_types=[(x.shape, x.dtype) for x in schedule.inputs],
        later_arrays=list(map(schedule.constants.get, slotted[len(schedule.inputs) :])),
        stages=stages,
        output_slots=[buffer_under(x).slot for x in schedule.outputs],
        output_views=[(k, x) for k, x in enumerate(schedule.outputs) if isinstance(x, View)],
        scratch_bytes=computed(max, 0, *scratch_bytes),
        kernel_count=len(code),
        decisions=schedule.decisions,
        work=sum(launch.work for launch in launches),
        bodies=bodies,
    )


def _calls(schedule: Schedule) -> list[OpCall]:
    return [step for step in schedule.steps if isinstance(step, OpCall)]


def _received(schedule: Schedule) -> list[Buffer]:
    """List the buffers whose arrays come from Python, the arguments first."""
    return [*schedule.inputs, *(buffer for call in _calls(schedule) for buffer in call.results)]


def _assign_slots(schedule: Schedule) -> list[Buffer]:
    """Give a slot to each buffer that Python sees, and return those buffers in order.

    The others stay in scratch. Python code may hold on to an array, so none of these can.
    """
    handed_over = [buffer_under(x) for call in _calls(schedule) for x in call.operands]
    returned = map(buffer_under, schedule.outputs)
    buffers = dict.fromkeys([*_received(schedule), *schedule.constants, *handed_over, *returned])
    for slot, buffer in enumerate(buffers, SCRATCH_SLOT + 1):
        buffer.slot = slot
    return list(buffers)


def _plan_lifetimes(
    schedule: Schedule, stages: Sequence[NativeStage | PythonStage], uses: Sequence[list[Buffer]]
) -> None:
    """Tell each stage which arrays to make or to make contiguous, and which to let go."""
    received = set(_received(schedule))
    ready = set(schedule.constants)
    last_use: dict[Buffer, NativeStage | PythonStage] = {}
    for stage, used in zip(stages, uses, strict=True):
        last_use.update(dict.fromkeys(used, stage))
        if isinstance(stage, PythonStage):
            continue
        for buffer in used:
            if buffer in ready:
                continue
            ready.add(buffer)
            if buffer in received:
                stage.received.append(buffer.slot)
            else:
                stage.created.append((buffer.slot, buffer.shape, buffer.dtype))
    kept = {*schedule.constants, *map(buffer_under, schedule.outputs)}
    for buffer, stage in last_use.items():
        if buffer not in kept and stage is not stages[-1]:
            stage.released.append(buffer.slot)
