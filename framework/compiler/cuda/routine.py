"""Lays a scheduled graph out for running: its stages, and the slots of their arrays."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.compiler.cuda.schedule import Schedule
from framework.compiler.cuda.stages import EagerCall, Launches, Replay, read_value, views_of
from framework.compiler.fusion.op_calls import OpCall, group_steps
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, View, buffer_under
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray, Memory, download, upload
from framework.core.places import CUDAPlace
from prim.dims import Size
from prim.dtypes import bool_
from prim.shapes import is_concrete


class Routine:
    """Runs a schedule on a GPU: as CUDA graphs if it is `replayed`, and else launch by launch.

    Its last `conditions` results are 0-d bools for Python to read. Kernels write those straight
    into host memory, so a call waits for the GPU but copies nothing.
    """

    def __init__(self, schedule: Schedule, place: CUDAPlace, conditions: int, replayed: bool):
        self._place = place
        count = len(schedule.outputs) - conditions
        self._results = _distinct_results(schedule.outputs[:count], schedule)
        self._conditions = schedule.outputs[count:]

        groups = group_steps(schedule.steps)
        uses = list(map(_buffers_of, groups))
        calls = [group for group in groups if isinstance(group, OpCall)]
        seen_by_python = [*schedule.inputs, *schedule.constants, *map(buffer_under, self._results)]
        seen_by_python += [buffer for call in calls for buffer in _buffers_of(call)]
        kept = dict.fromkeys([*seen_by_python, *map(buffer_under, self._conditions)])
        # Scratch lasts for one stage.
        counts = Counter(itertools.chain(*uses))
        slotted = [*kept, *(x for x in counts if x not in kept and (counts[x] > 1 or not replayed))]
        for slot, buffer in enumerate(slotted, SCRATCH_SLOT + 1):
            buffer.slot = slot
        flags = set(map(buffer_under, self._conditions)).difference(seen_by_python)
        self._flag_slots = [buffer.slot for buffer in flags if buffer.nbytes == 1]

        constants = {buffer: upload(x, place) for buffer, x in schedule.constants.items()}
        self.constant_bytes = sum(buffer.nbytes for buffer in constants)
        self._later_arrays = list(map(constants.get, slotted[len(schedule.inputs) :]))
        self.stages: list[EagerCall | Launches] = []
        for group in groups:
            if isinstance(group, OpCall):
                self.stages.append(EagerCall(group, place))
            elif replayed:
                self.stages.append(Replay(group, place, schedule.state, constants))
            else:
                self.stages.append(Launches(group, place))
        returned = set(map(buffer_under, schedule.outputs))
        last_use = {buffer: k for k, buffers in enumerate(uses) for buffer in buffers}
        self._released: list[list[int]] = [[] for _ in groups]
        for buffer in slotted:
            if buffer not in returned and last_use.get(buffer, len(groups)) < len(groups) - 1:
                self._released[last_use[buffer]].append(buffer.slot)

    def __call__(self, arguments: Sequence[DeviceArray]) -> list[Any]:
        arrays: list[Any] = [None, *arguments, *self._later_arrays]
        if self._flag_slots:
            device = DEVICES[self._place.device_id]
            flags = device.allocate_flags(len(self._flag_slots))
            memory = Memory(flags, flags.ctypes.data)
            for k, slot in enumerate(self._flag_slots):
                arrays[slot] = DeviceArray(self._place, memory, memory.address + k, (), (), bool_)
        sizes: dict[str, Size] = {}
        for stage, released in zip(self.stages, self._released, strict=True):
            stage.run(arrays, sizes)
            for slot in released:
                arrays[slot] = None
        results: list[Any] = [read_value(x, arrays) for x in self._results]
        found: dict[int, np.ndarray] = {}
        if self._flag_slots:
            device.synchronize()
            found = {slot: np.array(flags[k]) for k, slot in enumerate(self._flag_slots)}
        for condition in self._conditions:
            slot = buffer_under(condition).slot
            results.append(
                found[slot] if slot in found else download(read_value(condition, arrays))
            )
        return results


def _distinct_results(outputs: Sequence[View | Buffer], schedule: Schedule) -> list[View | Buffer]:
    """Leave as a bare buffer only a result whose array is nothing else's, and can be handed out."""
    taken = {*schedule.inputs, *schedule.constants}
    results = []
    for output in outputs:
        is_taken = isinstance(output, Buffer) and output in taken and is_concrete(output.shape)
        results.append(buffer_under(output).view() if is_taken else output)
        taken.add(buffer_under(output))
    return results


def _buffers_of(group: Any) -> list[Buffer]:
    values: list[View | Buffer]
    if isinstance(group, OpCall):
        values = [*group.operands, *group.results]
    else:
        values = [view for step in group for view in views_of(step)]
    return list(dict.fromkeys(map(buffer_under, values)))
